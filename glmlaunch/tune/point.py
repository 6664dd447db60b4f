"""What the search chooses between, what it knows of the machine, and what it has seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from glmlaunch.core.command import DEFAULT_UBATCH
from glmlaunch.core.flags import Lever
from glmlaunch.gate.speed import Contender, Goal


@dataclass(frozen=True)
class Point:
    """One way to launch a context and KV type. A field that is None stays as the profile has it.

    `fitted` is the placement of `--fit on`, where any other point has the planner's. `cache` is the share of the
    GPU's room for experts that goes to the expert cache, and `draft` the length of a head's or a model's drafts.
    `levers` names the engine's own settings, with commas between them.
    """

    fitted: bool | None = None
    cache: float | None = None
    cpu_share: float | None = None
    load_mode: str | None = None
    ubatch: int | None = None
    threads: int | None = None
    batch_threads: int | None = None
    draft: int | None = None
    p_min: float | None = None
    draft_kv: str | None = None
    ngram: bool | None = None
    ngram_length: int | None = None
    ngram_match: int | None = None
    offload: int | None = None
    levers: str | None = None

    @property
    def lever_names(self) -> list[str]:
        return self.levers.split(",") if self.levers else []

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Point":
        return cls(**{each.name: stored.get(each.name) for each in fields(cls)})

    def needs_as_much_as(self, other: "Point") -> bool:
        """Whether it would not fit where `other` did not."""
        alike = all(getattr(self, name) == getattr(other, name) for name in ("fitted", "cache", "draft_kv", "levers"))
        sizes = [
            (one.ubatch or DEFAULT_UBATCH, one.draft or 0, bool(one.load_mode), bool(one.ngram))
            for one in (self, other)
        ]
        return alike and all(mine >= theirs for mine, theirs in zip(*sizes, strict=True))

    @cached_property
    def choices(self) -> frozenset[tuple[str, Any]]:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return frozenset((name, value) for name, value in values if value is not None)


@dataclass(frozen=True)
class Rig:
    """The machine, the model and the profile, as far as they decide what is worth a load.

    `host_share` is the share of the experts that the GPUs have no room for, and `active_share` the share that one
    token uses. `cores` and `cpus` are the physical and logical ones that this process may use. `draft_share` is the
    share of the experts that a draft takes the room of, and `ubatch_share` that each token of a micro-batch does.
    `open_axes` names the axes that may be searched. `load_modes` are
    those that lock the experts, the preferred one first, and there are none if the RAM is too short for that.
    """

    goal: Goal = Goal.CHAT
    open_axes: frozenset[str] = frozenset()
    has_gpu: bool = False
    has_card: bool = False
    host_share: float = 1
    active_share: float = 1
    load_modes: Sequence[str] = ()
    is_locked: bool = False
    has_cache: bool = False
    ubatch: int = 512
    largest_ubatch: int = 512
    asked_ubatches: Sequence[int] = ()
    threads: int = 1
    cores: int = 1
    cpus: int = 1
    draft_type: str | None = None
    has_ngram: bool = False
    # Whether n-gram drafts can run together with a head's or a model's.
    mixes_drafts: bool = True
    levers: Sequence[Lever] = ()
    expert_gb: float = 1
    draft_share: float = 0
    ubatch_share: float = 0

    @property
    def offloads(self) -> bool:
        """Whether experts stay on the CPU beside a card."""
        return self.has_card and self.host_share > 0


@dataclass(frozen=True)
class Trial:
    """A point that was looked at. Without a `contender` it `failed` in its load, or else does not fit."""

    point: Point
    contender: Contender | None = None
    failed: bool = False

    @property
    def was_loaded(self) -> bool:
        return self.contender is not None or self.failed
