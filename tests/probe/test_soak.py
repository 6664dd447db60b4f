import pytest

from glmlaunch.core.measurement import SoakPoint
from glmlaunch.demo.model import Geometry, write_tiny
from glmlaunch.engine.buffers import prompt_cache_mib
from glmlaunch.probe.soak import Reading, growth
from tests.support import faulty
from tests.support.box import QUICK

RUNG = "1024/0/f16+none"


def readings(ram=lambda n: 500, vram=lambda n: None, cached=lambda n: 0, rounds=40):
    points = (SoakPoint(elapsed_s=n, requests=5 * n, vram_mib=vram(n), ram_mib=ram(n)) for n in range(rounds))
    return [Reading(point, cached(n)) for n, point in enumerate(points)]


LEVEL = {
    "flat": readings(),
    "fills-then-stays": readings(vram=lambda n: 9000 + 20 * min(n, 22)),
    "one-late-step": readings(vram=lambda n: 9000 + 500 * (n >= 30)),
    "slows-down": readings(ram=lambda n: round(900 - 400 * 0.9**n)),
    "saw-tooth": readings(ram=lambda n: 500 + 40 * (n % 7)),
    "overhead-of-a-filling-cache": readings(ram=lambda n: 500 + 4 * n, cached=lambda n: 200 * n),
    "too-few-rounds": readings(ram=lambda n: 100 * n, rounds=7),
}


@pytest.mark.parametrize("name", LEVEL)
def test_memory_that_levels_off_passes(name):
    assert growth(LEVEL[name]) is None


def test_steady_growth_is_named_with_its_size():
    assert "VRAM grew by 40 MiB over 100 requests" in growth(readings(vram=lambda n: 9000 + 2 * n))
    assert "RAM" in growth(readings(ram=lambda n: 500 + 60 * n, cached=lambda n: 200 * n))


# b9222 aborts when a hybrid model gets the prompt of a cancelled stream again.
@pytest.mark.slow
@pytest.mark.parametrize(("server", "architecture"), [("old_server", "glm4moe"), ("new_server", "qwen35moe")])
def test_a_filling_prompt_cache_is_no_leak(box, request, server, architecture):
    write_tiny(box.path / "wide.gguf", architecture, geometry=Geometry(heads=8, kv_heads=8, head=128))
    box.profile(request.getfixturevalue(server), box.path / "wide.gguf", args="--parallel = 2\n--cache-ram = 4000")
    (row,) = box.probe("512/0/f32+none", "--soak", "15s")
    ram = [point["ram_mib"] for point in row["soak"]["points"]]
    assert row["coverage"]["soak_s"] == 15
    assert abs(ram[-1] - ram[0]) < prompt_cache_mib(box.records("*/*/*.log")[0].read_text()) / 3
    # A hybrid model has checkpoints too.
    checkpoints_mib = row["soak"]["ram_full_mib"] - max(ram) - 4000
    assert checkpoints_mib > 0 if architecture == "qwen35moe" else checkpoints_mib == 0


@pytest.mark.slow
def test_a_leak_fails_the_soak(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, "leak")
    result = box.run("probe", RUNG, *QUICK, "--soak", "15", code=4)
    assert "did not level off" in result.out
    assert box.run("show", RUNG, "--json").json["failure"]["cause"] == "growth"


@pytest.mark.slow
def test_a_crash_after_many_prompts_fails_only_a_soak_and_outweighs_a_probe(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, "dies_after_40_prompts")
    box.run("probe", RUNG, "--tokens", "8")
    assert box.probe(RUNG, "--soak", "5m", code=4)[0]["failure"]["cause"] == "out-of-memory"
    said = box.run("probe", RUNG, "--quick", "--tokens", "8").out
    assert "stays refused" in said
    assert "--soak" in said
    assert "--soak" in box.run("serve", RUNG, code=2).err


@pytest.mark.parametrize("typed", ["0", "soon", "9999h"])
def test_a_bad_length_is_refused(measured, typed):
    assert typed in measured.run("probe", RUNG, "--soak", typed, code=2).err


@pytest.mark.slow
def test_a_request_that_is_dropped_when_a_queued_client_hangs_up_is_named(box, ik_server, medium_glm):
    """With two slots, so the second client has to be made to wait."""
    args = "--parallel = 2\n--batch-size = 64\n--flash-attn = 'off'"
    box.profile(ik_server, medium_glm, top="check_output = false", args=args)
    (row,) = box.probe("4096/0/f16+none", "--soak", "10s", "--timeout", "90", code=4)
    assert "hung up while it waited in the queue" in row["failure"]["message"]
    assert row["coverage"]["soak_s"]
