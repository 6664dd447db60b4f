"""What the search chooses between, what it knows of the machine, and what it has seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from glmlaunch.gate.speed import Contender, Goal


@dataclass(frozen=True)
class Point:
    """One way to launch a context and KV type. A field that is None stays as the profile has it.

    `fitted` is the placement of `--fit on`, where any other point has the planner's. `cache` is the share of the
    GPU's room for experts that goes to the expert cache, and `draft` the MTP draft length.
    """

    fitted: bool | None = None
    cache: float | None = None
    cpu_share: float | None = None
    locked: bool | None = None
    ubatch: int | None = None
    threads: int | None = None
    batch_threads: int | None = None
    draft: int | None = None
    p_min: float | None = None
    draft_kv: str | None = None
    offload: int | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Point":
        return cls(**{each.name: stored.get(each.name) for each in fields(cls)})

    @property
    def choices(self) -> frozenset[tuple[str, Any]]:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return frozenset((name, value) for name, value in values if value is not None)


@dataclass(frozen=True)
class Rig:
    """The machine, the model and the profile, as far as they decide what is worth a load.

    `host_share` is the share of the experts that the GPUs have no room for, and `active_share` the share that one
    token uses. `cores` and `cpus` are the physical and logical ones that this process may use. `draft_kv_share` is the
    draft's KV cache over the GPU's room for experts. `open_axes` names the axes that may be searched.
    """

    goal: Goal = Goal.CHAT
    open_axes: frozenset[str] = frozenset()
    has_card: bool = False
    host_share: float = 1
    active_share: float = 1
    can_lock: bool = False
    is_locked: bool = False
    has_cache: bool = False
    ubatch: int = 512
    largest_ubatch: int = 512
    asked_ubatches: Sequence[int] = ()
    threads: int = 1
    cores: int = 1
    cpus: int = 1
    has_mtp: bool = False
    draft_kv_share: float = 0


@dataclass(frozen=True)
class Trial:
    """A point that was looked at. Without a `contender` it `failed` in its load, or else does not fit."""

    point: Point
    contender: Contender | None = None
    failed: bool = False


@dataclass(frozen=True)
class Move:
    """Changes to the best point so far, and the factors by which they should speed up prefill and decode.

    One that is `wanted` is loaded even if it should gain too little for the goal.
    """

    changes: Mapping[str, object] = field(default_factory=dict)
    prefill: float = 1
    decode: float = 1
    wanted: bool = False
