"""Start and stop a profile's unit, and tell whether it came up."""

import contextlib
import subprocess
import time
from collections.abc import Iterator

from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import Timing
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.runs.keeping import RESTORING
from glmlaunch.service.runs.stops import last_stop
from glmlaunch.service.unit.guardian import Guardian, starting
from glmlaunch.service.unit.managed import Service
from glmlaunch.text import duration

# Each look at the unit starts a systemctl. The job's end is seen at once.
_POLL_S = 2


def clear_start_limit(service: Service, verb: str = "start") -> None:
    """Starts by hand count towards the limit too. This also shows, harmlessly, whether this user may act."""
    try:
        service.manager.run("reset-failed", service.unit)
    except GlmlaunchError as error:
        # A unit that is not in memory has no limit to clear, and says so as an error.
        if error.kind == ErrorKind.DENIED:
            raise _denied(service, verb) from None


def stop(service: Service, progress: Progress = SILENT) -> None:
    """The unit saves the conversation meanwhile, if the profile asks for that."""
    keeps = any(run.cache_identity and not run.cause for run in service.ledger.runs[-1:])
    progress.update(f"{'saving the conversation and ' if keeps else ''}stopping {service.unit}")
    try:
        service.manager.run("stop", service.unit)
    except GlmlaunchError as error:
        raise _denied(service, "stop") if error.kind == ErrorKind.DENIED else error from None
    if keeps:
        progress.note(service.ledger.runs[-1].saved or "The unit saved no conversation.")


def start(
    service: Service, progress: Progress, timeout_s: float | None = None, load_s: float | None = None
) -> str | None:
    """Returns why it did not come up, or None once it is active. `load_s` is the time to expect."""
    timeout_s = timeout_s or Timing.of(Launcher(service.seen_home, service.profile)).ready_s
    clear_start_limit(service)
    began = time.monotonic()
    with service.manager.begin("start", service.unit) as job:
        try:
            while not _has_ended(job, min(_POLL_S, timeout_s)):
                elapsed = time.monotonic() - began
                step = service.now().state["StatusText"] or "starting"
                # A restore comes after the first token, and has a limit of its own.
                if elapsed > timeout_s and step != RESTORING and "made its first token" not in step:
                    return f"it was not up after {duration(timeout_s)} ({step})"
                left = max(load_s - elapsed, 0) if load_s else None
                progress.update(f"{service.unit}: {step}", min(elapsed / load_s, 1) if load_s else None, left)
        finally:
            job.kill()
        complaint = job.communicate()[1]
    after = service.now()
    if not job.returncode and after.state["ActiveState"] == "active":
        if (runs := after.ledger.runs) and runs[-1].restored:
            progress.note(runs[-1].restored)
        return None
    error = service.manager.failure(("start", service.unit), complaint)
    if error.kind == ErrorKind.DENIED:
        raise _denied(service, "start")
    ending = last_stop(after.state)
    return ending.message if ending else error.message


def _has_ended(job: subprocess.Popen[str], within_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(within_s)
    return job.returncode is not None


def _denied(service: Service, verb: str) -> GlmlaunchError:
    hint = f"Run it as root: {service.manager.command_line(verb, service.unit)}"
    return BadInput(f"This user may not start or stop {service.unit}.", hint, kind=ErrorKind.DENIED)


@contextlib.contextmanager
def stopped(service: Service | None, progress: Progress = SILENT, timeout_s: float | None = None) -> Iterator[None]:
    """Keep a running unit down for the block, and start it again however that ends.

    With `timeout_s`, a block that ends in the ordinary way also waits for the unit to come up.
    """
    if service is None or not service.state.is_wanted:
        progress.note(f"{service.unit} is not running." if service else "This profile has no unit to stop.")
        yield
        return
    clear_start_limit(service)
    guardian = Guardian([starting(service)], service.manager.environ)
    try:
        with guardian:
            stop(service, progress)
            yield
    finally:
        if guardian.failed:
            progress.warn(f"{service.unit} is down. Start it: {service.manager.command_line('start', service.unit)}")
        else:
            progress.note(f"Starting {service.unit} again.")
    if timeout_s and (problem := start(service, progress, timeout_s)):
        progress.warn(f"{service.unit} did not come back: {problem}\n{service.log_hint}")


@contextlib.contextmanager
def room_to_measure(launcher: Launcher, progress: Progress, *, stop_unit: bool) -> Iterator[None]:
    """With `stop_unit` the profile's unit is down for the block. Without, a refusal for its memory says how."""
    home, name = launcher.home, launcher.profile.name
    if stop_unit:
        # Whatever can refuse the probe does so before the service goes down.
        launcher.records.require_writable()
        with stopped(Service.find(home, name), progress, Timing.of(launcher).ready_s):
            yield
        return
    try:
        yield
    except NotNow as error:
        if error.kind == ErrorKind.VRAM and (service := Service.find(home, name)) and service.state.is_wanted:
            error.hint = f"Add --stop-unit to stop {service.unit} for the probe."
        raise
