"""Changing the saved choice: one caller at a time, and no copy of a build left behind."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator

from glmlaunch.engine.process import Server
from glmlaunch.errors import ErrorKind, GlmlaunchError, NotNow
from glmlaunch.home import Home
from glmlaunch.host.files import file_error
from glmlaunch.progress import SILENT, Progress

_PATIENCE_S = 30
_POLL_S = 0.05


@contextlib.contextmanager
def changing(home: Home, progress: Progress = SILENT) -> Iterator[None]:
    """Locks the home's folder: that leaves no file for git, and the kernel frees it however its holder ends."""
    try:
        folder = os.open(home.path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise file_error("read", home.path, error) from None
    try:
        _acquire(folder, progress)
        os.set_inheritable(folder, True)
        try:
            yield
        finally:
            _remove_unused_builds(home, progress)
    finally:
        os.close(folder)


def _acquire(folder: int, progress: Progress) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise NotNow(
                    "Another `use` or `pin` is at work in this home.", "Wait for it to end.", kind=ErrorKind.BUSY
                ) from None
            progress.update("waiting for another `use` or `pin`")
            time.sleep(_POLL_S)
        except OSError:
            # NFS can't lock a folder. Each write is still whole.
            return None


def _remove_unused_builds(home: Home, progress: Progress) -> None:
    """A choice that can't be read might name any copy, so then all stay. So does one that a server runs."""
    builds = home.path / "builds"
    with contextlib.suppress(OSError, GlmlaunchError):
        copies = [path for path in builds.iterdir() if path.is_dir() and not path.is_symlink()]
        selections = [home.selection(path.stem) for path in (home.path / "selected").glob("*.toml")]
        used = {choice.build for each in selections for choice in (each, each.previous) if choice}
        used |= {server.pinned_build(builds) for server in Server.everywhere()}
        for copy in copies:
            if copy.name not in used:
                shutil.rmtree(copy)
                if not copy.name.startswith("."):
                    progress.note(f"Removed the copy {copy.name}, which no choice refers to.")
