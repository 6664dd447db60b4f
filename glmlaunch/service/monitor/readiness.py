"""Wait until one particular server has produced a token."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from glmlaunch.core.measurement import Task
from glmlaunch.engine.activity import Properties
from glmlaunch.engine.answers import require_answer, task_of
from glmlaunch.engine.client import BadOutput, RequestFailed
from glmlaunch.engine.process import Server, is_alive
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.host.processes import usage
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import duration

AT_THE_GATE = "waiting for the gate"
_ASKING_HEALTH = "waiting for an answer from /health"
_POLL_S = 0.1
# Each look reads all of /proc, which a load of minutes should not pay for ten times a second.
_SLOWEST_POLL_S = 0.5
_HEALTH_TIMEOUT_S = 5
_LOADING, _UNAUTHORIZED = 503, 401
_Answer = TypeVar("_Answer")


class ServerEnded(RunFailed):
    """A process that ended before its first token. `server` is None if the process ended before it became one."""

    kind = ErrorKind.SERVER_ENDED

    def __init__(self, pid: int, server: Server | None) -> None:
        what = "The server" if server else "The process"
        super().__init__(f"{what} (PID {pid}) ended before it produced a token.", "Look at its log.")
        self.server = server


@dataclass(frozen=True)
class Ready:
    """A server that has answered. `window` is the tokens of one slot, as it tells them."""

    server: Server
    waited_s: float
    task: Task
    window: int | None


def await_token(
    pid: int,
    timeout_s: float,
    *,
    key: str | None = None,
    gate_counts: bool = True,
    check_output: bool = True,
    progress: Progress = SILENT,
) -> Ready:
    """`pid` is the server, its wrapper, or `serve` on its way there.

    Without `gate_counts` the time runs only once it is a server: `serve --wait` has a limit of its own.
    """
    began = time.monotonic()
    deadline, server = began + timeout_s, Server.under(pid)
    step = _ASKING_HEALTH if server else AT_THE_GATE

    def keep_waiting() -> None:
        if not is_alive(pid):
            raise ServerEnded(pid, server)
        if (server or gate_counts) and time.monotonic() > deadline:
            raise _timeout(pid, server, timeout_s, step)
        progress.update(step)

    while True:
        keep_waiting()
        server = Server.under(pid) or server
        if server is None:
            deadline = deadline if gate_counts else time.monotonic() + timeout_s
        elif server.is_listening() is False:
            step = _loading(server)
        else:
            try:
                step = step if step != AT_THE_GATE else _ASKING_HEALTH
                window = _watched(partial(_properties, server, key), keep_waiting).window
                step, task = "asking for a first token", task_of(server.setting)
                _watched(partial(_generate, server, key, task, check_output), keep_waiting)
                keep_waiting()
                return Ready(server, time.monotonic() - began, task, window)
            except RequestFailed as error:
                _raise_if_final(error, server)
                step = _loading(server) if error.status == _LOADING else step
        time.sleep(min(_POLL_S + (time.monotonic() - began) / 10, _SLOWEST_POLL_S))


def _loading(server: Server) -> str:
    return f"loading {server.rung or 'the model'}"


def _timeout(pid: int, server: Server | None, timeout_s: float, step: str) -> RunFailed:
    message = f"PID {pid} produced no token in {duration(timeout_s)}"
    if server and usage(server.pid).is_stopped:
        hint = f"Resume it: kill -CONT {server.pid}"
        return RunFailed(f"{message}: the process is stopped.", hint, kind=ErrorKind.TIMEOUT)
    hint = "Look at its log, or allow more with --timeout."
    return RunFailed(f"{message}; its last step: {step}.", hint, kind=ErrorKind.TIMEOUT)


def _watched(request: Callable[[], _Answer], keep_waiting: Callable[[], None]) -> _Answer:
    """A request can hang on a socket that outlives the server, so the process is watched meanwhile."""
    outcome: Future[_Answer] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], _POLL_S).done:
        keep_waiting()
    return outcome.result()


def _properties(server: Server, key: str | None) -> Properties:
    """Once it is healthy."""
    with server.client(_HEALTH_TIMEOUT_S, key) as client:
        client.get("/health")
        answer = client.get("/props")
    properties = Properties.parse(answer)
    # Where its sockets are hidden from this user, the model's path must tell it from another server.
    if server.is_listening() is None and properties.model != server.model:
        raise RequestFailed("another server answered")
    return properties


def _generate(server: Server, key: str | None, task: Task, check_output: bool) -> None:
    with server.client(timeout_s=24 * 3600, fallback_key=key) as client:
        require_answer(client, task, check_output=check_output)


def _raise_if_final(error: RequestFailed, server: Server) -> None:
    if error.status == _UNAUTHORIZED:
        raise BadInput(
            f"The server at {server.address} wants an API key that this user can't read from its process.",
            "Set LLAMA_API_KEY, or run this as the server's user.",
            kind=ErrorKind.API_KEY,
        )
    if error.status not in (None, _LOADING):
        kind = error.kind if isinstance(error, BadOutput) else None
        raise RunFailed(f"The server at {server.address} can't generate: {error.message}.", error.hint, kind=kind)
