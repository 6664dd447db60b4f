"""`status` in Prometheus's text format."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from glmlaunch.service.monitor.live import Live
from glmlaunch.service.monitor.status import Running, Status
from glmlaunch.service.runs.ledger import FAULTS

_MIB = 2**20
_HEALTHY = {"ok": True, "answering": True, "unknown": None}
_HELP = {
    "running": "Whether the profile's server process exists.",
    "healthy": "Whether the server answers.",
    "restart_admitted": "Whether the next start would be admitted.",
    "restarts_total": "Runs of the server that have ended, by cause.",
    "rung_info": "The launch that runs, and its pinned build.",
    "fallback": "Whether a fallback runs instead of the selected rung.",
    "uptime_seconds": "Time since the server process began.",
    "changed_files": "Files of the build, the model and the profile that changed since the server started.",
    "memory_bytes": "Memory that the server holds now.",
    "memory_peak_bytes": "The peak that its probe measured.",
    "worker_memory_peak_bytes": "The peak that its probe measured on a worker.",
    "worker_up": "Whether a worker can be reached.",
    "asleep": "Whether the server has unloaded its model for lack of work.",
    "blocked": "Whether the server is alive and does not answer about its work, as in a long batch or a hang.",
    "slots": "Slots by state.",
    "waiting_requests": "Requests that wait for a slot.",
    "window_tokens": "Tokens that one slot can hold.",
    "window_used_tokens": "Tokens in the fullest slot.",
    "speed_tokens_per_second": "Speed now, while the server is in that phase.",
    "measured_speed_tokens_per_second": "Speed that its probe measured at the present depth.",
    "draft_acceptance_ratio": "Share of drafted tokens that were kept, since the server started.",
    "measured_draft_acceptance_ratio": "Share of drafted tokens that were kept in its probe.",
    "prompt_tokens_read_total": "Prompt tokens that the server has computed.",
    "prompt_tokens_reused_total": "Prompt tokens that the server has taken from its cache.",
    "work_time_ratio": "Share of the server's working time in each phase, since it started.",
    "rereading": "Whether long prompts are being read again.",
    "slower": "Whether the server is clearly slower than measured.",
}
Point = tuple[str, dict[str, str], float | None]


class _Collector:
    def __init__(self, statuses: Sequence[Status]) -> None:
        self.statuses = statuses

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for status in self.statuses:
            for name, labels, value in _points(status):
                if value is not None:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    family = families.setdefault(name, kind(f"glmlaunch_{name}", _HELP[name]))
                    family.add_sample(f"glmlaunch_{name}", {"profile": status.profile, **labels}, value)
        return iter(families.values())


def exposition(statuses: Sequence[Status]) -> str:
    """A figure that is unknown has no line."""
    return generate_latest(_Collector(statuses)).decode()


def _points(status: Status) -> Iterator[Point]:
    running = status.running
    yield "running", {}, running is not None
    yield "healthy", {}, (running.live.blocked or _HEALTHY.get(running.health, False)) if running else False
    yield "restart_admitted", {}, status.is_admitted
    yield "fallback", {}, running is not None and running.fallback is not None
    # A series that starts at zero lets increase() see the first one.
    for cause in () if status.ledger.is_hidden else dict.fromkeys([*FAULTS, *status.ledger.totals]):
        yield "restarts_total", {"cause": cause}, status.ledger.totals[cause]
    for worker in status.workers:
        yield "worker_up", {"worker": worker.address}, worker.state not in ("lost", "unreachable")
        yield "worker_memory_peak_bytes", {"worker": worker.address}, worker.peak_mib and worker.peak_mib * _MIB
    if running:
        yield from _running_points(running)
        yield from _live_points(running.live)


def _running_points(running: Running) -> Iterator[Point]:
    if target := running.target:
        labels = {"rung": str(target.rung), "target": target.typed, "build": running.build or ""}
        yield "rung_info", labels, 1
    yield "uptime_seconds", {}, round(running.uptime_s)
    yield "rereading", {}, None if running.live.prompt_tokens_read is None else bool(running.rereading)
    yield "changed_files", {}, len(running.changes)
    memory = [("vram", running.vram_mib, running.peak_vram_mib), ("ram", running.ram_mib, running.peak_ram_mib)]
    for kind, now, peak in memory:
        yield "memory_bytes", {"memory": kind}, now and now * _MIB
        yield "memory_peak_bytes", {"memory": kind}, peak and peak * _MIB


def _live_points(live: Live) -> Iterator[Point]:
    yield "asleep", {}, live.asleep
    yield "blocked", {}, live.blocked
    yield "slots", {"state": "busy"}, live.busy_slots
    yield "slots", {"state": "idle"}, live.idle_slots
    yield "waiting_requests", {}, live.waiting_requests
    yield "window_tokens", {}, live.window
    yield "window_used_tokens", {}, live.window_used
    for phase, pace in (("prefill", live.prefill), ("decode", live.decode)):
        if pace:
            yield "speed_tokens_per_second", {"phase": phase}, pace.tps
            yield "measured_speed_tokens_per_second", {"phase": phase}, pace.measured_tps
    yield "draft_acceptance_ratio", {}, live.acceptance
    yield "measured_draft_acceptance_ratio", {}, live.measured_acceptance
    yield "prompt_tokens_read_total", {}, live.prompt_tokens_read
    yield "prompt_tokens_reused_total", {}, live.prompt_tokens_reused
    yield "work_time_ratio", {"phase": "prefill"}, live.prefill_share
    yield "work_time_ratio", {"phase": "decode"}, live.decode_share
    yield "slower", {}, live.slower
