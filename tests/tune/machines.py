"""Simulated machines for the search. Their physics is their own, and differs from the search's guesses."""

import random
from dataclasses import dataclass, replace

from glmlaunch.core.flags import Flag
from glmlaunch.core.measurement import Speed, Summary, Tuning
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import Target
from glmlaunch.gate.speed import Contender, Goal, turn_s
from glmlaunch.tune.axes import AXES
from glmlaunch.tune.point import Point, Rig, Trial
from glmlaunch.tune.settings import spec_of
from glmlaunch.tune.strategy import best_trial, proposals

EXPERTS_GB, ACTIVE_SHARE = 15, 1 / 16


@dataclass(frozen=True)
class Machine:
    """Rates are in GB/s. The defaults come close to a measured H200 with 8,000 MiB free."""

    mapped_link: float = 6
    locked_link: float = 50
    cpu: float = 36
    gpu_ms: float = 12
    handover_ms: float = 6
    hit_rate: float = 0.35
    can_lock: bool = True
    locking_fails: bool = False
    largest_ubatch: int = 4096
    default_threads: int = 16
    cores: int = 16
    draft_survival: float | None = None
    closed: frozenset = frozenset()

    def rig(self, goal):
        return Rig(
            goal=goal,
            open_axes=frozenset(axis.name for axis in AXES) - self.closed,
            has_card=True,
            host_share=0.85,
            active_share=ACTIVE_SHARE,
            can_lock=self.can_lock,
            largest_ubatch=8192,
            threads=self.default_threads,
            cores=self.cores,
            cpus=self.cores,
            has_mtp=self.draft_survival is not None,
        )

    def _link(self, point):
        return self.locked_link if point.locked else self.mapped_link

    def _cpu(self, point):
        threads = point.threads or self.default_threads
        return self.cpu * min(threads / self.cores, self.cores / threads) ** 0.7

    def prefill_tps(self, point):
        return 1 / (EXPERTS_GB / self._link(point) / (point.ubatch or 512) + 1.2e-4)

    def acceptance(self, point):
        return sum(self.draft_survival**at for at in range(1, point.draft + 1)) / point.draft if point.draft else None

    def decode_tps(self, point):
        room = 1 - (point.ubatch or 512) / 10_000
        token_gb = EXPERTS_GB * ACTIVE_SHARE
        if point.cache:
            missed_gb, share = token_gb * (1 - self.hit_rate * room * point.cache**0.5), point.cpu_share or 0
            cpu_s = missed_gb * share / self._cpu(point)
            link_s = missed_gb * (1 - share) / self._link(point)
            experts_s = max(cpu_s, link_s) if point.locked else cpu_s + link_s
            if share:
                experts_s += self.handover_ms / 1000
        else:
            experts_s = token_gb * (1 - 0.15 * room) / self._cpu(point)
        tps = 1 / (self.gpu_ms / 1000 + experts_s)
        if point.draft:
            cost = 0.2 if point.p_min else 0.3
            tps *= (1 + point.draft * self.acceptance(point)) / (1 + cost * point.draft)
        return tps

    def score(self, point, goal):
        prefill, decode = self.prefill_tps(point), self.decode_tps(point)
        return decode if goal is Goal.CHAT else 1 / turn_s(prefill, decode)

    def load(self, point, goal, rng, number, load_noise):
        factor = rng.uniform(1 - load_noise, 1 + load_noise)
        runs = [self.decode_tps(point) * factor * rng.uniform(0.98, 1.02) for _ in range(3)]
        upload_ms, token_ms = 1000 * EXPERTS_GB / self._link(point), 1000 * EXPERTS_GB * ACTIVE_SHARE / self.cpu / 2
        speed = Speed(
            decode_tps=runs[0],
            prefill_tps=self.prefill_tps(point),
            acceptance=self.acceptance(point),
            by_depth={4096: runs},
            short_prompt_ms={size: size * token_ms if size < (point.offload or 32) else upload_ms for size in (24, 48)},
        )
        tuning = Tuning(goal=goal.value, baseline=bool(point.fitted))
        facts = {"id": f"{number:02}", "kind": "probe", "rung": "", "outcome": "pass", "setup": Setup()}
        return Summary(**facts, speed=speed, tuning=tuning, cache_hit_rate=self.hit_rate if point.cache else None)


def search(machine, goal, seed=0, load_noise=0.0):
    """The points that were loaded, in order, and the winner."""
    rng, rig, trials, loaded = random.Random(seed), machine.rig(goal), {}, []
    point = Point(fitted=True)
    while point is not None:
        if (point.ubatch or 0) > machine.largest_ubatch:
            trials[point] = Trial(point)
        elif point.locked and machine.locking_fails:
            loaded.append(point)
            trials[point] = Trial(point, failed=True)
        else:
            loaded.append(point)
            record = machine.load(point, goal, rng, len(loaded), load_noise)
            earlier = trials[point].contender.passes if point in trials else ()
            overlay = Overlay.of(Flag(f"--{name}", (str(value),)) for name, value in point.choices)
            target = Target(replace(Rung.parse("32768/0/q8_0"), spec=spec_of(point)), overlay=overlay)
            trials[point] = Trial(point, Contender(target, record, 32768, (*earlier, record)))
        found = proposals(rig, list(trials.values()), len(loaded))
        point = found[0].point if found else None
    return loaded, best_trial(rig, list(trials.values())).point
