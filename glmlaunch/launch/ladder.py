"""The ladder: every rung of a profile, with its figures and how it stands in today's setup."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, Literal

from glmlaunch.core.conversation import Conversation
from glmlaunch.core.measurement import Fidelity, Memory, Summary
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import Speed
from glmlaunch.core.target import Target, target_for, targets_for
from glmlaunch.core.work import Times
from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.speed import Contender, Goal, fastest
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.refusals import wrong_answers
from glmlaunch.launch.standing import Standing, State, assess_exactly, assess_selected

Status = Literal["ok", "suspect", "failed", "stale", "reported", "unmeasured"]


@dataclass(frozen=True)
class Row:
    """One line of the ladder. `record` has its figures or its failure; `reason` says why the gate refuses it.

    `beaten_by` is set on a variant that `tune` tried and that another launch makes needless. `session` is the
    standard agent session, over all the loads that timed it.
    """

    target: Target
    status: Status
    admitted: bool = False
    selected: bool = False
    record: Summary | None = None
    audit: Summary | None = None
    reason: str | None = None
    beaten_by: Target | None = None
    fidelity: Fidelity | None = None
    session: Times | None = None
    conversation: Conversation | None = None

    @property
    def rung(self) -> Rung:
        return self.target.rung

    @property
    def memory(self) -> Memory | None:
        """A failed run's peak is only how far it got, so it is no figure of the rung."""
        return self.record.memory if self.record and self.record.passed else None

    @property
    def speed(self) -> Speed:
        return self.record.speed if self.record and self.record.passed else Speed()

    def to_json(self) -> dict[str, Any]:
        record, memory, speed, session = self.record, self.memory, self.speed, self.session
        return {
            "rung": str(self.rung),
            "name": self.target.name,
            "target": self.target.typed,
            "args": self.target.overlay.words,
            "beaten_by": self.beaten_by.typed if self.beaten_by else None,
            "cache_hit_rate": record.cache_hit_rate if record else None,
            "status": self.status,
            "selected": self.selected,
            "vram_mib": memory.vram_mib if memory else None,
            "ram_mib": memory.ram_mib if memory else None,
            "decode_tps": speed.decode_tps,
            "prefill_tps": speed.prefill_tps,
            "acceptance": speed.acceptance,
            "session_s": session.total_s if session else None,
            "session_depth": session.depth if session else None,
            "session_decode_tps": session.decode_tps if session else None,
            "reuse": self.conversation.reuse.model_dump() if self.conversation else None,
            "tools": self.conversation.tools if self.conversation else None,
            "devices": [device.model_dump() for device in memory.devices] if memory else [],
            "coverage": record.coverage.model_dump() if record and not record.reported else None,
            "measurement": record.id if record else None,
            "admitted": self.admitted,
            "reason": self.reason,
            "reported": bool(record and record.reported),
            "quick": bool(record and record.quick),
            "load_s": record.load_s if record else None,
            "decode_range": speed.decode_range,
            "depths": speed.depth_medians,
            "failure": record.failure.model_dump() if record and record.failure else None,
            "audit": self.audit.verdict if self.audit else None,
            "fidelity": self.fidelity.model_dump() if self.fidelity else None,
            "check_output": record.setup.check_output if record else None,
        }


def ladder(launcher: Launcher) -> list[Row]:
    """The measured and the named rungs, longest context first."""
    profile, selected = launcher.profile, selected_launch(launcher)
    rungs = [rung for rung in launcher.records.rungs() if launcher.records.history(rung)]
    targets = [target for rung in rungs for target in _launches_of(launcher, rung)]
    for rung in {named.rung for named in profile.rungs.values() if named.rung.spec is not None}:
        targets += targets_for(profile, rung)
    triples = {rung.triple for rung in rungs}
    for name, named in profile.rungs.items():
        if named.rung.spec is None and named.rung not in triples:
            targets.append(target_for(profile, named.rung, name))
    if selected and not any(selected.rung.includes(one.rung) and one.overlay == selected.overlay for one in targets):
        targets.append(selected)
    return _with_beaten(launcher, [row(launcher, target, selected) for target in sorted(set(targets), key=_place)])


def _launches_of(launcher: Launcher, rung: Rung) -> list[Target]:
    """The rung and its variants. The rung itself is left out where only its variants were measured."""
    history, found = launcher.records.history(rung), []
    for target in targets_for(launcher.profile, rung):
        if history.of(Overlay()) or assess_exactly(launcher, target).admitted:
            found.append(target)
        own = [record for record in history.records if record.name == target.name or not target.needs_name]
        found += dict.fromkeys(target.with_overlay(record.variant) for record in own if record.overlay)
    return found


