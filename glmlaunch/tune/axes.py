"""The axes of the search. Each says when it applies, which values to try, and what they should gain."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from glmlaunch.core.command import DEFAULT_UBATCH
from glmlaunch.core.flags import Setting
from glmlaunch.core.rung import DEFAULT_DRAFT_LENGTH
from glmlaunch.engine.expert_memory import OFFLOAD_VARIABLE
from glmlaunch.gate.speed import Goal
from glmlaunch.tune.costs import LOCKED_UPLOAD_GAIN, Costs
from glmlaunch.tune.drafts import promising_length
from glmlaunch.tune.point import Move

# A hope that is just worth a load, once the larger ones are spent.
_MIN_GAIN_WORTH_TESTING = 1.04
_CACHE_GAIN = 0.6
# With all misses on the CPU, a full cache would never take in another expert.
_CPU_SHARES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)
_FIRST_SHARE_GAIN = 1.08
# Twice the micro-batch takes VRAM from the experts.
_DECODE_AT_TWICE_THE_UBATCH = 0.97
_MTP_GAIN = 1.3
_P_MIN, _P_MIN_LENGTH, _P_MIN_GAIN = 0.7, 3, 1.1
_HIGH_ACCEPTANCE, _CLEAR_LOSS = 0.85, 0.8
_DRAFT_KV = "q8_0"


@dataclass(frozen=True)
class Axis:
    """`name` is for `--vary`, and `field` that of `Point`. The build must have one of the `settings`, if there are any.

    A value is tried once for each combination of the fields that it `depends_on`.
    """

    name: str
    field: str
    settings: tuple[str, ...]
    moves: Callable[[Costs], Iterator[Move]]
    depends_on: tuple[str, ...] = ()


def _offloads(costs: Costs) -> bool:
    return costs.rig.has_card and costs.rig.host_share > 0


def _may_lock(costs: Costs) -> bool:
    return costs.rig.can_lock and "load-mode" in costs.rig.open_axes and not costs.is_locked


def _placement(costs: Costs) -> Iterator[Move]:
    if costs.point.fitted:
        yield Move({}, decode=_MIN_GAIN_WORTH_TESTING)


def _cache(costs: Costs) -> Iterator[Move]:
    if not _offloads(costs):
        return
    gain = 1 + _CACHE_GAIN * costs.rig.host_share
    if costs.point.cache == 1:
        # Where few experts are left over, whole layers can serve better than more cache.
        yield Move({"cache": 0.5}, decode=1 + _CACHE_GAIN * (1 - costs.rig.host_share) / 4)
    elif costs.point.cache is None and costs.rig.has_cache:
        yield Move({"cache": 1.0}, decode=_MIN_GAIN_WORTH_TESTING)
        yield Move({"cache": 0.0}, decode=_MIN_GAIN_WORTH_TESTING)
    elif _may_lock(costs):
        yield Move({"cache": 1.0, "locked": True}, costs.prefill_gain(LOCKED_UPLOAD_GAIN), gain)
    elif costs.is_locked or "cpu-share" not in costs.rig.open_axes:
        yield Move({"cache": 1.0}, decode=gain)
    elif gains := costs.cache_gains(None, [0]):
        # Uploads can be quick even from mapped memory.
        yield Move({"cache": 1.0}, decode=gains[0])


def _cpu_share(costs: Costs) -> Iterator[Move]:
    """The CPU takes some of the cache's misses, while the others are uploaded."""
    if not _offloads(costs) or not (costs.has_cache or "cache" in costs.rig.open_axes):
        return
    if costs.has_cache and costs.point.cpu_share is None:
        # The CPU is idle, so some share can gain whatever the guesses say.
        gains = costs.cache_gains(costs.point.locked, _CPU_SHARES)
        yield Move({"cpu_share": max(gains, key=gains.__getitem__, default=_CPU_SHARES[0])}, decode=_FIRST_SHARE_GAIN)
    tried = [point for point, _ in costs.passed if point.cache]
    locked = tried[-1].locked if tried else costs.point.locked
    if (tried or not (costs.is_locked or _may_lock(costs))) and (gains := costs.cache_gains(locked, _CPU_SHARES)):
        share = max(gains, key=gains.__getitem__)
        cache = costs.point.cache if costs.has_cache else 1.0
        yield Move({"cache": cache, "cpu_share": share, "locked": locked}, decode=gains[share])


def _load_mode(costs: Costs) -> Iterator[Move]:
    if _offloads(costs) and _may_lock(costs):
        decode = 1 + _CACHE_GAIN if costs.has_cache else _MIN_GAIN_WORTH_TESTING
        yield Move({"locked": True}, costs.prefill_gain(LOCKED_UPLOAD_GAIN), decode)


def _ubatch(costs: Costs) -> Iterator[Move]:
    rig, now = costs.rig, costs.ubatch
    for size in rig.asked_ubatches:
        yield Move({"ubatch": size}, wanted=True)
    if not _offloads(costs) or "ubatch" not in rig.open_axes:
        return
    for size in (size for size in (2 * now, 4 * now, DEFAULT_UBATCH) if size != now and size <= rig.largest_ubatch):
        decode = _DECODE_AT_TWICE_THE_UBATCH ** math.log2(size / now)
        yield Move({"ubatch": size}, costs.prefill_gain(size / now), decode)
        if _may_lock(costs) and rig.goal is Goal.AGENT:
            yield Move({"ubatch": size, "locked": True}, costs.prefill_gain(size / now * LOCKED_UPLOAD_GAIN), decode)


