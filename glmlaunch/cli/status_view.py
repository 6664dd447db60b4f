"""The screen of `status`."""

from collections.abc import Iterator

from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.service.monitor.live import Live, Pace
from glmlaunch.service.monitor.status import Running, Status
from glmlaunch.service.monitor.worker_status import WorkerStatus
from glmlaunch.service.runs import fallback
from glmlaunch.service.runs.ledger import FAULTS
from glmlaunch.service.unit.managed import Service
from glmlaunch.text import counted, duration, mib

Row = tuple[str, str]
_MOST_CHANGES = 6
_LABEL_WIDTH = 11
_HEALTH = {
    "ok": "healthy",
    "loading": "loading",
    "answering": "answering",
    "silent": "not answering",
    "error": "answering with an error",
    "unknown": "listening, but no request could be sent to it",
}


def screen(home: Home, found: Status) -> str:
    indent = "\n" + " " * _LABEL_WIDTH
    return "\n".join(f"{label:<{_LABEL_WIDTH}}" + text.replace("\n", indent) for label, text in _rows(home, found))


def _rows(home: Home, found: Status) -> Iterator[Row]:
    service, running = found.service, found.running
    install, logs = (
        home.command_line("unit", found.profile, "--user", "--install"),
        home.command_line("logs", found.profile),
    )
    yield "profile", found.profile
    yield "unit", _unit(service, found.restarts) if service else f"none. Install one: {install}"
    if found.is_watched is False:
        yield "watch", f"no watcher runs, so a hang would go unnoticed. See why: {logs}"
    if running:
        yield from _running_rows(home, found.profile, running, in_unit=bool(service and service.state.pid))
    elif service and service.state.pid:
        yield "server", f"PID {service.state.pid} is still checking whether it can start"
    else:
        yield "server", "not running"
    if found.measuring:
        yield "measuring", found.measuring
    if found.conversations:
        yield "saved", "\n".join(found.conversations)
    for worker in found.workers:
        yield "worker", _worker(worker)
    yield "restart", _restart(found)
    if stop := found.stop:
        when = "" if stop.ago_s is None else f"{duration(stop.ago_s)} ago: "
        log = f"\n{service.log_hint}" if service and stop.cause not in ("stopped", "refused") else ""
        yield "last stop", when + stop.message + log
    if found.ledger.is_hidden:
        yield "faults", "only root can read this unit's crashes, hangs and fallbacks"
    elif faults := [f"{cause} {count:,}" for cause in FAULTS if (count := found.ledger.totals[cause])]:
        yield "faults", f"so far: {', '.join(faults)}"
    for warning in found.warnings:
        yield "warning", warning


def _unit(service: Service, restarts: int) -> str:
    state = service.state
    parts = [
        f"{service.unit} ({service.manager.scope}): {state['ActiveState']} ({state['SubState']})",
        "starts at boot" if state.is_enabled else "does not start at boot",
    ]
    if restarts:
        parts.append(f"restarted {counted(restarts, 'time')}")
    stuck = state["ActiveState"] == "failed" and state["ExecMainStatus"] not in ("2", "3") and state.number("NRestarts")
    reset = service.manager.command_line("reset-failed", service.unit)
    return ", ".join(parts) + (f"\nIt reached its start limit. Clear that: {reset}" if stuck else "")


def _running_rows(home: Home, profile: str, running: Running, *, in_unit: bool) -> Iterator[Row]:
    health = "asleep" if running.live.asleep else "busy" if running.live.blocked else _HEALTH[running.health]
    how = f"PID {running.pid}, up {duration(running.uptime_s)}, {health} on {running.address}"
    yield "server", how + ("" if in_unit else ", outside systemd")
    yield "rung", f"{running.target or 'unknown, since its command line sets no context'}{_on(running.build)}"
    if running.fallback:
        yield "fallback", fallback.explanation(home, profile, running.fallback, in_unit=in_unit)
    yield from _live_rows(running.live)
    if running.rereading:
        yield "rereading", running.rereading
    if running.vram_mib or running.peak_vram_mib:
        excess = (running.vram_mib or 0) - (running.peak_vram_mib or 0)
        yield "VRAM", _against_peak(running.vram_mib, running.peak_vram_mib, excess)
    note = " without the prompt cache"
    yield "RAM", _against_peak(running.ram_mib, running.peak_ram_mib, running.ram_excess_mib, note)
    lines = [f"{change.how}: {change.path}" for change in running.changes[:_MOST_CHANGES]]
    if more := len(running.changes[_MOST_CHANGES:]):
        lines.append(f"and {more} more")
    yield "files", "\n".join(["changed since it started", *lines]) if lines else "unchanged since it started"


