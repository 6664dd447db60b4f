"""llama.cpp's /completion, on a server of ik_llama.cpp.

The fork's own /completion gives neither token ids nor draft counts. Its /v1/completions has both, the ids only
among the probabilities. Those differ from llama.cpp's in three ways, which are undone here so that one model
compares across engines: a token that ends inside a character is left out, biases change them, and their sum is off.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

ROUTE = "/v1/completions"
# What its answers have in their Server header.
SERVER = "ik_llama.cpp"

Json = dict[str, Any]

# It is silent until a prompt is done, so a longer one goes in pieces. Each holds the largest batch in common use.
_PIECE_TOKENS = 8192
# A grammar leaves the probabilities alone, and this one makes the token whole text, so that they are reported.
_ONE_WHOLE_TOKEN = {"n_predict": 1, "grammar": 'root ::= "a"', "stop": [], "post_sampling_probs": False}
_UNBIASED = {"ignore_eos": False, "logit_bias": []}


class Client(Protocol):
    def get(self, path: str) -> Any: ...
    def post(self, path: str, body: Json) -> Any: ...
    def stream(self, path: str, body: Json) -> Iterator[Any]: ...
    def tokenize(self, text: str, *, add_special: bool) -> list[int]: ...


class Completions:
    """The answers of one server, in the form of llama.cpp's."""

    def __init__(self, client: Client) -> None:
        self.client = client
        # Its `ignore_eos` bans one token, and a model such as GLM has several that end the text.
        self._end_tokens: set[int] = set()
        self._last_prompts: dict[int | None, Any] = {}

    def complete(self, body: Json) -> Json:
        answer = self._with_probabilities(body) if body.get("n_probs") else self._timed(body)
        return _translated(body, answer)

    def stream(self, body: Json) -> Iterator[Json]:
        earlier = {"prompt_n": 0, "prompt_ms": 0.0}
        ends = self._piece_ends(body)
        for end in ends:
            timings = self._post(body | {"prompt": body["prompt"][:end], "n_predict": 1})["timings"]
            earlier = {key: total + timings[key] for key, total in earlier.items()}
            cached = end - earlier["prompt_n"]
            yield {"prompt_progress": {"cache": cached, "processed": end, "time_ms": earlier["prompt_ms"]}}
            body = body | {"cache_prompt": True}
        for event in self.client.stream(ROUTE, self._request(body)):
            if timings := event.get("timings"):
                timings |= {key: total + timings[key] for key, total in earlier.items()}
            yield _translated(body, event) if event.get("choices") else event

    def _piece_ends(self, body: Json) -> range:
        """A piece that ended inside what the slot holds would throw the rest away, so the slot must be known."""
        prompt, last = body["prompt"], self._last_prompts.get(body.get("id_slot"))
        if not (body.get("return_progress") and "id_slot" in body and isinstance(prompt, list)):
            return range(0)
        held = _shared_length(prompt, last) if body.get("cache_prompt") and isinstance(last, list) else 0
        return range(held + _PIECE_TOKENS, len(prompt), _PIECE_TOKENS)

    def _post(self, body: Json) -> Json:
        return dict(self.client.post(ROUTE, self._request(body)))

    def _request(self, body: Json) -> Json:
        prompt = self._last_prompts[body.get("id_slot")] = body["prompt"]
        if not body.get("n_probs"):
            # Probabilities after sampling are of the few tokens left, so asking for them does not slow a timed run.
            body = body | {"n_probs": 1, "post_sampling_probs": True}
        if body.get("ignore_eos"):
            bans = [[token, False] for token in self._end_tokens]
            body = body | {"logit_bias": [*body.get("logit_bias", ()), *bans]}
        if isinstance(prompt, list) and self._takes_only_text:
            own = prompt[_shared_length(prompt, self._first_tokens) :]
            body = body | {"prompt": self.client.post("/detokenize", {"tokens": own})["content"]}
        return body

    def _timed(self, body: Json) -> Json:
        answer = self._post(body)
        while body.get("ignore_eos"):
            if (token := _end_token(body, answer)) is None or token in self._end_tokens:
                break
            self._end_tokens.add(token)
            answer = self._post(body)
        return _with_positions(answer, self._without_gaps(body, answer))

    def _with_probabilities(self, body: Json) -> Json:
        """The answer ends at the first token that a bias chose, since the server went on without it."""
        counts_tail_twice, unbiased = self._counts_tail_twice, body | _UNBIASED
        answer = self._post(unbiased)
        positions = self._with_bias(body, self._without_gaps(unbiased, answer))
        return _with_positions(answer, list(map(_normalized, positions)) if counts_tail_twice else positions)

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
            prompt = self.client.tokenize(prompt, add_special=True)
        prompt = [*prompt, *(position["id"] for position in before)]
        question = {"prompt": prompt, "cache_prompt": True, "n_probs": body.get("n_probs") or 1}
        (position,) = _positions(self._post(body | _ONE_WHOLE_TOKEN | question))
        return position | _top(position)[0]

    @cached_property
    def _counts_tail_twice(self) -> bool:
        """Whether the top token's probability depends on how many are asked for, as in the builds of 2026."""
        body = _ONE_WHOLE_TOKEN | {"prompt": "A", "cache_prompt": False, "temperature": 0}
        answers = (self._post(body | {"n_probs": count}) for count in (1, 100))
        among_few, among_many = (_top(_positions(answer)[0])[0]["logprob"] for answer in answers)
        return None not in (among_few, among_many) and bool(among_many - among_few > 1e-3)

    @cached_property
    def _takes_only_text(self) -> bool:
        """So it is with a projector."""
        return any(self.client.get("/props").get("modalities", {}).values())

    @cached_property
    def _first_tokens(self) -> list[int]:
        """What it puts before every text."""
        return self.client.tokenize("", add_special=True)


def _shared_length(one: list[int], other: list[int]) -> int:
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))


def _translated(body: Json, answer: Json) -> Json:
    choice, positions = answer["choices"][0], _positions(answer)
    # Newer builds count only in a stream's last event.
    usage = answer.get("usage") or {"completion_tokens": 0, "prompt_tokens": 0}
    is_last = choice["finish_reason"] is not None
    return {
        "content": choice["text"],
        "tokens": [position["id"] for position in positions],
        "completion_probabilities": positions if body.get("n_probs") else [],
        "tokens_predicted": usage["completion_tokens"],
        "tokens_evaluated": usage["prompt_tokens"],
        "stop": is_last,
        "stop_type": ("eos" if _ended_early(body, answer) else "limit") if is_last else "none",
        "timings": answer.get("timings"),
    }


def _ended_early(body: Json, answer: Json) -> bool:
    """Its own finish_reason is `stop` however the answer ended."""
    return bool(answer["usage"]["completion_tokens"] < body.get("n_predict", 0))


def _end_token(body: Json, answer: Json) -> int | None:
    positions = _positions(answer)
    ended_by_one = _ended_early(body, answer) and positions and not positions[-1]["bytes"]
    return positions[-1]["id"] if ended_by_one else None


def _with_positions(answer: Json, positions: list[Json]) -> Json:
    return answer | {"choices": [answer["choices"][0] | {"logprobs": {"content": positions}}]}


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
