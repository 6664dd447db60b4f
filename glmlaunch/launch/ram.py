"""Whether a launch's RAM is there now. Only memory that the kernel can't drop refuses it."""

from collections.abc import Collection, Sequence

from glmlaunch.core.measurement import Memory, Summary
from glmlaunch.core.setup import Gpu
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import memory
from glmlaunch.text import mib


class RamNeed:
    """The highest figures of some passes, in MiB. A figure that no pass has is 0.

    `shared` is what integrated GPUs take of the same RAM. `state` is the size of the context's KV cache, and
    `checkpoints` what the checkpoints of all slots can grow to. A `forecast` counts like one more pass.
    The launch's `wrapper` can bind it to NUMA nodes.
    """

    def __init__(self, passes: Sequence[Summary], wrapper: Sequence[str] = (), forecast: Memory | None = None) -> None:
        self._wrapper = wrapper
        self._rooms: dict[frozenset[int], memory.RamRoom] = {}
        memories = [*(record.memory for record in passes), *([forecast] if forecast else [])]
        self.huge = max((one.ram_huge_mib or 0 for one in memories), default=0)
        self.projected = max((one.ram_projected_mib or 0 for one in memories), default=0)
        self.state = max((one.state_mib or 0 for one in memories), default=0)
        self.checkpoints = max((one.checkpoints_mib or 0 for one in memories), default=0)
        self.peak = max((one.ram_mib or 0 for one in memories), default=0)
        self.held = max((one.ram_held_mib or 0 for one in memories), default=0)
        self.locked = max((one.ram_locked_mib or 0 for one in memories), default=0)
        self.shared = max((sum(device.in_ram_mib or 0 for device in one.devices) for one in memories), default=0)

    def room(self, leaving: Collection[int] = ()) -> memory.RamRoom:
        """The RAM that is there for it. It is read once, so that the checks of one start agree."""
        if (key := frozenset(leaving)) not in self._rooms:
            self._rooms[key] = memory.ram_room(leaving, self._wrapper)
        return self._rooms[key]


def require_ram(need: RamNeed, gpus: Sequence[Gpu], rung: object, leaving: Collection[int] = ()) -> str:
    """Say what is free against what is needed, or raise if that is too little."""
    room = need.room(leaving)
    rules = [
        (need.held, "RAM or swap", room.with_swap_mib, room.limit),
        (need.locked, "RAM that can't be swapped", room.resident_mib, room.limit),
    ]
    if need.held and (addresses := memory.address_space_mib()) is not None:
        rules.append((need.peak, "address space", addresses, "ulimit -v"))
    if need.shared and (freed := _freed_by_gpus(gpus, leaving)) is not None:
        machine, what = memory.machine_room(leaving), "RAM, for its GPU and CPU together"
        rules.append((need.held + need.shared, what, machine.with_swap_mib + freed, machine.limit))
        rules.append((need.locked + need.shared, what, machine.resident_mib + freed, machine.limit))
    for size, what, free, limit in rules:
        if size > free:
            remedy = "Stop what holds the memory" if limit == memory.MACHINE else "Raise that limit"
            message = f"{rung} needs {mib(size)} of {what}, and {limit} leaves {mib(free)}."
            raise NotNow(message, f"{remedy}, or choose a smaller rung.", kind=ErrorKind.RAM)
    return f"it needs {mib(need.held + need.shared or need.peak)} of {mib(room.resident_mib)} free"


def _freed_by_gpus(gpus: Sequence[Gpu], leaving: Collection[int]) -> int | None:
    """None where a server is leaving, and no driver tells what it has."""
    if not leaving:
        return 0
    readings = filter(None, (host_gpu.read(gpu, leaving) for gpu in gpus if gpu.integrated))
    return sum(reading.in_ram.get(pid, 0) for reading in readings for pid in leaving) or None


def ram_warning(need: RamNeed, prompt_cache_mib: int, leaving: Collection[int] = ()) -> str | None:
    room = need.room(leaving)
    if need.huge and need.huge > (pool := memory.free_huge_pages_mib(leaving)):
        return (
            f"It used {mib(need.huge)} of huge pages, and {mib(pool)} are free, so it will take ordinary RAM: "
            "expect less speed. Raise vm.nr_hugepages."
        )
    if need.peak + need.shared > room.resident_mib:
        return (
            f"It used {mib(need.peak + need.shared)} of RAM with its mapped weights, and {room.limit} leaves "
            f"{mib(room.resident_mib)}: expect paging, and less speed."
        )
    left = room.with_swap_mib - need.held - need.shared
    if need.held and prompt_cache_mib + need.checkpoints > left:
        checkpoints = f" and its checkpoints to {mib(need.checkpoints)}" if need.checkpoints else ""
        return (
            f"Its prompt cache can grow to {mib(prompt_cache_mib)}{checkpoints}, and {room.limit} leaves {mib(left)} "
            f"for that. Lower --cache-ram{' or --ctx-checkpoints' if checkpoints else ''}."
        )
    return None
