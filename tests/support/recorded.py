"""An H100 as benchmarks.gpu recorded it, for machines that have no GPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import pynvml

RECORDED = json.loads((Path(__file__).parents[1] / "data/gpu-runs.json").read_text())
BALLAST_PID, SERVER_PID = map(int, RECORDED["serving"]["processes"])
MIB = 2**20


class RecordedNvml:
    """Answers as pynvml did. Set `reading` to RECORDED["idle"] or ["serving"], or to None for a lost driver."""

    NVMLError = pynvml.NVMLError
    NVML_ERROR_NOT_SUPPORTED = pynvml.NVML_ERROR_NOT_SUPPORTED

    def __init__(self):
        self.card, self.reading = RECORDED["card"], RECORDED["idle"]
        self.answers = {
            "nvmlSystemGetDriverVersion": lambda: RECORDED["driver"],
            "nvmlDeviceGetCount": lambda: 1,
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetHandleByUUID": lambda uuid: [self.card["uuid"]].index(uuid),
            "nvmlDeviceGetName": lambda _: self.card["name"],
            "nvmlDeviceGetUUID": lambda _: self.card["uuid"],
            "nvmlDeviceGetPciInfo": lambda _: SimpleNamespace(busId=self.card["pci"]),
            "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(
                total=self.card["total_mib"] * MIB, free=self.reading["free_mib"] * MIB
            ),
            "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=self.reading.get("busy", 0)),
            "nvmlDeviceGetGraphicsRunningProcesses": lambda _: [],
            "nvmlDeviceGetComputeRunningProcesses": lambda _: [
                SimpleNamespace(pid=int(pid), usedGpuMemory=mib and mib * MIB)
                for pid, mib in self.reading["processes"].items()
            ],
        }

    def __getattr__(self, name):
        assert hasattr(pynvml, name)
        if self.reading is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return self.answers[name]
