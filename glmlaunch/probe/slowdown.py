"""Whether a launch has become slower, as after an upgrade. Only runs of the same request are compared. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from glmlaunch.core.speed import Phase, Speed
from glmlaunch.core.stats import Ratio, speed_ratio
from glmlaunch.gate.speed import is_clear

PHASES: tuple[Phase, ...] = ("decode", "prefill")
# Only a full probe times it.
AT_DEPTH: Phase = "decode at depth"

TOLERATED = 0.85
# Two loads of one launch have been seen to differ over threefold, on a machine that became busy.
_NEEDS_NO_SECOND_LOAD = 1 / 5


@dataclass(frozen=True)
class Change:
    """One phase's speed, new over old. It `is_repeated` where every pairing of two loads a side shows a loss."""

    phase: Phase
    ratio: Ratio
    is_repeated: bool

    @property
    def may_be_loss(self) -> bool:
        return self.ratio.value < TOLERATED

    @property
    def is_loss(self) -> bool:
        return self.may_be_loss and is_clear(self.ratio)

    @property
    def is_certain(self) -> bool:
        """Whether a busy moment can't explain the loss."""
        is_huge = self.ratio.significant and self.ratio.value < _NEEDS_NO_SECOND_LOAD
        return self.is_loss and (self.is_repeated or is_huge)

    def __str__(self) -> str:
        return f"{self.phase} is {1 - self.ratio.value:.0%} slower"


def changes(old: Sequence[Speed], new: Sequence[Speed]) -> list[Change]:
    """One for each phase in which the loads can be compared."""
    found = []
    for phase in (*PHASES, AT_DEPTH):
        if pooled := speed_ratio(_pooled(new, phase), _pooled(old, phase)):
            ratios = (speed_ratio(other.runs(phase), one.runs(phase)) for one in old for other in new)
            pairs = [ratio.value for ratio in ratios if ratio]
            found.append(Change(phase, pooled, len(pairs) >= 4 and max(pairs) < 1))
    return found


def _pooled(loads: Sequence[Speed], phase: Phase) -> dict[str, list[float]]:
    runs = [load.runs(phase) for load in loads]
    return {key: [speed for each in runs for speed in each.get(key, ())] for one in runs for key in one}


def is_comparable(old: Sequence[Speed], new: Sequence[Speed]) -> bool:
    """Whether every phase that the new loads timed has a request in common with the old ones."""
    timed = {phase for phase in PHASES for load in new if load.runs(phase)}
    return timed <= {change.phase for change in changes(old, new)}
