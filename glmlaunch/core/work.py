"""The work that launches are ranked by, and how long it takes at the speeds that a probe measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from glmlaunch.core.schema import Model

# A window counts as full at this share, which leaves room for answers.
FULL_WINDOW = 0.9


@dataclass(frozen=True)
class Work:
    """A first prompt, then `steps` of an append and an answer, with `depth` tokens in the window.

    `appends` has the share of the steps that add each number of tokens. `copying` is the share of an answer that
    repeats passages from the window.
    """

    name: str
    first_prompt: int
    steps: int
    appends: Mapping[int, float]
    answer: int
    copying: float
    depth: int

    @property
    def mean_append(self) -> float:
        return sum(tokens * share for tokens, share in self.appends.items())

    def describe(self) -> str:
        return (
            f"{self.name.capitalize()} is a first prompt of {self.first_prompt:,} tokens, then {self.steps} steps that "
            f"each add {self.mean_append:,.0f} tokens on average and write {self.answer}."
        )

    def depth_in(self, window: int) -> int:
        return min(self.depth, math.ceil(window * FULL_WINDOW))


# After the statistics of public coding-agent sessions, which docs/reference/tune.md gives.
AGENT_SESSION = Work(
    name="an agent's session",
    first_prompt=22_000,
    steps=45,
    appends={16: 0.125, 48: 0.25, 276: 0.25, 947: 0.2, 2788: 0.125, 12_440: 0.05},
    answer=440,
    copying=0.72,
    depth=32_768,
)
CHAT = Work(
    name="a chat", first_prompt=1000, steps=10, appends={48: 0.75, 276: 0.25}, answer=500, copying=0.1, depth=4096
)


class Times(NamedTuple):
    """The seconds that some work takes, in its three parts, with `depth` tokens in the window."""

    work: Work
    depth: int
    first_prompt_s: float
    appends_s: float
    answers_s: float

    @property
    def total_s(self) -> float:
        return self.first_prompt_s + self.appends_s + self.answers_s

    @property
    def decode_tps(self) -> float:
        return self.work.steps * self.work.answer / self.answers_s

    @property
    def mean_append_s(self) -> float:
        return self.appends_s / self.work.steps


class StepSpeed(Model):
    """How fast one load took an agent's steps, with `depth` tokens in the window.

    `append_s` has the seconds for appends of several sizes. The others are seconds for one token: of new text and of
    copied text at that depth, and of a prompt and of new text at the start of the window.
    """

    depth: int
    append_s: dict[int, float]
    fresh_s: float
    copied_s: float
    shallow_prompt_s: float
    shallow_fresh_s: float

    def times(self, work: Work, depth: int) -> Times:
        """`depth` is at most the measured one. A token's cost grows in a straight line with the depth."""
        longest = max(self.append_s)
        deep_prompt_s = self.append_s[longest] / longest

        def scale(shallow_s: float, deep_s: float, at: float) -> float:
            return 1 - max(1 - shallow_s / deep_s, 0) * (1 - at / self.depth)

        first = deep_prompt_s * scale(self.shallow_prompt_s, deep_prompt_s, min(work.first_prompt / 2, depth))
        append_s = sum(share * self._append_s(tokens) for tokens, share in work.appends.items())
        token_s = work.copying * self.copied_s + (1 - work.copying) * self.fresh_s
        return Times(
            work,
            depth,
            work.first_prompt * first,
            work.steps * append_s * scale(self.shallow_prompt_s, deep_prompt_s, depth),
            work.steps * work.answer * token_s * scale(self.shallow_fresh_s, self.fresh_s, depth),
        )

    def _append_s(self, tokens: int) -> float:
        """The server reads a long append batch by batch, and each batch takes about as long as the longest timed."""
        longest = max(self.append_s)
        batches, rest = divmod(tokens, longest)
        pairs = pairwise([(0, 0.0), *sorted(self.append_s.items())])
        (low, low_s), (high, high_s) = next(pair for pair in pairs if rest <= pair[1][0])
        return batches * self.append_s[longest] + low_s + (high_s - low_s) * (rest - low) / (high - low)
