"""The verdict on looks that a real server can't be made to give at will."""

import pytest

from glmlaunch.engine.activity import Slot, Totals
from glmlaunch.host.processes import Usage
from glmlaunch.service.monitor.expected import Curve
from glmlaunch.service.monitor.observer import Look
from glmlaunch.service.monitor.stall import Judge, Patience, batch_s

STALL_S, COMPUTING_S, WAKING_S = 10, 50, 200


def slot(prefilled=0, decoded=0):
    return {"slots": (Slot(4096, True, 1, 100, prefilled, decoded),)}


def ended_after(fields, *, offloads=False):
    """`fields` gives what a look sees at each second."""
    judge = Judge(Patience(STALL_S, COMPUTING_S, WAKING_S, offloads), 0, Usage())
    for now in range(1000):
        look = Look(**{"at": now, "usage": Usage(), "computing": False, "health": "ok"} | fields(now))
        if judge.verdict(look):
            return now
    return None


CASES = {
    "idle": (lambda now: {"slots": (Slot(4096, False),)}, None),
    "asleep": (lambda now: {"asleep": True}, None),
    "loading": (lambda now: {"health": "loading"}, None),
    "decoding": (lambda now: slot(100, now), None),
    "batches of four stalls each": (lambda now: slot(now // 40) | {"computing": True}, None),
    "a batch that reads weights from disk": (lambda now: slot() | {"usage": Usage(major_faults=now)}, None),
    "work that stands still": (lambda now: slot(100, 5), STALL_S),
    "work that stands still and spins": (lambda now: slot(100, 5) | {"computing": True}, COMPUTING_S),
    "metrics that stand still": (lambda now: {"totals": Totals(1, 0, 7, 9, None, None, None)}, STALL_S),
    "metrics that count batches": (lambda now: {"totals": Totals(1, 0, now // 5, 9, None, None, None)}, None),
    "errors from /health": (lambda now: {"health": "error" if now else "ok"}, STALL_S),
    "a wake-up that never ends": (lambda now: {"blocked": "/props"}, WAKING_S),
}


@pytest.mark.parametrize(("fields", "seconds"), CASES.values(), ids=CASES)
def test_when_a_server_is_ended(fields, seconds):
    assert ended_after(fields) == seconds


def test_a_server_that_only_waits_for_its_gpu_gets_the_time_of_its_batches():
    assert ended_after(lambda now: slot(), offloads=True) == COMPUTING_S


@pytest.mark.parametrize(("computing", "limit_s"), [(False, STALL_S), (True, COMPUTING_S)])
def test_a_look_waits_for_as_long_as_the_server_may_stand_still(computing, limit_s):
    judge = Judge(Patience(STALL_S, COMPUTING_S, WAKING_S), 0, Usage())
    judge.verdict(Look(0, Usage(), computing, "ok"))
    judge.verdict(Look(5, Usage(), computing, "ok", blocked="/slots"))
    assert judge.left_s(5) == limit_s - 5


def test_a_wait_for_the_cpu_during_the_very_first_look_does_not_count():
    judge = Judge(Patience(STALL_S, STALL_S, WAKING_S), 0, Usage(queued_s={"main": 0}))
    for now in (STALL_S, STALL_S + 1):
        look = Look(now, Usage(queued_s={"main": 0.9 * now}), True, "ok", blocked="/slots")
        assert judge.verdict(look) is None
    assert judge.is_starved


def test_a_batch_is_timed_at_the_end_of_the_window():
    assert batch_s(Curve({1024: 256, 131072: 64}), 2048, 131072) == 32


def test_beyond_the_deepest_measurement_a_batch_is_taken_to_be_slower():
    assert batch_s(Curve({1024: 256}), 2048, 131072) == 8 * 16
