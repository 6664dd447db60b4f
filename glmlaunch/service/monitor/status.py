"""Everything that `status` shows. Nothing here waits long, and one part failing hides no other."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from glmlaunch.core.command import prompt_cache_mib
from glmlaunch.core.conversation import Reuse
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Summary
from glmlaunch.core.selection import Selection
from glmlaunch.core.target import Target
from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.activity import Totals
from glmlaunch.engine.process import Server
from glmlaunch.errors import ErrorKind, GlmlaunchError, UnsetVariable
from glmlaunch.home import Home
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine, memory
from glmlaunch.host.lock import measuring_pid
from glmlaunch.host.processes import family
from glmlaunch.launch.admission import Launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.service.monitor.live import Live, Meter
from glmlaunch.service.monitor.observer import Health, Observer
from glmlaunch.service.monitor.rereading import rereading
from glmlaunch.service.monitor.worker_status import WorkerStatus, worker_statuses
from glmlaunch.service.runs.fallback import next_launch, refused_fallbacks
from glmlaunch.service.runs.ledger import Ledger, Run
from glmlaunch.service.runs.running import Change, changed_files, run_of, running_target, wrong_window
from glmlaunch.service.runs.stops import Stop, last_stop
from glmlaunch.service.unit.managed import Service, ledger_of, running_server

# Allocators keep what they once had, and each slot makes checkpoints.
_RAM_DRIFT, _RAM_DRIFT_MIB = 1.1, 256
_UNSAVED = "Nothing was saved, because the server ended without `glmlaunch stop` or the unit, or during the save."


@dataclass(frozen=True)
class Running:
    """A server that runs now. `record` admitted it, and `run` is what `serve` noted of it.

    `ram_excess_mib` is what it holds beyond the measured RAM and a full prompt cache.
    """

    pid: int
    uptime_s: float
    address: str
    health: Health
    target: Target | None
    build: str | None
    vram_mib: int | None
    ram_mib: int | None
    ram_excess_mib: int
    record: Summary | None
    changes: tuple[Change, ...]
    run: Run | None
    live: Live
    rereading: str | None

    @property
    def fallback(self) -> Run | None:
        return self.run if self.run and self.run.instead_of else None

    @property
    def peak_vram_mib(self) -> int | None:
        return self.record.local_vram_mib if self.record else None

    @property
    def peak_ram_mib(self) -> int | None:
        return self.record.memory.ram_mib if self.record else None


@dataclass(frozen=True)
class Status:
    """A profile at this moment. `restart` is what the gate would do with the next start.

    It `is_unsure` where the refusal is for want of a variable that only this shell may lack. `is_watched` says whether
    the unit's watcher runs, and is None unless the unit is active. `measuring` says what a probe on this machine is
    doing, and `conversations` what became of the saved ones.
    """

    profile: str
    service: Service | None
    running: Running | None
    restart: Launch | GlmlaunchError
    is_unsure: bool
    pinned: str | None
    stop: Stop | None
    ledger: Ledger
    is_watched: bool | None
    workers: tuple[WorkerStatus, ...]
    warnings: tuple[str, ...]
    measuring: str | None
    conversations: tuple[str, ...]

    @property
    def restarts(self) -> int:
        """The unit's, since it was last started by hand. It clears systemd's own count at each first token."""
        return max(self.service.state.number("NRestarts"), self.ledger.faults_in_a_row) if self.service else 0

    @property
    def is_admitted(self) -> bool | None:
        """Whether the next start would be; None where that can't be told from here."""
        return None if self.is_unsure else isinstance(self.restart, Launch)

    def to_json(self) -> dict[str, Any]:
        running = self.running
        target, fallback = (running.target, running.fallback) if running else (None, None)
        unit = self.service and {
            "name": self.service.unit,
            "scope": self.service.manager.scope,
            "state": self.service.state["ActiveState"],
            "substate": self.service.state["SubState"],
            "result": self.service.state["Result"],
            "enabled": self.service.state.is_enabled,
            "restarts": self.restarts,
            "watched": self.is_watched,
        }
        return {
            "profile": self.profile,
            "unit": unit,
            "running": running is not None,
            "pid": running and running.pid,
            "uptime_s": running and round(running.uptime_s, 1),
            "address": running and running.address,
            "health": running and running.health,
            "rung": target and str(target.rung),
            "name": target and target.name,
            "target": target and target.typed,
            "args": target and target.overlay.words,
            "build": running and running.build,
            "vram_mib": running and running.vram_mib,
            "peak_vram_mib": running and running.peak_vram_mib,
            "ram_mib": running and running.ram_mib,
            "peak_ram_mib": running and running.peak_ram_mib,
            "ram_excess_mib": running and running.ram_excess_mib,
            "changed_files": [asdict(change) for change in running.changes] if running else [],
            "restart": self._restart_json(),
            "last_stop": self.stop and asdict(self.stop),
            "workers": [asdict(worker) for worker in self.workers],
            "fallback": fallback and {"instead_of": fallback.instead_of, "why": fallback.why},
            "live": running and asdict(running.live) | {"rereading": running.rereading},
            "measuring": self.measuring,
            "conversations": self.conversations,
            "stops": None if self.ledger.is_hidden else dict(self.ledger.totals),
            "warnings": self.warnings,
        }

    def _restart_json(self) -> dict[str, Any]:
        launch, error = (self.restart, None) if isinstance(self.restart, Launch) else (None, self.restart)
        return {
            "admitted": self.is_admitted,
            "build": self.pinned,
            "warnings": launch.warnings if launch else [],
            "rung": launch and str(launch.rung),
            "target": launch and launch.target.typed,
            "exit": None if self.is_unsure else error.exit_code if error else 0,
            "reason": error and error.message,
            "hint": error and error.hint,
        }


