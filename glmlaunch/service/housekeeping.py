"""Rename or remove a profile. Killed at any point, each leaves a profile with all of its records or with none."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.host.files import file_error
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.copies import carry_over
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.home_lock import changing
from glmlaunch.service.managed import Service


@dataclass(frozen=True)
class Belongings:
    """What goes with a profile. `builds` are the pinned copies that no other profile's choice names."""

    profile: Path | None
    records: Path | None
    choice: Path | None
    builds: tuple[Path, ...]

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.profile, self.records, self.choice, *self.builds) if path]


def belongings(home: Home, name: str) -> Belongings:
    records, choice = home.records(name).folder, home.selection_path(name)
    others = [path.stem for path in choice.parent.glob("*.toml") if path != choice]
    try:
        own = _pinned(home, name).difference(*(_pinned(home, other) for other in others))
    except GlmlaunchError:
        # A choice that can't be read might name any copy.
        own = set()
    builds = (home.pinned_binary(build).parents[1] for build in sorted(own))
    return Belongings(
        home.profile_path(name) if name in home.profile_names() else None,
        records if records.exists() else None,
        choice if choice.exists() else None,
        tuple(build for build in builds if build.exists()),
    )


def _pinned(home: Home, name: str) -> set[str]:
    selection = home.selection(name)
    return {choice.build for choice in (selection, selection.previous) if choice and choice.build}


def idle_unit(home: Home, name: str) -> Service | None:
    """The profile's installed unit. One that runs, or starts at boot, would fail without its profile."""
    service = Service.find(home, name)
    if service and (service.state.is_wanted or service.state.is_enabled):
        doing = "is running" if service.state.is_wanted else "starts at boot"
        raise BadInput(
            f"{service.unit} {doing}, and needs the profile {name}.",
            f"Nothing was changed. Stop it first: {service.manager.command_line('disable', '--now', service.unit)}",
            kind=ErrorKind.BUSY,
        )
    return service


def rename_profile(home: Home, name: str, new: str, progress: Progress = SILENT) -> Path:
    # A probe would record under the old name.
    with measuring_lock(home.environ), changing(home, progress):
        path = home.require_no_profile(new)
        carry_over(home, name, home, new)
        try:
            home.profile_path(name).rename(path)
        except OSError as error:
            raise file_error("rename", home.profile_path(name), error) from None
        discard(home, name)
    return path


def remove_profile(home: Home, name: str, progress: Progress = SILENT) -> None:
    with measuring_lock(home.environ), changing(home, progress):
        discard(home, name)
        try:
            home.profile_path(name).unlink()
        except OSError as error:
            raise file_error("remove", home.profile_path(name), error) from None


def discard(home: Home, name: str) -> None:
    """The records and choice under a name. The records go in one step: a pass must not outlive its failure."""
    folder = home.records(name).folder
    try:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder.rename(folder.with_name(f".removed-{os.urandom(4).hex()}")))
        home.selection_path(name).unlink(missing_ok=True)
    except OSError as error:
        raise file_error("remove", error.filename or folder, error) from None
