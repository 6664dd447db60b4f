"""Try a new build against the one in use: does it answer and converse as that does, and is it as fast?"""

from collections.abc import Callable
from dataclasses import replace

from glmlaunch.core.conversation import Conversation
from glmlaunch.core.measurement import Measurement, Summary, Task
from glmlaunch.core.speed import Speed
from glmlaunch.core.target import Target
from glmlaunch.errors import ErrorKind, GlmlaunchError, NotNow, RunFailed
from glmlaunch.gate.differences import is_same_machine
from glmlaunch.home.references import References
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly
from glmlaunch.probe.batch import Prefixed
from glmlaunch.probe.output import checks_output
from glmlaunch.probe.run import Options, measure
from glmlaunch.probe.slowdown import AT_DEPTH, Change, changes, is_comparable
from glmlaunch.progress import Progress

_MOST_RELOADS = 2


class Upgrade:
    """One target on two builds. `make_room` is called before each load, and there may be none.

    Only the new build's probe is recorded. The other loads are quick, and must not stand in for a full probe.
    """

    def __init__(
        self,
        old: Launcher,
        new: Launcher,
        target: Target,
        options: Options,
        progress: Progress,
        make_room: Callable[[], None],
    ) -> None:
        self.old, self.new, self.target, self.progress, self.make_room = old, new, target, progress, make_room
        self.setup = new.loadable(target).setup
        passes = old.history(target).of(target.overlay).passes(trust_reported=False)
        admitting = self._admitting(old)
        model = admitting or (passes[-1] if passes else None)
        self.options = options.like(old.records.read(target.rung, model.id)) if model else options
        self.old_loads = [admitting.speed] if admitting else []
        self.new_loads: list[Speed] = []
        self.old_runs = True
        self.old_conversation = assess_exactly(old, target).conversation if admitting else None

    def require_right_answers(self) -> None:
        """Probes the new build, unless it has passed with its output set against the reference."""
        references = References(self.new.home, self.setup, self.new.build.table)
        checks = checks_output(self.new.prepare(self.target))
        reference = references.best()
        if checks and (reference is None or reference.kv_bits < self.target.rung.kv_bits):
            # Only the build in use can give a reference that may judge this launch.
            self._load_old()
        record = self._admitting(self.new)
        if record and record.task is Task.TEXT and self._new_conversation() is None:
            record = None
        if record and not (checks and references.best() and self._missed_reference(record, references)):
            self.progress.note(f"{self.target.label} has already passed on {self.new.binary}.")
            self.new_loads.append(record.speed)
        else:
            self._load_new(self.options, recorded=True)

    def lost_abilities(self) -> list[str]:
        """What the new build's conversation lacks and the old one's had. The old build is loaded if that is unknown."""
        new = self._new_conversation()
        if new is None or not (new.lacks or new.reuse.poor):
            return []
        if self.old_runs and (self.old_conversation is None or not self.old_conversation.is_known_like(new)):
            self.progress.note("Loading the pinned build, to see whether its conversations go any better.")
            self._load_old(quick=self.options.quick)
        return new.lost_since(self.old_conversation) if self.old_conversation else []

    def _new_conversation(self) -> Conversation | None:
        return assess_exactly(self.new, self.target).conversation

    def compare_speed(self, *, reload: bool) -> list[Change]:
        """With `reload`, both builds are loaded again while a loss could be noise, or nothing can be compared."""
        for _ in range(_MOST_RELOADS if reload else 0):
            found = changes(self.old_loads, self.new_loads)
            # A quick load can't settle a doubt at depth, and a full one can take an hour.
            losses = [one for one in found if one.may_be_loss and (one.is_certain or one.phase != AT_DEPTH)]
            is_open = bool(losses) or not is_comparable(self.old_loads, self.new_loads)
            if not is_open or any(loss.is_certain for loss in losses) or not self.old_runs:
                break
            why = f"{losses[0]}, which could be noise" if losses else "the two have no runs of the same workload"
            self.progress.note(f"Loading both builds again: {why}.")
            if self._load_old():
                self._load_new(replace(self.options, quick=True), recorded=False)
        return changes(self.old_loads, self.new_loads)

    def _missed_reference(self, record: Summary, references: References) -> bool:
        """A pass against a reference that has been renewed since says nothing."""
        taken = reference.taken if (reference := references.best()) else None
        return record.fidelity is None or bool(
            taken and taken > self.new.records.read(self.target.rung, record.id).time
        )

    def _admitting(self, launcher: Launcher) -> Summary | None:
        """Another machine's speed says nothing about a build."""
        standing = assess_exactly(launcher, self.target)
        is_own = standing.admitted and not standing.record.reported
        return standing.record if is_own and is_same_machine(standing.record.setup, self.setup) else None

    def _measure(self, launcher: Launcher, which: str, options: Options) -> tuple[Measurement, str]:
        self.make_room()
        return measure(launcher, self.target, options, Prefixed(self.progress, f"the {which} build"))

    def _load_old(self, *, quick: bool = True) -> bool:
        """An old build that no longer runs must not keep the operator from a new one."""
        problem = None
        try:
            measurement, _ = self._measure(self.old, "pinned", replace(self.options, quick=quick))
            problem = measurement.failure.message if measurement.failure else None
        except GlmlaunchError as error:
            if isinstance(error, NotNow) and error.kind != ErrorKind.ABSENT:
                raise
            problem = error.message.rstrip(".")
        if problem:
            self.old_runs = False
            self.progress.warn(f"The pinned build could not be run for comparison: {problem}.")
        else:
            self.old_loads.append(measurement.speed)
            # A quick load does not try the whole window, so it stands only for a probe that is as quick.
            self.old_conversation = measurement.conversation if quick == self.options.quick else self.old_conversation
        return self.old_runs

    def _load_new(self, options: Options, *, recorded: bool) -> None:
        measurement, log = self._measure(self.new, "new", options)
        self.new_loads.append(measurement.speed)
        if not (recorded or measurement.failure):
            return
        record = self.new.records.add(measurement, log)
        if record.failure:
            raise RunFailed(
                f"{self.target.label} failed on {self.new.binary}: {record.failure.message}. "
                "The pin stays where it was.",
                f"Its log: {self.new.records.path(self.target.rung, record.id, '.log')}",
                kind=ErrorKind.OUTPUT if record.failure.cause == "output" else None,
            )
