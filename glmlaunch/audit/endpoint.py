"""A server as the checks see it, and llama-server's own routes."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from glmlaunch.audit.meter import Meter
from glmlaunch.audit.prompts import Question
from glmlaunch.audit.reply import Reply, timing_fields
from glmlaunch.engine.client import GREEDY, Client, RequestFailed, well_formed
from glmlaunch.probe.prompts import filler

Prompt = list[int] | str | Question
# A bias that outweighs any logit.
CERTAIN = 100.0
_WIDE_TOP = 2000


@dataclass(frozen=True)
class Request:
    """Greedy, and `tokens` long unless `may_end` or `stop` let it end sooner."""

    prompt: Prompt
    tokens: int
    cached: bool = False
    may_end: bool = False
    stop: tuple[str, ...] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    top: int = 0
    slot: int = 0


class Endpoint(ABC):
    """A server under audit. `window` and `slots` are None where the server does not tell."""

    def __init__(self, client: Client, window: int | None, slots: int | None, model: str | None = None) -> None:
        self.client = client
        self.window = window
        self.slots = slots
        self.named = {"model": model} if model else {}
        self.meter = Meter()

    @abstractmethod
    def chat(self, question: Question, *, thinking: bool = True) -> Prompt:
        """`question` in the model's chat template."""

    @abstractmethod
    def raw(self, text: str) -> Prompt:
        """`text`, to be continued."""

    @abstractmethod
    def lengthened(self, context: Prompt | None, depth: int, question: Question) -> Prompt:
        """`context`, then filler, then `question`: about `depth` tokens in all."""

    @abstractmethod
    def continued(self, prompt: Prompt, reply: Reply) -> Prompt:
        """The prompt whose answer goes on from `reply`."""

    @abstractmethod
    def _ask(self, request: Request) -> Reply: ...

    @abstractmethod
    def _stream(self, request: Request) -> Generator[Reply, None, None]: ...

    def ask(self, request: Request) -> Reply:
        with well_formed():
            reply = self._ask(request)
        self.meter.count(reply.prefilled, reply.prompt_ms, reply.count, reply.decode_ms)
        return reply

    def timed(self, request: Request) -> Reply:
        """`ask`, for a reply whose speed matters."""
        return self.ask(request)

    def streaming(self, request: Request) -> AbstractContextManager[Iterator[Reply]]:
        """The answer piece by piece. Leaving the block hangs up."""

        def pieces() -> Generator[Reply, None, None]:
            with well_formed():
                yield from self._stream(request)

        return closing(pieces())

    def events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for event in self.client.stream(path, self.named | body):
            if error := event.get("error"):
                message = error.get("message") if isinstance(error, dict) else error
                raise RequestFailed(f"{path} failed: {message}", status=500)
            yield event


class Native(Endpoint):
    """llama-server's routes, which take and give token ids."""

    end_text = ""

    @classmethod
    def connect(cls, client: Client, model: str | None = None) -> "Native":
        props = client.get(f"/props?model={quote(model)}" if model else "/props")
        with well_formed():
            server = cls(client, int(props["default_generation_settings"]["n_ctx"]), props.get("total_slots"), model)
            server.end_text = props.get("eos_token") or ""
        return server

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        body = self.named | {"content": text, "add_special": add_special}
        with well_formed():
            return list(self.client.post("/tokenize", body)["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        with well_formed():
            return str(self.client.post("/detokenize", {**self.named, "tokens": list(tokens)})["content"])

    def end_token(self) -> int | None:
        tokens = self.tokenize(self.end_text) if self.end_text else []
        return tokens[0] if len(tokens) == 1 else None

    def common_token(self) -> int:
        """One that is whole text by itself."""
        return self.tokenize("go on and on")[-1]

    def chat(self, question: Question, *, thinking: bool = True) -> list[int]:
        body: dict[str, Any] = {**self.named, "messages": question.chat}
        if not thinking:
            body["chat_template_kwargs"] = {"enable_thinking": False}
        try:
            with well_formed():
                return self.raw(self.client.post("/apply-template", body)["prompt"])
        except RequestFailed as error:
            if error.status is None:
                raise
            return self.raw(question.text)

    def raw(self, text: str) -> list[int]:
        return self.tokenize(text, add_special=True)

    def lengthened(self, context: Prompt | None, depth: int, question: Question) -> list[int]:
        held = context if isinstance(context, list) else []
        gap = max(depth - len(held), 1)
        return held + (self.tokenize(filler(gap, seed=depth)) + self.chat(question))[-gap:]

    def continued(self, prompt: Prompt, reply: Reply) -> list[int]:
        assert isinstance(prompt, list)
        return prompt + (reply.tokens or [])

    def choice(self, context: list[int], other: int, *, cached: bool = True) -> tuple[int, float]:
        """The greedy token after `context`, and by how many nats `other` trails it."""
        request = Request(context, 1, cached=cached, top=20)
        reply = self.ask(request)
        if not reply.tokens:
            raise RequestFailed("/completion gave no token where one was asked for", status=200)
        best = reply.tokens[0]
        if best == other:
            return best, 0
        if not (reply.top and {best, other} <= reply.top[0].keys()):
            # A token that is part of a character comes without probabilities, so another is drawn. They ignore bias.
            reply = self.ask(replace(request, cached=True, top=_WIDE_TOP, bias={self.common_token(): CERTAIN}))
        if not (reply.top and reply.top[0]):
            raise RequestFailed("/completion gave no probabilities", status=200)
        top = reply.top[0]
        return best, max(top.get(best, max(top.values())) - top.get(other, min(top.values())), 0)

    def _body(self, request: Request) -> dict[str, Any]:
        body = {
            **self.named,
            **GREEDY,
            "prompt": request.prompt,
            "n_predict": request.tokens,
            "cache_prompt": request.cached,
            "ignore_eos": not request.may_end,
            "id_slot": request.slot,
        }
        extras = {"stop": request.stop, "logit_bias": list(request.bias.items()), "n_probs": request.top}
        return body | {key: value for key, value in extras.items() if value}

    def _ask(self, request: Request) -> Reply:
        body = self.client.post("/completion", self._body(request))
        tokens = [int(token) for token in body["tokens"]]
        return replace(_reply(body), tokens=tokens, count=len(tokens))

    def _stream(self, request: Request) -> Generator[Reply, None, None]:
        done, at_ms = None, 0.0
        # Progress events feed the ETA, and keep the timeout from running out during a long prompt.
        body = self._body(request) | {"timings_per_token": True, "return_progress": True}
        for event in self.events("/completion", body):
            if progress := event.get("prompt_progress"):
                self.meter.count(progress["processed"] - (done or progress["cache"]), progress["time_ms"] - at_ms, 0, 0)
                done, at_ms = progress["processed"], progress["time_ms"]
                continue
            yield _reply(event)
            if event.get("stop"):
                return
        raise RequestFailed("/completion broke off")


def _reply(body: dict[str, Any]) -> Reply:
    return Reply(
        text=str(body.get("content") or ""),
        tokens=list(body.get("tokens") or []),
        count=int(body.get("tokens_predicted") or 0),
        ended=body.get("stop_type") in ("eos", "word"),
        depth=int(body.get("tokens_evaluated") or 0),
        top=[
            {each["id"]: float(each["logprob"]) for each in position["top_logprobs"] if each["logprob"] is not None}
            for position in body.get("completion_probabilities") or []
        ],
        **timing_fields(body),
    )
