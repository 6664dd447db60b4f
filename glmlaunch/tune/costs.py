"""Where a launch's time goes, as far as the loads so far tell. It orders the loads, and never ranks a launch.

Prefill uploads the CPU's experts once for each micro-batch, so a token costs `upload / ubatch + compute`. Decode
costs the GPU's part, plus the experts that the CPU reads or that a cache has to upload. Each constant is a guess
that stands until a load replaces it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from glmlaunch.core.command import DEFAULT_UBATCH
from glmlaunch.gate.speed import Contender, Goal, common_depth, turn_s
from glmlaunch.tune.point import Move, Point, Rig, Trial

# Of prefill at the default micro-batch, with every expert on the CPU.
_UPLOAD_SHARE = 0.8
# Of decode without a cache, likewise.
_CPU_SHARE = 0.65
# Of passing the cached layers' work to the CPU, or back, as a share of decode without a cache.
_HANDOVER_SHARE = 0.06
_HIT_RATE = 0.4
LOCKED_UPLOAD_GAIN = 2
# Before the first load: only their ratio matters.
_PREFILL_TPS, _DECODE_TPS = 150.0, 10.0


@dataclass(frozen=True)
class Costs:
    """The view from `best`, the fastest of the `trials`."""

    rig: Rig
    trials: Sequence[Trial]
    best: Trial

    @property
    def point(self) -> Point:
        return self.best.point

    @property
    def ubatch(self) -> int:
        return self.point.ubatch or self.rig.ubatch

    @property
    def is_locked(self) -> bool:
        return bool(self.point.locked) or self.rig.is_locked

    @property
    def has_cache(self) -> bool:
        return self.rig.has_cache if self.point.cache is None else self.point.cache > 0

    @property
    def cpu_share_of_decode(self) -> float:
        if not self.rig.has_card:
            return self.rig.host_share
        return _CPU_SHARE * self.rig.host_share * ((self.point.cpu_share or 0) if self.has_cache else 1)

    @cached_property
    def passed(self) -> list[tuple[Point, Contender]]:
        return [(trial.point, trial.contender) for trial in self.trials if trial.contender]

    def decode_tps(self, contender: Contender) -> float:
        return contender.decode_tps(common_depth([each for _, each in self.passed])) or _DECODE_TPS

    def gain(self, move: Move) -> float:
        """The factor by which `move` should speed up the goal."""
        if self.rig.goal is Goal.CHAT:
            return move.decode
        best = self.best.contender
        prefill, decode = (best.prefill_tps(), self.decode_tps(best)) if best else (_PREFILL_TPS, _DECODE_TPS)
        now, then = turn_s(prefill, decode), turn_s(prefill * move.prefill, decode * move.decode)
        return now / then if now and then else move.decode

    def prefill_gain(self, upload_gain: float) -> float:
        """Of uploads that take `upload_gain` times less for each token."""
        share = self._upload_share(self.point)
        return 1 / (share / upload_gain + 1 - share)

    def _upload_share(self, point: Point) -> float:
        """Of prefill at `point`: solved from two micro-batch sizes, where there are two."""
        ubatch = point.ubatch or self.rig.ubatch
        alike = [(each, one) for each, one in self.passed if each.locked == point.locked and one.prefill_tps()]
        seconds = {each.ubatch or self.rig.ubatch: 1 / one.prefill_tps() for each, one in alike}
        if ubatch in seconds and len(seconds) > 1:
            other = min(seconds.keys() - {ubatch}, key=lambda size: abs(size - ubatch))
            upload = (seconds[ubatch] - seconds[other]) / (1 / ubatch - 1 / other)
            return min(max(upload / ubatch / seconds[ubatch], 0), 1)
        upload = _UPLOAD_SHARE * self.rig.host_share * DEFAULT_UBATCH / ubatch
        return upload / (upload + 1 - _UPLOAD_SHARE)

    def cache_gains(self, locked: bool | None, shares: Sequence[float]) -> dict[float, float]:
        """The gain in decode of a cache with each of the CPU's `shares` of its misses.

        Locked experts are uploaded while the CPU works, so the slower of the two decides. An upload from mapped
        memory keeps the CPU waiting. Empty before a load without a cache.
        """
        plain = [(point, one) for point, one in self.passed if not point.cache and not point.draft]
        if not (plain and self.best.contender):
            return {}
        point, uncached = max(plain, key=lambda pair: (pair[0].locked == locked, self.decode_tps(pair[1])))
        whole_s = 1 / self.decode_tps(uncached)
        gpu_s = whole_s * (1 - _CPU_SHARE * self.rig.host_share)
        cached = [(each, one) for each, one in self.passed if each.cache and not each.draft and each.locked == locked]
        if cached:
            least_shared, one = min(cached, key=lambda pair: pair[0].cpu_share or 0)
            misses = (1 - (one.record.cache_hit_rate or _HIT_RATE)) / self.rig.host_share
            upload_s = max(1 / self.decode_tps(one) - gpu_s, 0) / (1 - (least_shared.cpu_share or 0))
        else:
            misses = 1 - _HIT_RATE
            all_experts_s = self._upload_share(point) * (point.ubatch or self.rig.ubatch) / uncached.prefill_tps()
            upload_s = all_experts_s * self.rig.active_share * misses

        def token_s(share: float) -> float:
            handover_s = whole_s * _HANDOVER_SHARE if share else 0
            cpu_s = handover_s + share * misses * (whole_s - gpu_s)
            link_s = (1 - share) * upload_s
            if locked or self.rig.is_locked:
                return gpu_s + (max(cpu_s, link_s) + handover_s)
            return gpu_s + (cpu_s + link_s)

        return {share: 1 / token_s(share) / self._undrafted_tps(self.best.contender) for share in shares}

    def _undrafted_tps(self, best: Contender) -> float:
        twins = [one for point, one in self.passed if point == replace(self.point, draft=None, p_min=None)]
        return self.decode_tps(twins[0] if twins else best)
