"""Wait until one particular server has produced a token."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server, is_alive
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import duration

AT_THE_GATE = "waiting for the gate"
_POLL_S = 0.1
# Each look reads all of /proc, which a load of minutes should not pay for ten times a second.
_SLOWEST_POLL_S = 0.5
_HEALTH_TIMEOUT_S = 5
# The first token comes from the prompt's pass. The later ones run the decode graph, and speculation with it.
_TOKENS = 4
_LOADING, _UNAUTHORIZED = 503, 401


class ServerEnded(RunFailed):
    """A process that ended before its first token. `server` is None if the process ended before it became one."""

    kind = ErrorKind.SERVER_ENDED

    def __init__(self, pid: int, server: Server | None) -> None:
        what = "The server" if server else "The process"
        super().__init__(f"{what} (PID {pid}) ended before it produced a token.", "Look at its log.")
        self.server = server


@dataclass(frozen=True)
class Ready:
    server: Server
    waited_s: float


def await_token(
    pid: int, timeout_s: float, *, key: str | None = None, gate_counts: bool = True, progress: Progress = SILENT
) -> Ready:
    """`pid` is the server, its wrapper, or `serve` on its way there.

    Without `gate_counts` the time runs only once it is a server: `serve --wait` has a limit of its own.
    """
    began = time.monotonic()
    deadline, server, step = began + timeout_s, None, AT_THE_GATE

    def keep_waiting() -> None:
        if not is_alive(pid):
            raise ServerEnded(pid, server)
        if (server or gate_counts) and time.monotonic() > deadline:
            raise RunFailed(
                f"PID {pid} produced no token in {duration(timeout_s)}; its last step: {step}.",
                "Look at its log, or allow more with --timeout.",
                kind=ErrorKind.TIMEOUT,
            )
        progress.update(step)

    while True:
        keep_waiting()
        server = Server.under(pid) or server
        if server is None:
            deadline = deadline if gate_counts else time.monotonic() + timeout_s
        elif server.is_listening() is False:
            step = f"loading {server.rung or 'the model'}"
        else:
            try:
                step = f"loading {server.rung or 'the model'}"
                _watched(_check_health, server, key, keep_waiting)
                step = "asking for a first token"
                _watched(_generate, server, key, keep_waiting)
                keep_waiting()
                return Ready(server, time.monotonic() - began)
            except RequestFailed as error:
                _raise_if_final(error, server)
        time.sleep(min(_POLL_S + (time.monotonic() - began) / 10, _SLOWEST_POLL_S))


def _watched(
    request: Callable[[Server, str | None], None], server: Server, key: str | None, keep_waiting: Callable[[], None]
) -> None:
    """A request can hang on a socket that outlives the server, so the process is watched meanwhile."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            request(server, key)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], _POLL_S).done:
        keep_waiting()
    outcome.result()


def _check_health(server: Server, key: str | None) -> None:
    with server.client(_HEALTH_TIMEOUT_S, key) as client:
        client.get("/health")
        # Where its sockets are hidden from this user, the model's path must tell it from another server.
        if server.is_listening() is None and client.get("/props").get("model_path") != server.model:
            raise RequestFailed("another server answered")


def _generate(server: Server, key: str | None) -> None:
    with server.client(timeout_s=24 * 3600, fallback_key=key) as client:
        if not client.complete("Hello", _TOKENS).body.get("tokens_predicted"):
            raise RunFailed(f"The server at {server.address} answered without a token.", "Look at its log.")


def _raise_if_final(error: RequestFailed, server: Server) -> None:
    if error.status == _UNAUTHORIZED:
        raise BadInput(
            f"The server at {server.address} wants an API key that this user can't read from its process.",
            "Set LLAMA_API_KEY, or run this as the server's user.",
            kind=ErrorKind.API_KEY,
        )
    if error.status not in (None, _LOADING):
        raise RunFailed(f"The server at {server.address} can't generate: {error.message}.", error.hint)
