"""How much RAM a launch can have: what the machine has free, within every cap that this process is under."""

import os
import re
import resource
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from glmlaunch.host.files import text_or_empty
from glmlaunch.host.numa import bound_nodes, node_list

PROC, CGROUPS, NODES = Path("/proc"), Path("/sys/fs/cgroup"), Path("/sys/devices/system/node")
MACHINE = "this machine"
_MIB = 2**20
# cgroup v1 writes "no limit" as a number near 2**63.
_NO_LIMIT_MIB = 2**40
_FREE_ON_A_NODE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


@dataclass(frozen=True)
class RamRoom:
    """MiB that a new server can have. Cache that the kernel can drop counts as free.

    Locked memory must fit in `resident_mib`, as must mapped weights that are not to be read from disk
    again and again. Anonymous memory must fit in `with_swap_mib`. `limit` names what sets the latter.
    """

    resident_mib: int
    with_swap_mib: int
    limit: str = MACHINE


@dataclass(frozen=True)
class Usage:
    """A process's RAM, in MiB. `anonymous` includes what is swapped out; `locked_files` are mapped and locked.

    `huge` comes from the pool of explicit huge pages, which the kernel counts in none of the other figures.
    """

    peak: int = 0
    anonymous: int = 0
    shared: int = 0
    locked: int = 0
    locked_files: int = 0
    huge: int = 0


class _Limit(NamedTuple):
    """The MiB that one limit leaves: of RAM, of swap, of both together, and of RAM before it throttles."""

    name: str
    ram: int = _NO_LIMIT_MIB
    swap: int = _NO_LIMIT_MIB
    both: int = _NO_LIMIT_MIB
    unthrottled: int = _NO_LIMIT_MIB


def usage(pids: Collection[int]) -> Usage:
    statuses = [_table(PROC / str(pid) / "status") for pid in pids]

    def total(*keys: str) -> int:
        return sum(status.get(key, 0) for status in statuses for key in keys) // 1024

    # The kernel doesn't say which pages are locked. A server locks its weights, so they are where they fit.
    locked_files = total("VmLck") if total("VmLck") <= total("RssFile") else 0
    anonymous, huge = total("RssAnon", "VmSwap"), total("HugetlbPages")
    return Usage(total("VmHWM"), anonymous, total("RssShmem"), total("VmLck"), locked_files, huge)


def ram_room(leaving: Collection[int] = (), wrapper: Sequence[str] = ()) -> RamRoom:
    """What a server started now through `wrapper` could have. `leaving` are the PIDs of one that is stopped first."""
    freed = _freed(leaving)
    return _within([_machine(freed), *_nodes(wrapper, freed + _zfs_mib()), *_cgroups(freed), *_ulimits()])


