"""Changing a home's choices, builds or profiles: one caller at a time."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host.files import file_errors
from glmlaunch.progress import SILENT, Progress

_PATIENCE_S = 30
_POLL_S = 0.05


@contextlib.contextmanager
def changing(home: Home, progress: Progress = SILENT) -> Iterator[None]:
    """Locks the home's folder: that leaves no file for git, and the kernel frees it however its holder ends."""
    with file_errors("read", home.path):
        folder = os.open(home.path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _acquire(folder, progress)
        os.set_inheritable(folder, True)
        yield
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
                    "Another `use`, `pin` or `profile` is changing this home.",
                    "Wait for it to end.",
                    kind=ErrorKind.BUSY,
                ) from None
            progress.update("waiting for another `use` or `pin`")
            time.sleep(_POLL_S)
        except OSError:
            # NFS can't lock a folder. Each write is still whole.
            return None
