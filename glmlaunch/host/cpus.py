"""The CPUs that this process may use, which a container or `taskset` makes fewer than the machine has."""

import math
import os
import re
from pathlib import Path

from glmlaunch.host.files import text_or_empty

_TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
_CGROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cpus() -> tuple[int, int]:
    """Physical cores, and logical CPUs."""
    allowed = os.sched_getaffinity(0)
    cores = {text_or_empty(_TOPOLOGY.format(cpu)) or cpu for cpu in allowed}
    limit = min(_quotas(), default=len(allowed))
    return min(len(cores), limit), min(len(allowed), limit)


def _quotas() -> list[int]:
    """In whole CPUs, of this process's cgroup and those above it."""
    own = Path(found[1] if (found := re.search(r"^0::/(.*)$", text_or_empty(_OWN_GROUP), re.MULTILINE)) else "")
    limits = (re.match(r"(\d+) (\d+)", text_or_empty(_CGROUPS / group / "cpu.max")) for group in (own, *own.parents))
    return [math.ceil(int(limit[1]) / int(limit[2])) for limit in limits if limit]
