"""llama.cpp's /completion, on a server of ik_llama.cpp.

The fork's own /completion gives neither token ids nor draft counts. Its /v1/completions has both, the ids only
among the probabilities. Those differ from llama.cpp's in three ways, which are undone here so that one model
compares across engines: a token that ends inside a character is left out, biases change them, and their sum is off.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

ROUTE = "/v1/completions"
# What its answers have in their Server header.
SERVER = "ik_llama.cpp"

Json = dict[str, Any]

# A grammar leaves the probabilities alone, and this one makes the token whole text, so that they are reported.
_ONE_WHOLE_TOKEN = {"n_predict": 1, "grammar": 'root ::= "a"', "stop": [], "post_sampling_probs": False}
_UNBIASED = {"ignore_eos": False, "logit_bias": []}


def request(body: Json) -> Json:
    """Probabilities after sampling are of the few tokens left, so asking for them does not slow a timed run."""
    return body if body.get("n_probs") else {**body, "n_probs": 1, "post_sampling_probs": True}


def events(body: Json, source: Iterable[Json]) -> Iterator[Json]:
    """`source` is the stream for `request(body)`."""
    for event in source:
        yield _translated(body, event) if event.get("choices") else event


def _translated(body: Json, answer: Json) -> Json:
    choice, usage = answer["choices"][0], answer["usage"]
    positions = (choice["logprobs"] or {}).get("content", [])
    # Its own finish_reason is `stop` however the answer ended.
    ended_early = usage["completion_tokens"] < body.get("n_predict", 0)
    is_last = choice["finish_reason"] is not None
    return {
        "content": choice["text"],
        "tokens": [position["id"] for position in positions],
        "completion_probabilities": positions if body.get("n_probs") else [],
        "tokens_predicted": usage["completion_tokens"],
        "tokens_evaluated": usage["prompt_tokens"],
        "stop": is_last,
        "stop_type": ("eos" if ended_early else "limit") if is_last else "none",
        "timings": answer.get("timings"),
    }


class Completions:
    """The whole answers of one server. `post` sends a body to a route."""

    def __init__(self, post: Callable[[str, Json], Any]) -> None:
        self.post = post

    def complete(self, body: Json) -> Json:
        """With `n_probs` the answer ends at the first token that a bias chose, since the server went on without it."""
        wants_probabilities = bool(body.get("n_probs"))
        counts_tail_twice = wants_probabilities and self._counts_tail_twice
        sent = request(body | _UNBIASED if wants_probabilities else body)
        answer = self.post(ROUTE, sent)
        positions = self._without_gaps(sent, answer)
        if wants_probabilities:
            positions = self._with_bias(body, positions)
        if counts_tail_twice:
            positions = list(map(_normalized, positions))
        answer["choices"][0]["logprobs"] = {"content": positions}
        return _translated(body, answer)

    def _without_gaps(self, sent: Json, answer: Json) -> list[Json]:
        """The token that completes a character has all of its bytes. Those before it are asked for again."""
        given = _positions(answer)
        missing, positions = answer["usage"]["completion_tokens"] - len(given), list[Json]()
        for position in given:
            own = next((each for each in _top(position) if each["id"] == position["id"]), position)
            earlier_bytes = len(position["bytes"]) - len(own["bytes"])
            while missing > 0 and earlier_bytes > 0 and _starts_with_part(position, own):
                positions.append(self._likeliest(sent, positions))
                missing, earlier_bytes = missing - 1, earlier_bytes - len(positions[-1]["bytes"])
            positions.append(position)
        if answer["choices"][0]["text"].endswith("\ufffd"):
            for _ in range(missing):
                positions.append(self._likeliest(sent, positions))
        return positions

    def _with_bias(self, body: Json, positions: list[Json]) -> list[Json]:
        for index, position in enumerate(positions):
            # The end of the text is among the tokens that have no bytes.
            if body.get("logit_bias") or (body.get("ignore_eos") and not position["bytes"]):
                chosen = self._likeliest(body, positions[:index])
                if chosen["id"] != position["id"]:
                    return [*positions[:index], position | {"id": chosen["id"]}]
        return positions

    def _likeliest(self, body: Json, before: list[Json]) -> Json:
        """The greedy token after the prompt and `before`."""
        prompt = body["prompt"]
        if isinstance(prompt, str):
            prompt = self.post("/tokenize", {"content": prompt, "add_special": True})["tokens"]
        prompt = [*prompt, *(position["id"] for position in before)]
        (position,) = _positions(self.post(ROUTE, body | _ONE_WHOLE_TOKEN | {"prompt": prompt, "cache_prompt": True}))
        return position | _top(position)[0]

    @cached_property
    def _counts_tail_twice(self) -> bool:
        """Whether the top token's probability depends on how many are asked for, as in the builds of 2026."""
        body = _ONE_WHOLE_TOKEN | {"prompt": "A", "cache_prompt": False, "temperature": 0}
        answers = (self.post(ROUTE, body | {"n_probs": count}) for count in (1, 100))
        among_few, among_many = (_top(_positions(answer)[0])[0]["logprob"] for answer in answers)
        return None not in (among_few, among_many) and bool(among_many - among_few > 1e-3)


def _positions(answer: Json) -> list[Json]:
    return list((answer["choices"][0]["logprobs"] or {}).get("content", []))


def _top(position: Json) -> list[Json]:
    return list(position.get("top_logprobs") or position.get("top_probs") or [])


def _starts_with_part(position: Json, own: Json) -> bool:
    """Text that was held back as the start of a stop word also comes with a later token, and is no gap."""
    return any(byte > 0x7F for byte in position["bytes"][: len(position["bytes"]) - len(own["bytes"])])


def _normalized(position: Json) -> Json:
    """The server divided by head + 2 x tail, where the head is what it lists. NaN travels as null."""
    top = _top(position)
    if any(each["logprob"] is None for each in top):
        return position
    shift = -math.log((1 + sum(math.exp(each["logprob"]) for each in top)) / 2)
    return position | {"top_logprobs": [each | {"logprob": each["logprob"] + shift} for each in top]}
