"""The axes of the search: for each, the values that apply on a machine, and how far the cost model can be trusted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.flags import Setting
from glmlaunch.engine.expert_memory import OFFLOAD_VARIABLE
from glmlaunch.tune.point import Point, Rig

Changes = Mapping[str, Any]

# With all misses on the CPU, a full cache would never take in another expert.
_CPU_SHARES = (None, 0.2, 0.4, 0.6, 0.8, 0.95)
_UBATCHES = (256, 512, 1024, 2048, 4096)
# An expert cache serves batches of up to 32 tokens, and a draft is checked together with one more token.
_NGRAM_LENGTHS, _NGRAM_MATCHES = (16, 31, 64), (12, 24)
# A shorter draft pays only where each drafted token costs a large part of a pass, as it does without a GPU.
_CPU_NGRAM_LENGTH = 8
_DRAFT_LENGTHS, _DRAFT_THRESHOLD, _DRAFT_KV = (1, 2, 3, 4, 6), 0.7, "q8_0"
_OFFLOAD_BATCHES = (None, 128, 512)
_NO_DRAFT: dict[str, Any] = dict.fromkeys(("draft", "p_min", "draft_kv"))
_NO_NGRAM: dict[str, Any] = dict.fromkeys(("ngram", "ngram_length", "ngram_match"))


@dataclass(frozen=True)
class Axis:
    """`name` is for `--vary`. The build must have one of the `settings`, if there are any.

    `changes` gives the values to try from a point. `doubt` is the share by which setting the `field` of `Point` may
    surprise the cost model. An axis that `is_safe` can be set in the first load, on a guess alone. One that
    `combines` can change together with others.
    """

    name: str
    field: str
    settings: tuple[str, ...]
    changes: Callable[[Rig, Point], Sequence[Changes]]
    doubt: float = 0.015
    is_safe: bool = True
    combines: bool = True


def _each(field: str, values: Sequence[Any], applies: object = True) -> list[Changes]:
    return [{field: value} for value in values] if applies else []


def _cpu_shares(rig: Rig, point: Point) -> list[Changes]:
    has_cache = rig.has_cache if point.cache is None else point.cache
    return _each("cpu_share", _CPU_SHARES, rig.offloads and has_cache)


def _caches(rig: Rig, point: Point) -> list[Changes]:
    """A cache with the wrong share can be slower than none, so the two change together."""
    shares = _CPU_SHARES if "cpu-share" in rig.open_axes else [None]
    none = {"cache": 0.0 if rig.has_cache else None, "cpu_share": None}
    return (
        [none, *({"cache": size, "cpu_share": share} for size in (1.0, 0.5) for share in shares)]
        if rig.offloads
        else []
    )


def _ubatches(rig: Rig, point: Point) -> list[Changes]:
    sizes = [None if size == rig.ubatch else size for size in _UBATCHES if size <= rig.largest_ubatch]
    return _each("ubatch", sizes, rig.has_gpu)


def _threads(rig: Rig, point: Point) -> list[Changes]:
    """The server's own choice ignores affinity and quotas. Once RAM is saturated, more threads only wait."""
    counts = [rig.cores, rig.cores // 2] if rig.cores >= 4 else [rig.cores]
    return _each("threads", [None, *(count for count in counts if count != rig.threads)], rig.host_share)


def _ngrams(rig: Rig, point: Point) -> list[Changes]:
    worth_trying = _NGRAM_LENGTHS if rig.has_gpu else (_CPU_NGRAM_LENGTH, *_NGRAM_LENGTHS)
    lengths = worth_trying if "ngram-length" in rig.open_axes else [None]
    match = point.ngram_match or (_NGRAM_MATCHES[0] if "ngram-match" in rig.open_axes else None)
    some = [{"ngram": True, "ngram_length": length, "ngram_match": match} for length in lengths]
    others = {} if rig.mixes_drafts else _NO_DRAFT
    return [_NO_NGRAM, *(each | others for each in some)] if rig.has_ngram else []


def _drafts(rig: Rig, point: Point) -> list[Changes]:
    others = {} if rig.mixes_drafts else _NO_NGRAM
    return [_NO_DRAFT, *({"draft": length} | others for length in _DRAFT_LENGTHS)] if rig.draft_type else []


def _levers(rig: Rig, point: Point) -> list[Changes]:
    """Each of the engine's own settings, switched on or off."""
    return [{"levers": ",".join(sorted({*point.lever_names} ^ {lever.name})) or None} for lever in rig.levers]


AXES = (
    Axis("cache", "cache", (Setting.EXPERT_CACHE,), _caches, doubt=0.05),
    Axis("cpu-share", "cpu_share", (Setting.EXPERT_CACHE_CPU_SHARE,), _cpu_shares, doubt=0.06),
    Axis(
        "load-mode",
        "load_mode",
        (Setting.LOAD_MODE, Setting.NO_MMAP, Setting.LOCK_MEMORY),
        lambda rig, _: _each("load_mode", [None, *rig.load_modes[:1]], rig.offloads),
    ),
    # The other way to lock the experts should run as fast and load more slowly, so it is only tried on its own.
    Axis(
        "load-mode",
        "load_mode",
        (Setting.LOAD_MODE,),
        lambda rig, point: _each("load_mode", rig.load_modes[1:], point.load_mode),
        is_safe=False,
        combines=False,
    ),
    Axis("ubatch", "ubatch", (Setting.UBATCH,), _ubatches),
    Axis("threads", "threads", (Setting.THREADS,), _threads, doubt=0.05),
    Axis(
        "batch-threads",
        "batch_threads",
        (Setting.BATCH_THREADS,),
        # Beside a card, a long prompt runs on the card.
        lambda rig, _: _each("batch_threads", [None, rig.cpus], not rig.has_card and rig.cpus > rig.cores),
        doubt=0.08,
    ),
    Axis("ngram", "ngram", (), _ngrams, doubt=0.05),
    Axis("ngram-length", "ngram_length", (Setting.NGRAM_LONGEST_DRAFT, Setting.NGRAM_SHORTEST_DRAFT), lambda *_: []),
    Axis(
        "ngram-match",
        "ngram_match",
        (Setting.NGRAM_MATCH,),
        lambda _, point: _each("ngram_match", _NGRAM_MATCHES, point.ngram),
    ),
    Axis("draft", "draft", (), _drafts, doubt=0.1, is_safe=False),
    Axis(
        "p-min",
        "p_min",
        (Setting.DRAFT_THRESHOLD,),
        lambda _, point: _each("p_min", [None, _DRAFT_THRESHOLD], point.draft),
    ),
    Axis(
        "draft-kv",
        "draft_kv",
        (Setting.DRAFT_K_TYPE, Setting.DRAFT_V_TYPE),
        # The draft's cache is f16 whatever the model's is.
        lambda rig, point: _each("draft_kv", [None, _DRAFT_KV], point.draft and rig.offloads),
    ),
    Axis(
        "offload",
        "offload",
        (OFFLOAD_VARIABLE,),
        lambda rig, _: _each("offload", _OFFLOAD_BATCHES, rig.offloads),
        is_safe=False,
    ),
    Axis("engine", "levers", (), _levers, doubt=0.08, is_safe=False),
)
