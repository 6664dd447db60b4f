"""How much RAM a launch can have: what the machine has free, within every cap that this process is under."""

import os
import re
import resource
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
MACHINE = "this machine"
_MIB = 2**20
# cgroup v1 writes "no limit" as a number near 2**63.
_NO_LIMIT_MIB = 2**40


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
    """A process's RAM, in MiB. `anonymous` includes what is swapped out; `locked_files` are mapped and locked."""

    peak: int = 0
    anonymous: int = 0
    shared: int = 0
    locked: int = 0
    locked_files: int = 0


def usage(pids: Collection[int]) -> Usage:
    statuses = [_table(PROC / str(pid) / "status") for pid in pids]

    def total(*keys: str) -> int:
        return sum(status.get(key, 0) for status in statuses for key in keys) // 1024

    # The kernel doesn't say which pages are locked. A server locks its weights, so they are where they fit.
    locked_files = total("VmLck") if total("VmLck") <= total("RssFile") else 0
    return Usage(total("VmHWM"), total("RssAnon", "VmSwap"), total("RssShmem"), total("VmLck"), locked_files)


def ram_room(leaving: Collection[int] = ()) -> RamRoom:
    """What a server started now could have. `leaving` are the PIDs of one that is stopped first."""
    freed = _freed(leaving)
    machine = machine_room(leaving)
    swap = machine.with_swap_mib - machine.resident_mib
    return _tightest([machine, *_cgroup_rooms(swap, freed), *_ulimit_rooms()])


def ram_capacity() -> RamRoom:
    """What a server could have if nothing else ran."""
    info = _table(PROC / "meminfo")
    total, swap = info.get("MemTotal", 0) // 1024, info.get("SwapTotal", 0) // 1024
    return _tightest([RamRoom(total, total + swap), *_cgroup_rooms(swap, _NO_LIMIT_MIB), *_ulimit_rooms()])


def machine_room(leaving: Collection[int] = ()) -> RamRoom:
    """Without the caps, which don't count what a GPU's driver takes."""
    info, arc = _table(PROC / "meminfo"), _table(PROC / "spl/kstat/zfs/arcstats")
    # ZFS gives its cache back as the page cache does, and MemAvailable leaves it out.
    zfs = max(arc.get("size", 0) - arc.get("c_min", 0), 0) // _MIB
    resident = info.get("MemAvailable", 0) // 1024 + zfs + _freed(leaving)
    return RamRoom(resident, resident + info.get("SwapFree", 0) // 1024)


def address_space_mib() -> int | None:
    """`ulimit -v`, which counts mapped weights too."""
    return _ulimit(resource.RLIMIT_AS)


def _freed(leaving: Collection[int]) -> int:
    """This process counts too, since it becomes the server."""
    used = usage({os.getpid(), *leaving})
    return used.anonymous + used.shared + used.locked_files


def _tightest(rooms: list[RamRoom]) -> RamRoom:
    tightest = min(rooms, key=lambda room: room.with_swap_mib)
    return RamRoom(min(room.resident_mib for room in rooms), tightest.with_swap_mib, tightest.limit)


def _ulimit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft // _MIB


def _ulimit_rooms() -> Iterator[RamRoom]:
    for name, kind in (("ulimit -v", resource.RLIMIT_AS), ("ulimit -d", resource.RLIMIT_DATA)):
        if (cap := _ulimit(kind)) is not None:
            yield RamRoom(cap, cap, name)


def _cgroup_rooms(swap_mib: int, freed_mib: int) -> Iterator[RamRoom]:
    """A limit holds for every group below it. In a container the root of the tree is the container's own group."""
    for controllers, own in re.findall(r"^\d+:([^:]*):/(.*)$", _text(PROC / "self/cgroup"), re.MULTILINE):
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in (Path(own), *Path(own).parents):
            read = _v1_room if controllers else _v2_room
            room = read(CGROUPS / controllers / group, swap_mib, freed_mib)
            if room:
                yield RamRoom(*room, f"the cgroup {Path('/', group)}")


def _v2_room(folder: Path, swap_mib: int, freed_mib: int) -> tuple[int, int] | None:
    limit, throttle = _size(folder / "memory.max"), _size(folder / "memory.high")
    swap_limit = _size(folder / "memory.swap.max")
    if min(limit, throttle, swap_limit) == _NO_LIMIT_MIB:
        return None
    cache = _cache_mib(folder, "active_file", "inactive_file", "slab_reclaimable")
    used = max(_size(folder / "memory.current", 0) - cache - freed_mib, 0)
    swap = min(swap_mib, max(swap_limit - _size(folder / "memory.swap.current", 0), 0))
    return max(min(limit, throttle) - used, 0), max(limit - used, 0) + swap


def _v1_room(folder: Path, swap_mib: int, freed_mib: int) -> tuple[int, int] | None:
    if (limit := _size(folder / "memory.limit_in_bytes")) == _NO_LIMIT_MIB:
        return None
    cache = _cache_mib(folder, "total_active_file", "total_inactive_file")
    resident = max(limit - max(_size(folder / "memory.usage_in_bytes", 0) - cache - freed_mib, 0), 0)
    # memsw limits RAM and swap together.
    return resident, resident + min(swap_mib, _size(folder / "memory.memsw.limit_in_bytes") - limit)


def _cache_mib(folder: Path, *keys: str) -> int:
    stat = _table(folder / "memory.stat")
    return sum(stat.get(key, 0) for key in keys) // _MIB


def _size(path: Path, default: int = _NO_LIMIT_MIB) -> int:
    """MiB from a file of bytes. `default` stands for `max`, and for an absent file."""
    text = _text(path).strip()
    return min(int(text) // _MIB, _NO_LIMIT_MIB) if text.isdecimal() else default


def _table(path: Path) -> dict[str, int]:
    """Lines of a name and a number, in the file's own unit. ZFS puts a type between the two."""
    rows = re.findall(r"^(\w+):?[ \t]+(?:\d[ \t]+)?(\d+)(?: kB)?$", _text(path), re.MULTILINE)
    return {name: int(number) for name, number in rows}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
