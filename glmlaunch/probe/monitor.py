"""Watch a server's memory from its start to its end."""

import math
import threading
from collections.abc import Sequence
from dataclasses import astuple
from typing import Literal

from glmlaunch.core.measurement import DeviceMemory, Failure, Memory
from glmlaunch.core.setup import Gpu
from glmlaunch.engine import buffers, rpc, state
from glmlaunch.engine.build import Build
from glmlaunch.engine.devices import free_vram
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import memory, processes
from glmlaunch.launch.workers import require_free
from glmlaunch.text import mib

INTERVAL_S = 0.1
# Less than this, or than this share of the buffers, can be a driver's rounding and staging.
_LEAST_SPILL_MIB, _LEAST_SPILL_SHARE = 64, 0.05


class _DeviceWatch:
    def __init__(self, gpu: Gpu, before: host_gpu.Reading | None, worker: rpc.Worker | None) -> None:
        self.gpu = gpu
        self.before = before
        self.worker = worker
        self.peak = self.rise = self.in_ram = self.evicted = 0
        self.idle = host_gpu.read(gpu, ())
        self.others_before = self.others_peak = _total(before.processes) if before else 0
        # A process that only holds memory slows nobody.
        busy = host_gpu.computing_pids(gpu) if host_gpu.is_busy(gpu) else ()
        self.neighbours = {pid: processes.describe(pid) for pid in busy}
        self.newcomers: dict[int, str] = {}

    def sample(self, own: set[int]) -> None:
        reading = host_gpu.read(self.gpu, own)
        if reading is None:
            return
        used = sum(reading.processes.get(pid) or 0 for pid in own)
        self.peak = max(self.peak, used)
        self.in_ram = max(self.in_ram, sum(reading.in_ram.get(pid, 0) for pid in own))
        # The newest figure, since a buffer also counts as evicted until its first use.
        self.evicted = sum(reading.evicted.get(pid, 0) for pid in own)
        # What is free on an integrated GPU also falls with the server's RAM.
        if self.idle and not self.gpu.integrated:
            self.rise = max(self.rise, self.idle.free_mib - reading.free_mib)
        # Only while NVML shows the server: in a container it knows the server under another PID.
        if used:
            self.others_peak = max(self.others_peak, _total(reading.processes) - used)
            for pid in reading.processes.keys() - own - (self.before.processes.keys() if self.before else set()):
                self.newcomers.setdefault(pid, processes.describe(pid))

    def result(self, logged_mib: float, held_mib: int, host_buffers_mib: int) -> DeviceMemory:
        size, source = self._size(math.ceil(logged_mib))
        in_ram = None
        if self.gpu.integrated:
            # No byte counts twice: a driver's figure has the host buffers, and without one they can all be `held`.
            in_ram = max(self.in_ram - host_buffers_mib if self.peak else size - held_mib, 0)
        return DeviceMemory(
            name=self.gpu.device,
            vram_mib=size,
            source=source,
            free_mib=self.before.free_mib - (self.others_peak - self.others_before) if self.before else None,
            in_ram_mib=in_ram,
            round_trip_ms=self.worker.round_trip_ms if self.worker else None,
        )

    def _size(self, logged_mib: int) -> tuple[int, Literal["nvml", "drm", "rise", "log"]]:
        if self.peak:
            return self.peak, "nvml" if self.gpu.uuid else "drm"
        # A rise below the log's buffers means that something else has left.
        return (self.rise, "rise") if 0 < logged_mib <= self.rise else (logged_mib, "log")

    def spilled_mib(self, logged_mib: float, host_buffers_mib: int) -> float:
        """amdgpu says so. Otherwise it is what the card lacks of the log's buffers, where RAM has it instead."""
        if self.gpu.integrated:
            return 0
        moved = min(logged_mib - self.peak, self.in_ram - host_buffers_mib)
        return max(self.evicted, moved if moved > max(_LEAST_SPILL_MIB, logged_mib * _LEAST_SPILL_SHARE) else 0)