def _live_rows(live: Live) -> Iterator[Row]:
    if live.blocked:
        yield "slots", "no answer within a second: it is in a long batch, or it hangs"
    elif live.busy_slots is not None:
        idle = "" if live.idle_slots is None else f", {live.idle_slots} idle"
        waiting = f"; {counted(live.waiting_requests, 'request')} waiting" if live.waiting_requests else ""
        yield "slots", f"{live.busy_slots} busy{idle}{waiting}"
    if live.window and live.window_used is not None:
        yield "window", f"{live.window_used:,} of {live.window:,} tokens in use"
    phases = [("prefill", live.prefill, live.average_prefill_tps), ("decode", live.decode, live.average_decode_tps)]
    for phase, pace, average in phases:
        if pace or average:
            yield phase, _pace(pace) if pace else f"{average:,.1f} tok/s on average since it started"
    if live.prompt_tokens_read:
        reused = "" if live.prompt_tokens_reused is None else f" and {live.prompt_tokens_reused:,} reused"
        yield "prompts", f"{live.prompt_tokens_read:,} tokens read{reused} since it started"
    if live.prefill_share is not None:
        yield "work", f"{live.prefill_share:.0%} of its working time in prefill, {live.decode_share:.0%} in decode"
    measured = "" if live.measured_acceptance is None else f"; measured {live.measured_acceptance:.0%}"
    if live.acceptance is not None:
        yield "drafts", f"{live.acceptance:.0%} kept since it started{measured}"
    elif measured:
        yield "drafts", f"the server's /metrics does not count them{measured} kept"
    if live.slower:
        head = "it is doing no work" if live.stopped else "it is clearly slower than measured"
        yield "slow", "\n".join([f"{head}:" if live.causes else f"{head}. The cause is unknown.", *live.causes])


def _pace(pace: Pace) -> str:
    where = "" if pace.depth is None else f" at depth {pace.depth:,}"
    measured = "not measured that deep" if pace.measured_tps is None else f"measured {pace.measured_tps:,.1f}"
    return f"{pace.tps:,.1f} tok/s now{where}; {measured}"


def _worker(worker: WorkerStatus) -> str:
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


def _against_peak(now: int | None, peak: int | None, excess: int, note: str = "") -> str:
    text = "unknown now" if now is None else f"{mib(now)} now"
    if peak is None:
        return f"{text}; no measured peak"
    return f"{text}; measured peak {mib(peak)}{note}" + (f", exceeded by {mib(excess)}" if excess > 0 else "")


def _restart(found: Status) -> str:
    verdict, running = found.restart, found.running
    if isinstance(verdict, GlmlaunchError) and found.measuring and not running:
        return "would be refused for now. Look again when the measuring has ended."
    if isinstance(verdict, GlmlaunchError) and found.is_unsure:
        return f"unknown: it depends on the variables of whatever starts it. In this shell: {verdict.message}"
    if isinstance(verdict, GlmlaunchError):
        return f"would be refused with exit {verdict.exit_code}: {verdict.message}\n{verdict.hint}"
    text = f"admitted: {'the fallback ' if verdict.fallback else ''}{verdict.target}{_on(found.pinned)}"
    label = running.target.label if running and running.target else None
    if running and (label, running.build) != (verdict.target.label, found.pinned):
        text += ", which is not what runs now"
    return "\n".join([text, *verdict.warnings])
