"""Which draft length is worth a load. Pure."""

from collections.abc import Collection

from glmlaunch.gate.speed import LOAD_NOISE

DRAFT_LENGTHS = range(1, 7)
_CLEAR_LOSS = 0.9
_MOST_DRAFT_LENGTHS = 3


def lengths_worth_a_load(length: int, acceptance: float, gain: float, tried: Collection[int]) -> list[int]:
    """`length` is the best so far, with its `gain` over plain decode. A clear loser is not worth placing better."""
    better = _promising_length(length, acceptance, gain, tried) if len(tried) < _MOST_DRAFT_LENGTHS else None
    lengths = [length] if gain > _CLEAR_LOSS else []
    return [*lengths, better] if better else lengths


def _promising_length(length: int, acceptance: float, gain: float, tried: Collection[int]) -> int | None:
    """An untried draft length that should clearly beat both this one and plain decode.

    Each draft token is taken to survive with one chance, and to add one cost to its cycle.
    """
    chance = _survival_chance(length, acceptance)

    def tokens(drafted: int) -> float:
        return sum(chance**position for position in range(drafted + 1))

    cost = max(tokens(length) / gain - 1, 0) / length
    expected = {drafted: tokens(drafted) / (1 + drafted * cost) for drafted in DRAFT_LENGTHS if drafted not in tried}
    best = max(expected, key=expected.__getitem__, default=None)
    return best if best and expected[best] > max(gain, 1) * LOAD_NOISE else None


def _survival_chance(length: int, acceptance: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        kept = sum(middle**position for position in range(1, length + 1)) / length
        low, high = (middle, high) if kept < acceptance else (low, middle)
    return low
