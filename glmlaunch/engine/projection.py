"""A build's own forecast of its memory, which it gives without reading a weight."""

from dataclasses import astuple, dataclass

TIMEOUT_S = 300


@dataclass(frozen=True)
class Parts:
    """MiB in one place. `mtp` is the draft's own context, and its model if it has one. `cache` is the experts'."""

    weights: float = 0
    kv: float = 0
    compute: float = 0
    mtp: float = 0
    cache: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.kv + self.compute + self.mtp + self.cache

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Parts":
        return Parts(*(part * factor for part in astuple(self)))

    def __sub__(self, other: "Parts") -> "Parts":
        return self + other * -1


@dataclass(frozen=True)
class Projection:
    """The build's forecast of each device and of the host.

    `fast_kv` has the K-V pairs with a fast attention kernel; None where all have one, or nothing says.
    `derived` marks device figures that were worked out from a projection on the CPU.
    `threads` is how many the server would decode with.
    `moves_last` says that the build's `--n-cpu-moe` takes the last blocks with experts, and not the first blocks.
    `move_order` has the blocks in the order in which that flag takes them, and is empty where that is first to last.
    """

    devices: tuple[Parts, ...]
    host: Parts
    has_draft: bool = False
    fast_kv: tuple[str, ...] | None = None
    derived: bool = False
    threads: int | None = None
    moves_last: bool = False
    move_order: tuple[int, ...] = ()
