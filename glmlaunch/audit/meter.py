"""One ETA across all the loads and trials of an audit."""

from collections.abc import Iterable
from typing import NamedTuple

from glmlaunch.probe.pace import Pace
from glmlaunch.progress import SILENT


class Work(NamedTuple):
    """Tokens to prefill and to decode."""

    prefill: int = 0
    decode: int = 0

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        return cls(*map(sum, zip(*parts, strict=True)))

    def times(self, count: int) -> "Work":
        return Work(self.prefill * count, self.decode * count)


class Meter:
    def __init__(self, pace: Pace | None = None) -> None:
        self.pace = pace or Pace(SILENT, 0, 0)
        self.label = ""
        self._prefix = ""
        self._later = Work()
        self._loads_left = 0
        self._decoded, self._decode_ms = 0, 0.0

    def stage(self, prefix: str, loads_left: int) -> None:
        self._prefix, self._loads_left = prefix, loads_left

    def step(self, label: str, work: Work, later: Work) -> None:
        """Each step starts from the agenda again, so that one step's wrong estimate does not last."""
        self._later = later
        self.pace.prefill_left, self.pace.decode_left = Work.total([work, later])
        self.say(label)

    def loading(self, elapsed_s: float) -> None:
        self.label = "loading"
        self._show(max((self.pace.load_s or 0) - elapsed_s, 0))

    def expect(self, label: str, tokens: int) -> None:
        """Work that the agenda could not foresee."""
        self.pace.decode_left += tokens
        self.say(label)

    def say(self, label: str) -> None:
        self.label = label
        self._show()

    def count(self, prefilled: int, prompt_ms: float, decoded: int, decode_ms: float) -> None:
        pace = self.pace
        pace.prefilled(prefilled, prompt_ms)
        pace.decoded(decoded, decode_ms)
        # One answer's speed swings with its drafts and its company, so the ETA goes by all so far.
        self._decoded, self._decode_ms = self._decoded + max(decoded - 1, 0), self._decode_ms + decode_ms
        if self._decoded and self._decode_ms:
            pace.decode_tps = self._decoded * 1000 / self._decode_ms
        pace.prefill_left = max(pace.prefill_left, self._later.prefill)
        pace.decode_left = max(pace.decode_left, self._later.decode)
        self._show()

    def forced(self, seconds: float) -> None:
        """A request for one token, which has no decode time of its own."""
        self.pace.decode_left = max(self.pace.decode_left - 1, self._later.decode)
        self.pace.spent_s += seconds
        self.pace.decode_tps = self.pace.decode_tps or 1 / seconds
        self._show()

    def _show(self, extra_s: float = 0) -> None:
        self.pace.show(f"{self._prefix}: {self.label}", extra_s + self._loads_left * (self.pace.load_s or 0))
