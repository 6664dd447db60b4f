"""Time an agent's steps at depth: appends of several sizes, then answers of new and of copied text.

The answers are dictated to the server, so that every launch decodes the same tokens.
"""

import time
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import Any

from glmlaunch.engine.client import Client
from glmlaunch.probe import prompts

# On both sides of the 32 tokens from which llama.cpp sends the CPU's experts to the GPU.
_APPENDS = (16, 48, 276, 947)
_LONG_APPEND, _LONGEST_APPEND = 2048, 4096
# The lengths of the passages in a copying answer. N-gram drafts of each length gain as much on it as on real answers.
COPIED_PASSAGES = (47, 12, 30, 12, 44, 12, 12, 102)
# Between two passages the answer skips this many tokens. After the last, the source goes on, to be drafted in vain.
_SKIPPED, _SOURCE_TAIL = 3, 64
SOURCE_TOKENS = sum(COPIED_PASSAGES) + _SKIPPED * len(COPIED_PASSAGES) + _SOURCE_TAIL
_DICTATION_TRIALS, _LEAST_DICTATION_TRIALS, _DICTATION_TRIALS_S = 24, 5, 1.5


def append_sizes(room: int, ubatch: int) -> list[int]:
    """Those that fit in `room` tokens. The last is a whole number of micro-batches, where there is room for that."""
    sizes = [size for size, total in zip(_APPENDS, accumulate(_APPENDS), strict=True) if total <= room]
    longest = min(max(_LONG_APPEND, ubatch), _LONGEST_APPEND, room - sum(sizes))
    return [*sizes, longest] if sizes and longest > sizes[-1] else sizes


def text_tokens(client: Client, text: str, count: int) -> list[int]:
    """Exactly `count` tokens, with filler after a text that is too short."""
    return client.tokenize(f"{text} {prompts.filler(count, seed=count)}")[:count]


def copying_answer(source: Sequence[int]) -> list[int]:
    answer, at = list[int](), 0
    for length in COPIED_PASSAGES:
        answer += source[at : at + length]
        at += length + _SKIPPED
    return answer


def dictation(tokens: Sequence[int], decoy: int) -> dict[str, Any]:
    """The options that make a server write `tokens`. It still drafts and checks its drafts.

    A grammar costs time only where the sampler's first choice breaks it. With the `decoy` as that choice it always
    does, so the cost is the same for every token, and can be taken off.
    """
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
    return {"grammar": grammar, "logit_bias": [[decoy, 1000.0]], "ignore_eos": False}


def dictation_ms(client: Client, token: int, decoy: int) -> float:
    """What dictating adds to one token: the same single step, timed with and without it."""
    options = dictation([token], decoy)
    free, dictated, started = list[float](), list[float](), time.monotonic()
    while len(free) < _DICTATION_TRIALS:
        for times, own in ((free, options | {"grammar": ""}), (dictated, options)):
            times.append(client.complete([token], 1, id_slot=0, **own).sample("dictation", 1).prompt_ms)
        if len(free) >= _LEAST_DICTATION_TRIALS and time.monotonic() - started > _DICTATION_TRIALS_S:
            break
    return max(median(with_it - without for with_it, without in zip(dictated, free, strict=True)), 0)
