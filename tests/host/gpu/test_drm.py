"""AMD and Intel GPUs, on /proc and /sys trees written from the kernel's documentation. No such card was at hand."""

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.engine.devices import Listed, local_gpus, match_by_maker
from glmlaunch.errors import NotNow
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import memory
from glmlaunch.host.gpu import Card, drm
from glmlaunch.launch.admission import admit
from glmlaunch.probe.monitor import MemoryMonitor
from glmlaunch.probe.run import Options, probe

MIB = 2**20
PCI, RUNG = "0000:03:00.0", "512/0/f16+none"


class Kernel:
    def __init__(self, root):
        self.root = root
        (root / "proc").mkdir()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{text}\n")

    def link(self, name, to):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).unlink(missing_ok=True)
        (self.root / name).symlink_to(to)

    def gpu(self, driver="amdgpu", pci=PCI, *, is_apu=False, **mib):
        """`mib` are amdgpu's files, as in vram_total=64."""
        folder = f"sys/devices/pci0000:00/{pci}"
        self.link(f"{folder}/driver", self.root / "sys/bus/pci/drivers" / driver)
        self.link(f"sys/class/drm/card{pci[5:7]}/device", self.root / folder)
        for name, size in mib.items():
            self.write(f"{folder}/mem_info_{name}", size * MIB)
        if driver == "amdgpu" and not is_apu:
            self.write(f"{folder}/mem_busy_percent", 0)

    def client(self, pid, lines, *, fd=5, number=1, pci=PCI):
        self.link(f"proc/{pid}/fd/{fd}", "/dev/dri/renderD128")
        self.write(f"proc/{pid}/fdinfo/{fd}", f"pos:\t0\ndrm-client-id:\t{number}\ndrm-pdev:\t{pci}\n{lines}")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    (root := tmp_path / "kernel").mkdir()
    monkeypatch.setattr(drm, "SYS", root / "sys")
    monkeypatch.setattr(drm, "PROC", root / "proc")
    return Kernel(root)


FDINFO = {
    "amdgpu": ("amdgpu", "drm-total-vram:\t9000 MiB\ndrm-resident-vram:\t8000 MiB\ndrm-resident-gtt:\t2048 KiB"),
    "amdgpu, an older kernel": ("amdgpu", "drm-memory-vram:\t8192000 KiB\ndrm-memory-gtt: \t2048 KiB"),
    "amdgpu, both names": (
        "amdgpu",
        "drm-resident-vram:\t8000 MiB\ndrm-resident-gtt:\t2 MiB\n"
        "drm-memory-vram:\t8192000 KiB\ndrm-memory-gtt: \t2048 KiB",
    ),
    "i915": (
        "i915",
        "drm-resident-local0:\t8000 MiB\ndrm-resident-system0:\t2 MiB\ndrm-resident-stolen-local0:\t9 MiB",
    ),
    "xe, in bytes": ("xe", f"drm-resident-vram0:\t{8000 * MIB}\ndrm-resident-system:\t1 MiB\ndrm-resident-gtt:\t1 MiB"),
}


@pytest.mark.parametrize(("driver", "lines"), FDINFO.values(), ids=FDINFO)
def test_each_drivers_figures_for_a_process(kernel, driver, lines):
    kernel.gpu(driver)
    kernel.client(7, lines)
    reading = drm.read(PCI, 24000, integrated=False)
    assert reading.processes == {7: 8000}
    assert reading.in_ram == {7: 2}
    assert reading.free_mib == 16000


def test_a_client_counts_once_and_only_on_its_own_card(kernel):
    kernel.gpu(vram_total=24000, vram_used=5000)
    for fd, number, pci in ((5, 1, PCI), (6, 1, PCI), (7, 2, PCI), (8, 3, "0000:04:00.0")):
        kernel.client(7, "drm-resident-vram:\t1000 MiB", fd=fd, number=number, pci=pci)
    reading = drm.read(PCI, 24000, integrated=False)
    assert reading.processes == {7: 2000}
    assert reading.free_mib == 19000
    assert host_gpu.held_mib(7) == 2000


