"""Copy, rename or remove a profile. Killed at any point, each leaves a profile with all of its records or with none."""

import contextlib
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.engine.process import Server
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError
from glmlaunch.home import Home, own_files
from glmlaunch.home.unit_settings import copy_settings
from glmlaunch.host.files import file_errors
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.copies import carry_over
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.choice.home_lock import changing
from glmlaunch.service.runs.conversations import Store
from glmlaunch.service.runs.ledger import Ledger
from glmlaunch.service.unit.managed import Service


@dataclass(frozen=True)
class Belongings:
    """What goes with a profile. `builds` are the pinned copies that nothing else uses."""

    profile: Path | None
    records: Path | None
    choice: Path | None
    builds: tuple[Path, ...]
    conversations: tuple[Path, ...]

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.profile, self.records, self.choice, *self.builds, *self.conversations) if path]


def belongings(home: Home, name: str) -> Belongings:
    records, choice = home.records(name).folder, home.selection_path(name)
    has_choice = own_files.is_choice(choice)
    pinned = home.selection(name).builds if has_choice else set()
    return Belongings(
        home.profile_path(name) if name in home.profile_names() else None,
        records if own_files.records_in(records) else None,
        choice if has_choice else None,
        tuple(copy for copy in unused_copies(home, without=[name]) if copy.name in pinned),
        tuple(store.folder for store in Store.all_of(home, name)),
    )


def unused_copies(home: Home, without: Collection[str] = ()) -> list[Path]:
    """The pinned copies that no choice, profile or running server uses, once the profiles in `without` are gone."""
    builds, used = home.path / "builds", set[str | None]()
    names = [name for name in home.profile_names() if name not in without]
    names += [path.stem for path in home.path.glob("selected/*.toml") if own_files.is_choice(path)]
    try:
        for name in set(names) - set(without):
            used |= home.selection(name).builds
        for name in set(home.profile_names()) - set(without):
            # A profile can name a copy as its binary, also through a link or in a variable's default.
            profile = home.profile(name)
            text = home.profile_path(name).read_text(errors="replace") + str(profile.binary.resolve())
            if "binary" in profile.parts_with_variables:
                # The service's variables can name any build that it was measured with.
                text += "".join(file.path for setup in home.records(name).measured_setups() for file in setup.build)
            used |= {copy.name for copy in builds.glob("*") if copy.name in text}
    except (OSError, GlmlaunchError):
        # A file that can't be read might name any copy.
        return []
    used |= {server.pinned_build(builds) for server in Server.everywhere()}
    return [copy for copy in own_files.copies(home) if copy.name not in used]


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
        copy_settings(home.environ, name, new, progress)
        carry_over(home, name, home, new)
        with file_errors("rename", home.profile_path(name)):
            home.profile_path(name).rename(path)
        # Only this user's can follow: systemd makes the folder of a system unit.
        old, renamed = Ledger.of(home, name), Ledger.of(home, new)
        for source, destination in ((old.conversations, renamed.conversations), (old.path, renamed.path)):
            with contextlib.suppress(OSError):
                os.renames(source, destination)
        discard(home, name, progress)
    return path


def remove_profile(home: Home, name: str, progress: Progress = SILENT) -> None:
    with measuring_lock(home.environ), changing(home, progress):
        builds = belongings(home, name).builds
        discard(home, name, progress)
        with file_errors("remove"):
            home.profile_path(name).unlink()
            for copy in builds:
                remove_copy(copy)


def discard(home: Home, name: str, progress: Progress = SILENT) -> None:
    """All that is stored under a name. The records go in one step: a pass must not outlive its failure."""
    folder = home.records(name).folder
    with file_errors("remove"):
        if folder.is_dir() and not folder.is_symlink():
            clear_records(hidden := folder.rename(own_files.half_removed_name(folder)))
            if hidden.exists():
                hidden.rename(folder)
        if own_files.is_choice(home.selection_path(name)):
            home.selection_path(name).unlink()
    for store in Store.all_of(home, name):
        try:
            store.discard()
            progress.note(f"Deleted the saved conversations in {store.folder}.")
        except OSError as error:
            progress.warn(f"The saved conversations in {store.folder} stay: {error.strerror}. Delete them as root.")
    if folder.exists():
        progress.note(f"{folder} was kept, because it holds files that glmlaunch did not write.")


def clear_records(folder: Path) -> None:
    """Delete the records in one profile's folder, and then the folders that are empty."""
    for record in own_files.records_in(folder):
        remove_record(record)
    for inner in (*folder.glob("*"), folder):
        with contextlib.suppress(OSError):
            inner.rmdir()


def remove_record(path: Path) -> None:
    # The log goes first. Without its record, nothing would show that it is ours.
    path.with_suffix(".log").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def remove_copy(copy: Path) -> None:
    """Under another name, so that half a copy never stands as a build."""
    shutil.rmtree(copy.rename(own_files.unfinished_name(copy)))
