"""The planner's arithmetic against runs of the twin on an H100."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from glmlaunch.core.measurement import DeviceMemory, Failure, Memory, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import Target
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.engine.llamacpp.projection import parse_projection
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.errors import Refused
from glmlaunch.planner.arithmetic import (
    Lesson,
    Overhead,
    Prediction,
    Room,
    learn_overhead,
    onto_devices,
    with_missing_draft,
)
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import require_one_fitting
from tests.support.recorded import RECORDED

CALIBRATING = [run for run in RECORDED["runs"] if run["calibrating"]]
OTHERS = [run for run in RECORDED["runs"] if not run["calibrating"]]
each_other_run = pytest.mark.parametrize("run", OTHERS, ids=lambda run: run["rung"])


def projection(run):
    return parse_projection(run["log"], ["CUDA0"], shares_model=True)


def lesson(run, record_id="1", failure=None, **device):
    projected = round(projection(run).devices[0].total)
    memory = Memory(devices=(DeviceMemory(name="CUDA0", vram_mib=run["peak_mib"], projected_mib=projected, **device),))
    outcome = "fail" if failure else "pass"
    record = Summary(
        id=record_id,
        kind="probe",
        rung=run["rung"],
        outcome=outcome,
        failure=failure,
        setup=Setup(),
        memory=memory,
        speed={},
    )
    return Lesson(record, run["rung"].endswith("+mtp"), 512)


def predict(run, lessons, ubatch=512, free_mib=32100):
    rung = Rung.parse(run["rung"])
    overhead = learn_overhead(lessons, 1, has_draft=rung.speculation.has_draft, ubatch=ubatch)
    return Prediction(Target(rung), projection(run), overhead, Room({"CUDA0": free_mib}, 128_000, 1024))


@each_other_run
def test_two_probes_predict_the_others_within_64_mib(run):
    forecast = predict(run, list(map(lesson, CALIBRATING)))
    assert len(OTHERS) >= 6 and forecast.calibrated and abs(forecast.vram_mib - run["peak_mib"]) <= 64


@each_other_run
def test_without_a_like_probe_the_margin_errs_on_the_safe_side(run):
    unlike = [lesson(other) for other in CALIBRATING if other["rung"][-3:] != run["rung"][-3:]]
    for lessons in ([], unlike, [lesson(other, source="log") for other in CALIBRATING]):
        forecast = predict(run, lessons)
        assert not forecast.calibrated and 0 < forecast.vram_mib - run["peak_mib"] < 512


def test_the_split_counts_the_shared_weights_once():
    run = CALIBRATING[0]
    assert predict(run, [lesson(run)]).split == {
        "weights": 10588,
        "kv": 4423,
        "compute": 1015,
        "mtp": 388,
        "cache": 0,
        "overhead": 894,
    }
    assert projection(run).fast_kv == ("q4_0-q4_0", "q8_0-q8_0", "q5_1-q5_1", "f16-f16", "bf16-bf16")


def test_a_larger_micro_batch_is_not_calibrated_by_a_smaller():
    run = CALIBRATING[1]
    forecast = predict(run, [lesson(run)], ubatch=2048)
    assert not forecast.calibrated and forecast.vram_mib > run["peak_mib"]


def test_fitting_leaves_the_headroom():
    run = CALIBRATING[1]
    assert [predict(run, [lesson(run)], free_mib=run["peak_mib"] + spare).fits for spare in (1023, 1024)] == [
        False,
        True,
    ]


def test_a_load_that_ran_out_corrects_the_planner():
    run = CALIBRATING[1]
    free = run["peak_mib"] + 2000
    failed = lesson(run, "2", Failure(cause="compute-buffer", message=""), free_mib=free)
    assert predict(run, [lesson(run), failed]).vram_mib > free


def test_two_micro_batch_sizes_predict_a_third():
    run = CALIBRATING[1]
    wider = replace(lesson(run | {"peak_mib": run["peak_mib"] + 30}, "2"), ubatch=2048)
    forecast = predict(run, [lesson(run), wider], ubatch=3584)
    assert forecast.calibrated
    assert forecast.vram_mib == pytest.approx(run["peak_mib"] + 60, abs=1)


def weights(**tensors):
    numbers = {"nextn_predict_layers": 4, "attention.key_length": 256, "attention.value_length": 256}
    sizes = {name.replace("__", "."): size * 2**20 for name, size in tensors.items()}
    return SimpleNamespace(tensors=sizes, block_count=8, number=lambda key: numbers.get(key, 0))


@pytest.mark.parametrize(("tensor", "mtp_mib"), [("blk__0__attn_q__weight", 100), ("blk__0__attn_k__weight", 228)])
def test_a_head_without_keys_has_no_cache_of_its_own(tensor, mtp_mib):
    bare, rung = Projection((Parts(),), Parts()), Rung.parse("32k/0/f16+mtp")
    assert with_missing_draft(bare, rung, weights(), weights(**{tensor: 100})).devices[0].mtp == mtp_mib


def test_embeddings_for_each_layer_stay_on_the_cpu():
    model = weights(per_layer_token_embd__weight=4097, output__weight=60)
    found = onto_devices(Projection((), Parts()), Rung.parse("4k/0/f16+none"), model, [1], (), 0)
    assert (found.devices[0].weights, found.host.weights) == (60, 4097)


@pytest.mark.parametrize(
    ("in_ram", "fits"),
    [({}, True), ({"Vulkan0": 512}, False), ({"Vulkan0": 16_000}, True)],
    ids=["a card", "integrated", "integrated, with much set aside by the firmware"],
)
def test_unified_memory_is_one_budget(in_ram, fits):
    halves = Projection((Parts(weights=15_500),), Parts(weights=15_500))
    room = Room({"Vulkan0": 24_000}, 24_000, 1024, in_ram)
    assert Prediction(Target(Rung.parse("4k/9/f16+none")), halves, Overhead((0,), 0, True), room).fits == fits


@pytest.mark.parametrize(
    ("vram_mib", "ram_mib", "cause"),
    [(50, 900, "not fit in VRAM"), (900, 50, "not fit in this machine's 50 MiB of RAM")],
)
def test_a_refusal_names_the_memory_that_is_short(box, vram_mib, ram_mib, cause):
    box.profile("/absent/llama-server", "/absent/m.gguf")
    launcher = box.launcher()
    launcher.build = SimpleNamespace(engine=LLAMA_CPP)
    needs, room = Projection((Parts(kv=100),), Parts(weights=100)), Room({"CUDA0": vram_mib}, ram_mib, 10)
    forecast = Prediction(Target(Rung.parse("1k/all/f16+none")), needs, Overhead((0,), 0, True), room, is_locked=True)
    with pytest.raises(Refused, match=cause) as refusal:
        require_one_fitting(Planner(launcher), "1k/auto/f16", [forecast])
    assert ("page the experts in from disk" in refusal.value.hint) == ("of RAM" in cause)
