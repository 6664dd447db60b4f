"""Where a launch's time goes: a small model of the machine, fitted to the loads so far.

It predicts launches that were never loaded, so that one load can change several settings. It only orders the loads.
What it gets wrong shows in the measurements, and those alone pick the winner.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glmlaunch.probe.steps import COPIED_PASSAGES
from glmlaunch.tune.point import Point, Rig, Trial

# The server's defaults: the batch from which experts are uploaded, the largest that the expert cache serves, and
# the match and draft lengths of n-grams.
_OFFLOAD_BATCH, _CACHED_BATCH, _NGRAM_MATCH, _NGRAM_LENGTH = 32, 32, 24, 64
# A first guess at how fast PCIe 4 takes the experts to a GPU.
LOCKED_UPLOAD_GB_PER_S, MAPPED_UPLOAD_GB_PER_S = 24, 8
# A quantized draft cache takes this share of the draft's VRAM.
_SMALL_DRAFT = 0.8
# A measured time differs from the model's by about this share, even with the right rates.
_MISFIT = 0.08
_FIT_ROUNDS, _NUDGE = 8, 1e-3
_MACHINES = 32
# The norm that stands for the larger of two times. Unlike the maximum it has a slope in both, which the fit needs.
_NEARLY_THE_LARGER = 4

# One figure for each of several possible machines, so that all are worked out at once.
Figures = Any


class Rates(NamedTuple):
    """What the fit finds out about a machine and a model. Each is positive."""

    pass_s: Figures  # a pass over the model, without its experts on the CPU
    token_s: Figures  # what each token adds to that
    locked_upload_s: Figures  # to upload all experts from locked memory
    mapped_upload_s: Figures  # and from mapped memory
    cpu_read_s: Figures  # for the CPU to read all experts
    cpu_token_s: Figures  # and to compute one token's
    handover_s: Figures  # to pass the work to the CPU and back
    half_threads: Figures  # the factor on the CPU's times with half the cores
    evenness: Figures  # 1 if the router asks for all experts alike, and less if a few are preferred
    novelty: Figures  # how far a further token asks for other experts than those before it
    draft_odds: Figures  # that a drafted token is kept
    draft_cost: Figures  # of drafting one token, in passes


# How far each guess can be off, as the logarithm of a factor.
_DOUBTS = np.array(Rates(1.5, 1.2, 0.7, 0.8, 0.8, 1, 1, 0.25, 0.4, 0.4, 0.8, 0.7))


def _guess(rig: Rig) -> Rates:
    """A desktop with PCIe 4 and two channels of RAM."""
    gb = max(rig.expert_gb, 1e-3)
    cpu_token_s = gb * rig.active_share / 10 / rig.cores
    locked_s, mapped_s = gb / LOCKED_UPLOAD_GB_PER_S, gb / MAPPED_UPLOAD_GB_PER_S
    return Rates(
        gb / 4000, gb / 200_000, locked_s, mapped_s, gb / 60, cpu_token_s, gb / 30_000, 1.12, 0.6, 0.7, 2.3, 0.12
    )


class Costs(NamedTuple):
    rig: Rig
    rates: Rates

    def seconds(self, point: Point) -> Figures:
        """Of the goal's work."""
        work, fresh_s = self.rig.goal.work, self.fresh_s(point)
        token_s = work.copying * self.copied_s(point, fresh_s) + (1 - work.copying) * fresh_s
        append_s = sum(share * self.prompt_s(point, size) for size, share in work.appends.items())
        return self.prompt_s(point, work.first_prompt) + work.steps * (append_s + work.answer * token_s)

    def prompt_s(self, point: Point, tokens: int) -> Figures:
        passes, rest = divmod(tokens, ubatch := point.ubatch or self.rig.ubatch)
        return sum(count * self._pass_s(point, size) for count, size in ((passes, ubatch), (1, rest)) if count and size)

    def fresh_s(self, point: Point) -> Figures:
        """A threshold ends a draft once it is unsure, which saves about half of the tokens that would be lost."""
        kept, length = self.kept(point), point.draft or 0
        drafted = (kept + length) / 2 if point.p_min else length
        return (self._pass_s(point, 1 + drafted) + drafted * self.rates.draft_cost * self.rates.pass_s) / (1 + kept)

    def copied_s(self, point: Point, fresh_s: Figures) -> Figures:
        """Each passage is written token by token until it matches, and then in n-gram drafts."""
        if not point.ngram:
            return fresh_s
        match, batch = point.ngram_match or _NGRAM_MATCH, (point.ngram_length or _NGRAM_LENGTH) + 1
        single = sum(min(length, match - 1) for length in COPIED_PASSAGES)
        drafts = sum(math.ceil(max(length - match + 1, 0) / batch) for length in COPIED_PASSAGES)
        return (single * fresh_s + drafts * self._pass_s(point, batch)) / sum(COPIED_PASSAGES)

    def kept(self, point: Point) -> Figures:
        """The tokens that the model keeps of one draft."""
        chance = self.rates.draft_odds / (1 + self.rates.draft_odds)
        return sum(chance**position for position in range(1, (point.draft or 0) + 1))

    def misses(self, point: Point) -> Figures:
        """Of the experts on the CPU that a token asks for, the share that the cache lacks."""
        on_cpu, cached = self._placement(point)
        return 1 - min(cached / max(on_cpu, 0.01), 0.99) ** self.rates.evenness

    def _placement(self, point: Point) -> tuple[float, float]:
        """The shares of all experts that stay on the CPU, and that the cache holds."""
        rig = self.rig
        if not rig.offloads:
            return rig.host_share, 0
        taken = rig.ubatch_share * ((point.ubatch or rig.ubatch) - rig.ubatch)
        taken += rig.draft_share * (_SMALL_DRAFT if point.draft_kv else 1) if point.draft else 0
        room = min(max(1 - rig.host_share - taken, 0), 0.99)
        cache = rig.has_cache if point.cache is None else point.cache
        return 1 - room * (1 - cache), room * cache

    def _pass_s(self, point: Point, tokens: Figures) -> Figures:
        rig, rates, most = self.rig, self.rates, np.max(tokens) if np.ndim(tokens) else tokens
        (on_cpu, cached), is_locked = self._placement(point), point.load_mode or rig.is_locked
        asked = on_cpu * (1 - (1 - min(rig.active_share, 0.99)) ** (1 + (tokens - 1) * rates.novelty))
        upload_s = asked * (rates.locked_upload_s if is_locked else rates.mapped_upload_s)
        gpu_s, is_cached = rates.pass_s + tokens * rates.token_s, cached and most <= _CACHED_BATCH
        if rig.has_card and not is_cached and most >= (point.offload or _OFFLOAD_BATCH):
            return gpu_s + upload_s
        slowness = rates.half_threads ** abs(math.log2(rig.cores / (point.threads or rig.threads)))
        cpu_s = (asked * rates.cpu_read_s + on_cpu * tokens * rates.cpu_token_s) * slowness
        if not is_cached:
            return gpu_s + cpu_s + bool(on_cpu) * rates.handover_s
        # Locked experts are uploaded while the CPU works. An upload from mapped memory keeps the CPU waiting.
        share = point.cpu_share or 0
        cpu_s, upload_s, power = share * cpu_s, (1 - share) * upload_s, _NEARLY_THE_LARGER if is_locked else 1
        together_s = (cpu_s**power + upload_s**power) ** (1 / power)
        return gpu_s + self.misses(point) * together_s + bool(share) * rates.handover_s


