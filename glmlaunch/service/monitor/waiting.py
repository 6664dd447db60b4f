"""Which process `wait` waits for, and what it tells systemd meanwhile."""

import contextlib
import time

from glmlaunch.core.variables import API_KEY
from glmlaunch.errors import ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.home import Home
from glmlaunch.host.systemd import notify_status
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import Timing
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.monitor.readiness import Ready, ServerEnded, Waiter
from glmlaunch.service.runs.fallback import next_launch
from glmlaunch.service.runs.keeping import RESTORE_S, RESTORING, Keeper
from glmlaunch.service.runs.ledger import Ledger
from glmlaunch.service.runs.running import run_of, wrong_window
from glmlaunch.service.unit.managed import Service, await_process


class _ToSystemd(Progress):
    def __init__(self, inner: Progress, home: Home) -> None:
        self.inner, self.home, self.label = inner, home, ""

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        if label != self.label:
            self.label = label
            notify_status(self.home.environ, label)
        self.inner.update(label, fraction, eta_s)

    def note(self, text: str) -> None:
        self.inner.note(text)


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
    name, allowed_s, check_output = "", Timing().ready_s, True
    with contextlib.suppress(GlmlaunchError):
        name = home.profile_name(profile)
        launcher = Launcher(home, name)
        allowed_s, check_output = Timing.of(launcher).ready_s, launcher.profile.check_output
    try:
        waiter = Waiter(pid, timeout_s or allowed_s, in_unit=in_unit, progress=_ToSystemd(progress, home))
        ready = _await_ready(waiter, home, name, service, check_output)
    except GlmlaunchError as error:
        refusal = _refusal(home, profile) if in_unit and isinstance(error, ServerEnded) and not error.server else None
        # `systemctl status` shows ten lines of the log, which a long refusal can scroll out of.
        text = f"Refused: {refusal.message} {refusal.hint}" if refusal else f"Failed: {error.message}"
        notify_status(home.environ, text)
        raise
    notify_status(home.environ, f"{ready.server.rung} made its first token on {ready.server.address}")
    return ready


def _await_ready(waiter: Waiter, home: Home, name: str, service: Service | None, check_output: bool) -> Ready:
    server, key, keeper = waiter.await_server(), home.environ.get(API_KEY), None
    service = service if service and server.pid in service.now().pids else None
    ledger = service.ledger if service else Ledger.of(home, name)
    run = run_of(ledger, server)
    if run and run.cache_identity and service:
        # The unit's own `wait` restores, and a request of ours could come just after that.
        waiter.step = f"waiting for {service.unit} to become active"
        while service.now().state["ActiveState"] == "activating":
            waiter.pause()
    elif run and run.cache_identity and run.restored in (None, RESTORING):
        keeper = Keeper(ledger, run, server, key)
        keeper.begin_check()
    ready = waiter.await_token(run, key, check_output=check_output)
    if difference := wrong_window(run, ready.window):
        hint = "Remove the context override, or probe that context size."
        raise RunFailed(difference, hint, kind=ErrorKind.SETUP_DIFFERS)
    # Under another user the file would change its owner, and the unit could no longer write it.
    if run and service is None:
        ledger.update(run, was_up=True, has_answered=True)
    if keeper:
        keeper.restore(RESTORE_S if waiter.in_unit else waiter.deadline - time.monotonic(), waiter.progress)
        if ready.server.is_listening() is False:
            raise RunFailed(
                "The server ended while it restored a conversation.",
                "Look at its log, and start it again.",
                kind=ErrorKind.SERVER_ENDED,
            )
    return ready


def _refusal(home: Home, profile: str | None) -> GlmlaunchError | None:
    """We have the environment that `serve` had, so the gate says again what it said there."""
    try:
        next_launch(Launcher(home, profile))
    except GlmlaunchError as error:
        return error
    return None
