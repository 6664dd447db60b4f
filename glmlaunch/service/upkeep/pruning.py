"""What can be deleted from a home without changing what any machine admits. Where that is unsure, it stays."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from glmlaunch.core.measurement import Summary
from glmlaunch.core.profile import NAME
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Selection
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import targets_for
from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.differences import Part, differences, is_rewritten, is_same_machine
from glmlaunch.home import Home, own_files
from glmlaunch.host.files import file_errors
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.choice.home_lock import changing
from glmlaunch.service.upkeep import housekeeping

# What a variable in each part of a profile can change. A flag can name weights, and [env] can pick libraries.
_CHANGED_BY: dict[str, set[Part]] = {
    "binary": {"build"},
    "model": {"model"},
    "args": {"flag", "model"},
    "env": {"variable", "build", "model", "flag"},
}


@dataclass(frozen=True)
class Needless:
    """A record that can go: it decided nothing, or is outdated by a later probe of its launch in today's setup."""

    profile: str
    record: Summary = field(compare=False)
    path: Path

    @property
    def reason(self) -> str:
        return self.record.result if self.record.outcome == "interrupted" else "outdated"


@dataclass(frozen=True)
class Pruning:
    """What one call deletes. `orphans` are the names of profiles that are gone, and `leftovers` a killed command's."""

    records: Sequence[Needless] = ()
    orphans: Sequence[str] = ()
    builds: Sequence[Path] = ()
    leftovers: Sequence[Path] = ()

    def __bool__(self) -> bool:
        return bool(self.records or self.orphans or self.builds or self.leftovers)


def plan(home: Home, name: str | None = None, progress: Progress = SILENT) -> Pruning:
    """Of one profile's records, or of all. Unused builds and leftovers belong to no profile, and go either way."""
    records: list[Needless] = []
    for each in [name] if name else home.profile_names():
        try:
            records += needless_records(home, each)
        except GlmlaunchError as error:
            progress.warn(f"{each} is left as it is. {error.message}")
    gone = [] if name else _orphans(home)
    leftovers = [*own_files.unfinished_files(home), *own_files.unfinished_copies(home), *own_files.half_removed(home)]
    return Pruning(records, gone, housekeeping.unused_copies(home, without=gone), leftovers)


def prune(home: Home, agreed: Pruning, name: str | None = None, progress: Progress = SILENT) -> None:
    """The home may have changed while the operator read the list, so only what is still needless goes."""
    with changing(home, progress):
        now = plan(home, name)
        with file_errors("remove"):
            # Passes first, in case this is killed.
            for each in sorted(set(now.records) & set(agreed.records), key=lambda each: not each.record.passed):
                housekeeping.remove_record(each.path)
            for orphan in set(now.orphans) & set(agreed.orphans):
                housekeeping.discard(home, orphan, progress)
            for copy in set(housekeeping.unused_copies(home)) & set(agreed.builds):
                housekeeping.remove_copy(copy)
            for path in set(now.leftovers) & set(agreed.leftovers):
                _remove_leftover(path)


def _remove_leftover(path: Path) -> None:
    if path.is_file():
        path.unlink()
    elif path.parent.name == "builds":
        shutil.rmtree(path)
    else:
        housekeeping.clear_records(path)


def _orphans(home: Home) -> list[str]:
    """The names that have records or a choice and no profile, as a profile deleted by hand leaves them."""
    if not (home.path / "profiles").is_dir():
        # It may be a link to a disk that is away.
        return []
    names = {path.name for path in home.path.glob("measurements/*")}
    names |= {path.stem for path in home.path.glob("selected/*.toml")}
    gone = sorted(filter(NAME.fullmatch, names - set(home.profile_names())))
    return [name for name in gone if housekeeping.belongings(home, name).paths]


def needless_records(home: Home, name: str) -> Iterator[Needless]:
    """What `use --previous` and `pin --off` would go back to counts as today's setup too."""
    launcher = Launcher(home, name)
    builds = {None, *launcher.selection.builds} - {launcher.pinned}
    others = [Launcher(home, launcher.profile, selection=Selection(build=build)) for build in builds]
    every = [setup for each in home.profile_names() for setup in home.records(each).measured_setups()]
    for rung in launcher.records.rungs():
        history, outdated = launcher.records.history(rung), set()
        # Where the build or the model is away, nothing is known to be outdated.
        with contextlib.suppress(GlmlaunchError):
            outdated = set() if history.damaged else _outdated(launcher, others, rung, every)
        # A variant's tag can be typed only while a record has it.
        named = {record.variant for record in history.records if record.outcome != "interrupted"}
        for record in history.records:
            is_idle = record.outcome == "interrupted" and (record.variant in named or not record.overlay)
            if is_idle or record.id in outdated:
                yield Needless(name, record, launcher.records.path(rung, record.id))


def _outdated(launcher: Launcher, others: Sequence[Launcher], rung: Rung, every: Sequence[Setup]) -> set[str]:
    history, table = launcher.records.history(rung), launcher.build.table
    named = targets_for(launcher.profile, rung)
    targets = [target.with_overlay(overlay) for target in named for overlay in history.overlays]
    replaced = set()
    for target in targets:
        decision, setup = launcher.decide(target), launcher.prepare(target).setup
        if decision.record and decision.passes and _is_own(decision.record.setup, setup):
            replaced |= {one.id for one in history.of(target.overlay).records if _replaces(decision.record, one)}
    if not replaced:
        return set()
    today = [each.prepare(target).setup for each in (launcher, *others) for target in dict.fromkeys([*named, *targets])]
    fixed = _fixed_parts(launcher, is_shared=not all(_is_own(setup, today[0]) for setup in every))
    # A setup's records stay or go together, so that no pass outlives the failure or the audit that revoked it.
    staying = [each.setup for each in history.records if each.id not in replaced and each.outcome != "interrupted"]

    def is_needed(setup: Setup) -> bool:
        # The record of a model that changed in place leads to the reference that the model is held to.
        if any(is_rewritten(setup, now) for now in today):
            return True
        could_match = any(fixed.isdisjoint(one.part for one in differences(setup, now, table)) for now in today)
        return could_match or any(not differences(setup, other, table) for other in staying)

    return {each.id for each in history.records if each.id in replaced and not is_needed(each.setup)}


def _fixed_parts(launcher: Launcher, *, is_shared: bool) -> set[Part]:
    """The parts of a setup that are the same under any variables, and on any machine that has measured here."""
    fixed: set[Part] = {"flag", "variable"} if is_shared else {"flag", "variable", "build", "model"}
    return fixed.difference(*(_CHANGED_BY[part] for part in launcher.profile.parts_with_variables))


def _replaces(latest: Summary, record: Summary) -> bool:
    # `serve RUNG` looks for the best of tune's variants by this mark.
    loses_mark = record.tuning is not None and latest.tuning is None
    if record.reported or latest.reported or record.name != latest.name or loses_mark:
        return False
    return record.id < latest.id and record.outcome != "interrupted" and _is_own(record.setup, latest.setup)


def _is_own(recorded: Setup, here: Setup) -> bool:
    """Without a machine's ID, a record could be that of any machine of the same make."""
    return bool(recorded.machine and here.machine) and is_same_machine(recorded, here)
