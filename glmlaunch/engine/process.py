"""A running llama-server, whoever started it."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from glmlaunch.core.flags import Setting
from glmlaunch.core.profile import DEFAULT_HOST, DEFAULT_PORT, Profile
from glmlaunch.core.rung import Rung
from glmlaunch.core.secrets import keys_in, listed_keys
from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.client import Client
from glmlaunch.engine.engines import engine_with_command
from glmlaunch.engine.protocol import Engine
from glmlaunch.errors import BadInput
from glmlaunch.host import ports
from glmlaunch.host.processes import family, open_files

_TCP_LISTEN = "0A"


def _sockets(pid: int, table: str, last_column: int) -> list[list[str]]:
    try:
        lines = os.fsdecode(Path(f"/proc/{pid}/net/{table}").read_bytes()).split("\n")[1:]
    except FileNotFoundError:
        return []
    return [line.split(None, last_column) for line in lines if line]


def is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


@dataclass(frozen=True)
class Server:
    """A process whose command line names a model."""

    pid: int
    argv: tuple[str, ...]

    @classmethod
    def at(cls, pid: int) -> "Server | None":
        """None for any other program, such as `serve` before it has passed the gate."""
        try:
            server = cls(pid, tuple(psutil.Process(pid).cmdline()))
        except psutil.Error:
            return None
        return server if server.model else None

    @classmethod
    def under(cls, pid: int) -> "Server | None":
        """The process itself, or the child that a wrapper has forked."""
        return _innermost(filter(None, map(cls.at, family(pid))))

    @classmethod
    def of(cls, profile: Profile) -> "Server | None":
        """One that serves the profile's model on its address, whoever started it."""
        address = ports.address(profile.host, profile.port)
        return _innermost([server for server in cls.serving(profile.model) if server.address == address])

    @classmethod
    def serving(cls, model: Path) -> list["Server"]:
        return [one for one in cls.everywhere() if os.path.realpath(str(one.model)) == os.path.realpath(model)]

    @classmethod
    def everywhere(cls) -> Iterator["Server"]:
        return filter(None, map(cls.at, psutil.pids()))

    @cached_property
    def _engine(self) -> Engine:
        """Without flags that only ik_llama.cpp has, both engines parse a command line alike."""
        return engine_with_command("", self.argv)

    def values(self, name: str) -> list[str]:
        """The word after each spelling of a flag."""
        names = self._engine.known_flags().names(name)
        return [value for word, value in zip(self.argv, (*self.argv[1:], ""), strict=False) if word in names]

    def value(self, name: str) -> str | None:
        return next(reversed(self.values(name)), None)

    def setting(self, name: str) -> str | None:
        """A flag's value, or else its variable's."""
        value = self.value(name)
        return self.environ.get(self._engine.known_flags().spec(name).env) if value is None else value

    @property
    def environ(self) -> dict[str, str]:
        """Empty for another user's process."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).environ()
        return {}

    @property
    def model(self) -> str | None:
        # Python has a -m too, and glmlaunch's own commands a --model.
        if any(os.path.basename(word) == "glmlaunch" for word in self.argv[:3]):
            return None
        paths = self.values(Setting.MODEL)
        return next((path for path in reversed(paths) if "--model" in self.argv or path.endswith(".gguf")), None)

    @property
    def host(self) -> str:
        return self.value(Setting.HOST) or DEFAULT_HOST

    @property
    def port(self) -> int:
        typed = self.value(Setting.PORT) or ""
        return int(typed) if typed.isdecimal() else DEFAULT_PORT

    @property
    def address(self) -> str:
        return ports.address(self.host, self.port)

    @property
    def rung(self) -> Rung | None:
        """None for a command line that leaves the context to the server."""
        with contextlib.suppress(BadInput, ValueError):
            return self._engine.read_rung(self.values).rung
        return None

    @property
    def executable(self) -> str:
        """Where it was started from, even if that file is gone."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).exe() or self.argv[0]
        return self.argv[0]

    @property
    def uptime_s(self) -> float:
        with contextlib.suppress(psutil.Error):
            # The boot's time is in whole seconds, so only the difference is exact.
            started = psutil.Process(self.pid).create_time() - psutil.boot_time()
            return time.clock_gettime(time.CLOCK_BOOTTIME) - started
        return 0

    def pinned_build(self, builds: Path) -> str | None:
        folder = Path(os.path.realpath(self.executable)).parent.parent
        return folder.name if folder.parent == builds.resolve() else None

    def is_listening(self) -> bool | None:
        """Whether the socket on its address is its own; None where this user can't look."""
        host = ports.hosts(self.host)[0]
        try:
            own = set(open_files(self.pid).values())
            # Not through psutil, which loses a socket's path if it has a space.
            if ports.is_unix_socket(host):
                inodes = [row[6] for row in _sockets(self.pid, "unix", 7) if row[7:] == [host]]
            else:
                rows = [row for table in ("tcp", "tcp6") for row in _sockets(self.pid, table, 10)]
                inodes = [row[9] for row in rows if row[3] == _TCP_LISTEN and row[1].endswith(f":{self.port:04X}")]
        except PermissionError:
            return None
        except OSError:
            return False
        return any(f"socket:[{inode}]" in own for inode in inodes)

    def has_a_file_open(self) -> bool:
        """As it has while it saves or restores a slot. Its weights, its log and its devices don't count."""
        with contextlib.suppress(OSError):
            paths = {path for number, path in open_files(self.pid).items() if number > 2 and path.startswith("/")}
            paths -= {os.path.realpath(self.setting(Setting.LOG_FILE) or "/")}
            is_system = re.compile(r"/(dev(?!/shm/)|proc|sys)/|/memfd:").match
            return any(not (is_system(path) or path.endswith((".gguf", ".log"))) for path in paths)
        return False

    def client(self, timeout_s: float, fallback_key: str | None = None) -> Client:
        host = ports.hosts(self.host)[0]
        socket = self._seen_by_it(host) if ports.is_unix_socket(host) else None
        url = ports.url(host, self.port, bool(self.setting(Setting.CERTIFICATE)), self.setting(Setting.API_PREFIX))
        key = self._key() or next(iter(listed_keys(fallback_key or "")), None)
        return Client(url, key=key, socket=socket, timeout_s=timeout_s, verify=False)

    @property
    def has_key(self) -> bool:
        return bool(self._key() or self.setting(Setting.API_KEY_FILE))

    def _key(self) -> str | None:
        if keys := listed_keys(self.setting(Setting.API_KEY) or self.environ.get(API_KEY, "")):
            return keys[0]
        # A descriptor's path would name one of our own.
        if (file := self.setting(Setting.API_KEY_FILE)) and not file.startswith("/dev/fd/"):
            with contextlib.suppress(OSError):
                return next(iter(keys_in(Path(self._seen_by_it(file)).read_text(errors="replace"))), None)
        return None

    def _seen_by_it(self, path: str) -> str:
        """A unit's credentials and its /tmp exist only in its own mount namespace."""
        inside = f"/proc/{self.pid}/root{path}" if os.path.isabs(path) else f"/proc/{self.pid}/cwd/{path}"
        return inside if not os.path.exists(path) and os.path.exists(inside) else path


def _innermost(servers: Iterable[Server]) -> Server | None:
    """A wrapper's command line is the server's with more words in front."""
    return min(servers, key=lambda server: len(server.argv), default=None)