def ram_capacity(wrapper: Sequence[str] = (), *, uses_huge_pages: bool = False) -> RamRoom:
    """What a server could have if nothing else ran. The pool of huge pages is closed to ordinary allocations."""
    info = _table(PROC / "meminfo")
    total = (info.get("MemTotal", 0) - (0 if uses_huge_pages else info.get("Hugetlb", 0))) // 1024
    machine = _Limit(MACHINE, total, info.get("SwapTotal", 0) // 1024 - _zram_mib()[0])
    return _within([machine, *_nodes(wrapper, _NO_LIMIT_MIB), *_cgroups(_NO_LIMIT_MIB), *_ulimits()])


def machine_room(leaving: Collection[int] = ()) -> RamRoom:
    """Without the caps, which don't count what a GPU's driver takes."""
    return _within([_machine(_freed(leaving))])


def free_huge_pages_mib(leaving: Collection[int] = ()) -> int:
    """Reserved pages are listed as free, though they are promised to a mapping."""
    info = _table(PROC / "meminfo")
    pages = info.get("HugePages_Free", 0) - info.get("HugePages_Rsvd", 0)
    return pages * info.get("Hugepagesize", 0) // 1024 + usage(leaving).huge


def address_space_mib() -> int | None:
    """`ulimit -v`, which counts mapped weights too."""
    return _ulimit(resource.RLIMIT_AS)


def _freed(leaving: Collection[int]) -> int:
    """This process counts too, since it becomes the server."""
    used = usage({os.getpid(), *leaving})
    return used.anonymous + used.shared + used.locked_files


def _within(limits: list[_Limit]) -> RamRoom:
    """RAM and swap are limited apart, so the least of each can come from different limits. The machine's is first."""
    ram, swap = min(limits, key=lambda one: one.ram), min(limits, key=lambda one: one.swap)
    apart = _Limit(swap.name if ram.name == MACHINE else ram.name, both=ram.ram + max(swap.swap, 0))
    total = min([apart, *limits], key=lambda one: one.both)
    return RamRoom(min(ram.ram, total.both, *(one.unthrottled for one in limits)), total.both, total.name)


def _machine(freed_mib: int) -> _Limit:
    info, (zram_size, zram_used) = _table(PROC / "meminfo"), _zram_mib()
    ram = info.get("MemAvailable", 0) // 1024 + _zfs_mib() + freed_mib
    return _Limit(MACHINE, ram, info.get("SwapFree", 0) // 1024 - (zram_size - zram_used))


def _zfs_mib() -> int:
    """ZFS gives its cache back as the page cache does, and MemAvailable leaves it out."""
    arc = _table(PROC / "spl/kstat/zfs/arcstats")
    return max(arc.get("size", 0) - arc.get("c_min", 0), 0) // _MIB


def _zram_mib() -> tuple[int, int]:
    """The size and the used part of swap that is itself kept in RAM. Weights barely compress, so it adds no room."""
    rows = re.findall(r"^\S*/zram\d+\s+partition\s+(\d+)\s+(\d+)", text_or_empty(PROC / "swaps"), re.MULTILINE)
    return sum(int(size) for size, _ in rows) // 1024, sum(int(used) for _, used in rows) // 1024


def _nodes(wrapper: Sequence[str], freed_mib: int) -> Iterator[_Limit]:
    with_memory = text_or_empty(NODES / "has_memory")
    if len(present := node_list(with_memory)) < 2:
        return
    cpuset = "".join(re.findall(r"Mems_allowed_list:(.*)", text_or_empty(PROC / "self/status"))) or with_memory
    if (nodes := bound_nodes(cpuset, text_or_empty(PROC / "self/numa_maps"), wrapper) & present) != present:
        infos = [_table(NODES / f"node{node}/meminfo") for node in nodes]
        # A node has no MemAvailable.
        free = sum(info.get(key, 0) for info in infos for key in _FREE_ON_A_NODE) // 1024
        total = sum(info.get("MemTotal", 0) for info in infos) // 1024
        yield _Limit(f"the binding to NUMA node {','.join(map(str, sorted(nodes)))}", min(free + freed_mib, total))


def _ulimit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft // _MIB


def _ulimits() -> Iterator[_Limit]:
    for name, kind in (("ulimit -v", resource.RLIMIT_AS), ("ulimit -d", resource.RLIMIT_DATA)):
        if (cap := _ulimit(kind)) is not None:
            yield _Limit(name, both=cap)


def _cgroups(freed_mib: int) -> Iterator[_Limit]:
    """A limit holds for every group below it. In a container the root of the tree is the container's own group."""
    for controllers, own in re.findall(r"^\d+:([^:]*):/(.*)$", text_or_empty(PROC / "self/cgroup"), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        read = _v1_limit if controllers else _v2_limit
        for group in (Path(own), *Path(own).parents):
            yield read(f"the cgroup {Path('/', group)}", CGROUPS / controllers / group, freed_mib)


def _v2_limit(name: str, folder: Path, freed_mib: int) -> _Limit:
    cache = _cache_mib(folder, "active_file", "inactive_file", "slab_reclaimable")
    used = max(_size(folder / "memory.current", 0) - cache - freed_mib, 0)
    ram, unthrottled = (max(_size(folder / file) - used, 0) for file in ("memory.max", "memory.high"))
    swap = max(_size(folder / "memory.swap.max") - _size(folder / "memory.swap.current", 0), 0)
    return _Limit(name, ram, swap, unthrottled=unthrottled)


def _v1_limit(name: str, folder: Path, freed_mib: int) -> _Limit:
    cache = _cache_mib(folder, "total_active_file", "total_inactive_file")
    used = max(_size(folder / "memory.usage_in_bytes", 0) - cache - freed_mib, 0)
    # memsw limits RAM and swap together.
    ram, both = (max(_size(folder / f"memory.{kind}limit_in_bytes") - used, 0) for kind in ("", "memsw."))
    return _Limit(name, ram, both=both)


def _cache_mib(folder: Path, *keys: str) -> int:
    stat = _table(folder / "memory.stat")
    return sum(stat.get(key, 0) for key in keys) // _MIB


def _size(path: Path, default: int = _NO_LIMIT_MIB) -> int:
    """MiB from a file of bytes. `default` stands for `max`, and for an absent file."""
    text = text_or_empty(path).strip()
    return min(int(text) // _MIB, _NO_LIMIT_MIB) if text.isdecimal() else default


def _table(path: Path) -> dict[str, int]:
    """Lines of a name and a number, in the file's own unit. ZFS puts a type between the two."""
    rows = re.findall(r"^(?:Node \d+ )?([\w()]+):?[ \t]+(?:\d[ \t]+)?(\d+)(?: kB)?$", text_or_empty(path), re.MULTILINE)
    return {name: int(number) for name, number in rows}