class MemoryMonitor:
    """A sampler of a server's VRAM and RAM. Make it before the server starts, so that it knows what was free.

    It refuses to be made while a worker is not free, since the server would wait for that one for ever.
    """

    def __init__(self, build: Build, gpus: Sequence[Gpu]) -> None:
        workers = {worker.address: worker for worker in require_free(gpus)}
        readings = zip(gpus, free_vram(build, gpus), strict=True)
        self._devices = [_DeviceWatch(gpu, reading, workers.get(gpu.worker or "")) for gpu, reading in readings]
        self._room = memory.ram_room()
        self._peaks = memory.Usage()
        self._own: set[int] = set()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, pid: int, *, wrapped: bool) -> None:
        self._own = {pid}
        self._thread = threading.Thread(target=self._watch, args=(pid, wrapped), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _watch(self, pid: int, wrapped: bool) -> None:
        own, ticks = {pid}, 0
        while True:
            last = self._stopping.wait(INTERVAL_S)
            if wrapped and (last or ticks % 10 == 0):
                own = self._own = processes.family(pid)
            for device in self._devices:
                device.sample(own)
            self._peaks = memory.Usage(*map(max, astuple(self._peaks), astuple(memory.usage(own))))
            ticks += 1
            if last:
                return

    def held_now(self) -> tuple[int | None, int]:
        """MiB of VRAM, where a driver says whose it is, and of RAM that no file backs."""
        readings = filter(None, (host_gpu.read(device.gpu, self._own) for device in self._devices))
        used = memory.usage(self._own)
        vram = sum(reading.processes.get(pid) or 0 for reading in readings for pid in self._own)
        return vram or None, used.anonymous + used.shared

    def memory(self, log: str, slots: int = 1) -> Memory:
        # How much of these a run happens to make says nothing of the service, so they are budgeted by their limits.
        passing = buffers.prompt_cache_mib(log) + buffers.held_checkpoints_mib(log)
        used, host_buffers = self._peaks, buffers.host_buffers_mib(log)
        # The GPU's host buffer shows as shared, as anonymous or not at all, by driver. A model on tmpfs is shared too.
        private = max(used.anonymous - passing, 0) + min(used.shared, host_buffers)
        held = max(private, host_buffers) + used.locked_files
        devices = (device.result(size, held, host_buffers) for device, size in self._with_logged(log))
        return Memory(
            devices=tuple(devices),
            state_mib=state.logged_state_mib(log),
            checkpoints_mib=slots * buffers.checkpoints_mib(log) or None,
            ram_mib=max(used.peak - passing, min(held, used.peak)) or None,
            ram_held_mib=held if used.peak else None,
            ram_locked_mib=max(used.locked, host_buffers + used.locked_files) or None,
            ram_huge_mib=used.huge or None,
            ram_free_mib=self._room.resident_mib,
            ram_cap=None if self._room.limit == memory.MACHINE else self._room.limit,
        )

    def spill(self, log: str) -> Failure | None:
        """Under Vulkan a full card fails no allocation, and the server only gets slow."""
        for device, logged in self._with_logged(log):
            if spilled := device.spilled_mib(logged, buffers.host_buffers_mib(log)):
                message = f"{mib(spilled)} did not fit on {device.gpu.device}, and spilled into the machine's RAM"
                return Failure(cause="out-of-memory", message=message)
        return None

    def _with_logged(self, log: str) -> list[tuple[_DeviceWatch, float]]:
        return list(zip(self._devices, buffers.on_gpus(log, [one.gpu for one in self._devices]), strict=True))

    def warnings(self) -> list[str]:
        return [
            f"Something else was using {device.gpu.device}, which can lower the speed: {', '.join(others.values())}."
            for device in self._devices
            if (others := device.neighbours | device.newcomers)
        ]


def _total(by_pid: dict[int, int | None]) -> int:
    return sum(size or 0 for size in by_pid.values())
