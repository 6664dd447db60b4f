"""Which launch is faster: the one rule for `serve`, `use`, `tune`, `probe` and the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import Speed
from glmlaunch.core.stats import Ratio, Samples, load_ratio, median, speed_ratio
from glmlaunch.core.target import Target
from glmlaunch.core.work import AGENT_SESSION, CHAT, StepSpeed, Times, Work

# Two loads of one launch differ by at least this much, whatever the runs within each say.
LOAD_NOISE = 1.03
# Figures without repeats, such as reported ones, have no interval to judge by.
_UNSAMPLED_NOISE = 1.05
# Two loads of one launch have been seen this far apart. A smaller lead is worth a second load.
CLOSE = 1.25
_POOLED_LOADS = 3
# A launch with more settings or more speculation must measure this much faster to be preferred.
_WORTH_MORE_SETTINGS = 1.015


class Goal(StrEnum):
    CHAT = "chat"
    AGENT = "agent"

    @property
    def work(self) -> Work:
        return AGENT_SESSION if self is Goal.AGENT else CHAT


@dataclass(frozen=True)
class Contender:
    """A launch with the record of its speed. `window` is the tokens that one of its slots holds.

    `passes` are all its passed probes.
    """

    target: Target
    record: Summary
    window: int = AGENT_SESSION.depth
    passes: tuple[Summary, ...] = ()

    @property
    def rung(self) -> Rung:
        return self.target.rung

    @property
    def loads(self) -> list[Summary]:
        """The records that are ranked together: the deciding one, and the last that `tune` made."""
        earlier = [record for record in self.passes if record.tuning and record.id != self.record.id]
        return [*earlier, self.record][-_POOLED_LOADS:]

    @property
    def is_baseline(self) -> bool:
        return any(record.tuning and record.tuning.baseline for record in (*self.passes, self.record))

    @property
    def baseline_name(self) -> str:
        by_fit = any(record.tuning and record.tuning.by_fit for record in (*self.passes, self.record))
        return "llama-server --fit on" if by_fit else "the untuned launch"

    def steps(self, goal: Goal) -> list[StepSpeed]:
        """Of the last loads that timed steps as deep as the goal needs. A later quick probe does not hide them."""
        records = {record.id: record for record in (*self.passes, self.record)}.values()
        timed = [record.speed.steps for record in records if record.speed.steps]
        return [each for each in timed if each.depth >= goal.work.depth_in(self.window)][-_POOLED_LOADS:]

    def times(self, goal: Goal, depth: int | None = None) -> Times | None:
        """The mean over its loads: at `depth`, or else as deep as its window allows."""
        depth = depth or goal.work.depth_in(self.window)
        if not (loads := [each.times(goal.work, depth) for each in self.steps(goal)]):
            return None
        parts = zip(*((each.first_prompt_s, each.appends_s, each.answers_s) for each in loads), strict=True)
        return Times(goal.work, depth, *(sum(seconds) / len(loads) for seconds in parts))

    @property
    def depths(self) -> set[int]:
        return {depth for load in self.loads for depth in load.speed.by_depth}


C = TypeVar("C", bound=Contender)


@dataclass(frozen=True)
class Scale:
    """What some launches are compared by.

    With `by_steps` it is the time of the goal's work at `depth`. Records that lack those timings, such as those of
    quick probes, are compared by their decode speed at `depth`, or on short prompts if that is None.
    """

    goal: Goal
    depth: int | None
    by_steps: bool

    @classmethod
    def of(cls, contenders: Sequence[Contender], goal: Goal) -> "Scale":
        """The steps count at the deepest point that all can reach, so a small window gains nothing by being small."""
        if contenders and all(each.steps(goal) for each in contenders):
            return cls(goal, min(goal.work.depth_in(each.window) for each in contenders), by_steps=True)
        shared = set.intersection(*(each.depths for each in contenders)) if contenders else set()
        return cls(goal, min(shared, default=None), by_steps=False)

    def score(self, one: Contender) -> float:
        """Higher is better, and 0 is unknown."""
        if self.by_steps:
            return 1 / times.total_s if (times := one.times(self.goal, self.depth)) else 0
        if one.record.only_reads:
            return median([load.speed.prefill_tps for load in one.loads if load.speed.prefill_tps]) or 0
        runs = [score for scores in self._runs(one).values() for score in scores]
        return median(runs) or self._from_rates(one.record.speed, one.record.speed.decode_tps or 0)

    def ratio(self, one: Contender, other: Contender) -> Ratio | None:
        """How many times as fast `one` is, with an interval that counts each load as one sample."""
        mine, theirs = self.score(one), self.score(other)
        if not (mine and theirs):
            return None
        spread = load_ratio(self._load_scores(one) or [mine], self._load_scores(other) or [theirs])
        margin = (spread.high or 1) / spread.value
        return Ratio(mine / theirs, mine / theirs / margin, mine / theirs * margin)

    def prefers(self, one: Contender, other: Contender) -> bool:
        """Whether `one` measured enough faster to be chosen even if `other` is simpler."""
        mine, theirs = self.score(one), self.score(other)
        if self.by_steps or not (mine and theirs):
            return mine > theirs * _WORTH_MORE_SETTINGS
        ratio = speed_ratio(self._runs(one), self._runs(other)) or Ratio(mine / theirs)
        return ratio.value > 1 and is_clear(ratio)

    def describe(self, one: Contender) -> str:
        where = f"at depth {self.depth:,}" if self.depth else "on a short prompt"
        if self.by_steps or (self.goal is Goal.AGENT and not one.record.only_reads):
            estimated = "" if self.by_steps else ", estimated from two speeds"
            return f"{1 / (self.score(one) or math.inf):,.1f} s for {self.goal.work.name} {where}{estimated}"
        return f"{self.score(one):.2f} tok/s {where}"

    def _load_scores(self, one: Contender) -> list[float]:
        if self.by_steps:
            return [1 / each.times(self.goal.work, self.depth or 0).total_s for each in one.steps(self.goal)]
        return [score for load in one.loads if (score := self.score(Contender(one.target, load)))]

    def _runs(self, one: Contender) -> Samples:
        """The score of each run, by its request."""
        pooled: dict[str, list[float]] = {}
        for speed in (load.speed for load in one.loads):
            runs, factor = speed.runs("decode"), 1.0
            if self.depth:
                # The runs at depth write prose, on which speculation gains least, so they get its gain on all prompts.
                runs, prose = speed.runs("decode at depth", self.depth), median(speed.by_prompt.get("prose", []))
                factor = speed.decode_tps / prose if one.rung.speculation.types and speed.decode_tps and prose else 1
            for request, speeds in runs.items():
                scores = (self._from_rates(speed, tps * factor) for tps in speeds)
                pooled.setdefault(request, []).extend(filter(None, scores))
        return pooled

    def _from_rates(self, speed: Speed, decode_tps: float) -> float:
        if self.goal is Goal.CHAT or not (decode_tps and speed.prefill_tps):
            return decode_tps if self.goal is Goal.CHAT else 0
        work = self.goal.work
        read = work.first_prompt + work.steps * work.mean_append
        return 1 / (read / speed.prefill_tps + work.steps * work.answer / decode_tps)


def is_clear(ratio: Ratio) -> bool:
    """Whether a ratio of speeds, in either direction, is more than the spread of the runs behind it."""
    gap = max(ratio.value, 1 / ratio.value)
    return gap > _UNSAMPLED_NOISE if ratio.low is None else gap > CLOSE or (ratio.significant and gap > LOAD_NOISE)


def gain(one: Contender, other: Contender, goal: Goal = Goal.CHAT) -> Ratio | None:
    """How many times as fast `one` is; None where either has no figure."""
    return _scale([one, other], goal).ratio(one, other)


def speedup(one: Contender, contenders: Sequence[Contender], goal: Goal = Goal.CHAT) -> tuple[Contender, Ratio] | None:
    """The baseline that `tune` measured at the same context and KV type, and the gain of `one` over it."""
    alike = [each for each in contenders if (each.rung.ctx, each.rung.kv) == (one.rung.ctx, one.rung.kv)]
    baseline = max((each for each in alike if each.is_baseline), key=lambda each: each.record.id, default=None)
    if baseline is None:
        return None
    if baseline.target == one.target:
        return baseline, Ratio(1, 1, 1)
    return (baseline, ratio) if (ratio := gain(one, baseline, goal)) else None


def _scale(contenders: Sequence[Contender], goal: Goal) -> Scale:
    """Decode decides among launches of which none has a figure for an agent."""
    scale = Scale.of(contenders, goal)
    return scale if any(map(scale.score, contenders)) else Scale.of(contenders, Goal.CHAT)


def _eligible(contenders: Sequence[C], goal: Goal) -> list[C]:
    """An agent gets a window that holds its first prompt, and a measured session, if any launch offers those."""
    if goal is Goal.CHAT:
        return list(contenders)
    roomy = [each for each in contenders if each.window > goal.work.first_prompt] or list(contenders)
    return [each for each in roomy if each.steps(goal)] or roomy


def fastest(contenders: Sequence[C], goal: Goal = Goal.CHAT, selected: Target | None = None) -> C:
    """The simplest of those that the best figure leads by too little.

    It is never one that measured slower than a baseline, or than the `selected` launch.
    """
    contenders = _eligible(contenders, goal)
    # A launch that was only timed on short prompts must not keep the others from being ranked by more.
    for timed in ([each for each in contenders if each.steps(goal)], [each for each in contenders if each.depths]):
        if 1 < len(timed) < len(contenders) and not Scale.of(contenders, goal).by_steps:
            others = [each for each in contenders if not any(each is one for one in timed)]
            return fastest([fastest(timed, goal, selected), *others], goal, selected)
    scale = _scale(contenders, goal)
    scores = {id(each): scale.score(each) for each in contenders}
    best = max(contenders, key=lambda each: scores[id(each)])
    floor = max((scores[id(e)] for e in contenders if e.is_baseline or e.target.is_same(selected)), default=0)
    tied = [each for each in contenders if scores[id(each)] >= floor and not scale.prefers(best, each)]
    return min(_with_most_on_the_gpu(tied), key=lambda each: (_complexity(each), -scores[id(each)], -each.rung.ctx))


def _complexity(one: Contender) -> tuple[int, int]:
    return len(one.rung.speculation.types), len(one.target.overlay.settings)


def _with_most_on_the_gpu(tied: Sequence[C]) -> list[C]:
    """One block of experts gains less than two loads differ by, so a tie says nothing against it."""
    kinds = [replace(each.target, rung=replace(each.rung, n_cpu_moe=0)) for each in tied]
    fewest: dict[Target, int] = {}
    for kind, each in zip(kinds, tied, strict=True):
        if each.record.memory.devices:
            fewest[kind] = min(fewest.get(kind, each.rung.cpu_layers), each.rung.cpu_layers)
    pairs = zip(kinds, tied, strict=True)
    return [each for kind, each in pairs if each.rung.cpu_layers <= fewest.get(kind, each.rung.cpu_layers)]


def why_fastest(winner: Contender, contenders: Sequence[Contender], goal: Goal = Goal.CHAT) -> str:
    """The winner's figure against the best of the others."""
    if not (others := [each for each in _eligible(contenders, goal) if each is not winner]):
        return "the others have too small a window for an agent, or no measured session; a full probe measures one"
    rival = min(others, key=lambda each: ratio.value if (ratio := gain(winner, each, goal)) else math.inf)
    scale = _scale([winner, rival], goal)
    ratio = scale.ratio(winner, rival)
    noise = ", which is no faster beyond noise" if ratio and not (ratio.value > 1 and ratio.significant) else ""
    return (
        f"{scale.describe(winner)}, against {scale.describe(rival).partition(' ')[0]} for {rival.target.typed}{noise}"
    )
