"""Which draft length is worth a load. Pure."""

from collections.abc import Collection

from glmlaunch.gate.speed import LOAD_NOISE

DRAFT_LENGTHS = range(1, 7)
_MOST_DRAFT_LENGTHS = 3


def promising_length(length: int, acceptance: float, gain: float, tried: Collection[int]) -> tuple[int, float] | None:
    """An untried draft length that should clearly beat both this one and plain decode, with its gain over plain.

    Each draft token is taken to survive with one chance, and to add one cost to its cycle.
    """
    if len(tried) >= _MOST_DRAFT_LENGTHS:
        return None
    chance = _survival_chance(length, acceptance)

    def tokens(drafted: int) -> float:
        return sum(chance**position for position in range(drafted + 1))

    cost = max(tokens(length) / gain - 1, 0) / length
    expected = {drafted: tokens(drafted) / (1 + drafted * cost) for drafted in DRAFT_LENGTHS if drafted not in tried}
    best = max(expected, key=expected.__getitem__, default=None)
    return (best, expected[best]) if best and expected[best] > max(gain, 1) * LOAD_NOISE else None


def _survival_chance(length: int, acceptance: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        kept = sum(middle**position for position in range(1, length + 1)) / length
        low, high = (middle, high) if kept < acceptance else (low, middle)
    return low
