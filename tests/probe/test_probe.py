"""What a probe measures."""

import time
from dataclasses import replace

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import Sample
from glmlaunch.core.target import Target
from glmlaunch.demo.model import TINY, write_tiny
from glmlaunch.probe.monitor import MemoryMonitor
from glmlaunch.probe.run import Options, probe
from glmlaunch.probe.schedule import depths_for
from tests.support.box import QUICK
from tests.support.models import write_dense, write_projector

ROW_KEYS = """rung name status selected vram_mib ram_mib decode_tps prefill_tps acceptance devices coverage
    measurement""".split()


def stored(box, row):
    return box.launcher().records.read(Rung.parse(row["rung"]), row["measurement"])


def test_an_open_rung_is_measured_plain_and_with_mtp(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    result = box.run("probe", "2304/2/q8_0", "--json", *QUICK)
    plain, mtp = result.json
    assert (plain["rung"], mtp["rung"]) == ("2304/2/q8_0+none", "2304/2/q8_0+mtp")
    assert set(ROW_KEYS) <= set(plain) and plain["acceptance"] is None and 0.3 < mtp["acceptance"] <= 1
    assert plain["quick"] and plain["coverage"]["prompt_tokens"] == 2048 and plain["depths"] == {}
    assert plain["ram_mib"] > 10 and plain["load_s"] > 0 and plain["prefill_tps"] > 0
    assert "ETA" in result.err and "\x1b" not in result.err
    assert len(box.records("*/*/*.log")) == 2 and not box.servers()


def test_a_full_probe_keeps_its_samples_and_reaches_the_depths(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    (row,) = box.run("probe", "8192/0/f16+none", "--json").json
    runs = [sample for sample in stored(box, row).samples if sample.workload in ("code", "prose", "copy")]
    assert [(run.workload, run.tokens) for run in runs] == [("code", 256), ("prose", 256), ("copy", 256)] * 2
    speeds = sorted(255 * 1000 / run.decode_ms for run in runs)
    assert row["decode_tps"] == pytest.approx((speeds[2] + speeds[3]) / 2)
    assert list(row["depths"]) == ["4096", "7373"] and row["coverage"]["prompt_tokens"] == 7373 and not row["quick"]
    assert row["session_depth"] == 7373 and row["session_s"] > 0


@pytest.mark.parametrize(
    ("window", "depths"),
    [(2048, [1844]), (4400, [4096]), (32768, [4096, 29492]), (202752, [4096, 32768, 131072, 182477])],
)
def test_depths_go_as_far_as_the_window(window, depths):
    assert depths_for(window, 192) == depths


def test_one_token_has_no_decode_speed():
    assert Sample(workload="code", depth=1, prompt_tokens=1, prompt_ms=1, tokens=1, decode_ms=0.001).decode_tps is None


def test_slots_are_filled_together(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen, args="--parallel = 3")
    (row,) = box.probe("1536/0/f16+none")
    assert row["coverage"]["slots"] == 3
    assert [sample.depth for sample in stored(box, row).samples if sample.workload == "slots"] == [461] * 3


def test_a_projector_gets_an_image_and_binds(box, any_server, tiny_qwen):
    write_projector(projector := box.path / "mmproj.gguf")
    box.profile(any_server, tiny_qwen, args=f'--mmproj = "{projector}"')
    (row,) = box.probe("1024/0/f16+none")
    assert row["status"] == "ok" and row["coverage"]["image"]
    write_projector(projector, seed=2)
    assert f"projector {projector}" in box.run("serve", row["rung"], code=3).err


def test_a_dense_model_under_a_wrapper(box, any_server):
    write_dense(model := box.path / "dense.gguf")
    box.profile(any_server, model, top='wrapper = ["nice", "-n", "1"]')
    assert [(row["rung"], row["status"]) for row in box.probe("512/0/f16")] == [("512/0/f16+none", "ok")]
    with box.serving("512/0/f16") as (_, client):
        assert len(client.complete("a", 4).tokens) == 4


def test_a_smaller_window_than_the_rung_fails(box, any_server):
    write_tiny(model := box.path / "short.gguf", "glm4moe", geometry=replace(TINY, ctx=512))
    box.profile(any_server, model)
    (row,) = box.probe("1024/0/f16+none", code=4)
    assert (row["status"], row["failure"]["cause"]) == ("failed", "window")
    assert "trained on 512" in box.run("serve", "1024/0/f16+none", code=2).err


def test_mtp_without_one_draft_fails(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--spec-draft-p-min = 1.1")
    assert box.probe("512/0/f16+mtp", code=4)[0]["failure"]["cause"] == "no-draft"


def test_a_failed_allocation_is_recorded_with_its_size(box, any_server, tiny_glm):
    """The wrapper leaves the server too little address space for 4 layers x 2 x 64 x 4 bytes x 2^23 tokens."""
    box.profile(any_server, tiny_glm, top='wrapper = ["prlimit", "--as=6000000000"]')
    passed, failed = box.probe("512/0/f16+none", "8192k/0/f32+none", "--anyway", code=4)
    assert passed["status"] == "ok" and failed["vram_mib"] is None
    assert (failed["failure"]["cause"], failed["failure"]["asked_mib"]) == ("kv-cache", 16384)
    assert "failed to allocate" in box.records("*/*f32*/*.log")[0].read_text()
    assert "16,384 MiB" in box.run("serve", "8192k/0/f32", code=2).err


def test_a_load_that_takes_too_long_is_a_timeout(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top="""wrapper = ["sh", "-c", 'sleep 1; exec "$@"', "sh"]""")
    assert box.probe("512/0/f16+none", "--timeout", "0.2", code=4)[0]["failure"]["cause"] == "timeout"
    assert not box.servers()


def test_a_value_that_the_server_rejects_is_no_measurement(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='-ot = "nonsense"')
    assert "rejects its command" in box.run("probe", "512/0/f16+none", code=2).err
    assert not box.records()


@pytest.mark.slow
def test_other_vendors_gpus_go_by_the_log(box, old_server, tiny_glm, vulkan):
    args = "-ngl = 99\n-b = 8\n-ub = 8\n--no-warmup = true"
    box.profile(old_server, tiny_glm, args=args, tables=vulkan(2))
    (row,) = box.probe("32/2/f16+none", "--tokens", "4")
    assert [(device["name"], device["source"]) for device in row["devices"]] == [("Vulkan0", "log"), ("Vulkan1", "log")]
    assert row["vram_mib"] == sum(device["vram_mib"] for device in row["devices"]) >= 2
    assert "Vulkan0,Vulkan1" in box.run("serve", row["rung"], "--dry-run", "--json").json["argv"]
    box.profile(old_server, tiny_glm, args=args, tables=vulkan(1))
    assert "GPU 1" in box.run("serve", row["rung"], code=2).err


def test_the_load_is_timed_from_the_start_of_the_process(box, new_server, tiny_glm, monkeypatch):
    box.profile(new_server, tiny_glm, top="""wrapper = ["sh", "-c", 'sleep 0.5; exec "$@"', "sh"]""")
    start = MemoryMonitor.start
    # NVML can take a second to start, while the server is already loading.
    monkeypatch.setattr(MemoryMonitor, "start", lambda *words, **named: (time.sleep(1), start(*words, **named)))
    record = probe(box.launcher(), Target(Rung.parse("512/0/f16+none")), Options(quick=True, tokens=8))
    assert record.load_s >= 0.5
