"""One measurement at a time on a machine, whichever user or home it is for."""

import contextlib
import errno
import socket
from collections.abc import Iterator, Mapping

from glmlaunch.errors import NotNow
from glmlaunch.host.ports import peer_pid
from glmlaunch.host.processes import describe

_held: set[str] = set()


@contextlib.contextmanager
def measuring_lock(environ: Mapping[str, str]) -> Iterator[None]:
    """An abstract socket: it needs no shared folder, and the kernel frees it however its holder ends.

    Re-entrant, so that `tune` can hold it across its probes.
    """
    name = f"\0glmlaunch-probe-{environ.get('GLMLAUNCH_LOCK', '')}"[:100]
    if name in _held:
        yield
        return
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise NotNow(
                f"Another probe is running on this machine: {describe(_holder(name))}.",
                "Wait for it to end: two at once would spoil each other's figures.",
                kind="probe-running",
            ) from None
        lock.listen(1024)
        _held.add(name)
        try:
            yield
        finally:
            _held.discard(name)


def _holder(name: str) -> int | None:
    with socket.socket(socket.AF_UNIX) as asker, contextlib.suppress(OSError):
        asker.settimeout(1)
        asker.connect(name)
        return peer_pid(asker)
    return None
