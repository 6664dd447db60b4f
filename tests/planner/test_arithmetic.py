"""The planner's arithmetic against runs of the twin on an H100."""

import pytest

from glmlaunch.core.measurement import DeviceMemory, Failure, Memory, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import Target
from glmlaunch.engine.llamacpp.projection import parse_projection
from glmlaunch.planner.arithmetic import Lesson, Prediction, Room, learn_overhead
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
