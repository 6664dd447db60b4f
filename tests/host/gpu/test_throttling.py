"""Why a card is slow, through the real binding with the driver's answers replaced."""

import pynvml
import pytest

from glmlaunch.host.gpu import nvml


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    monkeypatch.setattr(nvml, "_started", pynvml)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)


def test_a_binding_without_the_deprecated_names(monkeypatch):
    for name in [name for name in vars(pynvml) if "ThrottleReason" in name]:
        monkeypatch.delattr(pynvml, name)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: 0x44)
    assert nvml.throttling("GPU-0") == ["its power limit", "heat"]


def test_a_driver_without_the_new_function(monkeypatch):
    def absent(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", absent)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda handle: 0x80, raising=False)
    assert nvml.throttling("GPU-0") == ["its power supply"]
