"""Mixed traffic for a long time, to find what one pass over the window can't: a crash, or memory that keeps growing."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count

from glmlaunch.core.measurement import Coverage, Failure, Soak, SoakPoint
from glmlaunch.core.speed import Speed
from glmlaunch.core.stats import median
from glmlaunch.core.work import FULL_WINDOW
from glmlaunch.engine import buffers
from glmlaunch.engine.client import GREEDY, Client
from glmlaunch.probe import prompts
from glmlaunch.probe.encoding import Encoding
from glmlaunch.probe.session import ServerFailed, Session
from glmlaunch.probe.slowdown import TOLERATED
from glmlaunch.probe.workload import Workload, filler_tokens
from glmlaunch.progress import Progress
from glmlaunch.text import counted, duration, mib

_ANSWER_TOKENS = 16
_SHORT_PROMPT, _RETURNING_PROMPT = 48, 500
# A server notices that a waiting client has left only after a second in which it sends nothing to anyone.
_HEAD_START_S, _SILENT_ANSWER_S, _DELIVERY_S = 0.5, 3, 10
_DROPPED = (
    "a client hung up while it waited in the queue, and the server then dropped another client's request without an "
    "answer. Some builds of ik_llama.cpp do that, so try a newer build, or llama.cpp"
)
# The long prompt takes this share of the time at most, so that there are rounds enough to show a trend.
_LONG_PROMPT_SHARE = 1 / 50
_LEAST_ROUNDS = 8
_KEPT_POINTS = 64
# Allocators take memory in steps, and keep some of what the prompt cache gives back.
_NOISE_MIB, _CACHE_OVERHEAD = 8, 0.1


@dataclass(frozen=True)
class Reading:
    """`cached_mib` is the part of RAM that the prompt cache can account for."""

    point: SoakPoint
    cached_mib: float


class _TextTraffic:
    """One round has new short and long prompts, repeats, clients that hang up, and all slots at once."""

    def __init__(self, workload: Workload, seconds: float, share: int) -> None:
        self.slots, self.tokens = workload.schedule.slots, max(min(_ANSWER_TOKENS, share // 16), 2)
        affordable = int((Speed.of(workload.samples).prefill_tps or 0) * seconds * _LONG_PROMPT_SHARE)
        self.room = int(share * FULL_WINDOW) - self.tokens
        self.short = min(_SHORT_PROMPT, self.room)
        self.longest = min(max(affordable, 2 * self.short), self.room)
        self.chance = random.Random(1)
        self.seeds = count(1000)
        self.earlier: list[tuple[int, int]] = []

    def round(self, client: Client) -> tuple[int, float | None]:
        """The number of requests, and the decode speed of one that is the same in every round."""
        self._ask(client, self._new(client, self.short))
        self._ask(client, self._new(client, self.chance.randint(self.longest // 2, self.longest)))
        self._ask(client, filler_tokens(client, *self.chance.choice(self.earlier[-32:])))
        # A prompt that comes back from the prompt cache whole leaves the server no token to start from.
        first, second = (self._new(client, min(_RETURNING_PROMPT, self.longest)) for _ in range(2))
        for prompt in (first, second, first):
            client.complete(prompt, 1, cache_prompt=True)
        self._hang_up(client)
        together = [self._new(client, self.short) for _ in range(self.slots if self.slots > 1 else 0)]
        pool = ThreadPoolExecutor(self.slots)
        try:
            list(pool.map(lambda prompt: self._ask(client, prompt), together))
        finally:
            # After Ctrl-C the requests end with the server, which stops once this returns.
            pool.shutdown(wait=False)
        return 10 + len(together), self._ask(client, client.chat_tokens(prompts.CODE)[-self.short :])

    def hang_up_in_the_queue(self, client: Client) -> None:
        """The request that runs meanwhile must get its answer. It is not streamed, so that the server is silent."""
        tokens = math.ceil((self._ask(client, self._new(client, self.short)) or 1) * _SILENT_ANSWER_S)
        body = GREEDY | {"prompt": "1, 2, 3,", "n_predict": max(min(tokens, self.room - self.short), 1), "id_slot": 0}
        pool = ThreadPoolExecutor(1)
        running = pool.submit(client.post, "/v1/completions", body)
        pool.shutdown(wait=False)
        time.sleep(_HEAD_START_S)
        client.abandon("/v1/completions", body)
        # This one gets the slot only when the server is done with the first, however slow that is.
        client.post("/v1/completions", body | {"n_predict": 1})
        if not wait([running], _DELIVERY_S).done:
            raise ServerFailed(Failure(cause="request", message=_DROPPED))
        running.result()

    def _hang_up(self, client: Client) -> None:
        """Two clients hang up: one before its first token, and one in the middle of its stream."""
        endless = GREEDY | {"n_predict": self.room - self.short, "cache_prompt": True}
        running, waiting = (endless | {"prompt": self._new(client, self.short)} for _ in range(2))
        with contextlib.closing(client.stream("/completion", running)) as events:
            next(events, None)
            client.abandon("/completion", waiting | {"stream": True})
            next(events, None)

    def _new(self, client: Client, length: int) -> list[int]:
        self.earlier.append((length, next(self.seeds)))
        return filler_tokens(client, *self.earlier[-1])

    def _ask(self, client: Client, prompt: list[int]) -> float | None:
        """The server picks the slot and uses its caches, as it does in service."""
        return client.complete(prompt, self.tokens, cache_prompt=True).sample("soak", len(prompt)).decode_tps


class Soaking:
    """The soak that follows one probe's workload."""

    def __init__(self, session: Session, seconds: float, progress: Progress) -> None:
        self.session, self.seconds, self.progress = session, seconds, progress
        self.readings: list[Reading] = []
        self.requests = 0
        self.elapsed_s = 0.0

    def run(self, client: Client, workload: Workload | Encoding) -> None:
        """The workload's coverage grows with it, so only a soak as long can lift a failure."""
        began, before, longest = time.monotonic(), workload.coverage, 0
        try:
            one_round, longest = self._traffic(client, workload)
            while (elapsed := time.monotonic() - began) < self.seconds or not self.readings:
                self.progress.update("soak", min(elapsed / self.seconds, 1), max(self.seconds - elapsed, 0))
                requests, tps = one_round()
                self.requests += requests
                self.readings.append(self._read(time.monotonic() - began, tps))
        finally:
            self.elapsed_s = time.monotonic() - began
            workload.coverage = Coverage(
                prompt_tokens=max(before.prompt_tokens, longest),
                slots=before.slots,
                image=before.image,
                soak_s=math.ceil(min(self.elapsed_s, self.seconds)),
            )
        if grown := growth(self.readings):
            raise ServerFailed(Failure(cause="growth", message=grown))

    def _traffic(
        self, client: Client, workload: Workload | Encoding
    ) -> tuple[Callable[[], tuple[int, float | None]], int]:
        if isinstance(workload, Encoding):
            seeds = count(workload.runs)
            return lambda: (1, workload.batch(client, next(seeds)).prefill_tps), 0
        command = self.session.command
        traffic = _TextTraffic(workload, self.seconds, command.sure_window)
        traffic.hang_up_in_the_queue(client)
        return lambda: traffic.round(client), traffic.longest

    def _read(self, elapsed_s: float, tps: float | None) -> Reading:
        vram_mib, ram_mib = self.session.monitor.held_now()
        cached = buffers.prompt_cache_now_mib(self.session.server.log)
        if cached is None:
            # A build that doesn't log its cache may have filled it with all that it has grown by.
            first = self.readings[0] if self.readings else None
            grown = ram_mib - first.point.ram_mib if first else 0
            cached = min(max(grown, 0), self.session.command.prompt_cache_mib)
        # Memory that the cache gives back mostly stays with the process.
        cached = max([cached, *(reading.cached_mib for reading in self.readings[-1:])])
        point = SoakPoint(
            elapsed_s=round(elapsed_s, 1),
            requests=self.requests,
            vram_mib=vram_mib,
            ram_mib=max(round(ram_mib - cached), 0),
            tps=tps,
        )
        return Reading(point, cached)

    @property
    def result(self) -> Soak | None:
        if not self.elapsed_s:
            return None
        points, command = [reading.point for reading in self.readings], self.session.command
        caches = command.prompt_cache_mib + command.slots * buffers.checkpoints_mib(self.session.server.log)
        step = max(math.ceil(len(points) / _KEPT_POINTS), 1)
        return Soak(
            seconds=round(self.elapsed_s, 1),
            requests=self.requests,
            ram_full_mib=max(point.ram_mib for point in points) + caches if points else None,
            points=(*points[:-1:step], *points[-1:]),
        )

    @property
    def warnings(self) -> list[str]:
        if len(self.readings) < _LEAST_ROUNDS:
            rounds = counted(len(self.readings), "round")
            longer = duration(self.elapsed_s / max(len(self.readings), 1) * 4 * _LEAST_ROUNDS)
            return [f"The soak had {rounds}, too few to show whether memory levels off. Give it {longer}."]
        first, *_, last = (median([r.point.tps for r in part if r.point.tps]) for part in _quarters(self.readings))
        if first and last and last < first * TOLERATED:
            return [f"Its speed fell by {1 - last / first:.0%} during the soak."]
        return []


