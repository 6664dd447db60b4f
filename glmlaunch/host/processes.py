"""Other processes: who they are, what they hold, and what they have mapped."""

import contextlib
import fcntl
import os
import re
import select
import signal
import struct
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.errors import BadInput

# From linux/pidfd.h: the request, its bit for the exit status, and the struct, of which we need the ends.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")


def describe(pid: int | None) -> str:
    """A process by PID and name. Never by its command line, which can hold a key."""
    if not pid:
        return "a process that this user can't see"
    try:
        return f"PID {pid} ({Path(f'/proc/{pid}/comm').read_text(errors='replace').strip()})"
    except OSError:
        return f"PID {pid}"


def family(pid: int) -> set[int]:
    """A process and its descendants; a wrapper may fork the server instead of becoming it."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    return {pid}


def began_before(pid: int, moment: float) -> bool:
    """Whether this PID is still the process that had it at that time."""
    import psutil

    with contextlib.suppress(psutil.Error):
        # The kernel gives the time of the boot in whole seconds.
        return psutil.Process(pid).create_time() <= moment + 1
    return False


def mapped_files(pid: int) -> set[str]:
    """The files in /proc/PID/maps. One that was replaced on disk ends in ` (deleted)`."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape")
    except OSError:
        return set()
    return set(re.findall(r"^(?:\S+ +){5}(/.*)$", maps, re.MULTILINE))


@dataclass(frozen=True)
class Usage:
    """What a process has used since it began. `written` is in bytes.

    `cpu_s` and `queued_s`, the wait for a CPU, are its main thread's: a server computes there, and answers elsewhere.
    """

    is_stopped: bool = False
    cpu_s: float = 0
    queued_s: float = 0
    major_faults: int = 0
    written: int = 0


def usage(pid: int) -> Usage:
    """Zero for what is gone or hidden from this user."""
    stat, main, schedule = _stat(pid), _stat(pid, f"task/{pid}/stat"), _read(pid, "schedstat").split()
    if not (stat and main):
        return Usage()
    written = re.search(r"^wchar: (\d+)", _read(pid, "io"), re.MULTILINE)
    return Usage(
        is_stopped=stat[3] == "T",
        cpu_s=(int(main[14]) + int(main[15])) / os.sysconf("SC_CLK_TCK"),
        queued_s=int(schedule[1]) / 1e9 if schedule else 0,
        major_faults=int(stat[12]),
        written=int(written[1]) if written else 0,
    )


def _stat(pid: int, name: str = "stat") -> dict[int, str]:
    """The fields after the name, by their numbers in proc_pid_stat(5)."""
    return dict(enumerate(_read(pid, name).rpartition(")")[2].split(), start=3))


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


class Handle:
    """A process that is not our child, held by a descriptor so that its PID can't come to mean another."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            self._descriptor = os.pidfd_open(pid)
        except (OSError, OverflowError):
            raise BadInput(f"There is no process {pid}.", "Check the PID.") from None

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def has_ended(self, within_s: float = 0) -> bool:
        return bool(select.select([self._descriptor], [], [], within_s)[0])

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._descriptor, number)

    def exit_status(self) -> int | None:
        """As wait(2) has it. Once its parent has reaped it, only Linux 6.15 and later still tell."""
        if (stat := _stat(self.pid)).get(3) == "Z":
            return int(stat[52])
        with contextlib.suppress(OSError):
            answer = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            given, status = _PIDFD_INFO.unpack(answer)
            return int(status) if given & _PIDFD_INFO_EXIT else None
        return None
