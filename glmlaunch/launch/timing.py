"""How long a start may take, and the start limit that follows from that."""

import math
from dataclasses import dataclass

from glmlaunch.launch.launcher import Launcher
from glmlaunch.text import duration

RESTART_DELAY_S = 10
STOP_S = 60
START_BURST = 5
# A hard disk, or a network share on a gigabit link.
_COLD_BYTES_PER_S = 100e6
_LOAD_MARGIN = 3
_FIXED_S = 120
_ASSUMED_LOAD_S = 180
_ASSUMED_BYTES = 150e9


@dataclass(frozen=True)
class Timing:
    """A profile's time limits.

    `load_s` is the slowest measured load, None if there is none; `size` the bytes that a load reads.
    """

    load_s: float | None = None
    size: float = _ASSUMED_BYTES

    @classmethod
    def of(cls, launcher: Launcher) -> "Timing":
        """Over every rung that has passed, since `use` changes the rung and not the unit."""
        records = launcher.records
        passes = [record for rung in records.rungs() for record in records.history(rung).passes(trust_reported=True)]
        loads = [record.load_s for record in passes if record.load_s is not None]
        sizes = [sum(file.size for file in record.setup.weights) for record in passes]
        return cls(max(loads, default=None), max(sizes, default=0) or _ASSUMED_BYTES)

    @property
    def ready_s(self) -> int:
        """From the gate to the first token. A probe usually finds the model in the page cache, and a boot never."""
        load_s = _ASSUMED_LOAD_S if self.load_s is None else self.load_s
        return 10 * math.ceil((_FIXED_S + _LOAD_MARGIN * load_s + self.size / _COLD_BYTES_PER_S) / 10)

    @property
    def basis(self) -> str:
        """What `ready_s` allows for, in words."""
        load = "an assumed load of 3m" if self.load_s is None else f"the measured load of {duration(self.load_s)}"
        return f"{load} and {self.size / 1e9:.1f} GB from a cold disk"

    @property
    def failed_cycle_s(self) -> int:
        """The longest that one failing load takes, up to the next start."""
        return self.ready_s + STOP_S + RESTART_DELAY_S

    @property
    def limit_interval_s(self) -> int:
        """systemd refuses a start only if it falls within this of the first of START_BURST earlier ones."""
        return START_BURST * (self.failed_cycle_s + RESTART_DELAY_S)

    @property
    def patience_s(self) -> int:
        """`serve --wait`. Starts that only wait are too far apart to reach the limit, however many there are."""
        return self.limit_interval_s // START_BURST + RESTART_DELAY_S

    @property
    def start_timeout_s(self) -> int:
        return self.patience_s + self.ready_s + STOP_S
