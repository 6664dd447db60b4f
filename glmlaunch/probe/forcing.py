"""Teacher forcing: what a server predicts at each position of a given text, whatever it would have written itself."""

import random
from collections.abc import Callable, Sequence
from math import exp
from typing import Any

from glmlaunch.core.passage import Passage, Top
from glmlaunch.engine.answers import require_logits
from glmlaunch.engine.client import Client, Completion

TOP_TOKENS = 20
# The tokens of one request. Several, so that speculation runs; few, since those after a departure are wasted.
RUN = 6

# A prompt, the tokens to generate, and whether the server holds the start of that prompt already.
Ask = Callable[[Sequence[int], int, bool], Completion]


def asking(client: Client, **options: Any) -> Ask:
    """Its answers have tokens, and no NaN or flat logits."""

    def ask(prompt: Sequence[int], tokens: int, cached: bool) -> Completion:
        answer = client.complete(prompt, tokens, n_probs=TOP_TOKENS, id_slot=0, cache_prompt=cached, **options)
        require_logits(answer)
        return answer

    return ask


def compose(ask: Ask, prompt: Sequence[int], count: int, *, sampled: bool = False) -> Passage:
    """A new text, one token a request, so that none is drafted. A long one is `sampled`, since greedy text loops."""
    chance, tokens, picks, tops = random.Random(1), list[int](), [], []
    while len(tokens) < count:
        pick, top = ask([*prompt, *tokens], 1, bool(tokens)).predictions[0]
        tokens.append(_drawn(top, pick, chance) if sampled else pick)
        picks.append(pick)
        tops.append(top)
    return Passage(prompt=tuple(prompt), tokens=tuple(tokens), picks=tuple(picks), tops=tuple(tops))


def follow(ask: Ask, text: Passage, run: int = RUN) -> Passage:
    """`text` as this server sees it. Where its own answer departs from the text, it is put back on it."""
    picks, tops = list[int](), []
    while (done := len(picks)) < len(text.tokens):
        answer = ask([*text.prompt, *text.tokens[:done]], min(run, len(text.tokens) - done), done > 0)
        for (pick, top), token in zip(answer.predictions, text.tokens[done:], strict=False):
            picks.append(pick)
            tops.append(top)
            if pick != token:
                break
    return text.model_copy(update={"picks": tuple(picks), "tops": tuple(tops)})


def every(stride: int, text: Passage) -> Passage:
    """Every `stride`th position of a view, for comparing with `in_strides`."""
    return text.model_copy(update={"picks": text.picks[::stride], "tops": text.tops[::stride]})


def in_strides(ask: Ask, text: Passage, stride: int) -> Passage:
    """The server takes the text several tokens at a time, which rounds differently from one by one."""
    ends = range(0, len(text.tokens), stride)
    picks, tops = zip(*(ask([*text.prompt, *text.tokens[:end]], 1, True).predictions[0] for end in ends), strict=True)
    return text.model_copy(update={"picks": picks, "tops": tops})


def _drawn(top: Top, pick: int, chance: random.Random) -> int:
    """The greedy token is the best that does not end the text, so none above it may be drawn."""
    allowed = {token: exp(value) for token, value in top.items() if pick in top and value <= top[pick]}
    return chance.choices(list(allowed), list(allowed.values()))[0] if any(allowed.values()) else pick
