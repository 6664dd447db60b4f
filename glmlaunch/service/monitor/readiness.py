"""Wait until one particular server has produced a token."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from glmlaunch.core.measurement import Task
from glmlaunch.engine.activity import FEW_TOKENS, Properties, Slot
from glmlaunch.engine.answers import ask_slots, require_answer, task_of
from glmlaunch.engine.client import BadOutput, Client, RequestFailed
from glmlaunch.engine.process import Server, is_alive
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.host.background import in_background
from glmlaunch.host.processes import open_files, usage
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.monitor.observer import UNLIMITED_S
from glmlaunch.service.runs.ledger import Run
from glmlaunch.text import duration

AT_THE_GATE = "waiting for the gate"
_POLL_S = 0.1
# Each look reads all of /proc, which a load of minutes should not pay for ten times a second.
_SLOWEST_POLL_S = 0.5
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


class Waiter:
    """`pid` is the server, its wrapper, or `serve` on its way there.

    `in_unit`, the time runs only once it is a server, since `serve --wait` has a limit of its own. It also starts
    anew while the server gets on with a client's request, since giving up would have systemd end the server.
    """

    def __init__(self, pid: int, timeout_s: float, *, in_unit: bool, progress: Progress = SILENT) -> None:
        self.pid, self.timeout_s, self.in_unit, self.progress = pid, timeout_s, in_unit, progress
        self.began = time.monotonic()
        self.deadline = self.began + timeout_s
        self.server: Server | None = None
        self.step = AT_THE_GATE

    def await_server(self) -> Server:
        while (server := Server.under(self.pid)) is None:
            self._allow_more_time()
            self.pause()
        self._allow_more_time()
        self.server = server
        return server

    def await_token(self, run: Run | None, key: str | None, *, check_output: bool) -> Ready:
        """`run` is what `serve` noted of the server."""
        while True:
            server = self.server = Server.under(self.pid) or self.server or self.await_server()
            self.step = f"loading {server.rung or 'the model'}"
            try:
                if server.is_listening() is not False:
                    with server.client(UNLIMITED_S, key) as client:
                        window = self._properties(server, client).window
                        task = task_of(server.setting)
                        if not self._has_served_a_client(client, run, window):
                            self.step = "asking for a first token"
                            self._answer(partial(require_answer, client, task, check_output=check_output))
                    self._keep_waiting()
                    return Ready(server, time.monotonic() - self.began, task, window)
            except RequestFailed as error:
                _raise_if_final(error, server)
            self.pause()

    def pause(self) -> None:
        self._keep_waiting()
        time.sleep(min(_POLL_S + (time.monotonic() - self.began) / 10, _SLOWEST_POLL_S))

    def _properties(self, server: Server, client: Client) -> Properties:
        """Unlike /health, this route answers during a batch on every build."""
        properties = Properties.parse(self._watched(partial(client.get, "/props")))
        # Where its sockets are hidden from this user, the model's path must tell it from another server.
        if server.is_listening() is None and properties.model != server.model:
            raise RequestFailed("another server answered")
        return properties

    def _has_served_a_client(self, client: Client, run: Run | None, window: int | None) -> bool:
        """False as soon as a request of ours would neither be queued nor cost a conversation its cache."""
        movable, before = max(run.movable_tokens if run else 0, FEW_TOKENS), tuple[Slot, ...]()
        self.step = "waiting for the server to list its slots"
        while slots := self._watched(partial(ask_slots, client)):
            idle = [slot for slot in slots if not slot.busy]
            if idle:
                # A slot tells nothing of a restored conversation until it has had a request.
                hides_one = run is not None and run.has_restored and any(slot.task is None for slot in idle)
                return hides_one or any(slot.held > movable for slot in idle)
            if any(now.decoded > then.decoded for then, now in zip(before, slots, strict=False)):
                return True
            if slots != before:
                self._allow_more_time()
            self.step, before = "waiting for a client's request to produce a token", slots
            self.pause()
        return run is not None and run.has_answered and movable < (window or 0)

    def _answer(self, request: Callable[[], None]) -> None:
        """A client can get in just before us. If we then hung up, ik_llama.cpp would never answer that client."""
        known = set(open_files(os.getpid()).values())
        try:
            self._watched(request)
        finally:
            now = open_files(os.getpid()).items()
            for number in (number for number, target in now if target.startswith("socket:") and target not in known):
                # This keeps the connection open until the server has answered and closed it.
                with contextlib.suppress(OSError):
                    os.set_blocking(number, True)
                    quiet = subprocess.DEVNULL
                    subprocess.Popen(["/bin/cat"], stdin=number, stdout=quiet, stderr=quiet, start_new_session=True)

    def _watched(self, request: Callable[[], _Answer]) -> _Answer:
        """A request can hang on a socket that outlives the server, so the process is watched meanwhile."""
        outcome = in_background(request)
        while not wait([outcome], _POLL_S).done:
            self._keep_waiting()
        return outcome.result()

    def _allow_more_time(self) -> None:
        if self.in_unit:
            self.deadline = time.monotonic() + self.timeout_s

    def _keep_waiting(self) -> None:
        if not is_alive(self.pid):
            raise ServerEnded(self.pid, self.server)
        if time.monotonic() > self.deadline:
            why, hint = f"; its last step: {self.step}", "Look at its log, or allow more with --timeout."
            if self.server and usage(self.server.pid).is_stopped:
                why, hint = ": the process is stopped", f"Resume it: kill -CONT {self.server.pid}"
            message = f"PID {self.pid} produced no token in {duration(self.timeout_s)}{why}."
            raise RunFailed(message, hint, kind=ErrorKind.TIMEOUT)
        self.progress.update(self.step)


def _raise_if_final(error: RequestFailed, server: Server) -> None:
    if error.status == _UNAUTHORIZED:
        raise BadInput(
            f"The server at {server.address} wants an API key that this user can't read from its process.",
            "Set LLAMA_API_KEY, or run this as the server's user.",
            kind=ErrorKind.API_KEY,
        )
    if error.status not in (None, _LOADING):
        kind = error.kind if isinstance(error, BadOutput) else None
        why = error.message.rstrip(".")
        raise RunFailed(f"The server at {server.address} can't generate: {why}.", error.hint, kind=kind)
