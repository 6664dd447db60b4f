"""An answer, in the same terms whichever route gave it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from glmlaunch.core.speed import Sample


@dataclass(frozen=True)
class Reply:
    """A streamed one holds its own text and tokens, and the counts so far.

    `tokens` and `drafted` are None where the server does not tell. `ended` is false at a limit.
    `top` has the likeliest tokens' log-probabilities at each position.
    """

    text: str = ""
    tokens: list[int] | None = None
    count: int = 0
    ended: bool = False
    depth: int = 0
    prefilled: int = 0
    prompt_ms: float = 0
    decode_ms: float = 0
    drafted: int | None = None
    accepted: int = 0
    top: list[dict[int, float]] = field(default_factory=list)

    @property
    def units(self) -> Sequence[int] | Sequence[str]:
        """What two replies are compared by: tokens, or else words."""
        return re.findall(r"\s*\S+|\s+", self.text) if self.tokens is None else self.tokens

    def sample(self, workload: str, depth: int | None = None) -> Sample:
        return Sample(
            workload=workload,
            depth=self.depth if depth is None else depth,
            prompt_tokens=self.prefilled,
            prompt_ms=self.prompt_ms,
            tokens=self.count,
            decode_ms=self.decode_ms,
            drafted=self.drafted or 0,
            accepted=self.accepted,
        )


def timing_fields(body: dict[str, Any]) -> dict[str, Any]:
    """The fields of a Reply that llama-server's `timings` fill, on any route."""
    if not (timings := body.get("timings")):
        return {}
    return {
        "prefilled": int(timings.get("prompt_n") or 0),
        "prompt_ms": float(timings.get("prompt_ms") or 0),
        "decode_ms": float(timings.get("predicted_ms") or 0),
        "drafted": int(timings.get("draft_n") or 0),
        "accepted": int(timings.get("draft_n_accepted") or 0),
    }


def first_difference(one: Reply, other: Reply) -> int | None:
    """Where two replies part; the shorter one's length if it only ends sooner."""
    mine, theirs = one.units, other.units
    shared = shared_length(mine, theirs)
    return None if shared == len(mine) == len(theirs) else shared


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def made_no_draft(replies: Iterable[Reply]) -> bool:
    """False where the server does not count its drafts."""
    return all(reply.drafted == 0 for reply in replies)
