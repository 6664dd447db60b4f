"""Progress and an ETA, from the tokens still to be processed and the speeds seen so far."""

from dataclasses import dataclass

from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import Progress


@dataclass
class Pace:
    """Starts from an earlier run's figures where there is one, and follows this run's as they come."""

    progress: Progress
    prefill_left: int
    decode_left: int
    prefill_tps: float | None = None
    decode_tps: float | None = None
    load_s: float | None = None
    spent_s: float = 0

    @classmethod
    def like(cls, earlier: Summary | None, progress: Progress, prefill: int, decode: int) -> "Pace":
        if earlier is None:
            return cls(progress, prefill, decode)
        return cls(progress, prefill, decode, earlier.speed.prefill_tps, earlier.speed.decode_tps, earlier.load_s)

    @property
    def work_left_s(self) -> float | None:
        if not (self.prefill_tps and self.decode_tps):
            return None
        return max(self.prefill_left, 0) / self.prefill_tps + max(self.decode_left, 0) / self.decode_tps

    def loading(self, elapsed_s: float) -> None:
        self.spent_s = elapsed_s
        self.show("loading", max((self.load_s or 0) - elapsed_s, 0))

    def show(self, label: str, extra_s: float = 0) -> None:
        if (work := self.work_left_s) is None:
            self.progress.update(label)
        else:
            left = work + extra_s
            self.progress.update(label, self.spent_s / ((self.spent_s + left) or 1), left)

    def prefilled(self, tokens: int, ms: float) -> None:
        self.prefill_left -= tokens
        self.spent_s += ms / 1000
        # A short prompt says little about a long one's speed, so it only stands in for nothing.
        if ms > 0 and tokens and (tokens >= 256 or not self.prefill_tps):
            self.prefill_tps = tokens * 1000 / ms

    def decoded(self, tokens: int, ms: float) -> None:
        self.decode_left -= tokens
        self.spent_s += ms / 1000
        if ms > 0 and tokens > 1:
            self.decode_tps = (tokens - 1) * 1000 / ms


def nearest_timing(launcher: Launcher, rung: Rung) -> Summary | None:
    """The last pass of this rung, or else of any, to guess times by."""
    for each in [rung, *launcher.records.rungs()]:
        if passes := launcher.records.history(each).passes(trust_reported=False):
            return passes[-1]
    return None
