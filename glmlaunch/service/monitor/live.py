"""What a server is doing now: its slots, its speed against the measured one, and what slows it down."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from glmlaunch.core.measurement import Summary
from glmlaunch.core.setup import Gpu
from glmlaunch.engine.activity import Slot, Totals
from glmlaunch.home.records import Records
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host.processes import describe, usage
from glmlaunch.service.monitor.expected import Curve, decode_curve, prefill_curve
from glmlaunch.service.monitor.observer import Look, Observer
from glmlaunch.service.monitor.stall import STARVED_SHARE

# A second of live traffic is far noisier than a probe, and with drafts the speed depends on the text.
SLOWER_SHARE = 0.5
_ANSWER_S = 1
_PAUSE_S = 0.1
_SHORTEST_SAMPLE_S, _LONGEST_SAMPLE_S = 1, 3
_DECODE_MEMORY_S, _PREFILL_MEMORY_S = 5, 300
_FEWEST_TOKENS = 4
# Within this much of a measured depth, the depth explains no halving.
_NEAR_TOKENS = 2048
_PAGING_FAULTS_PER_S = 10
_QUEUED_SHARE = 0.3


@dataclass(frozen=True)
class Pace:
    """A speed now, at `depth` if the build tells it. `measured_tps` is None where no probe went about as deep."""

    tps: float
    depth: int | None
    measured_tps: float | None

    @classmethod
    def against(cls, curve: Curve, tps: float, depth: int | None, window: int) -> "Pace":
        at_most = window if depth is None else depth
        return cls(tps, depth, curve.at(at_most) if at_most <= 2 * curve.deepest + _NEAR_TOKENS else None)

    @property
    def is_slow(self) -> bool:
        return self.measured_tps is not None and self.tps < SLOWER_SHARE * self.measured_tps


@dataclass(frozen=True)
class Live:
    """A server's work. Whatever it does not tell is None. `causes` are the likely ones, if it is `slower`.

    `window` is that of one slot, and `window_used` the fullest slot's. The acceptance, the averages, the shares of its
    working time and the counts of prompt tokens are since it started.
    It is `blocked` if it is alive and left a question about its work unanswered.
    """

    asleep: bool
    stopped: bool
    blocked: bool
    busy_slots: int | None
    idle_slots: int | None
    waiting_requests: int | None
    window: int | None
    window_used: int | None
    prefill: Pace | None
    decode: Pace | None
    average_prefill_tps: float | None
    average_decode_tps: float | None
    acceptance: float | None
    measured_acceptance: float | None
    slower: bool
    causes: tuple[str, ...]
    prompt_tokens_read: int | None = None
    prompt_tokens_reused: int | None = None
    prefill_share: float | None = None
    decode_share: float | None = None


class Meter:
    """Times one server. It keeps its looks, since a batch can take longer than one sample."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.looks: deque[Look] = deque()
        self.totals: Totals | None = None
        self._starved_share = 0.0

    def sample(self) -> Look:
        """One look at an idle server, and a second or more of them at a busy one."""
        if self.observer.sleeps_after_s is not None and not self.looks:
            # Only its use of the CPU tells whether it may be asked.
            time.sleep(2 * _PAUSE_S)
        began, before = time.monotonic(), usage(self.observer.server.pid)
        look = self.observer.look(_ANSWER_S, with_totals=True)
        self.totals = look.totals
        while True:
            self.looks.append(look)
            spent_s = look.at - began
            has_enough = spent_s > _SHORTEST_SAMPLE_S and (decode_speed(self.looks) or prefill_speed(self.looks))
            if not (look.has_work and look.slots) or has_enough or spent_s > _LONGEST_SAMPLE_S:
                break
            time.sleep(_PAUSE_S)
            look = self.observer.look(_ANSWER_S)
        while self.looks[0].at < look.at - _PREFILL_MEMORY_S:
            self.looks.popleft()
        self._starved_share = look.usage.starved_s(before, spent_s) / max(spent_s, _SHORTEST_SAMPLE_S)
        return look

    def live(self, records: Records | None, record: Summary | None) -> Live:
        """As of the last sample."""
        look, totals, properties = self.looks[-1], self.totals, self.observer.properties
        window = properties.window if properties else None
        slots = len(look.slots) if look.slots else properties.slots if properties else None
        busy = sum(slot.busy for slot in look.slots) if look.slots else totals.processing if totals else None
        used = [slot.tokens for slot in look.slots or () if slot.tokens is not None]
        prefill = decode = None
        if found := prefill_speed(self.looks):
            curve = prefill_curve(records, record) if records and record else Curve()
            prefill = Pace.against(curve, *found, window or 0)
        if found := decode_speed(self.looks):
            decode = Pace.against(decode_curve(record) if record else Curve(), *found, window or 0)
        is_starved = (look.has_work or bool(look.blocked)) and self._starved_share > STARVED_SHARE
        slower = look.usage.is_stopped or is_starved or any(pace.is_slow for pace in (prefill, decode) if pace)
        gpus = record.setup.gpus if record else ()
        share = totals.prefill_share if totals else None
        return Live(
            asleep=look.asleep,
            stopped=look.usage.is_stopped,
            # Waiting requests can take up every thread that would answer.
            blocked=look.blocked is not None or (look.health == "silent" and look.computing),
            busy_slots=busy,
            idle_slots=None if slots is None or busy is None else slots - busy,
            waiting_requests=totals.deferred if totals else None,
            window=window,
            window_used=max(used, default=None),
            prefill=prefill,
            decode=decode,
            average_prefill_tps=totals.prefill_tps if totals else None,
            average_decode_tps=totals.decode_tps if totals else None,
            acceptance=totals.acceptance if totals else None,
            measured_acceptance=record.speed.acceptance if record else None,
            slower=slower,
            causes=tuple(causes(self.looks, gpus, self.observer.server.pid, self._starved_share)) if slower else (),
            prompt_tokens_read=totals.read if totals else None,
            prompt_tokens_reused=totals.reused if totals else None,
            prefill_share=share,
            decode_share=None if share is None else 1 - share,
        )


