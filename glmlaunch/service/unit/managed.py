"""A profile's installed unit: finding it, and seeing the profile as the unit sees it."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.process import Server
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.home import Home
from glmlaunch.home.unit_settings import KEY, may_exist, settings_file
from glmlaunch.host import ports
from glmlaunch.host.processes import family
from glmlaunch.host.systemd import Manager, UnitState
from glmlaunch.host.unitsyntax import parse_environment_file
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import Progress
from glmlaunch.service.runs.ledger import Ledger
from glmlaunch.service.runs.running import noted_server, run_of
from glmlaunch.service.runs.stops import last_stop
from glmlaunch.text import duration

_POLL_S = 0.2
# Time for a `serve` that was started a moment ago to show up, before a failed unit counts as the answer.
_GRACE_S = 3


def unit_name(profile: str) -> str:
    return f"glmlaunch@{profile}.service"


def watcher_name(profile: str) -> str:
    return f"glmlaunch-watch@{profile}.service"


@dataclass(frozen=True)
class UnitEnvironment:
    """A unit's variables, where each is set, and the files of them that this user can't open."""

    variables: dict[str, str]
    sources: dict[str, str]
    unreadable: tuple[str, ...]


@dataclass(frozen=True)
class Service:
    """A profile's unit, in the state in which it was found."""

    home: Home
    profile: str
    manager: Manager
    state: UnitState

    @classmethod
    def find(cls, home: Home, profile: str) -> "Service | None":
        """The unit that serves this profile of this home. Of a user and a system unit, the one in use."""
        found = []
        for manager in (Manager(False, home.environ), Manager(True, home.environ)):
            service = cls(home, profile, manager, manager.show(unit_name(profile)))
            if service.state.is_installed and service._serves_this_home():
                if service.state.is_wanted:
                    return service
                found.append(service)
        return max(found, key=lambda service: service.state.is_enabled, default=None)

    @classmethod
    def require(cls, home: Home, profile: str) -> "Service":
        if service := cls.find(home, profile):
            return service
        raise BadInput(
            f"systemd has no unit {unit_name(profile)} for the home {home.path}.",
            f"Install one that needs no root: {home.command_line('unit', profile, '--user', '--install')}\n"
            f"Or serve it in this terminal: {home.command_line('serve', profile)}",
            kind=ErrorKind.NO_UNIT,
        )

    @property
    def unit(self) -> str:
        return unit_name(self.profile)

    @property
    def units(self) -> tuple[str, str]:
        return self.unit, watcher_name(self.profile)

    @property
    def log_hint(self) -> str:
        return f"Its log: {self.manager.command_line('-e', '-u', self.unit, program='journalctl')}"

    def install_line(self, profile: str) -> str:
        """The command that installs a unit of this scope."""
        return self.home.command_line("unit", profile, *(["--user"] if self.manager.user else []), "--install")

    def now(self) -> "Service":
        return Service(self.home, self.profile, self.manager, self.manager.show(self.unit))

    @property
    def server(self) -> Server | None:
        return Server.under(self.state.pid) if self.state.pid else None

    @property
    def pids(self) -> set[int]:
        return family(self.state.pid) if self.state.pid else set()

    @property
    def fixed_rung(self) -> str | None:
        """A rung on the unit's command line, which wins over the saved choice."""
        without_home = self.state.command.partition(" --home ")[0]
        found = re.search(rf" serve {re.escape(self.profile)} (?:--\w+ \S+ )*([^-\s]\S*)", without_home)
        return found[1] if found else None

    @cached_property
    def environment(self) -> UnitEnvironment:
        layers = {
            "systemd's own environment": self.manager.environment(),
            f"Environment= of {self.unit}": self.state.environment,
        }
        unreadable = []
        for path in self.state.environment_files:
            try:
                layers[path] = parse_environment_file(Path(path).read_text(errors="replace"))
            except FileNotFoundError:
                continue
            except OSError:
                unreadable.append(path)
        variables = {name: value for layer in layers.values() for name, value in layer.items()}
        sources = {name: source for source, layer in layers.items() for name in layer}
        return UnitEnvironment(variables, sources, tuple(unreadable))

    @cached_property
    def seen_home(self) -> Home:
        """The home with the unit's variables. This shell's stand in for a file that can't be read."""
        known = self.environment
        shell = self.home.environ
        variables = (shell if known.unreadable else {"PATH": shell.get("PATH", os.defpath)}) | known.variables
        key_file = settings_file(shell, self.profile, KEY, user=self.manager.user)
        if known.unreadable or (may_exist(key_file) and not os.access(key_file, os.R_OK)):
            variables.setdefault(API_KEY, "known to the unit alone")
        # As systemd sets it. It tells the key file of a user unit from that of a system unit.
        variables["CREDENTIALS_DIRECTORY"] = f"/run/{'user/none' if self.manager.user else 'credentials'}/none"
        if self.manager.user and "XDG_CONFIG_HOME" in shell:
            variables.setdefault("XDG_CONFIG_HOME", shell["XDG_CONFIG_HOME"])
        return self.home.with_environment(variables)

    @property
    def ledger(self) -> Ledger:
        return Ledger.of(self.home.with_environment(self.home.environ | self.state.environment), self.profile)

    def _serves_this_home(self) -> bool:
        named = self.state.command.partition(" --home ")[2] or self.state.environment.get("GLMLAUNCH_HOME")
        if not named:
            return True
        # Where the path ends and the next option starts can't be told, so try each place.
        ends = [len(named), *(space.start() for space in re.finditer(" ", named))]
        return any(os.path.realpath(named[:end]) == os.path.realpath(self.home.path) for end in ends)


