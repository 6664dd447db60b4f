"""Measure while a service exists: make room for the probe, and set another build beside the one in use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.stats import Ratio, speed_ratio
from glmlaunch.errors import NotNow
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.ladder import Row, ladder, row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.probe.batch import Job, Outcome, probe_all
from glmlaunch.progress import Progress
from glmlaunch.service import control
from glmlaunch.service.managed import Service
from glmlaunch.service.timing import Timing


@dataclass(frozen=True)
class Pair:
    old: Row
    new: Row

    @property
    def decode_ratio(self) -> Ratio | None:
        """New over old."""
        return speed_ratio(self.new.speed.by_prompt, self.old.speed.by_prompt) if self.old.admitted else None

    def to_json(self) -> dict[str, Any]:
        ratio = self.decode_ratio
        change = ratio and {"value": ratio.value, "low": ratio.low, "high": ratio.high}
        return {**self.new.to_json(), "old": self.old.to_json(), "decode_ratio": change}


def side_by_side(new: Launcher, probed: Sequence[Row], *, whole_ladder: bool) -> list[Pair]:
    """`new` has the other binary. With `whole_ladder`, rungs that it has measured before are shown too."""
    old = Launcher(new.home, new.profile, flags=new.flags)
    rows = {each.target: each for each in ladder(new) if each.admitted} if whole_ladder else {}
    rows |= {each.target: each for each in probed}
    return [Pair(row(old, target), each) for target, each in rows.items()]


def probe_beside_unit(launcher: Launcher, jobs: Sequence[Job], progress: Progress, *, stop_unit: bool) -> Outcome:
    home, name = launcher.home, launcher.profile.name
    if stop_unit and jobs:
        # Whatever can refuse the probe does so before the service goes down.
        launcher.records.require_writable()
        with (
            measuring_lock(home.environ),
            control.stopped(Service.find(home, name), progress, Timing.of(launcher).ready_s),
        ):
            return probe_all(launcher, jobs, progress)
    try:
        return probe_all(launcher, jobs, progress)
    except NotNow as error:
        if error.kind == "vram" and (service := Service.find(home, name)) and service.state.is_wanted:
            error.hint = f"Add --stop-unit to stop {service.unit} for the probe."
        raise
