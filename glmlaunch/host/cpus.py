"""The CPUs that this process may use, which a container or `taskset` makes fewer than the machine has."""

import math
import os
import re
from pathlib import Path

_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
_CGROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cpus() -> tuple[int, int]:
    """Physical cores, and logical CPUs."""
    allowed = os.sched_getaffinity(0)
    cores = {_text(Path(_TOPOLOGY.format(cpu))) or cpu for cpu in allowed}
    limit = min(_quotas(), default=len(allowed))
    return min(len(cores), limit), min(len(allowed), limit)


def _quotas() -> list[int]:
    """In whole CPUs, of this process's cgroup and those above it."""
    own = Path(found[1] if (found := re.search(r"^0::/(.*)$", _text(_OWN_GROUP), re.MULTILINE)) else "")
    limits = (re.match(r"(\d+) (\d+)", _text(_CGROUPS / group / "cpu.max")) for group in (own, *own.parents))
    return [math.ceil(int(limit[1]) / int(limit[2])) for limit in limits if limit]


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""
