"""Which records can go without changing anything that the gate admits or refuses today."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.flags import FlagTable
from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Selection
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import targets_for
from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.differences import differences
from glmlaunch.home import Home
from glmlaunch.host.files import file_error
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.home_lock import changing
from glmlaunch.service.housekeeping import discard


@dataclass(frozen=True)
class Needless:
    """A record that can go: it decided nothing, or is outdated by a later probe of its launch in today's setup."""

    profile: str
    record: Summary
    path: Path

    @property
    def reason(self) -> str:
        return self.record.result if self.record.outcome == "interrupted" else "outdated"

    @property
    def files(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{self.record.id}.*"))


def needless_records(home: Home, name: str) -> Iterator[Needless]:
    """What `use --previous` and `pin --off` would go back to counts as today's setup too."""
    launcher = Launcher(home, name)
    previous = launcher.selection.previous
    builds = {None, previous.build if previous else None} - {launcher.pinned}
    others = [Launcher(home, launcher.profile, selection=Selection(build=build)) for build in builds]
    for rung in launcher.records.rungs():
        records = launcher.records.history(rung).records
        outdated = set()
        # Where the build or the model is away, nothing is known to be outdated.
        with contextlib.suppress(GlmlaunchError):
            outdated = _outdated(launcher, others, rung)
        for record in records:
            if record.outcome == "interrupted" or record.id in outdated:
                yield Needless(name, record, launcher.records.path(rung, record.id))


def _outdated(launcher: Launcher, others: Sequence[Launcher], rung: Rung) -> set[str]:
    history = launcher.records.history(rung)
    named = targets_for(launcher.profile, rung)
    targets = [target.with_overlay(overlay) for target in named for overlay in history.overlays]
    kept = [each.prepare(target).setup for each in (launcher, *others) for target in dict.fromkeys([*named, *targets])]
    deciding = [(target, record) for target in targets if (record := launcher.decide(target).record)]
    replaced = {
        record.id
        for record in history.records
        for target, latest in deciding
        if record.variant == target.overlay and _replaces(latest, record)
    }
    # A setup's records stay or go together, so that no pass outlives the failure or the audit that revoked it.
    kept += [each.setup for each in history.records if each.id not in replaced and each.outcome != "interrupted"]
    table = launcher.build.table
    return {each.id for each in history.records if each.id in replaced and not _is_among(each.setup, kept, table)}


def _replaces(latest: Summary, record: Summary) -> bool:
    """A home can be shared, and another machine's records are that machine's to prune."""
    same_machine = latest.setup.system.get("CPU") == record.setup.system.get("CPU")
    same_gpus = [gpu.name for gpu in latest.setup.gpus] == [gpu.name for gpu in record.setup.gpus]
    if record.reported or latest.reported or record.name != latest.name:
        return False
    return record.id < latest.id and same_machine and same_gpus


def _is_among(setup: Setup, setups: Sequence[Setup], table: FlagTable) -> bool:
    distinct = {id(each): each for each in setups}.values()
    return any(not differences(setup, each, table) for each in distinct)


def orphans(home: Home) -> list[str]:
    """The names that have records or a choice and no profile, as a profile deleted by hand leaves them."""
    folders = (path.name for path in home.path.glob("measurements/*") if path.is_dir())
    choices = (path.stem for path in home.path.glob("selected/*.toml"))
    return sorted({*folders, *choices} - set(home.profile_names()))


def prune(home: Home, records: Sequence[Needless], names: Sequence[str], progress: Progress = SILENT) -> None:
    with changing(home, progress):
        # Passes first, in case this is killed.
        for each in sorted(records, key=lambda each: not each.record.passed):
            try:
                for file in each.files:
                    file.unlink(missing_ok=True)
            except OSError as error:
                raise file_error("remove", each.path, error) from None
        for name in set(names) & set(orphans(home)):
            discard(home, name)
