"""Which process `wait` waits for, and what it tells systemd meanwhile."""

import contextlib
import time

from glmlaunch.engine.process import Server
from glmlaunch.errors import ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.home import Home
from glmlaunch.host import ports
from glmlaunch.host.systemd import notify_status
from glmlaunch.launch.admission import admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.managed import Service
from glmlaunch.service.readiness import Ready, ServerEnded, await_token
from glmlaunch.service.stops import last_stop
from glmlaunch.service.timing import Timing
from glmlaunch.text import duration

_POLL_S = 0.2
# Time for a `serve` that was started a moment ago to show up, before a failed unit counts as the answer.
_GRACE_S = 3


class _ToSystemd(Progress):
    def __init__(self, inner: Progress, home: Home) -> None:
        self.inner, self.home, self.label = inner, home, ""

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        if label != self.label:
            self.label = label
            notify_status(self.home.environ, label)
        self.inner.update(label, fraction, eta_s)


def wait_for(
    home: Home,
    profile: str | None,
    *,
    pid: int | None = None,
    timeout_s: float | None = None,
    host: str | None = None,
    port: int | None = None,
    progress: Progress = SILENT,
) -> Ready:
    """As a unit's ExecStartPost it must not fail before `serve` does.

    systemd would then kill `serve`, miss its exit 2 or 3, and restart. So with a PID, a bad profile is no error here.
    """
    in_unit = pid is not None and home.environ.get("MAINPID") == str(pid) and "INVOCATION_ID" in home.environ
    if pid is None:
        name = home.profile_name(profile)
        service = Service.find(home, name)
        launcher = Launcher(service.seen_home if service else home, name, host=host, port=port)
        timeout_s = timeout_s or Timing.of(launcher).ready_s
        began = time.monotonic()
        pid = _await_process(launcher, service, timeout_s, progress)
        timeout_s = max(timeout_s - (time.monotonic() - began), 1)
    key, steps = home.environ.get("LLAMA_API_KEY"), _ToSystemd(progress, home)
    try:
        ready = await_token(pid, timeout_s or _allowed(home, profile), key=key, gate_counts=not in_unit, progress=steps)
    except GlmlaunchError as error:
        refusal = _refusal(home, profile) if in_unit and isinstance(error, ServerEnded) and not error.server else None
        # `systemctl status` shows ten lines of the log, which a long refusal can scroll out of.
        text = f"Refused: {refusal.message} {refusal.hint}" if refusal else f"Failed: {error.message}"
        notify_status(home.environ, text)
        raise
    notify_status(home.environ, f"{ready.server.rung} made its first token on {ready.server.address}")
    return ready


def _allowed(home: Home, profile: str | None) -> float:
    with contextlib.suppress(GlmlaunchError):
        return Timing.of(Launcher(home, profile)).ready_s
    return Timing().ready_s


def _refusal(home: Home, profile: str | None) -> GlmlaunchError | None:
    """We have the environment that `serve` had, so the gate says again what it said there."""
    try:
        admit(Launcher(home, profile))
    except GlmlaunchError as error:
        return error
    return None


def _await_process(launcher: Launcher, service: Service | None, timeout_s: float, progress: Progress) -> int:
    profile, began = launcher.profile, time.monotonic()
    where = ports.address(profile.host, profile.port)
    while True:
        if service and service.state.pid:
            return service.state.pid
        if server := Server.of(profile):
            return server.pid
        waited_s = time.monotonic() - began
        if service and service.state["ActiveState"] == "failed" and waited_s > min(_GRACE_S, timeout_s):
            stop = last_stop(service)
            raise RunFailed(f"{service.unit} has failed: {stop.message if stop else 'unknown why'}", service.log_hint)
        if waited_s > timeout_s:
            raise RunFailed(
                f"No server of {profile.name} appeared on {where} in {duration(timeout_s)}.",
                f"Start one: {launcher.home.command_line('serve', profile.name)}",
                kind=ErrorKind.TIMEOUT,
            )
        progress.update(f"waiting for a server of {profile.name} on {where}")
        time.sleep(_POLL_S)
        service = service and service.now()
