"""The ladder: every rung of a profile, with its figures and how it stands in today's setup."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

from glmlaunch.core.measurement import Memory, Speed, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Target
from glmlaunch.errors import GlmlaunchError
from glmlaunch.launch.admission import refusal, settle
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.targets import named_target, selected_target, targets_for

Status = Literal["ok", "failed", "stale", "reported", "unmeasured"]


@dataclass(frozen=True)
class Row:
    """`record` is the one that the figures or the failure come from; `reason` says why the gate refuses."""

    target: Target
    status: Status
    admitted: bool = False
    selected: bool = False
    record: Summary | None = None
    audit: Summary | None = None
    reason: str | None = None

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
        record, memory, speed = self.record, self.memory, self.speed
        return {
            "rung": str(self.rung),
            "name": self.target.name,
            "status": self.status,
            "selected": self.selected,
            "vram_mib": memory.vram_mib if memory else None,
            "ram_mib": memory.ram_mib if memory else None,
            "decode_tps": speed.decode_tps,
            "prefill_tps": speed.prefill_tps,
            "acceptance": speed.acceptance,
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
        }


def ladder(launcher: Launcher) -> list[Row]:
    """The measured and the named rungs, longest context first."""
    profile, selected = launcher.profile, settled_selection(launcher)
    rungs = [rung for rung in launcher.records.rungs() if launcher.records.history(rung)]
    targets = [target for rung in rungs for target in targets_for(profile, rung)]
    for name, named in profile.rungs.items():
        if named.rung.spec is not None:
            targets += targets_for(profile, named.rung)
        elif not any(named.rung.includes(rung) for rung in rungs):
            targets.append(named_target(profile, name, named.rung))
    if selected and not any(selected.rung.includes(target.rung) for target in targets):
        targets.append(selected)
    return [row(launcher, target, selected) for target in sorted(dict.fromkeys(targets), key=_place)]


def settled_selection(launcher: Launcher) -> Target | None:
    with contextlib.suppress(GlmlaunchError):
        if target := selected_target(launcher):
            return settle(launcher, target)
    return None


def row(launcher: Launcher, target: Target, selected: Target | None = None) -> Row:
    history = launcher.history(target)
    is_selected = is_same(target, selected)
    reason: str | None
    if not history:
        return Row(target, "unmeasured", selected=is_selected, reason="never probed")
    passes = history.passes(trust_reported=False) or history.passes(trust_reported=True)
    if not passes:
        if history.damaged and (not history.last_failure or history.last_failure.id < history.damaged[-1].id):
            return Row(target, "stale", selected=is_selected, reason=history.damaged[-1].problem)
        failure = history.last_failure
        reason = failure.failure.message if failure and failure.failure else "no probe has run to its end"
        return Row(target, "failed" if failure else "unmeasured", False, is_selected, failure, reason=reason)
    error = refusal(launcher, target)
    if error is None or error.kind in ("known-failure", "audit-failed"):
        decision = launcher.decide(target) if launcher.history(target).passes(launcher.profile.trust_reported) else None
        if decision and decision.record:
            blame = decision.audit if decision.vetoed and decision.record.passed else decision.record
            status: Status = "failed" if error else "reported" if decision.record.reported else "ok"
            reason = blame.failure.message if error and blame and blame.failure else None
            return Row(target, status, error is None, is_selected, decision.record, decision.audit, reason)
    if all(record.name != target.name for record in passes) and _is_another_names(launcher, target):
        return Row(target, "unmeasured", selected=is_selected, reason="never probed with this name's args")
    record = passes[-1]
    with contextlib.suppress(GlmlaunchError):
        record = (None if record.reported else launcher.decide(target).nearest) or record
    untrusted = record.reported and not launcher.profile.trust_reported
    reason = "reported figures count only with trust_reported = true" if untrusted else _short(error)
    return Row(target, "reported" if record.reported else "stale", False, is_selected, record, reason=reason)


def _is_another_names(launcher: Launcher, target: Target) -> bool:
    """Whether the rung's records are current for one of its other names."""
    with contextlib.suppress(GlmlaunchError):
        others = (other for other in targets_for(launcher.profile, target.rung) if other.name != target.name)
        return target.needs_name and any(launcher.decide(other).record for other in others)
    return False


def is_same(target: Target, other: Target | None) -> bool:
    return other is not None and target.rung == other.rung and (not target.needs_name or target.name == other.name)


def _short(error: GlmlaunchError | None) -> str | None:
    return " ".join(line.strip() for line in error.message.splitlines()[:2]) if error else None


def _place(target: Target) -> tuple[int, int, str, str]:
    return -target.rung.ctx, -target.rung.cpu_layers, str(target.rung), target.name or ""
