"""The standard session, and the text that stands in for an agent's."""

import pytest

from glmlaunch.core.work import AGENT_SESSION, StepSpeed
from glmlaunch.probe.steps import COPIED_PASSAGES, SOURCE_TOKENS, copying_answer


def speed(**changes):
    """It reads 1,000 tokens a second, and writes 20 new or 40 copied ones."""
    figures = {"fresh_s": 0.05, "copied_s": 0.025, "shallow_prompt_s": 0.001, "shallow_fresh_s": 0.05}
    return StepSpeed(depth=32768, append_s={16: 0.016, 2048: 2.048}, **figures | changes)


def test_a_session_is_the_sum_of_its_parts():
    times = speed().times(AGENT_SESSION, 32768)
    assert AGENT_SESSION.mean_append == pytest.approx(1243, abs=1)
    assert times[2:] == pytest.approx((22, 45 * 1.243, 45 * 440 * 0.032), rel=1e-3)


def test_at_half_the_depth_a_token_costs_half_way_between_the_ends():
    slowing = speed(shallow_fresh_s=0.025)
    assert slowing.times(AGENT_SESSION, 16384).answers_s == pytest.approx(
        0.75 * slowing.times(AGENT_SESSION, 32768).answers_s
    )


@pytest.mark.parametrize(
    ("match", "length", "supplied", "kept"), [(24, 64, 0.34, 0.35), (24, 16, 0.33, 0.72), (12, 16, 0.45, 0.57)]
)
def test_drafts_do_on_the_copying_answer_as_on_real_ones(match, length, supplied, kept):
    """The figures are those of n-gram drafts simulated on two public sessions."""
    answer, at, drafted, accepted = copying_answer(range(SOURCE_TOKENS)), 0, 0, 0
    while at < len(answer):
        if at >= match and answer[at - 1] - answer[at - match] == match - 1:
            run = sum(token == answer[at - 1] + 1 + number for number, token in enumerate(answer[at : at + length]))
            drafted, accepted, at = drafted + length, accepted + run, at + run
        at += 1
    assert AGENT_SESSION.copying * accepted / len(answer) == pytest.approx(supplied, abs=0.02)
    assert accepted / drafted == pytest.approx(kept, abs=0.07)


# What a written token costs with drafts of each match and length, over its cost without any. These are means of two
# real sessions of badlogic/pi-mono, on a machine where each drafted token adds a sixth of a pass.
REAL_COSTS = {(12, 8): 0.668, (12, 16): 0.673, (12, 31): 0.71, (24, 8): 0.745, (24, 16): 0.74, (24, 31): 0.749}


@pytest.mark.parametrize(("match", "length"), REAL_COSTS)
def test_drafts_of_each_length_gain_as_much_as_on_real_answers(match, length):
    single = sum(min(size, match - 1) for size in COPIED_PASSAGES)
    drafts = sum(len(range(match - 1, size, length + 1)) for size in COPIED_PASSAGES)
    copied = (single + drafts * (1 + length / 6)) / sum(COPIED_PASSAGES)
    cost = AGENT_SESSION.copying * copied + 1 - AGENT_SESSION.copying
    assert cost == pytest.approx(REAL_COSTS[match, length], rel=0.02)
