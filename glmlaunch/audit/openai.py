"""A server that offers only the OpenAI routes: text in and out, and no token ids."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from glmlaunch.audit.endpoint import Endpoint, Prompt, Request
from glmlaunch.audit.prompts import Question
from glmlaunch.audit.reply import Reply, timing_fields
from glmlaunch.engine.client import GREEDY, Client, RequestFailed, well_formed
from glmlaunch.probe.prompts import filler

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_WINDOW_KEYS = ("max_model_len", "n_ctx", "context_length", "max_context_length")
_SAMPLE_WORDS = 300


class OpenAI(Endpoint):
    routes: frozenset[str] = frozenset()
    takes_ignore_eos = True
    # Only llama-server sends `timings`, and only it is sent llama-server's own options.
    has_timings = False
    _tokens_per_word = 0.0

    @classmethod
    def connect(cls, client: Client, model: str | None = None) -> "OpenAI":
        listed: dict[str, Any] = {}
        with contextlib.suppress(RequestFailed), well_formed():
            models = client.get("/v1/models")["data"]
            listed = dict(next((each for each in models if model in (None, each["id"])), {}))
            listed |= listed.get("meta") or {}
        window = next((listed[key] for key in _WINDOW_KEYS if type(listed.get(key)) is int and listed[key] > 0), None)
        server = cls(client, window, None, model or listed.get("id"))
        server._find_routes()
        return server

    def _find_routes(self) -> None:
        errors = []
        greetings: dict[str, Prompt] = {COMPLETIONS: "Hello", CHAT: Question.of("", "Hello")}
        for route, prompt in greetings.items():
            try:
                self.has_timings = self.ask(Request(prompt, 2, may_end=True)).drafted is not None
            except RequestFailed as error:
                errors.append(error)
            else:
                self.routes |= {route}
        if not self.routes:
            raise errors[0]
        try:
            self.ask(Request(self.raw("Hello"), 2))
        except RequestFailed:
            self.takes_ignore_eos = False

    def chat(self, question: Question, *, thinking: bool = True) -> Prompt:
        # The chat route parses the answer, and takes thinking out of it. Where thinking is wanted, text is exact.
        return question if COMPLETIONS not in self.routes or (CHAT in self.routes and not thinking) else question.text

    def raw(self, text: str) -> Prompt:
        return text if COMPLETIONS in self.routes else Question.of("", text)

    def lengthened(self, context: Prompt | None, depth: int, question: Question) -> Prompt:
        """Without a tokenizer the length is estimated, so it stays 2% short."""
        base = self.ask(Request(self.raw(question.text), 1)).depth
        if not self._tokens_per_word:
            sample = self.ask(Request(self.raw(f"{filler(_SAMPLE_WORDS, 0)}\n\n{question.text}"), 1)).depth
            self._tokens_per_word = (sample - base) / _SAMPLE_WORDS if sample > base else 1.5
        words = max(int((depth - base) * 0.98 / self._tokens_per_word), 1)
        return self.raw(f"{filler(words, 0)}\n\n{question.text}")

    def continued(self, prompt: Prompt, reply: Reply) -> Prompt:
        # An answer's text can come back as more tokens than it was, so it is asked for again instead.
        return prompt

    def timed(self, request: Request) -> Reply:
        """Without `timings`, by the clock between the first and the last piece of a stream."""
        if self.has_timings:
            return self.ask(request)
        started = time.monotonic()
        with self.streaming(request) as stream:
            pieces = [(piece, time.monotonic()) for piece in stream]
        times = [at for piece, at in pieces if piece.text] or [started]
        last = pieces[-1][0] if pieces else Reply()
        prompt_ms, decode_ms = (times[0] - started) * 1000, (times[-1] - times[0]) * 1000
        self.meter.count(last.depth, prompt_ms, last.count, decode_ms)
        text = "".join(piece.text for piece, _ in pieces)
        return replace(last, text=text, prefilled=last.depth, prompt_ms=prompt_ms, decode_ms=decode_ms)

    def _call(self, request: Request) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {**self.named, "max_tokens": request.tokens, "temperature": 0, "seed": 1}
        if self.has_timings:
            body |= GREEDY | {"cache_prompt": request.cached, "ignore_eos": False, "return_tokens": False}
        if self.takes_ignore_eos and not request.may_end:
            body["ignore_eos"] = True
        if request.stop:
            body["stop"] = request.stop
        if isinstance(request.prompt, Question):
            return CHAT, body | {"messages": request.prompt.chat}
        return COMPLETIONS, body | {"prompt": request.prompt}

    def _ask(self, request: Request) -> Reply:
        body = self.client.post(*self._call(request))
        return _reply(body, body["choices"][0])

    def _stream(self, request: Request) -> Generator[Reply, None, None]:
        path, body = self._call(request)
        body |= {"stream_options": {"include_usage": True}} | ({"timings_per_token": True} if self.has_timings else {})
        for event in self.events(path, body):
            yield _reply(event, (event.get("choices") or [{}])[0])


def _reply(body: dict[str, Any], choice: dict[str, Any]) -> Reply:
    message, usage = choice.get("message") or choice.get("delta") or {}, body.get("usage") or {}
    parts = (choice.get("text"), message.get("reasoning_content") or message.get("reasoning"), message.get("content"))
    return Reply(
        text="".join(part or "" for part in parts),
        count=int(usage.get("completion_tokens") or (body.get("timings") or {}).get("predicted_n") or 0),
        ended=choice.get("finish_reason") == "stop",
        depth=int(usage.get("prompt_tokens") or 0),
        **timing_fields(body),
    )
