"""`pin --update` and `probe --stale` set a new build against the old one."""

import shutil

import pytest

from glmlaunch.core.speed import Sample, Speed
from glmlaunch.demo.model import write_tiny
from glmlaunch.probe.slowdown import changes, is_comparable
from tests.service.choice.test_pin import rebuild
from tests.support import faulty
from tests.support.box import QUICK

RUNG, OTHER = "256/0/f16+none", "512/0/f16+none"


def load(decode_tps, prefill_tps=1000, tokens=256, more=()):
    runs = {"code": 1.0, "prose": 1.01 + decode_tps % 3 / 200, "copy": 0.99}
    timed = {"depth": 9, "prompt_tokens": 9, "prompt_ms": 1, "tokens": tokens}
    samples = [Sample(workload=kind, decode_ms=255_000 / decode_tps / by, **timed) for kind, by in runs.items()]
    prefill = {"depth": 2048, "prompt_tokens": 2048, "tokens": 1, "decode_ms": 0}
    return Speed.of([*samples, *more, Sample(workload="prefill", prompt_ms=2_048_000 / prefill_tps, **prefill)])


@pytest.mark.parametrize(
    ("old", "new", "certain"),
    [
        ([load(31)], [load(3.1)], ["decode"]),
        ([load(31)], [load(24)], []),
        ([load(31), load(30)], [load(24), load(23)], ["decode"]),
        ([load(31), load(23)], [load(24), load(20)], []),
        ([load(31), load(31)], [load(28), load(28)], []),
        ([load(31)], [load(31, 100)], []),
        ([load(31), load(31, 990)], [load(31, 700), load(31, 710)], ["prefill"]),
    ],
    ids=["tenfold", "one-load-each", "repeated", "overlapping", "under-15%", "one-prefill-each", "repeated-prefill"],
)
def test_a_loss_counts_once_noise_cannot_explain_it(old, new, certain):
    assert [change.phase for change in changes(old, new) if change.is_loss and change.is_certain] == certain


def test_a_loss_only_at_depth_counts():
    def deep(tps):
        timed = {"depth": 4096, "prompt_tokens": 1, "prompt_ms": 1, "tokens": 64}
        return load(31, more=[Sample(workload="depth", decode_ms=63_000 / tps + run, **timed) for run in range(3)])

    (loss,) = (change for change in changes([deep(20)], [deep(2)]) if change.is_loss)
    assert (loss.phase, loss.is_certain) == ("decode at depth", True)


def test_runs_of_another_length_are_not_compared():
    assert not is_comparable([load(31)], [load(3, tokens=8)])


@pytest.fixture
def pinned(box, build_copy, tiny_glm):
    """Pinned, and then rebuilt in place. `box.build` is the pinned copy."""
    box.profile(build_copy, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, "slow", "prompt", 1)
    box.probe(RUNG)
    box.run("use", RUNG)
    box.build = box.run("pin", "--json").json["build"]
    rebuild(build_copy)
    return box


def pinned_build(box):
    return box.launcher().pinned


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "factor", "reloads"), [("predicted", 10, False), ("prompt", 1.3, True)], ids=["tenfold", "a-quarter"]
)
def test_a_slower_build_needs_accept_slower(pinned, phase, factor, reloads):
    faulty.set_fault(pinned, "slow", phase, factor)
    refusal = pinned.run("pin", "--update", "--json", code=4)
    assert ("Loading both builds again" in refusal.err) == reloads
    assert refusal.json["error"]["kind"] == "slower"
    assert "--accept-slower" in refusal.json["error"]["hint"]
    assert pinned_build(pinned) == pinned.build
    # That build has passed its probe by now, which must not get it through.
    assert "slower" in pinned.run("pin", "--update", code=4).err
    assert "slower" in pinned.run("pin", "--update", "--accept-slower").err
    assert pinned_build(pinned) != pinned.build
    assert len(pinned.records()) == 2


@pytest.mark.slow
def test_a_loss_that_a_second_load_does_not_show_is_noise(pinned, build_copy):
    faulty.set_fault(pinned, "slow", "predicted", 1.3)
    pinned.probe(RUNG, "--binary", build_copy)
    faulty.set_fault(pinned, "slow", "predicted", 1)
    assert "Loading both builds again: " in pinned.run("pin", "--update").err
    assert pinned_build(pinned) != pinned.build


@pytest.mark.slow
@pytest.mark.parametrize("has_reference", [True, False], ids=["reference", "home-without-one"])
def test_a_wrong_build_is_never_pinned(pinned, has_reference):
    if not has_reference:
        shutil.rmtree(pinned.home / "references")
    write_tiny(pinned.path / "garbage.gguf", "glm4moe", seed=2)
    faulty.set_fault(pinned, "swap", pinned.path / "garbage.gguf")
    assert pinned.run("pin", "--update", "--accept-slower", "--json", code=4).json["error"]["kind"] == "output"
    assert pinned_build(pinned) == pinned.build


@pytest.mark.slow
def test_a_copy_that_another_profile_pinned_is_used(pinned, build_copy, tiny_glm):
    pinned.profile(build_copy, tiny_glm, name="q", top=faulty.wrapper(pinned))
    shutil.copytree(pinned.home / "measurements/p", pinned.home / "measurements/q")
    assert pinned.run("pin", "q", "--json").json["build"] == pinned.build


def test_a_clone_is_told_to_pin_again(pinned):
    shutil.rmtree(pinned.home / "builds")
    assert "Make it again: glmlaunch pin p" in pinned.run("serve", "--dry-run", code=75).err


@pytest.mark.slow
def test_stale_shows_old_and_new_and_warns(box, build_copy, tiny_glm):
    box.profile(build_copy, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, "slow", "predicted", 1)
    box.probe(RUNG, OTHER)
    box.run("use", OTHER)
    rebuild(build_copy)
    faulty.set_fault(box, "slow", "predicted", 10)
    result = box.run("probe", "--stale")
    assert result.out.count(" old ") == result.out.count(" new ") == 2
    assert f"{RUNG}: decode is 90% slower" in result.err
    assert f"Start it: glmlaunch serve p {OTHER}" in result.out
    rebuild(build_copy)
    faulty.set_fault(box, "slow", "predicted", 5)
    row = box.run("probe", "--stale", *QUICK, "--json").json[0]
    assert row["old"]["status"] == "stale"
    assert row["decode_ratio"]["value"] == pytest.approx(2, 0.05)


@pytest.mark.slow
def test_a_pass_from_before_the_reference_was_renewed_is_checked_again(pinned):
    pinned.probe(RUNG, "--binary", pinned.launcher().profile.binary)
    pinned.probe(RUNG, "--renew-reference")
    write_tiny(pinned.path / "garbage.gguf", "glm4moe", seed=2)
    faulty.set_fault(pinned, "swap", pinned.path / "garbage.gguf")
    assert pinned.run("pin", "--update", "--accept-slower", "--json", code=4).json["error"]["kind"] == "output"
