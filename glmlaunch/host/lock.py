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
    name = f"\0glmlaunch-probe-{environ.get('GLMLAUNCH_LOCK', '')}"[:100]
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise NotNow(
                f"Another probe is running on this machine: {describe(_holder(name))}.",
                "Wait for it to end: two at once would spoil each other's figures.",
                kind=ErrorKind.PROBE_RUNNING,
            ) from None
        lock.listen(1024)
        yield


def _holder(name: str) -> int | None:
    with socket.socket(socket.AF_UNIX) as asker, contextlib.suppress(OSError):
        asker.settimeout(1)
        asker.connect(name)
        return peer_pid(asker)
    return None
