"""Whether a launch has become slower, as after an upgrade. Only runs of the same request are compared. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from glmlaunch.core.measurement import PROMPT_KINDS, Sample
from glmlaunch.core.stats import Ratio, speed_ratio

Phase = Literal["decode", "prefill", "decode at depth"]
PHASES: tuple[Phase, ...] = ("decode", "prefill")
# Only a full probe times it.
AT_DEPTH: Phase = "decode at depth"
# The samples of one load.
Load = Sequence[Sample]

TOLERATED = 0.85
# Two loads of one launch have been seen to differ by a quarter, and over threefold on a machine that became busy.
_BEYOND_ANY_NOISE = 1 / 5


def runs_by_request(samples: Iterable[Sample], phase: Phase) -> dict[str, list[float]]:
    """Speeds, keyed by what was asked."""
    runs: dict[str, list[float]] = {}
    for sample in samples:
        if phase == "prefill" and sample.workload == "prefill" and sample.prefill_tps:
            runs.setdefault(str(sample.prompt_tokens), []).append(sample.prefill_tps)
        elif phase == "decode" and sample.workload in PROMPT_KINDS and sample.decode_tps:
            runs.setdefault(f"{sample.workload} {sample.tokens}", []).append(sample.decode_tps)
        elif phase == AT_DEPTH and sample.workload == "depth" and sample.decode_tps:
            runs.setdefault(f"{sample.depth} {sample.tokens}", []).append(sample.decode_tps)
    return runs


def ratio(old: Load, new: Load, phase: Phase) -> Ratio | None:
    """New over old. None where they have no request in common."""
    return speed_ratio(runs_by_request(new, phase), runs_by_request(old, phase))


@dataclass(frozen=True)
class Change:
    """One phase's speed, new over old. `is_certain` where noise between loads can't explain a loss."""

    phase: Phase
    ratio: Ratio
    is_certain: bool

    @property
    def is_loss(self) -> bool:
        return self.ratio.value < TOLERATED

    def __str__(self) -> str:
        return f"{self.phase} is {1 - self.ratio.value:.0%} slower"


def changes(old: Sequence[Load], new: Sequence[Load]) -> list[Change]:
    """One for each phase in which the loads can be compared."""
    found = []
    for phase in (*PHASES, AT_DEPTH):
        pooled = ratio([sample for load in old for sample in load], [sample for load in new for sample in load], phase)
        if pooled is None:
            continue
        pairs = [each.value for one in old for other in new if (each := ratio(one, other, phase))]
        # Two loads differ more than the runs within one, so a loss must show in every pairing of two loads a side.
        repeated = len(pairs) >= 4 and max(pairs) < 1
        found.append(Change(phase, pooled, pooled.significant and (repeated or pooled.value < _BEYOND_ANY_NOISE)))
    return found


def is_comparable(old: Sequence[Load], new: Sequence[Load]) -> bool:
    """Whether every phase that the new loads timed has a request in common with the old ones."""
    timed = {phase for phase in PHASES for load in new if runs_by_request(load, phase)}
    return timed <= {change.phase for change in changes(old, new)}
