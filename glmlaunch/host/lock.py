"""One measurement at a time on a machine, whichever user or home it is for."""

import contextlib
import errno
import socket
from collections.abc import Iterator, Mapping

from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.host.ports import peer_pid
from glmlaunch.host.processes import describe


@contextlib.contextmanager
def measuring_lock(environ: Mapping[str, str]) -> Iterator[None]:
    """An abstract socket: it needs no shared folder, and the kernel frees it however its holder ends."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(_name(environ))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise NotNow(
                f"Another probe is running on this machine: {describe(measuring_pid(environ))}.",
                "Wait for it to end: two at once would spoil each other's figures.",
                kind=ErrorKind.PROBE_RUNNING,
            ) from None
        lock.listen(socket.SOMAXCONN)
        yield


def _name(environ: Mapping[str, str]) -> str:
    return f"\0glmlaunch-probe-{environ.get('GLMLAUNCH_LOCK', '')}"[:100]


def measuring_pid(environ: Mapping[str, str]) -> int | None:
    """The process that holds the lock."""
    with socket.socket(socket.AF_UNIX) as asker, contextlib.suppress(OSError):
        asker.settimeout(1)
        asker.connect(_name(environ))
        return peer_pid(asker)
    return None