def running_server(home: Home, profile: str, service: Service | None) -> Server | None:
    """The unit's, or else one that was started by hand. Another profile's with that model and port is not."""
    if service and service.state.pid:
        return service.server
    if server := noted_server(Ledger.of(home, profile)):
        return server
    with contextlib.suppress(GlmlaunchError):
        server = Server.of((service.seen_home if service else home).profile(profile))
    own = [ledger.path for ledger in Ledger.all_of(home, profile)]
    if server and any(run_of(ledger, server) for ledger in Ledger.everyones(home) if ledger.path not in own):
        return None
    return server


def ledger_of(home: Home, profile: str, service: Service | None, pid: int | None = None) -> Ledger:
    """The unit's, unless `pid` is a server that was started by hand."""
    if service and (pid is None or pid in service.pids):
        return service.ledger
    return Ledger.of(home, profile)


def await_process(launcher: Launcher, service: Service | None, timeout_s: float, progress: Progress) -> int:
    """The PID of the unit, or of a server that was started by hand, once there is one."""
    is_own_address = launcher.profile == launcher.home.profile(launcher.profile.name)
    profile, began = launcher.profile, time.monotonic()
    where = ports.address(profile.host, profile.port)
    while True:
        if service and service.state.pid:
            return service.state.pid
        if server := running_server(launcher.home, profile.name, None) if is_own_address else Server.of(profile):
            return server.pid
        waited_s = time.monotonic() - began
        if service and service.state["ActiveState"] == "failed" and waited_s > min(_GRACE_S, timeout_s):
            stop = last_stop(service.state)
            raise RunFailed(
                f"{service.unit} has failed: {stop.message if stop else 'the cause is unknown'}", service.log_hint
            )
        if waited_s > timeout_s:
            raise RunFailed(
                f"No server of {profile.name} appeared on {where} in {duration(timeout_s)}.",
                f"Start one: {launcher.home.command_line('serve', profile.name)}",
                kind=ErrorKind.TIMEOUT,
            )
        progress.update(f"waiting for a server of {profile.name} on {where}")
        time.sleep(_POLL_S)
        service = service and service.now()
