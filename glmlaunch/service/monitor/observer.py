"""Look at a running server without disturbing it: no completion, and nothing that wakes it or keeps it awake."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from glmlaunch.core.flags import Setting
from glmlaunch.engine.activity import Properties, Slot, Totals, parse_slots
from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.host.background import in_background
from glmlaunch.host.processes import Usage, usage

# A server that is `answering` wants a key that we lack. It is `unknown` where it listens, and we could not ask.
Health = Literal["ok", "loading", "answering", "silent", "error", "unknown"]

UNLIMITED_S = 24 * 3600
_HEALTH: dict[int, Health] = {503: "loading", 401: "answering"}
_NO_SUCH_ROUTE = (401, 403, 404, 501)
# The server looks at its idle timer once a second.
_SLEEP_MARGIN_S = 3
# An idle server uses less of a core than this, and a few ticks of the clock say nothing.
_COMPUTING_SHARE, _COMPUTING_S = 0.01, 0.03


@dataclass(frozen=True)
class Look:
    """A server at one moment. `slots` and `totals` are None where they were not asked for or not given.

    `blocked` names a route that gave no answer in time, although `alive_by` did. `waited_s` is how long they all took.
    `transfers` says that it is writing or reading a file, and has got further with it.
    """

    at: float
    usage: Usage
    computing: bool
    health: Health
    asleep: bool = False
    alive_by: str = "/health"
    blocked: str | None = None
    waited_s: float = 0
    transfers: bool = False
    slots: tuple[Slot, ...] | None = None
    totals: Totals | None = None

    @property
    def is_up(self) -> bool:
        return self.health in ("ok", "answering")

    @property
    def has_work(self) -> bool:
        if self.slots is not None:
            return any(slot.busy for slot in self.slots)
        return self.totals is not None and bool(self.totals.processing or self.totals.deferred)


class Observer:
    """One server, looked at again and again. `lacks` has the routes that it turned out not to offer us.

    Only one observer may `ask_when_overdue`: two would each take the other's question for a missed sleep.
    """

    def __init__(
        self,
        server: Server,
        fallback_key: str | None = None,
        *,
        ask_when_overdue: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.server, self.ask_when_overdue, self.clock = server, ask_when_overdue, clock
        # It keeps no connection, so it needs no closing.
        self.client = server.client(timeout_s=1, fallback_key=fallback_key)
        self.lacks: set[str] = set()
        self.properties: Properties | None = None
        self._open: dict[str, Future[object]] = {}
        idle = server.setting(Setting.IDLE_SLEEP) or ""
        self.sleeps_after_s = int(idle) if idle.isdecimal() else None
        self._usage, self._usage_at = usage(server.pid), time.monotonic()
        self._quiet_since, self._had_work = self._usage_at, False

    @property
    def is_blind(self) -> bool:
        return self.lacks >= {"/slots", "/metrics"}

    def look(self, timeout_s: float, *, with_totals: bool = False) -> Look:
        """/metrics is asked only `with_totals` or for lack of /slots, since each scrape resets its speed gauges."""
        began, before, deadline = self.clock(), self._usage, time.monotonic() + timeout_s
        look = Look(began, self._usage, self._is_computing(), self._health(timeout_s), alive_by=self._alive_by)
        if look.is_up:
            look = self._with_work(look, deadline, with_totals)
        computing, now = self._is_computing() or look.computing, self.clock()
        transfers = self._usage.transferred > before.transferred and self.server.has_a_file_open()
        return replace(look, at=now, usage=self._usage, computing=computing, waited_s=now - began, transfers=transfers)

    def _is_computing(self) -> bool:
        """Since the last time that this was asked."""
        before, before_at = self._usage, self._usage_at
        self._usage, self._usage_at = usage(self.server.pid), time.monotonic()
        wanted_s = self._usage.cpu_s - before.cpu_s
        if wanted_s:
            # One that gets little of the CPU computes all the same.
            main = str(self.server.pid)
            wanted_s += self._usage.queued_s.get(main, 0) - before.queued_s.get(main, 0)
        return wanted_s >= max(_COMPUTING_S, _COMPUTING_SHARE * (self._usage_at - before_at))

    @property
    def _alive_by(self) -> str:
        """A route that answers during a batch. /props does on every build, except while one wakes from sleep."""
        may_wait = self.properties.health_waits if self.properties else self.sleeps_after_s is None
        return "/props" if may_wait and "/props" not in self.lacks else "/health"

    def _health(self, timeout_s: float) -> Health:
        route = self._alive_by
        try:
            answer = self.client.get(route, timeout_s=timeout_s)
            if route == "/props":
                self.properties = Properties.parse(answer)
        except RequestFailed as error:
            if route == "/props" and error.status in _NO_SUCH_ROUTE:
                self.lacks.add(route)
                return self._health(timeout_s)
            if error.unsent and self.server.is_listening():
                return "unknown"
            return _HEALTH.get(error.status, "error") if error.status else "silent"
        return "ok"

    def _with_work(self, look: Look, deadline: float, with_totals: bool) -> Look:
        route = "/props"
        try:
            if self.properties is None or self.sleeps_after_s is not None:
                self.properties = Properties.parse(self._ask(route, deadline))
            if self.properties.asleep:
                self._quiet_since, self._had_work = time.monotonic(), False
                return replace(look, asleep=True)
            if not self._may_disturb(look):
                return look
            route = "/slots"
            look = replace(look, slots=parse_slots(self._ask(route, deadline)))
            if look.slots is None or with_totals:
                route = "/metrics"
                look = replace(look, totals=Totals.parse(str(self._ask(route, deadline))))
        except RequestFailed as error:
            look = replace(look, health="unknown") if error.unsent else replace(look, blocked=route)
        self._quiet_since, self._had_work = time.monotonic(), look.has_work or look.blocked is not None
        return look

    def _may_disturb(self, look: Look) -> bool:
        """/slots starts the idle timer anew, and so does /metrics on older builds.

        So a server that can sleep is asked only while it works, or when it should have fallen asleep and has not.
        """
        if self.sleeps_after_s is None or look.computing or self._had_work:
            return True
        return self.ask_when_overdue and time.monotonic() - self._quiet_since > self.sleeps_after_s + _SLEEP_MARGIN_S

    def _ask(self, route: str, deadline: float) -> object:
        """None where the server answers with an error. It raises only when no answer comes.

        The request then stays open for the next look: each one that is given up would hold a thread of the server.
        """
        if route in self.lacks:
            return None
        fetch = self.client.text if route == "/metrics" else self.client.get
        if route not in self._open:
            self._open[route] = in_background(partial(fetch, route, timeout_s=UNLIMITED_S))
        if not wait([self._open[route]], max(deadline - time.monotonic(), 0.5)).done:
            raise RequestFailed(f"{route} did not answer in time", timed_out=True)
        try:
            return self._open.pop(route).result()
        except RequestFailed as error:
            if error.status is None:
                raise
            if error.status in _NO_SUCH_ROUTE:
                self.lacks.add(route)
        return None
