"""When a server counts as hung: how long it may stand still, and what counts as moving."""

from dataclasses import dataclass

from glmlaunch.core.command import DEFAULT_BATCH
from glmlaunch.core.flags import Setting
from glmlaunch.engine.process import Server
from glmlaunch.host.processes import Usage
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import Timing
from glmlaunch.service.monitor.expected import Curve, image_s, prefill_curve
from glmlaunch.service.monitor.observer import Look
from glmlaunch.text import duration

BATCHES = 5
SHORTEST_STALL_S = 60
UNMEASURED_STALL_S = 1800
# Attention's share of a batch grows with the depth. Where no probe went that deep, it is taken to be at most this.
_MOST_SLOWDOWN = 16
# An answer that took this long has waited for a batch to end.
_BATCH_WAIT_S = 0.25
# A server that was told to end closes its port first.
_SHUTDOWN_S = 10
# A server that waits for a CPU for this share of the time is reported as slow.
STARVED_SHARE = 0.75


def batch_s(prefill: Curve, batch: int, window: int) -> float:
    """One whole batch at the end of the window, at worst; 0 if no prefill was measured."""
    speed, tokens = prefill.at(window), min(batch, window)
    slowdown = min(window / max(prefill.deepest, 1), _MOST_SLOWDOWN)
    return tokens / speed * max(slowdown, 1) if speed else 0


@dataclass(frozen=True)
class Patience:
    """The seconds that a server may show no progress: in general, while it computes, and while it wakes.

    With `offloads`, a GPU or a worker may be computing while the process itself only waits.
    """

    stall_s: float
    computing_s: float
    waking_s: float
    offloads: bool = False

    @classmethod
    def of(cls, launcher: Launcher, server: Server, stall_s: float | None = None) -> "Patience":
        """By the slowest of the running rung's last passes, so that nothing has to be hashed."""
        rung, batch = server.rung, server.setting(Setting.BATCH) or ""
        tokens = int(batch) if batch.isdecimal() and int(batch) else DEFAULT_BATCH
        passes = launcher.records.history(rung).passes(trust_reported=True) if rung else []
        newest = {record.label: record for record in passes}.values()
        times = [batch_s(prefill_curve(launcher.records, record), tokens, rung.ctx) for record in newest if rung]
        # An image is one step too, and on the CPU a longer one than any batch.
        times += [image_s(launcher.records, record) for record in newest if record.coverage.image]
        batches_s = BATCHES * max(times, default=0)
        stall_s = stall_s or (max(batches_s, SHORTEST_STALL_S) if batches_s else UNMEASURED_STALL_S)
        offloads = any(record.setup.gpus for record in newest)
        return cls(stall_s, max(stall_s, batches_s), max(stall_s, Timing.of(launcher).ready_s), offloads)


class Judge:
    """Takes one look after another, and tells when the server has stood still for too long.

    The time in which it waited for a CPU does not count. `is_starved` says that this was most of the last look's.
    """

    def __init__(self, patience: Patience, began: float, usage: Usage) -> None:
        self.patience = patience
        self._moved_at, self._still_looks = began, 0
        # The first look can take the whole stall time, so it too needs something to be compared with.
        self._last = Look(began, usage, computing=False, health="unknown")
        self._marks: object = None
        self.was_up = self.is_starved = False

    def left_s(self, now: float) -> float:
        """How long the next look may wait for an answer."""
        limit_s = self._limit_s(self._last) if self._still_looks else self.patience.stall_s
        return self._moved_at + limit_s - now

    def verdict(self, look: Look, *, is_listening: bool = True) -> str | None:
        """How it hangs, once it has for long enough."""
        fault = self._fault(look, is_listening)
        elapsed_s = look.at - self._last.at
        starved_s = look.usage.starved_s(self._last.usage, elapsed_s)
        self._moved_at += starved_s
        self.is_starved = self._still_looks > 0 and starved_s > STARVED_SHARE * elapsed_s
        self._last, self.was_up = look, self.was_up or look.is_up
        if fault is None:
            self._moved_at, self._still_looks = look.at, 0
            return None
        self._still_looks += 1
        still_s, limit_s = look.at - self._moved_at, self._limit_s(look)
        if not is_listening and not look.usage.is_stopped:
            limit_s = max(limit_s, self.patience.computing_s, _SHUTDOWN_S)
        # One look is not enough: the watcher itself may be what stood still.
        return f"{fault} for {duration(still_s)}" if self._still_looks > 1 and still_s >= limit_s else None

    def _limit_s(self, look: Look) -> float:
        if look.blocked == "/props":
            # It waits while the model is loaded again after a sleep.
            return self.patience.waking_s
        may_compute = look.computing or (self.patience.offloads and not look.usage.is_stopped)
        return self.patience.computing_s if may_compute else self.patience.stall_s

    def _fault(self, look: Look, is_listening: bool) -> str | None:
        if look.usage.is_stopped:
            return "its process was stopped"
        if look.health in ("loading", "unknown") or look.transfers or self._reads_weights(look):
            return None
        if look.health in ("silent", "error"):
            is_loading = not self.was_up and (look.computing or not is_listening)
            return None if is_loading or self._logs(look) else "it did not answer"
        if look.blocked:
            return f"it answered {look.alive_by} and not {look.blocked}"
        return None if self._advances(look) else "it had work and made no progress"

    def _reads_weights(self, look: Look) -> bool:
        return look.usage.major_faults > self._last.usage.major_faults

    def _logs(self, look: Look) -> bool:
        """Waiting clients can take up every HTTP thread of a server that is well. It still logs each request."""
        if look.health != "silent" or self._last.health != "silent":
            return False
        return look.computing and look.usage.written > self._last.usage.written

    def _advances(self, look: Look) -> bool:
        before, marks = self._marks, _marks(look)
        self._marks = marks
        if not look.has_work or marks != before:
            return True
        # A build that doesn't count a prefill's tokens answers only between two batches.
        return not _counts_prefill(look) and (look.computing or look.waited_s > _BATCH_WAIT_S)


def _marks(look: Look) -> object:
    """What changes whenever a batch is done."""
    if look.slots is not None:
        return look.slots
    return look.totals and (look.totals.batches, look.totals.tokens)


def _counts_prefill(look: Look) -> bool:
    if look.slots is not None:
        return all(slot.prefilled is not None for slot in look.slots if slot.busy)
    return look.totals is not None and look.totals.batches is not None
