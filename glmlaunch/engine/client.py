"""Talk to a llama-server over HTTP."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from glmlaunch.core.speed import Sample
from glmlaunch.engine.ik import completions as ik
from glmlaunch.errors import ErrorKind, RunFailed

_EXCERPT_LENGTH = 60
_COMPLETION = "/completion"
_ABANDON_AFTER_S = 0.02


class RequestFailed(RunFailed):
    """A request that got no usable answer. `status` is None when no HTTP answer came.

    One that is `unsent` never reached the server, and so says nothing of it.
    """

    kind = ErrorKind.REQUEST

    def __init__(
        self, message: str, *, status: int | None = None, timed_out: bool = False, unsent: bool = False
    ) -> None:
        super().__init__(message, "Look at the server's log.")
        self.status = status
        self.timed_out = timed_out
        self.unsent = unsent


class BadOutput(RequestFailed):
    """An answer that came, and that no working server gives."""

    kind = ErrorKind.OUTPUT

    def __init__(self, message: str) -> None:
        super().__init__(message, status=200)


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Around the reading of an answer, which can be any JSON at all."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError):
        raise BadOutput("the server's answer is not in the form of its API") from None


@dataclass(frozen=True)
class Completion:
    """An answer of /completion."""

    body: dict[str, Any]

    @property
    def tokens(self) -> list[int]:
        with well_formed():
            return [int(token) for token in self.body.get("tokens") or []]

    @property
    def text(self) -> str:
        return str(self.body.get("content", ""))

    @property
    def excerpt(self) -> str:
        """The start of the text, quoted for a message. Special tokens have no text."""
        return repr(self.text[:_EXCERPT_LENGTH]) if self.text else f"the tokens {self.tokens[:8]}"

    @property
    def predictions(self) -> list[tuple[int, dict[int, float]]]:
        """Each token, with the likeliest ones at its position and their log-probabilities, where they were given.

        None come for a part of a character, and in some builds for a drafted token. NaN travels as null.
        """
        self.require_tokens()
        found = []
        with well_formed():
            positions = list(self.body.get("completion_probabilities") or [])
            for token in self.tokens:
                listed = positions.pop(0)["top_logprobs"] if positions and positions[0]["id"] == token else []
                top = {
                    int(each["id"]): math.nan if each["logprob"] is None else float(each["logprob"]) for each in listed
                }
                found.append((token, top))
        return found

    def require_tokens(self) -> None:
        if not self.tokens:
            raise BadOutput(f"it answered without a token: {json.dumps(self.body)[:_EXCERPT_LENGTH]}")

    def sample(self, workload: str, depth: int) -> Sample:
        """Raises BadOutput for timings that measure nothing."""
        with well_formed():
            timings = self.body.get("timings") or {}
            figures = [timings.get(key) for key in ("prompt_n", "prompt_ms", "predicted_n", "predicted_ms")]
            valid = all(isinstance(figure, int | float) and 0 <= figure < math.inf for figure in figures)
            if not valid or timings["predicted_n"] < 1 or (timings["predicted_n"] > 1 and not timings["predicted_ms"]):
                raise BadOutput(f"its timings are invalid: {json.dumps(timings)[: 4 * _EXCERPT_LENGTH]}")
            return Sample(
                workload=workload,
                depth=depth,
                prompt_tokens=timings["prompt_n"],
                prompt_ms=timings["prompt_ms"],
                tokens=timings["predicted_n"],
                decode_ms=timings["predicted_ms"],
                drafted=timings.get("draft_n", 0),
                accepted=timings.get("draft_n_accepted", 0),
            )


class Client:
    """A client of one server.

    `url` includes any API prefix. `verify=False` is for our own server, whose certificate names another host.
    `timeout_s` bounds a whole answer, or the wait for each event of a stream. `inspect` sees what `complete` gets.
    /completion answers in llama.cpp's form on either engine.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        socket: str | None = None,
        timeout_s: float = 600,
        verify: bool = True,
    ) -> None:
        self.url = url.rstrip("/")
        self.timeout_s = timeout_s
        self.inspect: Callable[[Sequence[int] | str, Completion], None] | None = None
        # Loading the CA bundle takes longer than a request, and plain HTTP has no use for it.
        verify = verify and url.startswith("https:")
        self._http = httpx.Client(
            # The server closes an idle connection, and a reused one could fail a good rung.
            transport=httpx.HTTPTransport(uds=socket, verify=verify, limits=httpx.Limits(max_keepalive_connections=0)),
            headers={b"Authorization": b"Bearer " + os.fsencode(key)} if key else None,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10)),
            trust_env=False,
            event_hooks={"response": [self._note_software]},
        )
        self._software: str | None = None
        self._ik = ik.Completions(self)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, path: str, *, timeout_s: float | None = None) -> Any:
        with self._errors(path):
            return json.loads(self._whole("GET", path, None, timeout_s))

    def text(self, path: str, *, timeout_s: float | None = None) -> str:
        """An answer that is not JSON."""
        with self._errors(path):
            return self._whole("GET", path, None, timeout_s).decode(errors="replace")

    def post(self, path: str, body: dict[str, Any]) -> Any:
        if path == _COMPLETION and self._is_ik():
            with well_formed():
                return self._ik.complete(body)
        with self._errors(path):
            return json.loads(self._whole("POST", path, body))

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """The events of a streamed answer. Closing the iterator hangs up."""
        if path == _COMPLETION and self._is_ik():
            with well_formed():
                yield from self._ik.stream(body)
            return
        deadline, rest = time.monotonic() + self.timeout_s, b""
        with self._errors(path), self._http.stream("POST", self.url + path, json={**body, "stream": True}) as response:
            if not response.is_success:
                raise _refusal(path, response, _read(response, deadline))
            for chunk in response.iter_bytes():
                _require_time(deadline)
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        yield json.loads(data)
                        deadline = time.monotonic() + self.timeout_s

    def abandon(self, path: str, body: dict[str, Any]) -> None:
        """Send a request, and hang up without its answer."""
        timeout = httpx.Timeout(self.timeout_s, read=_ABANDON_AFTER_S)
        with (
            contextlib.suppress(httpx.HTTPError),
            self._http.stream("POST", self.url + path, json=body, timeout=timeout),
        ):
            pass

    def is_healthy(self) -> bool:
        try:
            self.get("/health", timeout_s=5)
        except RequestFailed:
            return False
        return True

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        with well_formed():
            return list(self.post("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def chat_tokens(self, text: str) -> list[int]:
        """`text` as a user's turn in the model's chat template, or bare where the template refuses it."""
        try:
            with well_formed():
                text = self.post("/apply-template", {"messages": [{"role": "user", "content": text}]})["prompt"]
        except RequestFailed as error:
            if error.status is None:
                raise
        return self.tokenize(text, add_special=True)

    def complete(self, prompt: Sequence[int] | str, tokens: int, **options: Any) -> Completion:
        """Exactly `tokens` greedy tokens, without the prompt cache, unless `options` say otherwise."""
        answer = Completion(self.post("/completion", {"prompt": prompt, "n_predict": tokens, **GREEDY, **options}))
        if self.inspect and "n_probs" not in options:
            self.inspect(prompt, answer)
        return answer

    def slot_action(self, slot: int, action: str, filename: str, timeout_s: float | None = None) -> Any:
        """Save or restore a slot. ik_llama.cpp can lose the answer to one that is done at once."""
        path = f"/slots/{slot}?action={action}"
        with self._errors(path):
            return json.loads(self._whole("POST", path, {"filename": filename}, timeout_s))

    def _note_software(self, response: httpx.Response) -> None:
        self._software = response.headers.get("Server", "")

    def _is_ik(self) -> bool:
        if self._software is None:
            # Any answer tells, a refusal too.
            self.is_healthy()
        return self._software == ik.SERVER

    def _whole(self, method: str, path: str, body: dict[str, Any] | None, timeout_s: float | None = None) -> bytes:
        deadline, timeout = time.monotonic() + (timeout_s or self.timeout_s), timeout_s or httpx.USE_CLIENT_DEFAULT
        with self._http.stream(method, self.url + path, json=body, timeout=timeout) as response:
            content = _read(response, deadline)
            if not response.is_success:
                raise _refusal(path, response, content)
            return content

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        # httpx logs the answer.
        logging.getLogger(__name__).debug("ask %s%s", self.url, path)
        try:
            yield
        except httpx.TimeoutException:
            raise RequestFailed(f"{path} did not answer in time", timed_out=True) from None
        except httpx.LocalProtocolError:
            # Its text would quote the header, key and all.
            message = f"{path} can't be asked: the API key has characters that HTTP forbids"
            raise RequestFailed(message, unsent=True) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.InvalidURL | httpx.UnsupportedProtocol)
            raise RequestFailed(f"{path} did not answer: {error}", unsent=unsent) from None
        except ValueError:
            raise BadOutput(f"{path} did not answer with JSON") from None


def _require_time(deadline: float) -> None:
    """httpx times each read alone, so a server that drips bytes would never run out of time."""
    if time.monotonic() > deadline:
        raise httpx.ReadTimeout("too slow")


def _read(response: httpx.Response, deadline: float) -> bytes:
    content = bytearray()
    for chunk in response.iter_bytes():
        _require_time(deadline)
        content += chunk
    return bytes(content)


def _refusal(path: str, response: httpx.Response, content: bytes) -> RequestFailed:
    try:
        reason = json.loads(content)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        reason = response.reason_phrase
    return RequestFailed(f"{path} answered {response.status_code}: {reason}", status=response.status_code)


# A profile's sampling defaults don't bind a measurement, so they must not reach it.
GREEDY: dict[str, Any] = {
    "samplers": ["top_k", "temperature"],
    "logit_bias": [],
    "temperature": 0,
    "top_k": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
    "seed": 1,
    "ignore_eos": True,
    "cache_prompt": False,
    "return_tokens": True,
}
