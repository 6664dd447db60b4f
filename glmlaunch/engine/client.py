"""Talk to a llama-server over HTTP."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from glmlaunch.core.measurement import Sample
from glmlaunch.errors import ErrorKind, RunFailed


class RequestFailed(RunFailed):
    """A request that got no usable answer. `status` is None when no HTTP answer came."""

    kind = ErrorKind.REQUEST

    def __init__(self, message: str, *, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message, "Look at the server's log.")
        self.status = status
        self.timed_out = timed_out


@dataclass(frozen=True)
class Completion:
    """An answer of /completion."""

    body: dict[str, Any]

    @property
    def tokens(self) -> list[int]:
        return list(self.body.get("tokens") or [])

    @property
    def text(self) -> str:
        return str(self.body.get("content", ""))

    def sample(self, workload: str, depth: int) -> Sample:
        timings = self.body.get("timings", {})
        return Sample(
            workload=workload,
            depth=depth,
            prompt_tokens=timings.get("prompt_n", 0),
            prompt_ms=timings.get("prompt_ms", 0),
            tokens=timings.get("predicted_n", 0),
            decode_ms=timings.get("predicted_ms", 0),
            drafted=timings.get("draft_n", 0),
            accepted=timings.get("draft_n_accepted", 0),
        )


class Client:
    """A client of one server.

    `url` includes any API prefix. `verify=False` is for our own server, whose certificate names another host.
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
        # Loading the CA bundle takes longer than a request, and plain HTTP has no use for it.
        verify = verify and url.startswith("https:")
        self._http = httpx.Client(
            # The server closes an idle connection, and a reused one could fail a good rung.
            transport=httpx.HTTPTransport(uds=socket, verify=verify, limits=httpx.Limits(max_keepalive_connections=0)),
            headers={b"Authorization": b"Bearer " + key.encode()} if key else None,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10)),
            trust_env=False,
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, path: str, *, timeout_s: float | None = None) -> Any:
        with self._errors(path):
            return self._parsed(self._http.get(self.url + path, timeout=timeout_s or httpx.USE_CLIENT_DEFAULT), path)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._errors(path):
            return self._parsed(self._http.post(self.url + path, json=body), path)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The events of a streamed answer. Closing the iterator hangs up."""
        with self._errors(path), self._http.stream("POST", self.url + path, json={**body, "stream": True}) as response:
            if not response.is_success:
                response.read()
                self._parsed(response, path)
            for line in response.iter_lines():
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    yield json.loads(data)

    def is_healthy(self) -> bool:
        try:
            self.get("/health", timeout_s=5)
        except RequestFailed:
            return False
        return True

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        return list(self.post("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def chat_tokens(self, text: str) -> list[int]:
        """`text` as a user's turn in the model's chat template, or bare where the template refuses it."""
        try:
            text = self.post("/apply-template", {"messages": [{"role": "user", "content": text}]})["prompt"]
        except RequestFailed as error:
            if error.status is None:
                raise
        return self.tokenize(text, add_special=True)

    def complete(self, prompt: Sequence[int] | str, tokens: int, **options: Any) -> Completion:
        """Exactly `tokens` greedy tokens, without the prompt cache, unless `options` say otherwise."""
        return Completion(self.post("/completion", {"prompt": prompt, "n_predict": tokens, **GREEDY, **options}))

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise RequestFailed(f"{path} did not answer in time", timed_out=True) from None
        except httpx.LocalProtocolError:
            # Its text would quote the header, key and all.
            raise RequestFailed(f"{path} can't be asked: the API key has characters that HTTP forbids") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RequestFailed(f"{path} did not answer: {error}") from None
        except ValueError:
            raise RequestFailed(f"{path} did not answer with JSON", status=200) from None

    @staticmethod
    def _parsed(response: httpx.Response, path: str) -> Any:
        if response.is_success:
            return response.json()
        try:
            reason = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            reason = response.reason_phrase
        raise RequestFailed(f"{path} answered {response.status_code}: {reason}", status=response.status_code)


# A profile's sampling defaults don't bind a measurement, so they must not reach it.
GREEDY: dict[str, Any] = {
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
