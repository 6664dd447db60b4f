"""Whether two sets of speed samples differ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Two-sided 95% quantiles of Student's t by degrees of freedom. SciPy would cost `serve` a second of start-up.
_T95 = {
    1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228,
    12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.000,
}  # fmt: skip

# Loads of one launch differ by 2 to 10% from machine to machine. The worst is assumed until repeats say otherwise,
# and it weighs as much as this many of them.
_ASSUMED_LOAD_NOISE, _ASSUMED_REPEATS = 0.1, 4
_NORMAL_95 = 1.96

Samples = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Ratio:
    """A ratio with its 95% interval, which is unknown with one sample a side."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def significant(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high


def t95(freedom: int) -> float:
    return _T95[max(known for known in _T95 if known <= freedom)]


def median(values: Sequence[float]) -> float | None:
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2 if ordered else None


def load_ratio(over: Sequence[float], under: Sequence[float]) -> Ratio:
    """The ratio of two launches' speeds from one figure for each of their loads.

    Runs within a load share its luck, so they say nothing of how the next load will go.
    """
    groups = [[math.log(speed) for speed in loads] for loads in (over, under)]
    squares = _ASSUMED_REPEATS * _ASSUMED_LOAD_NOISE**2 + sum(map(_squares, groups))
    variance = squares / (_ASSUMED_REPEATS + len(over) + len(under) - 2)
    centre, margin = (
        _mean(groups[0]) - _mean(groups[1]),
        _NORMAL_95 * math.sqrt(variance / len(over) + variance / len(under)),
    )
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def speed_ratio(over: Samples, under: Samples) -> Ratio | None:
    """The geometric mean, over the prompts that both sides ran, of `over` / `under`.

    Prompts differ far more than runs do under speculation, so the error comes from repeats of one prompt.
    Without repeats it comes from the spread of the ratios between prompts.
    """
    pairs = [
        ([math.log(x) for x in over[key]], [math.log(x) for x in under[key]])
        for key in over
        if over[key] and under.get(key)
    ]
    if not pairs:
        return None
    gaps = [_mean(a) - _mean(b) for a, b in pairs]
    centre = _mean(gaps)
    groups = [group for pair in pairs for group in pair]
    if freedom := sum(len(group) - 1 for group in groups):
        pooled = sum(map(_squares, groups)) / freedom
        variance = pooled * sum(1 / len(group) for group in groups) / len(pairs) ** 2
    elif freedom := len(gaps) - 1:
        variance = _squares(gaps) / freedom / len(gaps)
    else:
        return Ratio(math.exp(centre))
    margin = t95(freedom) * math.sqrt(variance)
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _squares(values: Sequence[float]) -> float:
    centre = _mean(values)
    return sum((value - centre) ** 2 for value in values)
