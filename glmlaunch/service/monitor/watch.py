"""`watch`: stay beside a server, and end it if it hangs or fails every request."""

import time
from collections.abc import Callable

from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.process import Server
from glmlaunch.errors import ErrorKind, NotNow, RunFailed
from glmlaunch.home import Home
from glmlaunch.host.clock import AwakeClock
from glmlaunch.host.processes import Handle, describe, usage
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.monitor.failures import FailureCheck
from glmlaunch.service.monitor.observer import Observer
from glmlaunch.service.monitor.stall import Judge, Patience
from glmlaunch.service.runs.ledger import Run
from glmlaunch.service.runs.running import run_of
from glmlaunch.service.runs.stops import NOTE_VARIABLE, explain_exit
from glmlaunch.service.unit.managed import Service, await_process, ledger_of
from glmlaunch.text import duration

_APPEARS_WITHIN_S = 15
_LOOKS_PER_STALL = 6
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15
_TERM_S = 5
_BLIND = (
    "Neither /slots nor /metrics can be read, so only /health and the process's state are watched, and a stuck "
    "request can go unnoticed. Turn one of them on in the profile, or set LLAMA_API_KEY."
)
_UNASKED = "The server is listening, but no request could be sent to it. For now, only its process is watched."
_STARVED = "The server is slow: it waits for a CPU most of the time. That time does not count towards a hang."


def watch(
    home: Home, profile: str, *, pid: int | None = None, stall_s: float | None = None, progress: Progress = SILENT
) -> int:
    """Returns the PID once the server has ended by itself, and raises after it has ended one that hung."""
    launcher = Launcher(home, profile)
    service = Service.find(home, profile)
    pid = pid or _find(launcher, service, progress)
    with Handle(pid) as started:
        if Server.under(pid) is None:
            progress.note(f"Waiting for {describe(pid)} to become a server.")
        while (server := Server.under(pid)) is None:
            if started.has_ended(_SHORTEST_PAUSE_S):
                return pid
    service = service and service.now()
    has_unit = NOTE_VARIABLE in home.environ or (service is not None and server.pid in service.pids)
    ledger = ledger_of(home, profile, service, server.pid)
    run = run_of(ledger, server) or Run(server.pid, time.time(), str(server.rung))
    with Handle(server.pid) as process:
        process.require_permission()
        patience = Patience.of(launcher, server, stall_s)
        progress.note(f"Watching PID {server.pid} on {server.address}. {_terms(patience)}")
        clock = AwakeClock()
        observer = Observer(server, home.environ.get(API_KEY), ask_when_overdue=True, clock=clock)
        judge = Judge(patience, clock(), usage(server.pid))
        judge.was_up = run.was_up
        failures = FailureCheck(server, home.environ.get(API_KEY), run.movable_tokens)
        hang = _await_hang(observer, judge, failures, process, lambda: ledger.update(run, was_up=True), progress)
        if hang is None:
            if not has_unit and (status := process.exit_status()) is not None:
                ledger.record(run, *explain_exit(status, was_up=judge.was_up))
            return server.pid
        if usage(server.pid).is_leaving or (judge.was_up and server.is_listening() is False):
            progress.note(f"Ending PID {server.pid}: it was told to stop, and has not ended by itself.")
            ledger.record(run, "stopped", "it was told to stop, and `watch` ended it when it did not")
            process.end(_TERM_S)
            return server.pid
        # Both come first, since systemd stops the watcher as soon as the server is gone.
        progress.note(f"Ending PID {server.pid}: {hang}.")
        ledger.record(run, "hung", f"hung: {hang}, so `watch` ended it")
        outcome = "was ended" if process.end(_TERM_S) else "is stuck in the kernel or a driver even after SIGKILL"
    raise RunFailed(
        f"The server (PID {server.pid}) hung, and {outcome}: {hang}.",
        "systemd starts it again." if has_unit else f"Start it again: {home.command_line('serve', profile)}",
        kind=ErrorKind.HUNG,
    )


def _find(launcher: Launcher, service: Service | None, progress: Progress) -> int:
    """Exit 4 is kept for a hang."""
    try:
        return await_process(launcher, service, _APPEARS_WITHIN_S, progress)
    except RunFailed as error:
        raise NotNow(error.message, error.hint, kind=ErrorKind.ABSENT) from None


def _terms(patience: Patience) -> str:
    stall, batches = duration(patience.stall_s), duration(patience.computing_s)
    longer = f", or for {batches} while it may be computing a batch" if batches != stall else ""
    return f"It counts as hung if it makes no progress for {stall}{longer}."


def _await_hang(
    observer: Observer,
    judge: Judge,
    failures: FailureCheck,
    process: Handle,
    note_up: Callable[[], None],
    progress: Progress,
) -> str | None:
    """How it hangs, or None once it has ended."""
    pause_s = min(max(judge.patience.stall_s / _LOOKS_PER_STALL, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
    said: set[str] = set()
    while True:
        look = observer.look(max(judge.left_s(observer.clock()), pause_s))
        if look.is_up and not judge.was_up:
            judge.was_up = True
            note_up()
        if process.has_ended():
            return None
        is_listening = look.health != "silent" or observer.server.is_listening() is not False
        if hang := judge.verdict(look, is_listening=is_listening) or failures.verdict(look):
            return hang
        warnings = {_BLIND: observer.is_blind, _UNASKED: look.health == "unknown", _STARVED: judge.is_starved}
        for warning in {text for text, applies in warnings.items() if applies} - said:
            said.add(warning)
            progress.warn(warning)
        if process.has_ended(max(pause_s - look.waited_s, _SHORTEST_PAUSE_S / 5)):
            return None
