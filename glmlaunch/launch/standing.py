"""How a target stands with the gate, on an idle machine. `serve`, the ladder, `use` and `status` all read this."""

import contextlib
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from glmlaunch.core.conversation import Conversation
from glmlaunch.core.measurement import Summary
from glmlaunch.core.target import Target
from glmlaunch.engine.overlays import keeps_output
from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.decision import Decision
from glmlaunch.gate.speed import Contender, Goal, fastest, why_fastest
from glmlaunch.launch import refusals
from glmlaunch.launch.conversation import known_conversation
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.prompt_cache import PromptCache, size_prompt_cache
from glmlaunch.launch.ram import RamNeed
from glmlaunch.launch.targets import candidates, selected_target


class State(Enum):
    ADMITTED = auto()
    NO_PASS = auto()  # no record could admit it, in any setup
    UNLOADABLE = auto()  # it has passed, and its build, model, flags or GPUs now stand in the way
    CHANGED = auto()  # it has passed only in other setups
    FAILED = auto()  # a failed probe decides
    VETOED = auto()  # its last audit failed
    SUSPECT = auto()  # it answers wrongly by an audit with --against, and was not asked for by its exact name


@dataclass(frozen=True)
class Standing:
    """The gate's answer for one target. `obstacle` is what makes it unloadable."""

    launcher: Launcher = field(repr=False)
    target: Target
    state: State
    decision: Decision = field(default_factory=Decision)
    obstacle: GlmlaunchError | None = None

    @property
    def admitted(self) -> bool:
        return self.state is State.ADMITTED

    @property
    def failed_fidelity(self) -> bool:
        """An audit with --against can say so of a target that stays admitted."""
        return bool(self.decision.fidelity and self.decision.fidelity.failed)

    @property
    def why_not_picked(self) -> str | None:
        """Why an admitted launch is started only by its exact name. Every automatic choice asks this."""
        if self.failed_fidelity:
            return "an audit found its answers wrong, so it is chosen only by name"
        if not keeps_output(self.target.overlay, self.launcher.build.table):
            return "its settings could change the model's output, so it is chosen only by name"
        return None

    @property
    def may_be_picked(self) -> bool:
        return self.admitted and self.why_not_picked is None

    @property
    def prepared(self) -> Prepared:
        return self.launcher.prepare(self.target)

    @property
    def record(self) -> Summary:
        """The probe that decides. Only an admitted, failed or vetoed target has one."""
        assert self.decision.record, f"no probe decides a target that is {self.state.name}"
        return self.decision.record

    @property
    def contender(self) -> Contender:
        return Contender(self.target, self.record, self.prepared.command.window, self.decision.passes)

    @property
    def conversation(self) -> Conversation | None:
        return known_conversation(self.decision.passes, self.prepared) if self.decision.passes else None

    @property
    def has_untested_template(self) -> bool:
        """Whether the chat template has changed since a probe held its conversation."""
        return self.conversation is None and any(record.conversation for record in self.decision.passes)

    def prompt_cache(self, leaving: Collection[int] = ()) -> PromptCache:
        """As `serve` would size it now. `leaving` are the PIDs of a server that is stopped first."""
        if (key := frozenset(leaving)) not in self._prompt_caches:
            self._prompt_caches[key] = size_prompt_cache(self.launcher, self.prepared, self.ram_need, leaving)
        return self._prompt_caches[key]

    @cached_property
    def _prompt_caches(self) -> dict[frozenset[int], PromptCache]:
        """Three checks of one start ask for it, and must get the same size."""
        return {}

    @cached_property
    def ram_need(self) -> RamNeed:
        return RamNeed(self.decision.passes, self.launcher.profile.wrapper)

    @cached_property
    def refusal(self) -> GlmlaunchError | None:
        """Worded only when asked for, since it reads the records of other rungs."""
        launcher, target, decision = self.launcher, self.target, self.decision
        if self.state is State.NO_PASS:
            return refusals.unmeasured(launcher, target)
        if self.state is State.FAILED:
            return refusals.known_failure(launcher, target, self.record)
        if self.state is State.VETOED and decision.audit:
            return refusals.vetoed(launcher, target, decision.audit)
        if self.state is State.SUSPECT:
            return refusals.suspect(launcher, target, decision)
        if self.state is State.CHANGED and decision.nearest:
            return refusals.changed(launcher, target, decision.nearest, decision.differences)
        return self.obstacle


