"""The NVIDIA paths, on a real build whose device list and NVML readings are recorded ones."""

from datetime import UTC, datetime

import pytest

from glmlaunch.core.measurement import DeviceMemory, Measurement, Memory
from glmlaunch.core.target import parse_target
from glmlaunch.engine import devices
from glmlaunch.engine.log import device_buffers, explain_exit
from glmlaunch.errors import NotNow
from glmlaunch.host import memory
from glmlaunch.host.gpu import nvml
from glmlaunch.launch.admission import admit
from glmlaunch.probe.monitor import MemoryMonitor
from glmlaunch.probe.run import Options, probe
from tests.support.box import until
from tests.support.recorded import RECORDED, SERVER_PID, RecordedNvml

RUNG, PEAK_MIB = "32768/92/q5_1+mtp", 17308


@pytest.fixture
def driver(monkeypatch):
    driver = RecordedNvml()
    driver.listed = RECORDED["listed"]
    monkeypatch.setattr(nvml, "_started", driver)
    monkeypatch.setattr(devices, "list_devices", lambda *_, **__: devices.parse_devices(driver.listed))
    return driver


@pytest.fixture
def on_gpu(box, driver, new_server, twin):
    box.profile(new_server, twin)
    launcher = box.launcher()
    setup = launcher.prepare(parse_target(launcher.profile, RUNG)).setup
    peaks = Memory(devices=(DeviceMemory(name="CUDA0", vram_mib=PEAK_MIB),))
    passed = Measurement(kind="probe", rung=RUNG, outcome="pass", time=datetime.now(UTC), setup=setup, memory=peaks)
    launcher.records.add(passed, "")
    return box


def test_the_launch_names_its_device_and_binds_nvmls_card(on_gpu):
    launch = admit(on_gpu.launcher(), RUNG)
    (gpu,) = launch.measurement.setup.gpus
    assert launch.command.value("--device") == "CUDA0" and launch.warnings == ()
    assert (gpu.name, gpu.total_mib, gpu.pci) == ("NVIDIA H100 80GB HBM3", 81559, "00000000:00:06.0")


def test_taken_vram_stops_serve_and_probe_and_names_its_holder(on_gpu, driver):
    driver.reading, launcher = RECORDED["serving"], on_gpu.launcher()
    said = rf"needs 17,308 MiB on CUDA0, and 15,024 MiB are free: .*PID {SERVER_PID}\b.* holds 17,070 MiB"
    with pytest.raises(NotNow, match=said):
        admit(launcher, RUNG)
    with pytest.raises(NotNow, match=said):
        probe(launcher, parse_target(launcher.profile, RUNG), Options())
    assert len(on_gpu.records()) == 1
    assert admit(launcher, RUNG, leaving=[SERVER_PID]).warnings == ()


@pytest.mark.parametrize(("listed", "said"), [("", "finds no GPU"), (RECORDED["listed"], "NVML does not answer")])
def test_a_lost_gpu_is_waited_for(on_gpu, driver, listed, said):
    driver.reading, driver.listed = None, listed
    with pytest.raises(NotNow, match=said):
        admit(on_gpu.launcher(), RUNG)


def test_a_new_driver_only_warns(on_gpu, driver):
    driver.answers["nvmlSystemGetDriverVersion"] = lambda: "600.1"
    assert "driver: measured with 580.178.04, now 600.1" in admit(on_gpu.launcher(), RUNG).warnings[0]


def watched(box, driver, pid, readings):
    launcher = box.launcher()
    monitor = MemoryMonitor(launcher.build, devices.local_gpus(launcher.build))
    listing, seen = driver.answers["nvmlDeviceGetComputeRunningProcesses"], []
    driver.answers["nvmlDeviceGetComputeRunningProcesses"] = lambda card: seen.append(driver.reading) or listing(card)
    monitor.start(pid, wrapped=False)
    for driver.reading in readings:
        until(lambda: seen.count(driver.reading) > 1)
    monitor.stop()
    return monitor


def test_the_peak_is_the_servers_highest_reading(on_gpu, driver):
    serving = RECORDED["serving"]
    full_batch = serving | {"processes": serving["processes"] | {str(SERVER_PID): PEAK_MIB}}
    monitor = watched(on_gpu, driver, SERVER_PID, [full_batch, serving])
    assert monitor.memory("").devices == (DeviceMemory(name="CUDA0", vram_mib=PEAK_MIB, free_mib=32100),)


@pytest.mark.parametrize(("busy", "warned"), [(0, False), (90, True)])
def test_a_neighbour_is_warned_of_only_if_it_computes(on_gpu, driver, busy, warned):
    driver.reading = RECORDED["idle"] | {"busy": busy}
    warnings = watched(on_gpu, driver, SERVER_PID, [RECORDED["serving"]]).warnings()
    assert any("Something else was using CUDA0" in warning for warning in warnings) == warned


def test_where_nvml_knows_another_pid_the_rise_stands_in(on_gpu, driver):
    (device,) = watched(on_gpu, driver, SERVER_PID + 1, [RECORDED["serving"]]).memory(RECORDED["buffers_log"]).devices
    assert (device.source, device.vram_mib) == ("rise", RECORDED["idle"]["free_mib"] - RECORDED["serving"]["free_mib"])


def test_where_something_else_has_left_meanwhile_the_log_stands_in(on_gpu, driver):
    emptier = RECORDED["serving"] | {"free_mib": 30000}
    (device,) = watched(on_gpu, driver, SERVER_PID + 1, [emptier]).memory(RECORDED["buffers_log"]).devices
    assert (device.source, device.vram_mib) == ("log", 16456)


def test_a_gpu_without_memory_of_its_own_shares_the_ram(driver, monkeypatch):
    def unsupported(_):
        raise driver.NVMLError(driver.NVML_ERROR_NOT_SUPPORTED)

    driver.reading, driver.answers["nvmlDeviceGetMemoryInfo"] = RECORDED["serving"], unsupported
    monkeypatch.setattr(memory, "machine_room", lambda: memory.RamRoom(90000, 99000))
    (card,) = nvml.cards()
    assert card.integrated
    assert nvml.read(card.uuid).free_mib == 90000
    assert nvml.read(card.uuid).in_ram[SERVER_PID] == 17070


def test_a_compute_buffer_that_is_reserved_again_counts_once():
    model, kv, rotation, compute, draft = 10588.68, 4416, 7.19, 1015.39, 128 + 260.01 + 40.02
    assert device_buffers(RECORDED["buffers_log"]) == {"CUDA0": pytest.approx(model + kv + rotation + compute + draft)}


def test_a_failed_cuda_allocation_is_read_with_its_size():
    failure = explain_exit(RECORDED["failed_log"], 1, loaded=False)
    assert (failure.cause, failure.asked_mib, failure.on_host) == ("kv-cache", 25024, False)


def test_like_cards_are_matched_in_order():
    cards = [nvml.Card(name, f"GPU-{index}", "", 1) for index, name in enumerate(["slow", "fast", "fast"])]
    listed = [devices.Listed(f"CUDA{index}", name, 1, 1) for index, name in enumerate(["fast", "fast", "slow"])]
    assert [card.uuid for card in devices.match_by_name(listed, cards).values()] == ["GPU-1", "GPU-2", "GPU-0"]