def growth(readings: Sequence[Reading]) -> str | None:
    """Says so where memory's floor rose in each of the last two quarters, in the last by over half as much again.

    The first quarter is left out, since buffers and pools fill then.
    """
    if len(readings) < _LEAST_ROUNDS:
        return None
    parts = _quarters(readings)[1:]
    cached = [part[0].cached_mib for part in parts]
    floors = {
        "VRAM": [min(reading.point.vram_mib or 0 for reading in part) for part in parts],
        "RAM": [min(reading.point.ram_mib for reading in part) for part in parts],
    }
    for name, (second, third, fourth) in floors.items():
        noise = _NOISE_MIB + (_CACHE_OVERHEAD * (cached[2] - cached[0]) / 2 if name == "RAM" else 0)
        if third - second > noise and fourth - third > max(noise, (third - second) / 2):
            requests = parts[2][0].point.requests - parts[0][0].point.requests
            beside = ", beside the prompt cache," if name == "RAM" else ""
            return (
                f"its {name}{beside} grew by {mib(fourth - second)} over {requests:,} requests, and did not level off"
            )
    return None


def _quarters(readings: Sequence[Reading]) -> list[Sequence[Reading]]:
    return [readings[len(readings) * n // 4 : len(readings) * (n + 1) // 4] for n in range(4)]