def test_rocms_figure_counts_where_it_is_larger(kernel):
    kernel.gpu(vram_total=24000, vram_used=9000)
    kernel.client(7, "drm-resident-vram:\t12 MiB")
    kernel.write("sys/class/kfd/kfd/topology/nodes/1/properties", "simd_count 192\nlocation_id 768\ndomain 0")
    kernel.write("sys/class/kfd/kfd/topology/nodes/1/gpu_id", 4242)
    kernel.write("sys/class/kfd/kfd/proc/7/vram_4242", 8000 * MIB)
    assert drm.read(PCI, 24000, integrated=False).processes == {7: 8000}


def test_an_apu_has_its_carve_out_and_what_ram_is_left(kernel, monkeypatch):
    monkeypatch.setattr(memory, "machine_room", lambda: memory.RamRoom(20000, 20000))
    kernel.gpu(is_apu=True, vram_total=512, vram_used=112, gtt_total=128000, gtt_used=60000)
    kernel.client(7, "drm-resident-vram:\t100 MiB\ndrm-resident-gtt:\t60000 MiB")
    assert drm.cards() == [Card("AMD", "", PCI, 512, integrated=True)]
    reading = drm.read(PCI, 128512, integrated=True)
    assert reading.processes == {7: 60100}
    assert reading.free_mib == 20400


def test_a_builds_devices_are_matched_to_the_kernels_cards():
    cards = [Card("AMD", "", "a", 24560), Card("AMD", "", "b", 24560), Card("AMD", "", "c", 512, integrated=True)]
    names = [("AMD Radeon Graphics", 32000), ("Radeon RX 7900", 24560), ("Radeon RX 7900", 24560), ("llvmpipe", 900)]
    listed = [Listed(f"Vulkan{index}", name, total, 0) for index, (name, total) in enumerate(names)]
    assert [card and card.pci for _, card in match_by_maker(listed, cards)] == ["c", "a", "b", None]
    # Which of two like cards a lone one is can't be told.
    assert match_by_maker(listed[1:2], cards)[0][1] is None


@pytest.fixture
def probed(box, kernel, new_server, tiny_glm, emulated):
    """`probed(lines)` probes a real server on an emulated Radeon, for which the kernel's files show those lines."""

    def run(lines):
        kernel.gpu(vram_total=256, vram_used=6)
        kernel.client("server", lines)
        wrapper = f"""wrapper = ["sh", "-c", 'ln -s server {kernel.root}/proc/$$; exec "$@"', "sh"]"""
        box.profile(new_server, tiny_glm, top=wrapper, args="-ngl = 99", tables=emulated("G:AMD Radeon:256"))
        return probe(box.launcher(), Target(Rung.parse(RUNG)), Options(quick=True, tokens=8))

    return run


def test_a_radeon_gets_its_peak_and_the_free_memory_check(box, kernel, probed):
    record = probed("drm-resident-vram:\t100 MiB\namd-evicted-vram:\t12 KiB")
    (device,) = record.memory.devices
    assert (device.source, device.vram_mib, device.free_mib) == ("drm", 100, 250)
    assert admit(box.launcher(), RUNG).measurement.id == record.id

    kernel.gpu(vram_used=200)
    with pytest.raises(NotNow, match=r"needs 100 MiB on Emu0, and 56 MiB are free: PID \d+ holds 100 MiB"):
        admit(box.launcher(), RUNG)


def test_a_rung_that_spills_into_ram_has_failed(probed):
    failure = probed("drm-resident-vram:\t100 MiB\ndrm-resident-gtt:\t30 MiB\namd-evicted-vram:\t30720 KiB").failure
    assert failure.cause == "out-of-memory"
    assert "30 MiB did not fit on Emu0" in failure.message


@pytest.mark.parametrize(("on_card", "in_ram", "spilled"), [(1000, 30, False), (700, 330, True)])
def test_a_spill_shows_also_where_the_driver_counts_none(
    box, kernel, new_server, tiny_glm, emulated, on_card, in_ram, spilled
):
    kernel.gpu("xe")
    kernel.client(7, f"drm-resident-vram0:\t{on_card} MiB\ndrm-resident-system:\t{in_ram} MiB")
    box.profile(new_server, tiny_glm, tables=emulated("G:Intel Arc:2048"))
    build = box.launcher().build
    monitor = MemoryMonitor(build, local_gpus(build))
    monitor.start(7, wrapped=False)
    monitor.stop()
    assert bool(monitor.spill("load_tensors: Emu0 model buffer size = 1000.00 MiB")) == spilled
