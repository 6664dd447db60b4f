"""Everything that `status` shows. Nothing here waits long, and one part failing hides no other."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Summary
from glmlaunch.core.target import Target
from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine
from glmlaunch.host.processes import family
from glmlaunch.launch.admission import Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.service.managed import Service
from glmlaunch.service.running import Change, changed_files, running_target
from glmlaunch.service.stops import Stop, last_stop
from glmlaunch.service.worker_status import WorkerStatus, worker_statuses

_HEALTH_TIMEOUT_S = 1
_HEALTH = {503: "loading", 401: "answering"}


@dataclass(frozen=True)
class Running:
    """A server that runs now. `health` is ok, loading, answering (it wants a key that we lack), silent or error."""

    pid: int
    uptime_s: float
    address: str
    health: str
    target: Target | None
    build: str | None
    vram_mib: int | None
    ram_mib: int | None
    record: Summary | None
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Status:
    """A profile at this moment. `restart` is what the gate would do with the next start."""

    profile: str
    service: Service | None
    running: Running | None
    restart: Launch | GlmlaunchError
    pinned: str | None
    stop: Stop | None
    workers: tuple[WorkerStatus, ...] = ()

    def to_json(self) -> dict[str, Any]:
        running, state = self.running, self.service.state if self.service else None
        target, record = (running.target, running.record) if running else (None, None)
        unit = None
        if self.service and state:
            unit = {
                "name": self.service.unit,
                "scope": self.service.manager.scope,
                "state": state["ActiveState"],
                "substate": state["SubState"],
                "result": state["Result"],
                "enabled": state.is_enabled,
                "restarts": state.number("NRestarts"),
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
            "peak_vram_mib": record and record.local_vram_mib,
            "ram_mib": running and running.ram_mib,
            "peak_ram_mib": record and record.memory.ram_mib,
            "changed_files": [asdict(change) for change in running.changes] if running else [],
            "workers": [asdict(worker) for worker in self.workers],
            "restart": self._restart_json(),
            "last_stop": self.stop and asdict(self.stop),
        }

    def _restart_json(self) -> dict[str, Any]:
        verdict = self.restart
        if isinstance(verdict, Launch):
            found = {
                "rung": str(verdict.rung),
                "target": verdict.target.typed,
                "exit": 0,
                "reason": None,
                "hint": None,
                "warnings": verdict.warnings,
            }
        else:
            found = {
                "rung": None,
                "target": None,
                "exit": verdict.exit_code,
                "reason": verdict.message,
                "hint": verdict.hint,
            }
        return {"admitted": isinstance(verdict, Launch), "build": self.pinned, "warnings": [], **found}


def status_of(home: Home, profile: str) -> Status:
    service = Service.find(home, profile)
    server = service.server if service else None
    launcher, pinned = None, None
    restart: Launch | GlmlaunchError
    try:
        launcher = Launcher(service.seen_home if service else home, profile)
        if not (service and service.state.pid):
            server = Server.of(launcher.profile)
        pinned = launcher.pinned
        # Restarting a unit does not end a server that was started by hand.
        leaving = service.pids if service else family(server.pid) if server else set()
        restart = admit(launcher, service.fixed_rung if service else None, leaving=leaving)
    except GlmlaunchError as error:
        restart = error
    running = _running(home, launcher, server) if server else None
    record = running.record if running else restart.measurement if isinstance(restart, Launch) else None
    workers = worker_statuses(launcher, server.pid if server else None, record) if launcher else []
    return Status(profile, service, running, restart, pinned, last_stop(service) if service else None, tuple(workers))


def _running(home: Home, launcher: Launcher | None, server: Server) -> Running:
    target = running_target(launcher, server) if launcher else Target(server.rung) if server.rung else None
    record = _measured(launcher, target) if launcher and target else None
    return Running(
        pid=server.pid,
        uptime_s=server.uptime_s,
        address=server.address,
        health=_health(server, home.environ.get("LLAMA_API_KEY")),
        target=target,
        build=server.pinned_build(home.path / "builds"),
        vram_mib=None if server.value(Setting.DEVICE) == "none" else host_gpu.held_mib(server.pid),
        ram_mib=machine.proc_mib(f"/proc/{server.pid}/status", "VmRSS"),
        record=record,
        changes=tuple(changed_files(launcher, server)),
    )


def _measured(launcher: Launcher, target: Target) -> Summary | None:
    """The record that admits the rung now, or else its last pass, since the files may have changed."""
    passes = launcher.history(target).of(target.overlay).passes(trust_reported=True)
    with contextlib.suppress(GlmlaunchError):
        if passes and (record := launcher.decide(target).record) and record.passed:
            return record
    return passes[-1] if passes else None


def _health(server: Server, key: str | None) -> str:
    try:
        with server.client(_HEALTH_TIMEOUT_S, key) as client:
            client.get("/health")
    except RequestFailed as error:
        return _HEALTH.get(error.status, "error") if error.status else "silent"
    return "ok"
