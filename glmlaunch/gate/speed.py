"""Which rung is faster: the one rule for `serve`, `use`, `tune`, `probe` and `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from glmlaunch.core.measurement import Speed, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.stats import Ratio, speed_ratio
from glmlaunch.core.target import Target

AGENT_PROMPT_TOKENS, AGENT_ANSWER_TOKENS = 12_000, 500
AGENT_TURN_TOKENS = AGENT_PROMPT_TOKENS + AGENT_ANSWER_TOKENS
# Two loads of one launch differ by at least this much, whatever the runs within each say.
LOAD_NOISE = 1.03
# Figures without repeats, such as reported ones, have no interval to judge by.
_UNSAMPLED_NOISE = 1.05


class Goal(StrEnum):
    CHAT = "chat"
    AGENT = "agent"


@dataclass(frozen=True)
class Contender:
    """A launch with the record of its speed. `window` is the tokens that one of its slots holds."""

    target: Target
    record: Summary
    window: int = AGENT_TURN_TOKENS
    passes: tuple[Summary, ...] = ()

    @property
    def rung(self) -> Rung:
        return self.target.rung

    def score(self, goal: Goal = Goal.CHAT) -> float:
        """Higher is better: tok/s, or agent turns a second. A window too short for the turn scores nothing."""
        if goal is Goal.CHAT:
            return self.record.speed.decode_tps or 0
        seconds = agent_turn_s(self.record.speed)
        return 1 / seconds if seconds and self.window >= AGENT_TURN_TOKENS else 0


C = TypeVar("C", bound=Contender)


def agent_turn_s(speed: Speed) -> float | None:
    if not (speed.prefill_tps and speed.decode_tps):
        return None
    return AGENT_PROMPT_TOKENS / speed.prefill_tps + AGENT_ANSWER_TOKENS / speed.decode_tps


def is_clear(ratio: Ratio) -> bool:
    """Whether a ratio of two loads' speeds, in either direction, is more than noise."""
    gap = max(ratio.value, 1 / ratio.value)
    return gap > _UNSAMPLED_NOISE if ratio.low is None else ratio.significant and gap > LOAD_NOISE


def gain(one: Contender, other: Contender, goal: Goal = Goal.CHAT) -> Ratio | None:
    """How many times faster `one` is than `other`; None where either has no figure."""
    if not (one.score(goal) and other.score(goal)):
        return None
    sampled = speed_ratio(one.record.speed.by_prompt, other.record.speed.by_prompt) if goal is Goal.CHAT else None
    return sampled or Ratio(one.score(goal) / other.score(goal))


def clearly_faster(one: Contender, other: Contender, goal: Goal = Goal.CHAT) -> bool:
    ratio = gain(one, other, goal)
    return one.score(goal) > other.score(goal) if ratio is None else ratio.value > 1 and is_clear(ratio)


def fastest(contenders: Sequence[C], goal: Goal = Goal.CHAT) -> C:
    """The simplest of those that the best figure does not clearly beat."""
    if not any(each.score(goal) for each in contenders):
        goal = Goal.CHAT
    best = max(contenders, key=lambda each: each.score(goal))
    tied = [each for each in contenders if not clearly_faster(best, each, goal)]
    tied = [each for each in tied if not any(_places_more_on_the_gpu(other, each) for other in tied)]
    return min(tied, key=lambda each: (_complexity(each), -each.score(goal), -each.rung.ctx))


def _complexity(one: Contender) -> tuple[int, int]:
    return len(one.rung.speculation.types), len(one.target.overlay.settings)


def _places_more_on_the_gpu(one: Contender, other: Contender) -> bool:
    """One block of experts gains less than two loads differ by, so a tie says nothing against it."""
    alike = replace(one.target, rung=replace(one.rung, n_cpu_moe=other.rung.n_cpu_moe)) == other.target
    return alike and one.rung.cpu_layers < other.rung.cpu_layers and bool(one.record.memory.devices)


def why_fastest(winner: Contender, contenders: Sequence[Contender], goal: Goal = Goal.CHAT) -> str:
    """The winner's figure against the best of the others."""
    rival = max((each for each in contenders if each is not winner), key=lambda each: each.score(goal))
    if goal is Goal.AGENT and winner.score(goal) and rival.score(goal):
        figures = f"{1 / winner.score(goal):.1f} s a turn against {1 / rival.score(goal):.1f}"
    else:
        figures = f"{winner.score():.2f} tok/s against {rival.score():.2f}"
    noise = "" if clearly_faster(winner, rival, goal) else ", which is no faster beyond noise"
    return f"{figures} for {rival.target.typed}{noise}"
