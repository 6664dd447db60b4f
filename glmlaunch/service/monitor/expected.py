"""The speed that a rung was measured to have at a depth of its window."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import APPEND, Sample
from glmlaunch.core.stats import median
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home.records import Records


@dataclass(frozen=True)
class Curve:
    """Tokens a second, by the tokens that were in the window."""

    points: dict[int, float] = field(default_factory=dict)

    @property
    def deepest(self) -> int:
        return max(self.points, default=0)

    def at(self, depth: int) -> float | None:
        """A token's time grows in a line with the depth. Beyond the last point this gives that point."""
        if not self.points:
            return None
        below = max((each for each in self.points if each <= depth), default=min(self.points))
        above = min((each for each in self.points if each >= depth), default=self.deepest)
        share = (depth - below) / (above - below) if above > below else 0
        return 1 / ((1 - share) / self.points[below] + share / self.points[above])


def decode_curve(record: Summary) -> Curve:
    points = {0: record.speed.decode_tps, **record.speed.depth_medians}
    return Curve({depth: speed for depth, speed in points.items() if speed})


def prefill_curve(records: Records, record: Summary) -> Curve:
    """A prompt's speed is that of its middle. A quick probe times only the start of the window."""
    samples = _samples(records, record)
    batch = max((sample.prompt_tokens for sample in samples if sample.workload == "prefill"), default=0)
    speeds: dict[int, list[float]] = {batch // 2: [record.speed.prefill_tps or 0]}
    for sample in samples:
        if sample.workload.startswith(("fill", APPEND)) and sample.prompt_tokens >= batch and sample.prefill_tps:
            speeds.setdefault(sample.depth - sample.prompt_tokens // 2, []).append(sample.prefill_tps)
    return Curve({depth: speed for depth, found in speeds.items() if (speed := median(found))})


def image_s(records: Records, record: Summary) -> float:
    """How long the probe's large image took; 0 without one."""
    times = [sample.prompt_ms for sample in _samples(records, record) if sample.workload == "image"]
    return max(times, default=0) / 1000


def _samples(records: Records, record: Summary) -> Sequence[Sample]:
    try:
        return records.read(Rung.parse(record.rung), record.id).samples
    except GlmlaunchError:
        return ()
