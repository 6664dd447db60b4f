"""Simulated machines for the search. Their physics is their own, and differs from the search's guesses."""

import functools
import itertools
import math
import random
from dataclasses import dataclass, replace

from glmlaunch.core.flags import Flag
from glmlaunch.core.measurement import Summary, Tuning
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.speed import Speed
from glmlaunch.core.target import Target
from glmlaunch.core.work import StepSpeed
from glmlaunch.gate.speed import Contender
from glmlaunch.probe.steps import COPIED_PASSAGES, append_sizes
from glmlaunch.tune.axes import AXES
from glmlaunch.tune.point import Point, Rig, Trial
from glmlaunch.tune.settings import spec_of
from glmlaunch.tune.strategy import best_trial, opener, proposals

WINDOW = 65536


@functools.cache
def _quirk(seed, choice):
    return 1 + random.Random(f"{seed} {choice}").uniform(-0.01, 0.01) if seed else 1


@dataclass(frozen=True)
class Machine:
    """Rates are in GB/s and sizes in GB. The defaults come close to a measured H200 with 11,000 MiB free."""

    experts: float = 19
    active_share: float = 1 / 16
    room: float = 4
    mapped_link: float = 10
    locked_link: float = 50
    cpu: float = 36
    cpu_token_ms: float = 14
    gpu_ms: float = 14
    prompt_token_ms: float = 0.1
    handover_ms: float = 2
    ubatch_gb: float = 0.45
    # A fifth of the experts get this share of the tokens.
    popularity: float = 0.55
    # Seeds what no physics explains: each value of each setting makes a launch a little faster or slower.
    quirks: int = 0
    can_lock: bool = True
    locking_fails: bool = False
    default_threads: int = 16
    cores: int = 16
    best_threads: int = 16
    draft_survival: float | None = None
    closed: frozenset = frozenset()

    @classmethod
    def random(cls, rng):
        def between(low, high):
            return math.exp(rng.uniform(math.log(low), math.log(high)))

        experts, link, cores = between(15, 150), rng.choice([12, 24, 24, 50]), rng.choice([6, 8, 16, 24])
        active_share, cpu = rng.choice([1 / 32, 1 / 20, 1 / 16]), between(25, 150)
        return cls(
            experts=experts,
            active_share=active_share,
            room=min(between(3, 20), experts * 0.7),
            locked_link=link,
            mapped_link=link * between(0.2, 0.8),
            cpu=cpu,
            cpu_token_ms=1000 * experts * active_share / cpu * between(0.2, 0.6),
            gpu_ms=between(8, 30),
            prompt_token_ms=between(0.08, 0.8),
            handover_ms=between(0.5, 5),
            ubatch_gb=between(0.2, 1),
            popularity=rng.uniform(0.3, 0.8),
            quirks=rng.randrange(1, 10**6),
            can_lock=rng.random() < 0.75,
            cores=cores,
            default_threads=cores if rng.random() < 0.8 else cores // 2,
            best_threads=cores if rng.random() < 0.75 else cores // 2,
            draft_survival=rng.uniform(0.4, 0.9) if rng.random() < 0.4 else None,
        )

    def rig(self, goal):
        return Rig(
            goal=goal,
            open_axes=frozenset(axis.name for axis in AXES) - self.closed,
            has_gpu=True,
            has_card=True,
            host_share=1 - self.room / self.experts,
            active_share=self.active_share,
            load_modes=("none", "dio") if self.can_lock else (),
            largest_ubatch=4096,
            threads=self.default_threads,
            cores=self.cores,
            cpus=self.cores,
            draft_type="mtp" if self.draft_survival else None,
            has_ngram="ngram" not in self.closed,
            expert_gb=self.experts,
            draft_share=0.6 / self.experts,
            ubatch_share=1.3 * self.ubatch_gb / 1024 / self.experts,
        )

    def free(self, point):
        draft = (0.6 if point.draft_kv else 0.75) if point.draft else 0
        return self.room - self.ubatch_gb * ((point.ubatch or 512) - 512) / 1024 - draft

    def _on_host(self, point):
        return 1 - self.free(point) * (1 - (point.cache or 0)) / self.experts

    def hit_rate(self, point):
        cached = self.free(point) * point.cache / (self.experts * self._on_host(point))
        # Experts that the CPU computes never enter the cache, so it adapts more slowly.
        hot = min(cached / 0.2, 1) ** 0.7 * self.popularity + max(cached - 0.2, 0) / 0.8 * (1 - self.popularity)
        return hot * (1 - 0.15 * (point.cpu_share or 0) ** 2)

    def _asked(self, tokens):
        groups = ((0.2, self.popularity), (0.8, 1 - self.popularity))
        return sum(size * (1 - (1 - self.active_share * share / size) ** tokens) for size, share in groups)

    def _quirk(self, point):
        return math.prod(_quirk(self.quirks, choice) for choice in point.choices if choice[0] != "fitted")

    def batch_s(self, point, tokens):
        """One pass over some tokens, which ask for more of the experts the more there are."""
        asked = self.experts * self._on_host(point) * self._asked(tokens)
        link = self.locked_link if point.load_mode else self.mapped_link
        threads = point.threads or self.default_threads
        pace = (threads / self.best_threads) ** (0.6 if threads < self.best_threads else -0.15)
        cpu_s = max(asked / self.cpu, tokens * self.cpu_token_ms / 1000 * self._on_host(point)) / pace
        if point.cache and tokens <= 32:
            missed, share = 1 - self.hit_rate(point), point.cpu_share or 0
            parts = missed * share * cpu_s, missed * (1 - share) * asked / link
            experts_s = (max(parts) + 0.2 * min(parts) if point.load_mode else sum(parts)) + bool(
                share
            ) * self.handover_ms / 1000
        else:
            experts_s = cpu_s + self.handover_ms / 1000 if tokens < (point.offload or 32) else asked / link
        return self.gpu_ms / 1000 * tokens**0.1 + tokens * self.prompt_token_ms / 1000 + experts_s

    def prompt_s(self, point, tokens):
        batches, rest = divmod(tokens, point.ubatch or 512)
        return batches * self.batch_s(point, point.ubatch or 512) + (self.batch_s(point, rest) if rest else 0)

    def acceptance(self, point):
        return sum(self.draft_survival**at for at in range(1, point.draft + 1)) / point.draft if point.draft else None

    def fresh_s(self, point):
        if not point.draft:
            return self.batch_s(point, 1)
        # A threshold foresees most of the tokens that would be lost, and gives up a few that would be kept.
        good = self.draft_survival * (0.93 if point.p_min else 1)
        goes_on = good + (1 - self.draft_survival) * 0.4 if point.p_min else 1
        kept, drafted = (sum(chance**at for at in range(1, point.draft + 1)) for chance in (good, goes_on))
        return (self.batch_s(point, 1 + drafted) + drafted * self.gpu_ms / 8000) / (1 + kept)

    def copied_s(self, point):
        if not point.ngram:
            return self.fresh_s(point)
        match, length = point.ngram_match or 24, point.ngram_length or 64
        drafts = sum(math.ceil((size - match + 1) / (length + 1)) for size in COPIED_PASSAGES if size >= match)
        undrafted = sum(min(size, match - 1) for size in COPIED_PASSAGES)
        return (drafts * self.batch_s(point, length + 1) + undrafted * self.fresh_s(point)) / sum(COPIED_PASSAGES)

    def steps(self, point, goal, slowness=1.0):
        sizes, slowness = append_sizes(goal.work.depth, point.ubatch or 512), slowness * self._quirk(point)
        return StepSpeed(
            depth=goal.work.depth,
            append_s={size: self.prompt_s(point, size) * slowness for size in sizes},
            fresh_s=self.fresh_s(point) * slowness,
            copied_s=self.copied_s(point) * slowness,
            shallow_prompt_s=self.prompt_s(point, 4096) / 4096 * slowness,
            shallow_fresh_s=self.fresh_s(point) * slowness,
        )

    def seconds(self, point, goal):
        """The truth, step by step."""
        work = goal.work
        appends = sum(share * self.prompt_s(point, size) for size, share in work.appends.items())
        answer = work.answer * (work.copying * self.copied_s(point) + (1 - work.copying) * self.fresh_s(point))
        return (self.prompt_s(point, work.first_prompt) + work.steps * (appends + answer)) * self._quirk(point)

    def best_seconds(self, goal):
        """Over every combination of the settings."""
        caches = [(None, None), *itertools.product((0.5, 1.0), (None, 0.2, 0.4, 0.6, 0.8, 0.95))]
        drafts = [(None, None), *(itertools.product((1, 2, 3, 4), (None, 0.7)) if self.draft_survival else ())]
        ngrams = [(None, None), *itertools.product((8, 16, 31, 64), (12, 24))]
        threads = None if self.best_threads == self.default_threads else self.best_threads
        fixed = {"threads": threads, "load_mode": "none" if self.can_lock else None}
        points = (
            Point(
                **dict(zip(("cache", "cpu_share", "draft", "p_min"), (*cache, *draft), strict=True)),
                **dict(zip(("ngram_length", "ngram_match"), ngram, strict=True)),
                ngram=bool(ngram[0]) or None,
                draft_kv=draft[0] and "q8_0",
                ubatch=ubatch,
                **fixed,
            )
            for cache, draft, ngram, ubatch in itertools.product(caches, drafts, ngrams, (256, None, 1024, 2048, 4096))
        )
        best = min((point for point in points if self.free(point) > 0), key=lambda point: self.seconds(point, goal))
        return min(self.seconds(replace(best, offload=size), goal) for size in (None, 64, 128, 256, 512))

    def load(self, point, goal, rng, number, load_noise):
        steps = self.steps(point, goal, math.exp(rng.gauss(0, load_noise)))
        speed = Speed(decode_tps=1 / steps.fresh_s, acceptance=self.acceptance(point), steps=steps)
        tuning = Tuning(goal=goal.value, baseline=bool(point.fitted))
        facts = {"id": f"{number:02}", "kind": "probe", "rung": "", "outcome": "pass", "setup": Setup()}
        return Summary(
            **facts, speed=speed, tuning=tuning, cache_hit_rate=self.hit_rate(point) if point.cache else None
        )


def search(machine, goal, seed=0, load_noise=0.0):
    """The points that were loaded, in order, the winner's trial, and the baseline's."""
    rng, rig, trials, loaded = random.Random(seed), machine.rig(goal), {}, []
    queue = [*([first.point] if (first := opener(rig)) else []), Point(fitted=True)]
    while queue:
        point = queue.pop(0)
        if machine.free(point) <= 0:
            trials[point] = Trial(point)
        elif point.load_mode and machine.locking_fails:
            loaded.append(point)
            trials[point] = Trial(point, failed=True)
        else:
            loaded.append(point)
            record = machine.load(point, goal, rng, len(loaded), load_noise)
            earlier = trials[point].contender.passes if point in trials else ()
            overlay = Overlay.of(Flag(f"--{name}", (str(value),)) for name, value in point.choices)
            target = Target(replace(Rung.parse(f"{WINDOW}/0/q8_0"), spec=spec_of(point, rig)), overlay=overlay)
            trials[point] = Trial(point, Contender(target, record, WINDOW, (*earlier, record)))
        queue = queue or [each.point for each in proposals(rig, list(trials.values()), len(loaded))[:1]]
    return loaded, best_trial(rig, list(trials.values())), trials[Point(fitted=True)]
