"""The copying answer stands in for real ones when `tune` chooses the length of n-gram drafts."""

import pytest

from glmlaunch.core.work import AGENT_SESSION
from glmlaunch.probe.steps import COPIED_PASSAGES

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
