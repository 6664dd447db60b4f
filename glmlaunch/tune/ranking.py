"""What makes one measured rung better than another. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from glmlaunch.core.measurement import Speed, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Target

AGENT_PROMPT_TOKENS, AGENT_ANSWER_TOKENS = 12_000, 500
AGENT_TURN_TOKENS = AGENT_PROMPT_TOKENS + AGENT_ANSWER_TOKENS
DRAFT_LENGTHS = range(1, 7)
# Less than this is not worth a load, or a more complicated rung.
WORTHWHILE_GAIN = 1.03
_CLEAR_LOSS = 0.9
_MOST_DRAFT_LENGTHS = 3


class Goal(StrEnum):
    CHAT = "chat"
    AGENT = "agent"


def agent_turn_s(speed: Speed) -> float | None:
    if not (speed.prefill_tps and speed.decode_tps):
        return None
    return AGENT_PROMPT_TOKENS / speed.prefill_tps + AGENT_ANSWER_TOKENS / speed.decode_tps


@dataclass(frozen=True)
class Tuned:
    """An admitted rung. `ubatch` is set where it was measured with a size that the profile does not have."""

    target: Target
    record: Summary
    window: int
    ubatch: int | None = None

    @property
    def rung(self) -> Rung:
        return self.target.rung

    def score(self, goal: Goal) -> float:
        """Higher is better: tok/s, or agent turns a second. A window too short for the turn scores nothing."""
        if goal is Goal.CHAT:
            return self.record.speed.decode_tps or 0
        seconds = agent_turn_s(self.record.speed)
        return 1 / seconds if seconds and self.window >= AGENT_TURN_TOKENS else 0

    def merit(self, goal: Goal) -> float:
        """Speculation must earn its place, so plain decode wins a near tie."""
        return self.score(goal) / (WORTHWHILE_GAIN if self.rung.speculation.types else 1)

    def beats(self, other: "Tuned", goal: Goal) -> bool:
        """In every respect: context, KV precision, speed and VRAM."""
        mine, theirs = (
            (one.rung.ctx, one.rung.kv_bits, one.merit(goal), -(one.record.memory.vram_mib or 0))
            for one in (self, other)
        )
        return (
            mine != theirs
            and all(a >= b for a, b in zip(mine, theirs, strict=True))
            and not other.outplaces(self, goal)
        )

    def outplaces(self, other: "Tuned", goal: Goal) -> bool:
        """Whether this is `other` with more experts on the GPU, and not clearly slower.

        One block gains less than two loads differ by, so a near tie says nothing against it.
        """
        alike = self.ubatch == other.ubatch and replace(self.rung, n_cpu_moe=other.rung.n_cpu_moe) == other.rung
        fewer = self.rung.cpu_layers < other.rung.cpu_layers and bool(self.record.memory.devices)
        return alike and fewer and self.score(goal) * WORTHWHILE_GAIN >= other.score(goal)


def fastest(tuned: Sequence[Tuned], goal: Goal) -> Tuned:
    placed = (one for one in tuned if not any(other.outplaces(one, goal) for other in tuned))
    return max(placed, key=lambda one: (one.merit(goal), one.merit(Goal.CHAT)))


def longest(tuned: Sequence[Tuned], goal: Goal) -> Tuned:
    ctx = max(one.rung.ctx for one in tuned)
    return fastest([one for one in tuned if one.rung.ctx == ctx], goal)


def lengths_worth_a_load(length: int, acceptance: float, gain: float, tried: Collection[int]) -> list[int]:
    """`length` is the best so far, with its `gain` over plain decode. A clear loser is not worth placing better."""
    better = _promising_length(length, acceptance, gain, tried) if len(tried) < _MOST_DRAFT_LENGTHS else None
    return [length] * (gain > _CLEAR_LOSS) + ([better] if better else [])


def _promising_length(length: int, acceptance: float, gain: float, tried: Collection[int]) -> int | None:
    """An untried draft length that should clearly beat both this one and plain decode.

    Each draft token is taken to survive with one chance, and to add one cost to its cycle.
    """
    chance = _survival_chance(length, acceptance)

    def tokens(drafted: int) -> float:
        return sum(chance**position for position in range(drafted + 1))

    cost = max(tokens(length) / gain - 1, 0) / length
    expected = {drafted: tokens(drafted) / (1 + drafted * cost) for drafted in DRAFT_LENGTHS if drafted not in tried}
    best = max(expected, key=expected.__getitem__, default=None)
    return best if best and expected[best] > max(gain, 1) * WORTHWHILE_GAIN else None


def _survival_chance(length: int, acceptance: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        kept = sum(middle**position for position in range(1, length + 1)) / length
        low, high = (middle, high) if kept < acceptance else (low, middle)
    return low
