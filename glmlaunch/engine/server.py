"""A llama-server as a child process that can't outlive us."""

import contextlib
import logging
import os
import secrets
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from dataclasses import replace
from types import TracebackType

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Role, Setting
from glmlaunch.core.secrets import without
from glmlaunch.core.variables import API_KEY
from glmlaunch.errors import BadInput
from glmlaunch.host import ports, processes

log = logging.getLogger(__name__)
_KEPT_HEAD_LINES, _KEPT_TAIL_LINES = 5000, 5000
_KEPT_LINE_BYTES = 4000
# The verbosity from which buffer sizes are logged.
_BUFFER_LEVEL = "4"
_WORKERS_ANSWER_S = 0.25
# It leads the server's process group and kills that when its stdin closes, which even our SIGKILL brings about.
# Unlike PR_SET_PDEATHSIG, that also reaches a server that a wrapper has forked. A wrapper such as `timeout` makes
# a group of its own, so the last line that it has read names those to kill too. One made since that line is found
# among their leaders' descendants. It must not stop one while it looks: the kernel hangs up on an orphaned group
# with a stopped member, and that member's children would then be lost.
_WATCH = """
trap '' INT TERM HUP
kill_family() {
  children=$(command -p grep -lsx "PPid:.$1" /proc/[0-9]*/status)
  kill -s KILL $1
  for child in $children; do
    child=${child#/proc/}
    kill_family ${child%/status}
  done
}
groups=
while read line; do groups=$line; done
for group in $groups; do kill_family ${group#-}; done
kill -s KILL -- $groups 0
"""
_WATCHDOG = ("/bin/sh", "-c", _WATCH)


def private(command: Command, level: str = _BUFFER_LEVEL) -> Command:
    """`serve`'s command with its address, keys and logging changed, and no grammar to cut answers short.

    A key of its own proves that answers come from this server, and keeps the operator's out of the log.
    """
    table = command.table
    address = {table.canonical(Setting.HOST), table.canonical(Setting.PORT)}
    bare = command.without(set(table.with_role(Role.ACCESS | Role.LOG | Role.CONSTRAINT)) - address)
    bare = bare.with_values({Setting.HOST: "127.0.0.1", Setting.PORT: str(ports.free_port())})
    env = {**bare.env, API_KEY: secrets.token_hex(16)}
    verbosity = table.get(Setting.VERBOSITY)
    return replace(bare, env={**env, verbosity.env: level} if verbosity and verbosity.env else env)


class ChildServer:
    """A server for the length of a `with` block. Its log is kept in memory, so a full disk can't stall the server."""

    def __init__(self, command: Command, *, patience_s: float = 20) -> None:
        """`patience_s` is how long the server gets to exit by itself before it is killed."""
        self.command = command
        self.patience_s = patience_s
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=_KEPT_TAIL_LINES)
        self._line_count = 0
        self._groups: set[int] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> "ChildServer":
        self._watchdog = subprocess.Popen(
            _WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
        )
        log.debug("start %s", shlex.join(self.command.masked_argv))
        self.started_at = time.monotonic()
        try:
            self.process = subprocess.Popen(
                self.command.argv,
                env=self.command.env,
                cwd=self.command.cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._watchdog.pid,
            )
            self._tell_watchdog({self.pid})
        except BaseException as error:
            self._kill_groups()
            if isinstance(error, OSError):
                raise BadInput(f"Can't start {self.command.argv[0]}: {error.strerror}.", "Check the profile.") from None
            raise
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._follow_wrapper()
            if self.process.poll() is None and (error is not None or not self.patience_s):
                self._let_workers_answer()
            if self.process.poll() is None and error is None:
                self.process.terminate()
                self.wait(self.patience_s)
        finally:
            self._kill_groups()
            self.process.wait()
            self._reader.join(5)

    @property
    def pid(self) -> int:
        return self.process.pid

    def wait(self, seconds: float) -> int | None:
        """The exit status, negative for a signal, once the log is complete; None if it still runs after `seconds`."""
        self._follow_wrapper()
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(2)
        return status

    @property
    def log(self) -> str:
        """The start and end of its output, without secrets."""
        with self._lock:
            cut = self._line_count - len(self._head) - len(self._tail)
            text = "".join([*self._head, f"[{cut} lines left out]\n" if cut else "", *self._tail])
        # The server logs the last characters of a lone key.
        tails = [f"****{secret[-4:]}" for secret in self.command.secrets if len(secret) >= 4]
        return without([*self.command.secrets, *tails], text)

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            while line := output.readline(_KEPT_LINE_BYTES):
                with self._lock:
                    lines = self._head if self._line_count < _KEPT_HEAD_LINES else self._tail
                    lines.append(line.decode(errors="replace").rstrip("\n") + "\n")
                    self._line_count += 1
                while line and not line.endswith(b"\n"):
                    line = output.readline(2**16)

    def _follow_wrapper(self) -> None:
        """Groups that have ended are forgotten, since their numbers can be given out again."""
        family = processes.family(self.pid) if self.command.wrapper and self.process.returncode is None else set()
        # Its own PID counts before it leads a group, since it can make one at any moment.
        found = family & {self.pid}
        for pid in family:
            with contextlib.suppress(OSError):
                found.add(os.getpgid(pid))
        for group in self._groups:
            with contextlib.suppress(OSError):
                os.killpg(group, 0)
                found.add(group)
        self._tell_watchdog(found - {self._watchdog.pid})

    def _tell_watchdog(self, groups: set[int]) -> None:
        if groups != self._groups and self._watchdog.stdin and not self._watchdog.stdin.closed:
            self._groups = groups
            with contextlib.suppress(OSError):
                os.write(self._watchdog.stdin.fileno(), " ".join(f"-{group}" for group in groups).encode() + b"\n")

    def _let_workers_answer(self) -> None:
        """A worker that answers a killed server dies of SIGPIPE. A stopped one takes the answer, and asks no more."""
        if self.command.value(Setting.WORKERS):
            for pid in processes.family(self.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGSTOP)
            time.sleep(_WORKERS_ANSWER_S)

    def _kill_groups(self) -> None:
        for group in (*self._groups, self._watchdog.pid):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
        self._watchdog.communicate()
