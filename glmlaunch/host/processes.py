"""Other processes: who they are, what they hold, and what they have mapped."""

import contextlib
import re
from pathlib import Path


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
