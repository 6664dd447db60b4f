"""`start`, `stop` and `restart`: act on a profile's server, under its unit or started by hand."""

from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.process import Server
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.home import Home
from glmlaunch.host.processes import Handle, family
from glmlaunch.host.systemd import extend_timeout
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import STOP_S, Timing
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.runs.fallback import next_launch
from glmlaunch.service.runs.keeping import SAVE_S, Keeper
from glmlaunch.service.runs.ledger import Ledger
from glmlaunch.service.runs.running import noted_server, run_of
from glmlaunch.service.unit import control
from glmlaunch.service.unit.guardian import Guardian, starting
from glmlaunch.service.unit.managed import Service, running_server

# A server with a request in flight can linger after SIGTERM.
_TERM_S = 10


def start(home: Home, profile: str, progress: Progress = SILENT, *, restart: bool = False) -> Server:
    """Start the profile's unit, and return its server once that has made a token.

    The gate is asked first, so a restart that it would refuse leaves the running server alone.
    """
    service = Service.require(home, profile)
    server = running_server(home, profile, service)
    if server and not restart and service.state["ActiveState"] == "active":
        progress.note(f"{service.unit} was already running.")
        return server
    if server and not restart and server.pid not in service.pids:
        raise BadInput(
            f"{profile} is already running outside systemd, as PID {server.pid}.",
            f"Move it to its unit: {home.command_line('restart', profile)}",
            kind=ErrorKind.BUSY,
        )
    control.clear_start_limit(service, "restart" if restart else "start")
    launcher, load_s = Launcher(service.seen_home, profile), None
    if not service.environment.unreadable:
        leaving = service.pids | (family(server.pid) if server else set())
        load_s = next_launch(launcher, service.fixed_rung, leaving=leaving).measurement.load_s
    # If we are interrupted after the stop, the unit still comes back.
    with Guardian([starting(service)] if restart else [], service.manager.environ) as guardian:
        if restart:
            stop(home, profile, progress)
        problem = control.start(service, progress, Timing.of(launcher).ready_s, load_s)
        guardian.dismiss()
    if problem or (server := service.now().server) is None:
        raise RunFailed(f"{service.unit} did not come up: {problem or 'its server has ended'}", service.log_hint)
    return server


def stop(home: Home, profile: str, progress: Progress = SILENT, save_s: float = SAVE_S) -> bool:
    """Returns whether anything was running, once it has gone."""
    service = Service.find(home, profile)
    has_unit = service is not None and service.state["ActiveState"] not in ("inactive", "failed")
    if service and has_unit:
        control.stop(service, progress)
    if (server := running_server(home, profile, service and service.now())) is None:
        return has_unit
    with Handle(server.pid) as process:
        process.require_permission()
        save(home, profile, progress, save_s)
        progress.update(f"stopping PID {server.pid}")
        ledger = Ledger.of(home, profile)
        if run := run_of(ledger, server):
            ledger.record(run, "stopped", "it was told to stop")
        if not process.end(_TERM_S):
            raise RunFailed(
                f"PID {server.pid} is still there after SIGKILL.", "It is stuck in the kernel or a driver. See dmesg."
            )
    return True


def save(home: Home, profile: str, progress: Progress = SILENT, limit_s: float = SAVE_S) -> None:
    """If the server was started with `keep_conversations`. Under a unit, only that unit can call this."""
    ledger = Ledger.of(home, profile)
    if (server := noted_server(ledger)) and (run := run_of(ledger, server)) and run.cache_identity:
        extend_timeout(home.environ, limit_s + STOP_S)
        Keeper(ledger, run, server, home.environ.get(API_KEY)).save(limit_s, progress)