def _recent(looks: Sequence[Look]) -> list[Look]:
    return [look for look in looks if look.at > looks[-1].at - _DECODE_MEMORY_S]


def decode_speed(looks: Sequence[Look]) -> tuple[float, int | None] | None:
    """The tokens a second of all slots together, and the depth. A prefill holds them up, so such times are left out."""
    tokens, seconds, depth = 0, 0.0, None
    for before, after in pairwise(_recent(looks)):
        busy = [pair for pair in zip(before.slots or (), after.slots or (), strict=False) if pair[1].busy]
        if busy and all(_decodes(*pair) for pair in busy):
            tokens += sum(now.decoded - then.decoded for then, now in busy)
            seconds += after.at - before.at
            depth = max(now.tokens or 0 for _, now in busy) or None
    is_enough = seconds >= _SHORTEST_SAMPLE_S / 2 and (tokens >= _FEWEST_TOKENS or seconds >= _LONGEST_SAMPLE_S - 0.5)
    return (tokens / seconds, depth) if is_enough else None


def _decodes(then: Slot, now: Slot) -> bool:
    if not then.busy or then.task != now.task:
        return False
    return now.decoded > then.decoded if now.prefilled is None else then.decoded > 0


def prefill_speed(looks: Sequence[Look]) -> tuple[float, int | None] | None:
    """From the end of one batch to the end of another, in the prompt that is being read alone now."""
    busy = [slot for slot in looks[-1].slots or () if slot.busy]
    if len(busy) != 1 or busy[0].prefilled is None or busy[0].decoded:
        return None
    seen = [(look.at, slot) for look in looks for slot in look.slots or () if slot.busy and slot.task == busy[0].task]
    ends = [(at, now) for (_, then), (at, now) in pairwise(seen) if now.prefilled != then.prefilled]
    ends = [end for end in ends[:-2] if end[0] > ends[-1][0] - _DECODE_MEMORY_S] + ends[-2:]
    if len(ends) < 2 or ends[-1][0] - ends[0][0] < _SHORTEST_SAMPLE_S / 2:
        return None
    (began, first), (ended, last) = ends[0], ends[-1]
    return ((last.prefilled or 0) - (first.prefilled or 0)) / (ended - began), last.tokens


def causes(looks: Sequence[Look], gpus: Sequence[Gpu], pid: int, starved_share: float = 0) -> Iterator[str]:
    first, last = _recent(looks)[0], looks[-1]
    if last.usage.is_stopped:
        yield f"the process is stopped; resume it with kill -CONT {pid}"
        return
    for gpu in gpus:
        if others := sorted(host_gpu.computing_pids(gpu) - {pid}):
            yield f"{gpu.device} is shared with {', '.join(map(describe, others[:3]))}"
        if reasons := host_gpu.throttling(gpu):
            yield f"{gpu.device} is throttled by {' and '.join(reasons)}"
    seconds = last.at - first.at
    if seconds and (faults := (last.usage.major_faults - first.usage.major_faults) / seconds) > _PAGING_FAULTS_PER_S:
        yield f"paging: it waits for the disk {faults:,.0f} times a second"
    if starved_share > _QUEUED_SHARE:
        yield f"other processes or a CPU limit: it waits for a core {min(starved_share, 1):.0%} of the time"
