"""Which rung is faster: the one rule for `serve`, `use`, `tune`, `probe` and `compare`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from glmlaunch.core.measurement import Speed, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.stats import Ratio, Samples, median, speed_ratio
from glmlaunch.core.target import Target

AGENT_PROMPT_TOKENS, AGENT_ANSWER_TOKENS = 12_000, 500
AGENT_TURN_TOKENS = AGENT_PROMPT_TOKENS + AGENT_ANSWER_TOKENS
# Two loads of one launch differ by at least this much, whatever the runs within each say.
LOAD_NOISE = 1.03
# Figures without repeats, such as reported ones, have no interval to judge by.
_UNSAMPLED_NOISE = 1.05
# Two loads of one launch have been seen this far apart. A smaller lead is worth a second load.
CLOSE = 1.25
_POOLED_LOADS = 3
# A short turn is timed once, so only a large difference counts.
_SHORT_TURN_LEAD = 1.5


class Goal(StrEnum):
    CHAT = "chat"
    AGENT = "agent"


@dataclass(frozen=True)
class Contender:
    """A launch with the record of its speed. `window` is the tokens that one of its slots holds.

    `passes` are all its passed probes.
    """

    target: Target
    record: Summary
    window: int = AGENT_TURN_TOKENS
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

    def prefill_tps(self) -> float:
        return median([load.speed.prefill_tps for load in self.loads if load.speed.prefill_tps]) or 0

    def decode_tps(self, depth: int | None = None) -> float:
        runs = [tps for runs in self.samples(Goal.CHAT, depth).values() for tps in runs]
        return median(runs) or self.record.speed.decode_tps or 0

    def short_turn_ms(self) -> float | None:
        """The time of the longest of the short prompts that `tune --for agent` sends."""
        timed = [load.speed.short_prompt_ms for load in self.loads if load.speed.short_prompt_ms]
        return median([times[max(times)] for times in timed])

    def score(self, goal: Goal = Goal.CHAT, depth: int | None = None) -> float:
        """Higher is better: tok/s, or agent turns a second. A window too short for the turn scores nothing."""
        if goal is Goal.CHAT:
            return self.prefill_tps() if self.record.only_reads else self.decode_tps(depth)
        seconds = turn_s(self.prefill_tps(), self.decode_tps(depth))
        return 1 / seconds if seconds and self.window >= AGENT_TURN_TOKENS else 0

    def samples(self, goal: Goal, depth: int | None) -> Samples:
        """The score of each run, by its request."""
        pooled: dict[str, list[float]] = {}
        for speed in (load.speed for load in self.loads):
            for prompt, runs in (self._at_depth(speed, depth) if depth else speed.runs("decode")).items():
                if goal is Goal.AGENT:
                    runs = [1 / seconds for tps in runs if (seconds := turn_s(speed.prefill_tps, tps))]
                pooled.setdefault(prompt, []).extend(runs)
        return pooled

    def _at_depth(self, speed: Speed, depth: int) -> Samples:
        """The runs at depth write prose, on which speculation gains least, so they get its gain on all prompts."""
        prose = median(speed.by_prompt.get("prose", []))
        factor = speed.decode_tps / prose if self.rung.speculation.types and speed.decode_tps and prose else 1
        return {key: [tps * factor for tps in runs] for key, runs in speed.runs("decode at depth", depth).items()}

    @property
    def depths(self) -> set[int]:
        return {depth for load in self.loads for depth in load.speed.by_depth}


C = TypeVar("C", bound=Contender)


def turn_s(prefill_tps: float | None, decode_tps: float | None) -> float | None:
    if not (prefill_tps and decode_tps):
        return None
    return AGENT_PROMPT_TOKENS / prefill_tps + AGENT_ANSWER_TOKENS / decode_tps


def agent_turn_s(speed: Speed) -> float | None:
    return turn_s(speed.prefill_tps, speed.decode_tps)


def common_depth(contenders: Sequence[Contender]) -> int | None:
    """The depth at which they are ranked: the first at which all were timed, if there is one."""
    depths = [each.depths for each in contenders]
    return min(set.intersection(*depths), default=None) if depths else None


def is_clear(ratio: Ratio) -> bool:
    """Whether a ratio of two launches' speeds, in either direction, is more than noise. Every command asks this."""
    gap = max(ratio.value, 1 / ratio.value)
    return gap > _UNSAMPLED_NOISE if ratio.low is None else gap > CLOSE or (ratio.significant and gap > LOAD_NOISE)


