"""NVIDIA cards, through NVML. Every function answers with nothing where NVML does not."""

import contextlib
from types import ModuleType
from typing import Any

from glmlaunch.host import memory
from glmlaunch.host.gpu.reading import Card, Reading

MIB = 1024 * 1024
_started: ModuleType | None = None


def _library() -> Any:
    """pynvml once it has started. A failure is not remembered, because the driver can be late at boot."""
    global _started
    if _started is None:
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            _started = pynvml
    return _started


def cards() -> list[Card]:
    """In PCI order."""
    found = []
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                with contextlib.suppress(nvml.NVMLError):
                    found.append(_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
    return found


def _card(nvml: Any, handle: Any) -> Card:
    pci = ""
    with contextlib.suppress(nvml.NVMLError):
        pci = nvml.nvmlDeviceGetPciInfo(handle).busId
    name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
    own = _own_memory(nvml, handle)
    return Card(name, uuid, pci, own and own.total // MIB, integrated=own is None)


def _own_memory(nvml: Any, handle: Any) -> Any:
    """None for a GPU that shares the machine's RAM, as a DGX Spark's does."""
    try:
        return nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        return None


def driver_version() -> str | None:
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            return str(nvml.nvmlSystemGetDriverVersion())
    return None


def read(uuid: str) -> Reading | None:
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            processes: dict[int, int | None] = {}
            # A Vulkan server is a graphics client.
            for listing in (nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetComputeRunningProcesses):
                with contextlib.suppress(nvml.NVMLError):
                    processes |= {p.pid: p.usedGpuMemory and p.usedGpuMemory // MIB for p in listing(handle)}
            if own := _own_memory(nvml, handle):
                return Reading(own.free // MIB, processes)
            return Reading(memory.machine_room().resident_mib, processes, {p: m or 0 for p, m in processes.items()})
    return None


def computing_pids(uuid: str) -> set[int]:
    """The processes with a compute context on a card, which leaves out a desktop."""
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            return {p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByUUID(uuid))}
    return set()


def busy_percent(uuid: str) -> int:
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            return int(nvml.nvmlDeviceGetUtilizationRates(nvml.nvmlDeviceGetHandleByUUID(uuid)).gpu)
    return 0


def throttling(uuid: str) -> list[str]:
    if nvml := _library():
        reasons = {
            "its power limit": nvml.nvmlClocksEventReasonSwPowerCap,
            "heat": nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown,
            "its power supply": nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
        }
        # Older drivers have only the second function, and the binding is going to drop it.
        for function in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
            with contextlib.suppress(nvml.NVMLError, AttributeError):
                found = getattr(nvml, function)(nvml.nvmlDeviceGetHandleByUUID(uuid))
                return [reason for reason, bits in reasons.items() if found & bits]
    return []
