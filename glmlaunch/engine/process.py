"""A running llama-server, as /proc tells it."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.profile import DEFAULT_HOST, DEFAULT_PORT, Profile
from glmlaunch.core.rung import Rung
from glmlaunch.engine.client import Client
from glmlaunch.errors import BadInput
from glmlaunch.host import ports
from glmlaunch.host.processes import family

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# In /proc/PID/stat, counted from the field after the process's name.
_STATE, _START_TICKS = 0, 19
_TCP_LISTEN = "0A"


def _words(pid: int, file: str) -> tuple[str, ...]:
    try:
        return tuple(os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).removesuffix("\0").split("\0"))
    except OSError:
        return ()


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def _open_files(pid: int) -> set[str]:
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def _sockets(pid: int, table: str, last_column: int) -> list[list[str]]:
    try:
        lines = os.fsdecode(Path(f"/proc/{pid}/net/{table}").read_bytes()).split("\n")[1:]
    except FileNotFoundError:
        return []
    return [line.split(None, last_column) for line in lines if line]


def is_alive(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and fields[_STATE] not in "ZX"


@dataclass(frozen=True)
class Server:
    pid: int
    argv: tuple[str, ...]

    @classmethod
    def at(cls, pid: int) -> "Server | None":
        """None for any other program, such as `serve` before it has passed the gate."""
        server = cls(pid, _words(pid, "cmdline"))
        return server if server.model else None

    @classmethod
    def under(cls, pid: int) -> "Server | None":
        """The process itself, or the child that a wrapper has forked."""
        servers = {each: server for each in family(pid) if (server := cls.at(each))}
        return _innermost(list(servers.values()))

    @classmethod
    def of(cls, profile: Profile) -> "Server | None":
        """One that serves the profile's model on its address, whoever started it."""
        wanted = (os.path.realpath(profile.model), ports.address(profile.host, profile.port))
        found = [one for one in cls.everywhere() if (os.path.realpath(str(one.model)), one.address) == wanted]
        return _innermost(found)

    @classmethod
    def everywhere(cls) -> Iterator["Server"]:
        return (server for name in os.listdir("/proc") if name.isdecimal() and (server := cls.at(int(name))))

    def values(self, *names: str) -> list[str]:
        return [value for name, value in zip(self.argv, self.argv[1:], strict=False) if name in names]

    def value(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)

    def setting(self, flag: str, variable: str) -> str | None:
        """A flag's value, or else its variable's. Another user's variables can't be read."""
        inherited = (
            entry.partition("=")[2] for entry in _words(self.pid, "environ") if entry.startswith(variable + "=")
        )
        return self.value(flag) or next(inherited, None)

    @property
    def model(self) -> str | None:
        # Python has a -m too.
        return self.value("--model") or next((path for path in self.values("-m") if path.endswith(".gguf")), None)

    @property
    def host(self) -> str:
        return self.value("--host") or DEFAULT_HOST

    @property
    def port(self) -> int:
        typed = self.value("--port") or ""
        return int(typed) if typed.isdecimal() else DEFAULT_PORT

    @property
    def address(self) -> str:
        return ports.address(self.host, self.port)

    @property
    def rung(self) -> Rung | None:
        """None for a command line that leaves the context to the server."""
        moe = "all" if {"--cpu-moe", "-cmoe"} & set(self.argv) else self.value("--n-cpu-moe", "-ncmoe") or "0"
        k, v = (self.value(f"--cache-type-{part}", f"-ct{part}") or "f16" for part in "kv")
        length = self.value("--spec-draft-n-max")
        types = ",".join(self.values("--spec-type") or ["none"]).split(",")
        spec = "+".join(f"{name}-{length}" if length and name.startswith("draft-") else name for name in types)
        try:
            return Rung.parse(f"{self.value('--ctx-size', '-c')}/{moe}/{k}:{v}+{spec}")
        except BadInput:
            return None

    @property
    def executable(self) -> str:
        """Where it was started from, even if that file is gone."""
        try:
            return os.readlink(f"/proc/{self.pid}/exe").removesuffix(" (deleted)")
        except OSError:
            return self.argv[0]

    @property
    def uptime_s(self) -> float:
        fields = _stat(self.pid)
        started = int(fields[_START_TICKS]) / os.sysconf("SC_CLK_TCK") if fields else None
        return 0 if started is None else time.clock_gettime(time.CLOCK_BOOTTIME) - started

    def pinned_build(self, builds: Path) -> str | None:
        folder = Path(os.path.realpath(self.executable)).parent.parent
        return folder.name if folder.parent == builds.resolve() else None

    def is_listening(self) -> bool | None:
        """Whether the socket on its address is its own; None where this user can't look."""
        host = ports.hosts(self.host)[0]
        try:
            own = _open_files(self.pid)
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

    def client(self, timeout_s: float, fallback_key: str | None = None) -> Client:
        host = ports.hosts(self.host)[0]
        socket = self._seen_by_it(host) if ports.is_unix_socket(host) else None
        where = "localhost" if socket else ports.address(_WILDCARDS.get(host, host), self.port)
        scheme = "https" if self.setting("--ssl-cert-file", "LLAMA_ARG_SSL_CERT_FILE") else "http"
        url = f"{scheme}://{where}{self.setting('--api-prefix', 'LLAMA_ARG_API_PREFIX') or ''}"
        return Client(url, key=self._key() or fallback_key, socket=socket, timeout_s=timeout_s, verify=False)

    def _key(self) -> str | None:
        if keys := self.setting("--api-key", "LLAMA_API_KEY"):
            return keys.split(",")[0]
        if file := self.setting("--api-key-file", "LLAMA_ARG_API_KEY_FILE"):
            with contextlib.suppress(OSError):
                lines = Path(self._seen_by_it(file)).read_text(errors="replace").splitlines()
                return next((line for line in lines if line and not line.startswith("#")), None)
        return None

    def _seen_by_it(self, path: str) -> str:
        """A unit's credentials and its /tmp exist only in its own mount namespace."""
        inside = f"/proc/{self.pid}/root{path}" if os.path.isabs(path) else f"/proc/{self.pid}/cwd/{path}"
        return inside if not os.path.exists(path) and os.path.exists(inside) else path


def _innermost(servers: list[Server]) -> Server | None:
    """A wrapper's command line is the server's with more words in front."""
    return min(servers, key=lambda server: len(server.argv), default=None)
