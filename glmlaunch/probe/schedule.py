"""What a probe will ask, worked out before the load."""

import math
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Tuning
from glmlaunch.core.rung import Rung
from glmlaunch.core.work import AGENT_SESSION, CHAT, FULL_WINDOW
from glmlaunch.probe import prompts, steps

DEPTHS = (4096, 32768, 131072)
DEFAULT_TOKENS = 256
DEPTH_RUNS, DEPTH_TOKENS = 3, 64
SPARE_TOKENS = 8
_WARM_UP_TOKENS = 16
# An expert cache behaves as in service only once it is full.
_CACHE_WARM_UP_TOKENS = 96
# A greedy answer can fall into a loop, which asks for the same few experts and flatters a cache.
_SAMPLED = {"temperature": 1.0, "top_k": 100}
# These learn from earlier requests, so a repeated prompt would measure their memory of it.
_LEARNING_TYPES = frozenset({"ngram-mod", "ngram-cache"})
SHORTEST_WINDOW_FOR_STEPS = 1024
# A depth above this share of the steps' depth would leave no room for their appends.
_BEFORE_THE_STEPS = 0.6
# The copying answer is as long as this many runs at depth, until it has all its passages.
_COPYING_RUNS = 6


def depths_for(window: int, answer_tokens: int) -> list[int]:
    """The standard depths that leave room for an answer, and one at 90% of the window or more."""
    depths = [depth for depth in DEPTHS if depth + answer_tokens + SPARE_TOKENS <= window]
    deepest = math.ceil(window * FULL_WINDOW)
    return depths if depths and depths[-1] >= deepest else [*depths, deepest]


@dataclass(frozen=True)
class Schedule:
    """`step_depth` is the one of the `depths` at which an agent's steps are timed, or 0.

    With `has_draft` a head or model drafts, which can predict only the model's own text and not a dictated one.
    A load of `tune` without such a draft `is_brief`: it is ranked by the steps, so it asks little beside them.
    """

    window: int
    tokens: int
    rounds: int
    batch: int
    batch_runs: int
    ubatch: int
    depths: tuple[int, ...]
    step_depth: int
    slots: int
    slot_depth: int
    image: bool
    quick: bool
    has_cache: bool
    has_draft: bool
    is_brief: bool
    tuning: Tuning | None

    @classmethod
    def of(
        cls,
        command: Command,
        rung: Rung,
        *,
        quick: bool,
        tokens: int,
        rounds: int | None = None,
        tuning: Tuning | None = None,
    ) -> "Schedule":
        window, slots = command.window, command.slots
        tokens = max(min(tokens, window // 2), 2)
        depths = [] if quick else depths_for(window, DEPTH_RUNS * min(tokens, DEPTH_TOKENS))
        step_depth = 0
        if window >= SHORTEST_WINDOW_FOR_STEPS and (tuning or not quick):
            work = CHAT if quick and tuning and tuning.goal == "chat" else AGENT_SESSION
            step_depth = work.depth_in(window)
            apart = [depth for depth in depths if not _BEFORE_THE_STEPS * step_depth < depth <= step_depth]
            depths = sorted([*apart, step_depth])
        single_round = quick or not _LEARNING_TYPES.isdisjoint(rung.speculation.types)
        slot_depth = math.ceil(command.sure_window * FULL_WINDOW)
        is_brief = bool(tuning and quick and step_depth and not rung.speculation.has_draft)
        batch = max(0 if is_brief else command.batch, 2 * command.ubatch)
        return cls(
            window=window,
            tokens=tokens,
            rounds=rounds or (1 if single_round else 2),
            batch=max(min(batch, window - SPARE_TOKENS), 1),
            batch_runs=min(rounds or (1 if quick else 2), 2),
            ubatch=command.ubatch,
            depths=tuple(depths),
            step_depth=step_depth,
            slots=slots,
            slot_depth=0 if slots == 1 else min(command.batch, slot_depth) if quick else slot_depth,
            image=command.value(Setting.PROJECTOR) is not None,
            quick=quick,
            has_cache=command.number(Setting.EXPERT_CACHE, 0) > 0,
            has_draft=rung.speculation.has_draft,
            is_brief=is_brief,
            tuning=tuning,
        )

    @property
    def warm_up_tokens(self) -> int:
        return min(self.tokens, _CACHE_WARM_UP_TOKENS if self.has_cache else _WARM_UP_TOKENS)

    def run_tokens(self, depth: int) -> int:
        """The length of one run at a depth, such that all the answers there fit in the window."""
        runs = 2 * DEPTH_RUNS + _COPYING_RUNS if depth == self.step_depth else DEPTH_RUNS
        return min(self.tokens, DEPTH_TOKENS, (self.window - depth - SPARE_TOKENS) // runs)

    @property
    def short_prompts(self) -> dict[str, str]:
        return {"prose": prompts.PROSE} if self.is_brief else prompts.PROMPTS

    @property
    def own_runs(self) -> int:
        """Runs of the model's own text at each depth. A quick probe needs them only to judge a draft."""
        return DEPTH_RUNS if self.has_draft or not self.quick else 0

    @property
    def fresh_tokens(self) -> int:
        """An agent copies most of what it writes, so one run of new text is enough to tune for it."""
        runs = 1 if self.is_brief and self.tuning and self.tuning.goal == "agent" else DEPTH_RUNS
        return runs * self.run_tokens(self.step_depth) if self.step_depth and not self.has_draft else 0

    @property
    def copied_tokens(self) -> int:
        wanted = _COPYING_RUNS * self.run_tokens(self.step_depth) if self.step_depth else 0
        return min(wanted, sum(steps.COPIED_PASSAGES))

    def sampling(self, workload: str) -> dict[str, Any]:
        """`tune` sets launches with and without a cache side by side at depth, so there it samples in both."""
        return _SAMPLED if self.has_cache or (self.tuning and workload == "depth") else {}

    @property
    def prefill_tokens(self) -> int:
        return self.batch * self.batch_runs + max(self.depths, default=0) + self.slots * self.slot_depth

    @property
    def decode_tokens(self) -> int:
        at_depth = self.own_runs * sum(map(self.run_tokens, self.depths)) + self.fresh_tokens + self.copied_tokens
        return self.warm_up_tokens + self.rounds * len(self.short_prompts) * self.tokens + at_depth
