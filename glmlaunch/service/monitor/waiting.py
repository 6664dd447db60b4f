"""Which process `wait` waits for, and what it tells systemd meanwhile."""

import contextlib
import time

from glmlaunch.errors import ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.home import Home
from glmlaunch.host.systemd import notify_status
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import Timing
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.monitor.readiness import Ready, ServerEnded, await_token
from glmlaunch.service.runs.fallback import next_launch
from glmlaunch.service.runs.running import run_of, wrong_window
from glmlaunch.service.unit.managed import Service, await_process, ledger_of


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
    service = None
    if pid is None:
        name = home.profile_name(profile)
        service = Service.find(home, name)
        launcher = Launcher(service.seen_home if service else home, name, host=host, port=port)
        timeout_s = timeout_s or Timing.of(launcher).ready_s
        began = time.monotonic()
        pid = await_process(launcher, service, timeout_s, progress)
        timeout_s = max(timeout_s - (time.monotonic() - began), 1)
    key, steps = home.environ.get("LLAMA_API_KEY"), _ToSystemd(progress, home)
    try:
        allowed_s, check_output = _terms(home, profile)
        ready = await_token(
            pid, timeout_s or allowed_s, key=key, gate_counts=not in_unit, check_output=check_output, progress=steps
        )
        _require_window(home, profile, service, ready)
    except GlmlaunchError as error:
        refusal = _refusal(home, profile) if in_unit and isinstance(error, ServerEnded) and not error.server else None
        # `systemctl status` shows ten lines of the log, which a long refusal can scroll out of.
        text = f"Refused: {refusal.message} {refusal.hint}" if refusal else f"Failed: {error.message}"
        notify_status(home.environ, text)
        raise
    notify_status(home.environ, f"{ready.server.rung} made its first token on {ready.server.address}")
    return ready


def _terms(home: Home, profile: str | None) -> tuple[float, bool]:
    """The time that a start may take, and whether its logits are looked at."""
    with contextlib.suppress(GlmlaunchError):
        launcher = Launcher(home, profile)
        return Timing.of(launcher).ready_s, launcher.profile.check_output
    return Timing().ready_s, True


def _require_window(home: Home, profile: str | None, service: Service | None, ready: Ready) -> None:
    try:
        name = home.profile_name(profile)
    except GlmlaunchError:
        return
    ledger = ledger_of(home, name, service and service.now(), ready.server.pid)
    run = run_of(ledger, ready.server)
    if difference := wrong_window(run, ready.window):
        hint = "Remove the context override, or probe that context size."
        raise RunFailed(difference, hint, kind=ErrorKind.SETUP_DIFFERS)
    # Under another user the file would change its owner, and the unit could no longer write it.
    if run and (service is None or "INVOCATION_ID" in home.environ):
        ledger.mark_up(run)


def _refusal(home: Home, profile: str | None) -> GlmlaunchError | None:
    """We have the environment that `serve` had, so the gate says again what it said there."""
    try:
        next_launch(Launcher(home, profile))
    except GlmlaunchError as error:
        return error
    return None
