"""`status`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.text import duration, mib

if TYPE_CHECKING:
    from glmlaunch.service.managed import Service
    from glmlaunch.service.status import Running, Status
    from glmlaunch.service.worker_status import WorkerStatus

_MOST_CHANGES = 6
_LABEL_WIDTH = 11
_HEALTH = {
    "ok": "healthy",
    "loading": "loading",
    "answering": "answering",
    "silent": "not answering",
    "error": "answering with an error",
}


def status(profile: ProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what really runs, and whether a restart would be admitted.

    Without PROFILE, it shows every profile of the home.
    """
    from glmlaunch.service.status import status_of

    place = Home(home)
    names = place.profile_names()
    is_overview = profile is None and len(names) > 1
    found = [status_of(place, name) for name in (names if is_overview else [place.profile_name(profile)])]
    if as_json:
        output.document({"profiles": [each.to_json() for each in found]} if is_overview else found[0].to_json())
        return
    screens = [[_line(label, text) for label, text in _rows(place, each)] for each in found]
    output.say("\n\n".join("\n".join(screen) for screen in screens))


def _line(label: str, text: str) -> str:
    return f"{label:<{_LABEL_WIDTH}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH)


def _rows(home: Home, found: "Status") -> Iterator[tuple[str, str]]:
    service, running = found.service, found.running
    yield "profile", found.profile
    install = f"none. Install one: {home.command_line('unit', found.profile, '--install')}"
    yield "unit", _unit(service) if service else install
    if running:
        yield from _running_rows(running, by_hand=not (service and service.state.pid))
    elif service and service.state.pid:
        yield "server", f"PID {service.state.pid} is still at the gate"
    else:
        yield "server", "not running"
    for worker in found.workers:
        yield "worker", _worker(worker)
    yield "restart", _restart(found)
    if stop := found.stop:
        when = "" if stop.ago_s is None else f"{duration(stop.ago_s)} ago: "
        log = f"\n{service.log_hint}" if service and stop.cause not in ("stopped", "refused") else ""
        yield "last stop", when + stop.message + log


def _unit(service: "Service") -> str:
    state = service.state
    parts = [
        f"{service.unit} ({service.manager.scope}): {state['ActiveState']} ({state['SubState']})",
        "starts at boot" if state.is_enabled else "does not start at boot",
    ]
    if restarts := state.number("NRestarts"):
        parts.append(f"restarted {restarts} time{'s' if restarts > 1 else ''}")
    stuck = state["ActiveState"] == "failed" and state["ExecMainStatus"] not in ("2", "3") and restarts
    reset = service.manager.command_line("reset-failed", service.unit)
    return ", ".join(parts) + (f"\nIt reached its start limit. Clear that: {reset}" if stuck else "")


def _running_rows(running: "Running", *, by_hand: bool) -> Iterator[tuple[str, str]]:
    how = f"PID {running.pid}, up {duration(running.uptime_s)}, {_HEALTH[running.health]} on {running.address}"
    yield "server", how + (", outside systemd" if by_hand else "")
    yield "rung", f"{running.target or 'none that its command line tells'}{_on(running.build)}"
    memory = running.record.memory if running.record else None
    peak_vram = running.record.local_vram_mib if running.record else None
    if running.vram_mib or peak_vram:
        yield "VRAM", _against_peak(running.vram_mib, peak_vram)
    yield "RAM", _against_peak(running.ram_mib, memory.ram_mib if memory else None)
    lines = [f"{change.how}: {change.path}" for change in running.changes[:_MOST_CHANGES]]
    if more := len(running.changes[_MOST_CHANGES:]):
        lines.append(f"and {more} more")
    yield "files", "\n".join(["changed since it started", *lines]) if lines else "unchanged since it started"


def _worker(worker: "WorkerStatus") -> str:
    states = {"in-use": "in use by this server", "lost": "lost: the server's next request ends it"}
    parts = [f"{worker.address} {states.get(worker.state, worker.state)}"]
    if worker.detail and worker.state != "in-use":
        parts.append(worker.detail)
    if worker.total_mib and worker.free_mib is not None:
        parts.append(f"{mib(worker.free_mib)} of {mib(worker.total_mib)} free")
    if worker.total_mib and worker.peak_mib is not None:
        parts.append(f"measured {mib(worker.peak_mib)}" + ("" if worker.free_mib else f" of {mib(worker.total_mib)}"))
    return "; ".join(parts)


def _on(build: str | None) -> str:
    return f" on the pinned build {build}" if build else ""


def _against_peak(now: int | None, peak: int | None) -> str:
    text = "unknown now" if now is None else f"{mib(now)} now"
    if peak is None:
        return f"{text}; no measured peak"
    return f"{text}; measured peak {mib(peak)}" + (f", exceeded by {mib(now - peak)}" if now and now > peak else "")


def _restart(found: "Status") -> str:
    verdict, running = found.restart, found.running
    if isinstance(verdict, GlmlaunchError):
        return f"would be refused with exit {verdict.exit_code}: {verdict.message}\n{verdict.hint}"
    differs = running and (running.target and running.target.label, running.build) != (
        verdict.target.label,
        found.pinned,
    )
    text = f"admitted: {verdict.target}{_on(found.pinned)}{', which is not what runs now' if differs else ''}"
    return "\n".join([text, *verdict.warnings])
