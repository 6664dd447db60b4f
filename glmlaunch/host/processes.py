"""Other processes: who they are, what they hold, and what they have mapped."""

import contextlib
import fcntl
import os
import re
import select
import signal
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.host.files import text_or_empty

# From linux/pidfd.h: the request, its bit for the exit status, and the struct, of which we need the ends.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")
_KILL_S = 60


def describe(pid: int | None) -> str:
    """A process by PID and name. Never by its command line, which can hold a key."""
    if not pid:
        return "a process that this user can't see"
    name = _read(pid, "comm").strip()
    return f"PID {pid} ({name})" if name else f"PID {pid}"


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


def open_files(pid: int) -> dict[int, str]:
    """Where each descriptor leads. It raises for another user's process."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(link.name)] = os.readlink(link)
    return found


@dataclass(frozen=True)
class Usage:
    """What a process has used since it began. `written` is in bytes.

    A server computes and saves slots in its main thread, and answers elsewhere. So `cpu_s` is that thread's, and so is
    `transferred`, the bytes that it has read and written. `queued_s` is how long each thread has waited for a CPU.
    One that `is_leaving` is in its handler for SIGTERM or SIGINT.
    """

    is_stopped: bool = False
    is_runnable: bool = False
    is_leaving: bool = False
    cpu_s: float = 0
    queued_s: Mapping[str, float] = field(default_factory=dict)
    major_faults: int = 0
    written: int = 0
    transferred: int = 0

    def starved_s(self, earlier: "Usage", elapsed_s: float) -> float:
        """The longest that one thread has waited for a CPU since. The others wait for that one."""
        waits = [total - earlier.queued_s.get(thread, total) for thread, total in self.queued_s.items()]
        # The kernel counts a wait only once it is over.
        waits += [elapsed_s - (self.cpu_s - earlier.cpu_s)] if self.is_runnable else []
        return min(max([0, *waits]), elapsed_s)


def usage(pid: int) -> Usage:
    """Zero for what is gone or hidden from this user."""
    stat, main = _stat(pid), _stat(pid, f"task/{pid}/stat")
    if not (stat and main):
        return Usage()
    schedules = {task.name: _read(pid, f"task/{task.name}/schedstat").split() for task in _threads(pid)}
    written = re.search(r"^wchar: (\d+)", _read(pid, "io"), re.MULTILINE)
    # The last two grow during one long call, which the first two count only at its end.
    transfers = re.findall(
        r"^(?:rchar|wchar|read_bytes|write_bytes): (\d+)", _read(pid, f"task/{pid}/io"), re.MULTILINE
    )
    return Usage(
        is_stopped=stat[3] == "T",
        is_runnable=main[3] == "R",
        # A signal is blocked while its handler runs.
        is_leaving=int(main[32]) in (1 << signal.SIGTERM - 1, 1 << signal.SIGINT - 1),
        cpu_s=(int(main[14]) + int(main[15])) / os.sysconf("SC_CLK_TCK"),
        queued_s={thread: int(fields[1]) / 1e9 for thread, fields in schedules.items() if fields},
        major_faults=int(stat[12]),
        written=int(written[1]) if written else 0,
        transferred=sum(map(int, transfers)),
    )


def _threads(pid: int) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def _stat(pid: int, name: str = "stat") -> dict[int, str]:
    """The fields after the name, by their numbers in proc_pid_stat(5)."""
    return dict(enumerate(_read(pid, name).rpartition(")")[2].split(), start=3))


def _read(pid: int, name: str) -> str:
    return text_or_empty(f"/proc/{pid}/{name}")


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

    def require_permission(self) -> None:
        try:
            self.send(0)
        except PermissionError:
            message = f"This user may not end PID {self.pid}."
            raise BadInput(message, "Run this command as the server's user.", kind=ErrorKind.DENIED) from None

    def end(self, term_s: float) -> bool:
        """SIGTERM, then SIGKILL; returns whether it has gone. A stopped process handles no signal."""
        if not usage(self.pid).is_stopped:
            self.send(signal.SIGTERM)
            if self.has_ended(term_s):
                return True
        self.send(signal.SIGKILL)
        return self.has_ended(_KILL_S)

    def exit_status(self) -> int | None:
        """As wait(2) has it. Once its parent has reaped it, only Linux 6.15 and later still tell."""
        if (stat := _stat(self.pid)).get(3) == "Z":
            return int(stat[52])
        with contextlib.suppress(OSError):
            answer = fcntl.ioctl(self._descriptor, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            given, status = _PIDFD_INFO.unpack(answer)
            return int(status) if given & _PIDFD_INFO_EXIT else None
        return None
