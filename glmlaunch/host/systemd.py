"""Ask and command systemd through `systemctl`, and report to it from inside a unit."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow

_ASK_TIMEOUT_S = 20
_REFUSAL = re.compile(r"Access denied|authentication required|Permission denied", re.IGNORECASE)
_PROPERTIES = (
    "LoadState,ActiveState,SubState,UnitFileState,Result,MainPID,NRestarts,ExecMainCode,ExecMainStatus,"
    "StatusText,ExecStart,ExecStop,Environment,EnvironmentFiles,TimeoutStartUSec"
)


@dataclass(frozen=True)
class UnitState:
    """The answer of `systemctl show`. A property can come several times."""

    properties: dict[str, list[str]]

    def __getitem__(self, name: str) -> str:
        return self.properties.get(name, [""])[-1]

    def number(self, name: str) -> int:
        return int(self[name]) if self[name].isdecimal() else 0

    @property
    def is_installed(self) -> bool:
        return self["LoadState"] == "loaded"

    @property
    def is_enabled(self) -> bool:
        return self["UnitFileState"] == "enabled"

    @property
    def is_wanted(self) -> bool:
        """Running, starting, or between two tries."""
        return self["ActiveState"] in ("active", "activating", "reloading")

    @property
    def pid(self) -> int | None:
        return self.number("MainPID") or None

    @property
    def command(self) -> str:
        """ExecStart's words, which systemctl joins with spaces and no quotes."""
        found = re.search(r"argv\[\]=(.*) ; ignore_errors=", self["ExecStart"])
        return found[1].replace("$$", "$") if found else ""

    @property
    def environment(self) -> dict[str, str]:
        """systemctl puts a word with special characters in double quotes."""
        words = re.findall(r'"((?:[^"\\]|\\.)*)"|(\S+)', self["Environment"])
        pairs = ((_unescaped(quoted) if quoted else bare).partition("=") for quoted, bare in words)
        return {name: value for name, _, value in pairs}

    @property
    def environment_files(self) -> list[str]:
        return [line.rpartition(" (ignore_errors=")[0] for line in self.properties.get("EnvironmentFiles", []) if line]


@dataclass(frozen=True)
class Manager:
    """The system's service manager, or with `user` this user's."""

    user: bool
    environ: Mapping[str, str] = field(repr=False, compare=False)

    @property
    def scope(self) -> str:
        return "user" if self.user else "system"

    def argv(self, *words: str) -> list[str]:
        program = shutil.which("systemctl", path=self.environ.get("PATH"))
        if program is None:
            raise BadInput("This machine has no systemctl.", "Run `glmlaunch serve` under your own supervisor.")
        logging.getLogger(__name__).debug("run systemctl %s, in the %s scope", shlex.join(words), self.scope)
        return [program, *(["--user"] if self.user else []), "--no-ask-password", *words]

    def journal_argv(self, units: Sequence[str], *options: str) -> list[str]:
        program = shutil.which("journalctl", path=self.environ.get("PATH"))
        if program is None:
            raise BadInput("This machine has no journalctl.", "Look where its systemd sends the units' output.")
        # Unlike --user --unit, this also finds a user unit's lines where there is no journal for each user.
        matches = [f"--{'user-unit' if self.user else 'unit'}={unit}" for unit in units]
        return [program, "--no-pager", *matches, *options]

    def command_line(self, *words: str, program: str = "systemctl") -> str:
        """What the operator would type."""
        sudo = ["sudo"] if not self.user and (os.geteuid() or self.environ.get("SUDO_USER")) else []
        return shlex.join([*sudo, program, *(["--user"] if self.user else []), *words])

    def show(self, unit: str) -> UnitState:
        """Without a manager, the state has no properties."""
        properties: dict[str, list[str]] = {}
        for line in self._ask("show", unit, f"--property={_PROPERTIES}").split("\n"):
            name, _, value = line.partition("=")
            properties.setdefault(name, []).append(value)
        return UnitState(properties)

    def version(self) -> int | None:
        found = re.match(r"systemd (\d+)", self._ask("--version"))
        return int(found[1]) if found else None

    def environment(self) -> dict[str, str]:
        """What `systemctl set-environment` and the like give to every unit."""
        lines = (line.partition("=") for line in self._ask("show-environment").split("\n"))
        return {name: _unquoted(value) for name, equals, value in lines if equals}

    def begin(self, *words: str) -> subprocess.Popen[str]:
        """In a session of its own, so that Ctrl-C reaches only us."""
        return subprocess.Popen(
            self.argv(*words),
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def run(self, *words: str) -> None:
        process = self.begin(*words)
        complaint = process.communicate()[1]
        if process.returncode:
            raise self.failure(words, complaint)

    def failure(self, words: tuple[str, ...], complaint: str) -> GlmlaunchError:
        said = (complaint.strip().splitlines() or ["no reason given"])[0].rstrip(".")
        if not self.user and _REFUSAL.search(complaint):
            return BadInput(f"This user may not `systemctl {' '.join(words)}`.", "Use sudo.", kind=ErrorKind.DENIED)
        return NotNow(
            f"`systemctl {' '.join(words)}` failed: {said}.",
            f"See whether systemd runs here: {self.command_line('status')}",
            kind=ErrorKind.SYSTEMD,
        )

    @property
    def _env(self) -> dict[str, str]:
        return {**self.environ, "LC_ALL": "C.UTF-8", "SYSTEMD_COLORS": "0", "SYSTEMD_PAGER": ""}

    def _ask(self, *words: str) -> str:
        try:
            answer = subprocess.run(
                self.argv(*words), env=self._env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            # A slow manager is not an absent one: the unit may well exist.
            raise self.failure(words[:2], f"no answer in {_ASK_TIMEOUT_S} s") from None
        except (GlmlaunchError, OSError):
            return ""
        return os.fsdecode(answer.stdout)


def notify_status(environ: Mapping[str, str], text: str) -> None:
    """Set the `Status:` line of `systemctl status`. Outside a unit it does nothing."""
    _notify(environ, f"STATUS={' '.join(text.split())[:900]}")


def extend_timeout(environ: Mapping[str, str], seconds: float) -> None:
    """Ask for more time for the unit's present step."""
    _notify(environ, f"EXTEND_TIMEOUT_USEC={int(seconds * 1e6)}")


def _notify(environ: Mapping[str, str], text: str) -> None:
    if address := environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(text.encode(errors="replace"), re.sub("^@", "\0", address))


def _unquoted(value: str) -> str:
    return _unescaped(value[2:-1]) if value.startswith("$'") else value


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)