def gain(one: Contender, other: Contender, goal: Goal = Goal.CHAT) -> Ratio | None:
    """How many times faster `one` is than `other`; None where either has no figure."""
    return _gain(one, other, goal, common_depth([one, other]))


def _gain(one: Contender, other: Contender, goal: Goal, depth: int | None) -> Ratio | None:
    mine, theirs = one.score(goal, depth), other.score(goal, depth)
    if not (mine and theirs):
        return None
    return speed_ratio(one.samples(goal, depth), other.samples(goal, depth)) or Ratio(mine / theirs)


def speedup(one: Contender, contenders: Sequence[Contender], goal: Goal = Goal.CHAT) -> tuple[Contender, Ratio] | None:
    """The baseline that `tune` measured at the same context and KV type, and the gain of `one` over it."""
    alike = [each for each in contenders if (each.rung.ctx, each.rung.kv) == (one.rung.ctx, one.rung.kv)]
    baseline = max((each for each in alike if each.is_baseline), key=lambda each: each.record.id, default=None)
    if baseline is None:
        return None
    if baseline.target == one.target:
        return baseline, Ratio(1, 1, 1)
    ratio = gain(one, baseline, rankable([one, baseline], goal))
    return (baseline, ratio) if ratio else None


def _clearly_faster(one: Contender, other: Contender, goal: Goal, depth: int | None) -> bool:
    if (ratio := _gain(one, other, goal, depth)) is None:
        return one.score(goal, depth) > other.score(goal, depth)
    return ratio.value > 1 and is_clear(ratio)


def rankable(contenders: Sequence[Contender], goal: Goal) -> Goal:
    """Where no window holds an agent's turn, decode decides."""
    return goal if any(each.score(goal) for each in contenders) else Goal.CHAT


def fastest(contenders: Sequence[C], goal: Goal = Goal.CHAT, selected: Target | None = None) -> C:
    """The simplest of those that the best figure does not clearly beat.

    It is never one that measured slower than a baseline, or than the `selected` launch.
    """
    goal, depth = rankable(contenders, goal), common_depth(contenders)
    if depth is None and (timed := Counter(each for one in contenders for each in one.depths)):
        # A launch that was never timed at depth must not keep the others from being ranked there.
        usual = min(timed, key=lambda each: (-timed[each], each))
        if timed[usual] > 1:
            winner = fastest([one for one in contenders if usual in one.depths], goal, selected)
            return fastest([winner, *(one for one in contenders if usual not in one.depths)], goal, selected)
    scores = {id(each): each.score(goal, depth) for each in contenders}
    best = max(contenders, key=lambda each: scores[id(each)])
    floor = max((scores[id(e)] for e in contenders if e.is_baseline or e.target.is_same(selected)), default=0)
    tied = [each for each in contenders if scores[id(each)] >= floor and not _clearly_faster(best, each, goal, depth)]
    tied = _with_most_on_the_gpu(tied)
    if goal is Goal.AGENT and (soonest := min(filter(None, (each.short_turn_ms() for each in tied)), default=None)):
        tied = [each for each in tied if (each.short_turn_ms() or 0) <= soonest * _SHORT_TURN_LEAD]
    return min(tied, key=lambda each: (_complexity(each), -scores[id(each)], -each.rung.ctx))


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
    asked, goal, others = goal, rankable(contenders, goal), [each for each in contenders if each is not winner]
    rival = min(others, key=lambda each: ratio.value if (ratio := gain(winner, each, goal)) else math.inf)
    depth = common_depth([winner, rival])
    if goal is Goal.AGENT and winner.score(goal) and rival.score(goal):
        figures = f"{1 / winner.score(goal, depth):.1f} s a turn against {1 / rival.score(goal, depth):.1f}"
    else:
        where = f" at depth {depth:,}" if depth else ""
        if depth and (winner.rung.speculation.types or rival.rung.speculation.types):
            where += " (estimated for all kinds of text)"
        figures = f"{winner.score(Goal.CHAT, depth):.2f} tok/s{where} against {rival.score(Goal.CHAT, depth):.2f}"
    noise = "" if _clearly_faster(winner, rival, goal, depth) else ", which is no faster beyond noise"
    instead = "" if goal is asked else f"; no window holds an agent's turn of {AGENT_TURN_TOKENS:,} tokens"
    return f"{figures} for {rival.target.typed}{noise}{instead}"
