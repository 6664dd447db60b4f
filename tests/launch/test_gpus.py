"""Which GPUs a launch gets, on a real server with emulated ones."""

from pathlib import Path

import pytest

from glmlaunch.core.measurement import Measurement
from glmlaunch.core.rung import Rung
from glmlaunch.engine.buffers import on_gpus
from glmlaunch.engine.log import device_buffers
from glmlaunch.errors import NotNow
from glmlaunch.host import memory
from glmlaunch.launch.admission import admit
from tests.support.models import write_dense, write_projector

RUNG = "512/0/f16+none"
CARD_AND_INTEGRATED = "I:Integrated:512,G:Card:256"


@pytest.fixture
def on(box, new_server, tiny_glm, emulated):
    """`on(gpus)` writes the profile."""

    def write(gpus, args=""):
        box.profile(new_server, tiny_glm, args=f"-ngl = 99\n{args}", tables=emulated(gpus))

    return write


def devices(box):
    argv = box.run("serve", RUNG, "--dry-run", "--json").json["argv"]
    return argv[argv.index("--device") + 1]


def rewrite_record(box, **setup):
    """The only record, as if it had been taken with these parts of the setup."""
    records, rung = box.launcher().records, Rung.parse(RUNG)
    record = records.read(rung, records.ids(rung)[0])
    box.records()[0].unlink()
    changes = {name: change(getattr(record.setup, name)) for name, change in setup.items()}
    records.add(record.model_copy(update={"setup": record.setup.model_copy(update=changes)}), "")


@pytest.mark.parametrize(("gpus", "chosen"), [(CARD_AND_INTEGRATED, "Emu1"), ("I:Integrated:512", "Emu0")])
def test_an_integrated_gpu_is_used_only_without_a_card(box, on, gpus, chosen):
    on(gpus)
    box.probe(RUNG)
    assert devices(box) == chosen


@pytest.mark.slow
def test_a_first_release_rung_on_a_card_and_an_integrated_gpu_is_told_both_ways_on(box, on):
    on(CARD_AND_INTEGRATED, '--device = "Emu0,Emu1"')
    box.probe(RUNG)
    rewrite_record(
        box,
        flags=lambda flags: tuple(words for words in flags if words[0] != "--device"),
        gpus=lambda gpus: tuple(gpu.model_copy(update={"integrated": False}) for gpu in gpus),
    )
    on(CARD_AND_INTEGRATED)
    refusal = box.run("serve", RUNG, "--dry-run", code=2).err
    assert '--device = "Emu0,Emu1"' in refusal and f"on Emu1 alone: glmlaunch probe p {RUNG}" in refusal
    on(CARD_AND_INTEGRATED, '--device = "Emu0,Emu1"')
    assert devices(box) == "Emu0,Emu1"

    on(CARD_AND_INTEGRATED)

    box.probe(RUNG)
    assert devices(box) == "Emu1"


@pytest.mark.parametrize(("then_mib", "code"), [(255, 0), (128, 2)], ids=["by 1 MiB", "by half"])
def test_a_total_that_has_changed(box, on, then_mib, code):
    on("G:Card:256")
    box.probe(RUNG)
    rewrite_record(box, gpus=lambda gpus: (gpus[0].model_copy(update={"total_mib": then_mib}),))
    box.run("serve", RUNG, "--dry-run", code=code)


@pytest.mark.slow
def test_a_measured_gpu_that_is_gone_exits_75_though_the_list_is_cached(box, old_server, tiny_glm, vulkan, tmp_path):
    (driver := tmp_path / "driver.json").symlink_to(next(Path("/usr/share/vulkan/icd.d").glob("lvp*")))
    args = '-b = 8\n-ngl = 1\n-fa = "off"\n--no-op-offload = true'
    box.profile(old_server, tiny_glm, args=args, tables=f'{vulkan()}VK_ICD_FILENAMES = "{driver}"')
    box.probe("32/0/f16+none", "--tokens", 4)
    box.run("serve", "--dry-run")
    driver.unlink()
    assert "is gone" in box.run("serve", code=75).err


def test_a_gpu_of_a_reported_pass_is_waited_for_but_does_not_stop_a_probe(box, on, new_server, tiny_glm):
    on("G:Card:256")
    box.probe(RUNG)
    (path,) = box.records()
    path.write_text(Measurement.from_toml(path.read_bytes(), path).model_copy(update={"reported": True}).to_toml())
    box.profile(new_server, tiny_glm, top="trust_reported = true")
    assert "is gone" in box.run("serve", RUNG, code=75).err
    assert box.probe(RUNG)[0]["status"] == "ok"


def test_tensors_split_across_cards_count_on_each(box, new_server, emulated):
    write_dense(model := box.path / "dense.gguf")
    box.profile(new_server, model, args='-ngl = 99\n-sm = "tensor"', tables=emulated("G:Card:256,G:Card:256"))
    (row,) = box.probe(RUNG)
    assert all(device["vram_mib"] > 0 for device in row["devices"])


def test_a_card_that_is_not_used_needs_nothing(box, on):
    on("G:Card:256,G:Small:1", '-sm = "none"')
    (row,) = box.probe(RUNG, "--anyway")
    assert row["devices"][1]["vram_mib"] == 0
    assert box.run("verify", RUNG, "--json").json["checks"]["memory"]["status"] == "pass"


def test_the_expert_cache_counts_as_vram(box, on):
    on("G:Card:256")
    rung = "512/all/f16+none"
    (without,), (cached,) = box.probe(rung), box.probe(rung, "--", "--moe-cache-mib", 4)
    assert cached["vram_mib"] >= without["vram_mib"] + 2


def test_a_projector_counts_as_vram(box, new_server, tiny_qwen, emulated):
    box.profile(new_server, tiny_qwen, args="-ngl = 99", tables=emulated("G:Card:256"))
    write_projector(projector := box.path / "projector.gguf")
    box.probe(RUNG, "--", "--mmproj", projector)
    log = box.records("*/*/*.log")[0].read_text()
    gpus = box.launcher().records.history(Rung.parse(RUNG)).records[0].setup.gpus
    beside_buffers = on_gpus(log, gpus)[0] - device_buffers(log)["Emu0"]
    assert beside_buffers == pytest.approx(projector.stat().st_size / 2**20, abs=0.02)


def test_unified_memory_is_one_budget(box, on, monkeypatch):
    on("I:Integrated:512")
    box.probe(RUNG)
    records, rung = box.launcher().records, Rung.parse(RUNG)
    record = records.read(rung, records.ids(rung)[0])
    # As a driver would report it: the emulated GPU's memory is the server's own.
    device = record.memory.devices[0].model_copy(update={"in_ram_mib": 400})
    taken = record.memory.model_copy(update={"devices": (device,), "ram_held_mib": 300})
    records.add(record.model_copy(update={"memory": taken}), "")

    monkeypatch.setattr(memory, "machine_room", lambda leaving=(): memory.RamRoom(700, 700))
    admit(box.launcher(), RUNG)
    monkeypatch.setattr(memory, "machine_room", lambda leaving=(): memory.RamRoom(699, 699))
    with pytest.raises(NotNow, match="needs 700 MiB of RAM, for its GPU and CPU together"):
        admit(box.launcher(), RUNG)