def status_of(home: Home, profile: str, meters: dict[Server, Meter] | None = None) -> Status:
    """A caller that asks again and again passes the same `meters`, so that a slow prefill can be timed too."""
    service = Service.find(home, profile)
    server = running_server(home, profile, service)
    launcher, pinned, warnings = None, None, []
    restart: Launch | GlmlaunchError
    try:
        launcher = Launcher(service.seen_home if service else home, profile)
        pinned = launcher.pinned
        warnings += refused_fallbacks(launcher)
        # Restarting a unit does not end a server that was started by hand.
        leaving = service.pids if service else family(server.pid) if server else set()
        restart = next_launch(launcher, service.fixed_rung if service else None, leaving=leaving)
    except GlmlaunchError as error:
        restart = error
    running = None
    if server:
        run = run_of(ledger_of(home, profile, service, server.pid), server)
        running = _running(home, launcher, server, run, {} if meters is None else meters)
        warnings += filter(None, [wrong_window(run, running.live.window)])
    ledger, is_watched = ledger_of(home, profile, service), None
    if service and service.state["ActiveState"] == "active":
        is_watched = service.manager.show(service.units[1]).pid is not None
    stop = ledger.last_stop(last_stop(service.state) if service else None)
    record = running.record if running else restart.measurement if isinstance(restart, Launch) else None
    workers = worker_statuses(launcher, server.pid if server else None, record) if launcher else []
    is_unsure, conversations = _is_unsure(restart, launcher, service, server), list[str]()
    if launcher and launcher.profile.keep_conversations:
        conversations += _conversations(ledger_of(home, profile, service, server.pid if server else None), running)
        if service and not service.state["ExecStop"]:
            install = service.install_line(profile)
            warnings.append(f"{service.unit} is too old to save conversations. Install it again: {install}")
    facts = (restart, is_unsure, pinned, stop, ledger, is_watched, tuple(workers), tuple(warnings))
    return Status(profile, service, running, *facts, _measuring(home), tuple(conversations))


def _measuring(home: Home) -> str | None:
    if (pid := measuring_pid(home.environ)) is None:
        return None
    server = Server.under(pid)
    what = f"{server.rung} of {os.path.basename(server.model or '')}" if server else "and is between two loads"
    return f"glmlaunch (PID {pid}) is measuring {what}"


