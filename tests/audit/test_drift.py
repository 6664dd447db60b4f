"""`payoff` where the machine's speed moved between the two loads."""

import pytest

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.depths import Depths, Level
from glmlaunch.audit.checks.speed import payoff
from glmlaunch.audit.checks.texts import Texts
from glmlaunch.audit.options import Options
from glmlaunch.audit.reply import Reply


def reply(tps, drafted=0):
    return Reply(count=256, decode_ms=255_000 / tps, drafted=drafted, accepted=drafted // 2)


def judge(undrafted, drafted, deep=None, *, idle_is_free=True):
    """Plain decode runs at 10 tok/s. Three texts get no draft, and two do."""
    plan = Agenda(Options(), 4096, 1)
    texts, depths = Texts(plan), Depths(plan)
    texts.replies = dict(zip(plan.texts, [reply(undrafted)] * 3 + [reply(drafted, 100)] * 2, strict=True))
    texts.references = dict.fromkeys(plan.texts, reply(10))
    if deep:
        depths.levels, depths.references = [Level(2304, runs=[deep] * 3)], {2304: Level(2304, runs=[reply(10)] * 3)}
    return payoff(texts, depths, idle_is_free=idle_is_free)


@pytest.mark.parametrize(
    ("undrafted", "drafted", "status"),
    [(6, 7, "skipped"), (16, 14, "skipped"), (6, 4, "warn"), (10, 5, "warn"), (16, 20, "pass"), (10, 20, "pass")],
)
def test_a_gain_or_loss_that_the_drift_explains_is_not_credited(undrafted, drafted, status):
    found = judge(undrafted, drafted)
    assert (found.status, found.figures["undrafted_ratio"]) == (status, pytest.approx(undrafted / 10))
    assert ("load may have changed" in found.detail) == (undrafted != 10)


def test_speculation_that_may_cost_without_drafting_is_not_excused():
    assert judge(6, 7, idle_is_free=False).status == "warn"
    assert judge(10, 20, reply(5), idle_is_free=False).status == "warn"


def test_a_slow_depth_counts_only_where_it_drafted():
    assert judge(10, 20, reply(5)).status == "pass"
    assert judge(10, 20, reply(5, 100)).status == "warn"