def assess(launcher: Launcher, target: Target) -> Standing:
    """As the launch that it means: open speculation is settled, and a tuned variant can stand in."""
    if target.rung.spec is None:
        return _assess_open(launcher, target)
    standing = assess_exactly(launcher, target)
    if standing.state is State.CHANGED and not launcher.variant(target).overlay:
        return _best_tuned(launcher, target) or standing
    return standing


def assess_exactly(launcher: Launcher, target: Target) -> Standing:
    """This very launch, whose speculation must be settled."""
    standing = _assessed(launcher, target)
    why = (
        standing.obstacle
        or "; ".join(map(str, standing.decision.differences))
        or getattr(standing.decision.record, "id", "no record")
    )
    logging.getLogger(__name__).debug("%s is %s: %s", target, standing.state.name.lower(), why)
    return standing


def _assessed(launcher: Launcher, target: Target) -> Standing:
    if not launcher.passes(target):
        return Standing(launcher, target, State.NO_PASS)
    try:
        launcher.loadable(target)
        decision = launcher.decide(target)
    except GlmlaunchError as error:
        return Standing(launcher, target, State.UNLOADABLE, obstacle=refusals.as_change(launcher, target, error))
    standing = Standing(launcher, target, _state(decision), decision)
    is_suspect = target.automatic and standing.admitted and standing.failed_fidelity
    return replace(standing, state=State.SUSPECT) if is_suspect else standing


def _state(decision: Decision) -> State:
    if decision.record and not decision.record.passed:
        return State.FAILED
    if decision.vetoed:
        return State.VETOED
    return State.ADMITTED if decision.record else State.CHANGED


def _best_tuned(launcher: Launcher, target: Target) -> Standing | None:
    """The best admitted variant that `tune` made of a rung, by the goal of the last tune."""
    history = launcher.history(target)
    own = [record for record in history.of(target.overlay).records if record.outcome != "interrupted"]
    if own and own[-1].outcome == "fail":
        return None
    goals = {record.variant: record.tuning.goal for record in history.records if record.tuning and record.overlay}
    picked = replace(target, automatic=True)
    standings = [assess_exactly(launcher, picked.with_overlay(overlay)) for overlay in goals]
    admitted = {standing.target: standing for standing in standings if standing.may_be_picked}
    if not admitted:
        return next((standing for standing in standings if standing.state is State.SUSPECT), None)
    winner = fastest([standing.contender for standing in admitted.values()], Goal(list(goals.values())[-1])).target
    return replace(admitted[winner], target=winner.because(f"the best of tune's variants of {target.rung}"))


def _assess_open(launcher: Launcher, target: Target) -> Standing:
    """The fastest admitted speculation. If none is admitted, the one whose refusal says the most."""
    options = [replace(option, automatic=True) for option in candidates(launcher, target)]
    if len(options) == 1 and options[0].name and not target.name:
        return assess(launcher, options[0].because("the profile's named rung for this triple"))
    standings = [assess(launcher, option) for option in options]
    admitted = {standing.target: standing for standing in standings if standing.admitted}
    if not admitted:
        measured = [standing for standing in standings if standing.state is not State.NO_PASS]
        unmeasured = Standing(launcher, target, State.NO_PASS)
        return min(measured, key=lambda standing: len(standing.target.rung.speculation.types), default=unmeasured)
    contenders = [standing.contender for standing in admitted.values()]
    winner = fastest(contenders)
    reasons = [why_fastest(winner, contenders) if len(contenders) > 1 else "the only one that passed"]
    for standing in standings:
        if standing.state is State.NO_PASS:
            reasons += [damaged.problem for damaged in launcher.history(standing.target).damaged[-1:]]
    return replace(admitted[winner.target], target=winner.target.because("; ".join(reasons)))


def assess_selected(launcher: Launcher) -> Standing | None:
    """What `serve` would start without an argument; None where that names no rung."""
    with contextlib.suppress(GlmlaunchError):
        if target := selected_target(launcher):
            return assess(launcher, target)
    return None