def _threads(costs: Costs) -> Iterator[Move]:
    """The server's own choice ignores affinity and quotas, and on some CPUs leaves most cores idle."""
    rig, now = costs.rig, costs.point.threads or costs.rig.threads
    if now != rig.cores:
        gain = min(max(now / rig.cores, rig.cores / now), 2) ** costs.cpu_share_of_decode
        yield Move({"threads": rig.cores}, 1 if rig.has_card else gain, gain)
    elif now >= 4:
        # Once RAM is saturated, more threads only wait for each other.
        yield Move({"threads": now // 2}, decode=1 + (_MIN_GAIN_WORTH_TESTING - 1) * 2 * costs.cpu_share_of_decode)


def _batch_threads(costs: Costs) -> Iterator[Move]:
    """Beside a card, a long prompt runs on the card."""
    rig, now = costs.rig, costs.point.threads or costs.rig.threads
    if not rig.has_card and rig.host_share and rig.cpus > now:
        yield Move({"batch_threads": rig.cpus}, prefill=math.sqrt(rig.cpus / now))


def _draft(costs: Costs) -> Iterator[Move]:
    if not costs.rig.has_mtp:
        return
    if not (seen := _drafts_seen(costs)):
        yield Move({"draft": DEFAULT_DRAFT_LENGTH}, decode=_MTP_GAIN)
        return
    length = max(seen, key=lambda length: seen[length][0])
    gain, acceptance = seen[length]
    if better := promising_length(length, acceptance, gain, seen):
        yield Move({"draft": better[0]}, decode=better[1] / max(gain, 1))


def _p_min(costs: Costs) -> Iterator[Move]:
    """A threshold ends a draft that has become unsure, so longer ones cost less."""
    for length, (gain, acceptance) in _drafts_seen(costs).items():
        if acceptance < _HIGH_ACCEPTANCE and gain > _CLEAR_LOSS:
            longer = max(length, costs.point.draft or 0, _P_MIN_LENGTH)
            yield Move({"draft": longer, "p_min": _P_MIN}, decode=_P_MIN_GAIN)


def _draft_kv(costs: Costs) -> Iterator[Move]:
    """The draft's cache is f16 whatever the model's is."""
    if costs.point.draft and _offloads(costs):
        yield Move({"draft_kv": _DRAFT_KV}, decode=1 + _CACHE_GAIN * min(costs.rig.draft_kv_share, 1) / 2)
    elif costs.rig.has_card and not _drafts_seen(costs):
        for trial in costs.trials:
            if trial.point.draft and not trial.failed:
                yield Move({"draft": trial.point.draft, "draft_kv": _DRAFT_KV}, decode=_MTP_GAIN)


def _drafts_seen(costs: Costs) -> dict[int, tuple[float, float]]:
    """For each draft length, its gain over the best launch without a draft, and the share of drafts kept."""
    plain = max((costs.decode_tps(one) for point, one in costs.passed if not point.draft), default=None)
    seen = {}
    for point, one in sorted(costs.passed, key=lambda pair: costs.decode_tps(pair[1])):
        if plain and point.draft and not point.p_min:
            seen[point.draft] = costs.decode_tps(one) / plain, one.record.speed.acceptance or 0
    return seen


def _offload(costs: Costs) -> Iterator[Move]:
    """Screened without a load: a prompt that stays on the CPU, against one that pays for an upload."""
    best = costs.best.contender
    times = best.record.speed.short_prompt_ms if best and costs.rig.goal is Goal.AGENT else {}
    if _offloads(costs) and len(times) > 1 and costs.point.offload is None:
        short, long = min(times), max(times)
        break_even = min(times[long] / max(times[short] / short, 1e-3), costs.ubatch)
        if break_even >= 2 * long:
            yield Move({"offload": 2 ** int(math.log2(break_even))}, wanted=True)


AXES = (
    Axis("placement", "fitted", (), _placement),
    Axis("cache", "cache", (Setting.EXPERT_CACHE,), _cache, depends_on=("locked", "cpu_share")),
    Axis("cpu-share", "cpu_share", (Setting.EXPERT_CACHE_CPU_SHARE,), _cpu_share, depends_on=("locked",)),
    Axis("load-mode", "locked", (Setting.LOAD_MODE, Setting.NO_MMAP, Setting.LOCK_MEMORY), _load_mode),
    Axis("ubatch", "ubatch", (Setting.UBATCH,), _ubatch, depends_on=("locked",)),
    Axis("threads", "threads", (Setting.THREADS,), _threads),
    Axis("batch-threads", "batch_threads", (Setting.BATCH_THREADS,), _batch_threads),
    Axis("draft", "draft", (), _draft),
    Axis("p-min", "p_min", (Setting.DRAFT_THRESHOLD,), _p_min),
    Axis("draft-kv", "draft_kv", (Setting.DRAFT_K_TYPE, Setting.DRAFT_V_TYPE), _draft_kv),
    Axis("offload", "offload", (OFFLOAD_VARIABLE,), _offload),
)