def fitted(rig: Rig, trials: Sequence[Trial]) -> Costs:
    """Possible machines: their rates explain the loads, and are spread around the guess where those say nothing.

    The fit is Gauss-Newton's, on the logarithms of the rates.
    """
    guess = np.log(_guess(rig))

    def errors(machines: Figures) -> Figures:
        costs = Costs(rig, Rates(*np.exp(machines).T))
        misfits = [np.log(ratio) / _MISFIT for trial in trials for ratio in _misfits(costs, trial)]
        return np.column_stack([*misfits, (machines - guess) / _DOUBTS])

    logs, nudges = guess, np.vstack([np.zeros(len(guess)), np.eye(len(guess)) * _NUDGE])
    for _ in range(_FIT_ROUNDS):
        now, *nudged = errors(logs + nudges)
        slopes = (np.array(nudged) - now) / _NUDGE
        step = np.linalg.lstsq(slopes.T, -now)[0]
        tries = logs + np.outer([1, 0.5, 0.2, 0.05, 0], step / max(np.abs(step).max() / 2, 1))
        logs = tries[np.square(errors(tries)).sum(axis=1).argmin()]
    spread = np.linalg.cholesky(np.linalg.inv(slopes @ slopes.T))
    chance = np.random.default_rng(0).standard_normal((_MACHINES // 2, len(guess)))
    return Costs(rig, Rates(*np.exp(logs + np.vstack([chance, -chance]) @ spread.T).T))


def _misfits(costs: Costs, trial: Trial) -> list[Figures]:
    """Each figure of the trial's last load, over the model's."""
    if not (trial.contender and (loads := trial.contender.steps(costs.rig.goal))):
        return []
    point, record, seen, fresh_s = trial.point, trial.contender.record, loads[-1], costs.fresh_s(trial.point)
    ratios = [seconds / costs.prompt_s(point, size) for size, seconds in seen.append_s.items()]
    # Most of the time goes into the answers, so they count twice.
    ratios += [(seen.fresh_s / fresh_s) ** 2, (seen.copied_s / costs.copied_s(point, fresh_s)) ** 2]
    if point.cache and record.cache_hit_rate and record.cache_hit_rate < 1:
        ratios.append((1 - record.cache_hit_rate) / costs.misses(point))
    if point.draft and not point.p_min and record.speed.acceptance is not None:
        ratios.append((1 + record.speed.acceptance * point.draft) / (1 + costs.kept(point)))
    return ratios