def _conversations(ledger: Ledger, running: Running | None) -> Iterator[str]:
    run = running.run if running else None
    if earlier := [each for each in ledger.runs if each.cache_identity and not (run and each.pid == run.pid)]:
        yield f"At the last stop: {earlier[-1].saved or _UNSAVED}"
    if run and run.cache_identity:
        yield f"At this start: {run.restored or 'Nothing is restored yet. `glmlaunch wait` or the unit does that.'}"
    elif running and not ledger.is_hidden:
        yield "This server keeps none: it was started without keep_conversations, or its log has the reason."


def _is_unsure(
    restart: Launch | GlmlaunchError, launcher: Launcher | None, service: Service | None, server: Server | None
) -> bool:
    """A unit's variables are known, unless a file of them is hidden. Those of the shell that runs `serve` are not."""
    if isinstance(restart, Launch) or (service and not service.environment.unreadable):
        return False
    if restart.kind == ErrorKind.SETUP_DIFFERS and server and launcher:
        return not launcher.profile.parts_with_variables.isdisjoint(("args", "env"))
    is_keyed = server is not None and (server.has_key or not server.environ)
    return isinstance(restart, UnsetVariable) or (restart.kind == ErrorKind.API_KEY and is_keyed and not service)


def _running(
    home: Home, launcher: Launcher | None, server: Server, run: Run | None, meters: dict[Server, Meter]
) -> Running:
    target = running_target(launcher, server, run) if launcher else Target(server.rung) if server.rung else None
    build = server.pinned_build(home.path / "builds")
    record = _measured(launcher, target, run, build) if launcher and target else None
    # The process can be much older than the server: it may have waited at the gate, or tuned.
    uptime_s = min(server.uptime_s, max(time.time() - run.started, 0)) if run else server.uptime_s
    if server not in meters:
        meters[server] = Meter(Observer(server, home.environ.get(API_KEY)))
    health = meters[server].sample().health
    return Running(
        pid=server.pid,
        uptime_s=uptime_s,
        address=server.address,
        health=health,
        target=target,
        build=build,
        vram_mib=None if server.value(Setting.DEVICE) == "none" else host_gpu.held_mib(server.pid),
        ram_mib=machine.proc_mib(f"/proc/{server.pid}/status", "VmRSS"),
        ram_excess_mib=_ram_excess_mib(server, record),
        record=record,
        changes=tuple(changed_files(launcher, server, time.time() - uptime_s)),
        run=run,
        live=meters[server].live(launcher.records if launcher else None, record),
        rereading=_rereading(launcher, target, server, meters[server].totals),
    )


def _rereading(launcher: Launcher | None, target: Target | None, server: Server, totals: Totals | None) -> str | None:
    with contextlib.suppress(GlmlaunchError):
        if launcher and target and totals:
            standing = assess(launcher, target)
            measured = standing.conversation.reuse if standing.conversation else Reuse()
            cache, limit = standing.prompt_cache(), server.setting(Setting.PROMPT_CACHE) or ""
            # `serve` sized it by the RAM that was free then.
            return rereading(totals, replace(cache, limit_mib=int(limit)) if limit.isdecimal() else cache, measured)
    return None


def _measured(launcher: Launcher, target: Target, run: Run | None, build: str | None) -> Summary | None:
    """The record that admitted it. Where `serve` noted none, that of its own build, or else the rung's last pass."""
    history = launcher.history(target)
    if noted := next((record for record in history.records if run and record.id == run.record), None):
        return noted
    passes = history.of(target.overlay).passes(trust_reported=True)
    with contextlib.suppress(GlmlaunchError, ValueError):
        own = Launcher(launcher.home, launcher.profile, selection=Selection(build=build))
        if passes and (record := own.decide(target).record) and record.passed:
            return record
    return passes[-1] if passes else None


def _ram_excess_mib(server: Server, record: Summary | None) -> int:
    """Mapped weights are left out: the kernel reads more of them as other experts are used, and can drop them."""
    if record is None or not record.memory.ram_held_mib:
        return 0
    used, cache_mib = memory.usage([server.pid]), prompt_cache_mib(server.setting(Setting.PROMPT_CACHE))
    expected = record.memory.ram_held_mib + cache_mib
    return used.anonymous - expected if used.anonymous > max(expected * _RAM_DRIFT, expected + _RAM_DRIFT_MIB) else 0
