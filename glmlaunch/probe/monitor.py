"""Watch a server's memory from its start to its end."""

import math
import threading
from collections.abc import Sequence

from glmlaunch.core.measurement import DeviceMemory, Memory
from glmlaunch.core.setup import Gpu
from glmlaunch.engine.build import Build
from glmlaunch.engine.llamacpp.devices import free_vram
from glmlaunch.engine.llamacpp.log import device_buffers
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine, processes

INTERVAL_S = 0.1


class _DeviceWatch:
    def __init__(self, gpu: Gpu, before: host_gpu.Reading | None) -> None:
        self.gpu = gpu
        self.before = before
        self.peak = 0
        self.others_before = self.others_peak = _total(before.processes) if before else 0
        self.neighbours = {pid: processes.describe(pid) for pid in host_gpu.computing_pids(gpu)}
        self.newcomers: dict[int, str] = {}

    def sample(self, own: set[int]) -> None:
        if reading := host_gpu.read(self.gpu):
            used = _total({pid: mib for pid, mib in reading.processes.items() if pid in own})
            self.peak = max(self.peak, used)
            # Only while NVML shows the server: in a container it knows the server under another PID.
            if used:
                self.others_peak = max(self.others_peak, _total(reading.processes) - used)
                for pid in reading.processes.keys() - own - (self.before.processes.keys() if self.before else set()):
                    self.newcomers.setdefault(pid, processes.describe(pid))

    def result(self, logged: dict[str, float]) -> DeviceMemory:
        free = self.before.free_mib - (self.others_peak - self.others_before) if self.before else None
        if self.peak:
            return DeviceMemory(name=self.gpu.device, vram_mib=self.peak, source="nvml", free_mib=free)
        size = logged.get(self.gpu.device, 0)
        return DeviceMemory(name=self.gpu.device, vram_mib=math.ceil(size), source="log", free_mib=free)


class MemoryMonitor:
    """A sampler of a server's VRAM and RAM. Make it before the server starts, so that it knows what was free."""

    def __init__(self, build: Build, gpus: Sequence[Gpu]) -> None:
        self._devices = [_DeviceWatch(*pair) for pair in zip(gpus, free_vram(build, gpus), strict=True)]
        self._ram_free = machine.free_ram_mib()
        self._ram_peak = 0
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, pid: int, *, wrapped: bool) -> None:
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
                own = processes.family(pid)
            for device in self._devices:
                device.sample(own)
            resident = sum(machine.proc_mib(f"/proc/{one}/status", "VmHWM") or 0 for one in own)
            self._ram_peak, ticks = max(self._ram_peak, resident), ticks + 1
            if last:
                return

    def memory(self, log: str) -> Memory:
        logged = device_buffers(log)
        devices = tuple(device.result(logged) for device in self._devices)
        return Memory(devices=devices, ram_mib=self._ram_peak or None, ram_free_mib=self._ram_free)

    def warnings(self) -> list[str]:
        return [
            f"Something else was using {device.gpu.device}, which can lower the speed: {', '.join(others.values())}."
            for device in self._devices
            if (others := device.neighbours | device.newcomers)
        ]


def _total(by_pid: dict[int, int | None]) -> int:
    return sum(mib or 0 for mib in by_pid.values())