def _with_beaten(launcher: Launcher, rows: list[Row]) -> list[Row]:
    """Of `tune`'s variants for one context and KV type, only the best for chat and for agents stand."""
    cells: dict[tuple[int, str], list[Contender]] = {}
    for each in rows:
        if each.admitted and (standing := assess_exactly(launcher, each.target)).may_be_picked:
            cells.setdefault((each.rung.ctx, each.rung.kv), []).append(standing.contender)
    winners = {cell: [fastest(found, goal).target for goal in Goal] for cell, found in cells.items()}
    marked = []
    for each in rows:
        best = winners.get((each.rung.ctx, each.rung.kv), [])
        tried = each.record and each.record.tuning and each.target.overlay and not each.selected
        tried = tried and each.status != "suspect"
        marked.append(replace(each, beaten_by=best[0]) if tried and best and each.target not in best else each)
    return marked


def selected_launch(launcher: Launcher) -> Target | None:
    standing = assess_selected(launcher)
    return standing.target if standing else None


def row(launcher: Launcher, target: Target, selected: Target | None = None) -> Row:
    found = (
        _row(assess_exactly(launcher, target)) if target.rung.spec else Row(target, "unmeasured", reason="never probed")
    )
    return replace(found, selected=target.is_same(selected))


def _row(standing: Standing) -> Row:
    found = _judged(standing)
    if found.admitted:
        return replace(found, session=standing.contender.times(Goal.AGENT), conversation=standing.conversation)
    if found.record and found.record.passed:
        # As with its other figures, these are of the setup in which it was measured.
        was = Contender(found.target, found.record, found.rung.ctx)
        return replace(found, session=was.times(Goal.AGENT), conversation=found.record.conversation)
    return found


def _judged(standing: Standing) -> Row:
    target, decision = standing.target, standing.decision
    if standing.state is State.NO_PASS:
        return _without_a_pass(standing)
    if standing.state in (State.ADMITTED, State.SUSPECT) and standing.failed_fidelity:
        why = wrong_answers(target, decision)
        return Row(target, "suspect", admitted=True, record=standing.record, reason=why, fidelity=decision.fidelity)
    if standing.admitted:
        status: Status = "reported" if standing.record.reported else "ok"
        return Row(
            target, status, admitted=True, record=standing.record, audit=decision.audit, fidelity=decision.fidelity
        )
    if decision.record:
        blame = decision.audit if standing.state is State.VETOED else decision.record
        reason = blame.failure.message if blame and blame.failure else None
        return Row(
            target, "failed", record=decision.record, audit=decision.audit, reason=reason, fidelity=decision.fidelity
        )
    history = standing.launcher.history(target).of(target.overlay)
    passes = history.passes(trust_reported=False) or history.passes(trust_reported=True)
    if not passes:
        return _without_a_pass(standing)
    if all(record.name != target.name for record in passes) and _is_another_names(standing.launcher, target):
        return Row(target, "unmeasured", reason="never probed with this name's args")
    record = decision.nearest if decision.nearest and decision.nearest in passes else passes[-1]
    return Row(target, "reported" if record.reported else "stale", record=record, reason=_short(standing.refusal))


def _without_a_pass(standing: Standing) -> Row:
    target, history = standing.target, standing.launcher.history(standing.target).of(standing.target.overlay)
    failed = history.last_failure
    if reported := history.passes(trust_reported=True):
        reason = "reported figures count only with trust_reported = true"
        return Row(target, "reported", record=reported[-1], reason=reason)
    if history.damaged and (not failed or failed.id < history.damaged[-1].id):
        return Row(target, "stale", reason=history.damaged[-1].problem)
    if failed and failed.failure:
        return Row(target, "failed", record=failed, reason=failed.failure.message)
    return Row(target, "unmeasured", reason="no probe has run to its end" if history else "never probed")


def _is_another_names(launcher: Launcher, target: Target) -> bool:
    """Whether the rung's records are current for one of its other names."""
    with contextlib.suppress(GlmlaunchError):
        others = (other for other in targets_for(launcher.profile, target.rung) if other.name != target.name)
        return target.needs_name and any(launcher.decide(other).record for other in others)
    return False


def _short(error: GlmlaunchError | None) -> str | None:
    return " ".join(line.strip() for line in error.message.splitlines()[:2]) if error else None


def _place(target: Target) -> tuple[int, int, str, str]:
    return -target.rung.ctx, -target.rung.cpu_layers, target.label, target.name or ""
