"""New measurements beside those from before: of the build in use, or of the setup that they replace."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from glmlaunch.launch.ladder import Row, ladder, row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.probe.slowdown import PHASES, Change, changes


@dataclass(frozen=True)
class Pair:
    """One launch, before and after. `changes` has each phase that both timed with the same requests."""

    old: Row
    new: Row
    changes: tuple[Change, ...] = ()

    @property
    def losses(self) -> list[Change]:
        return [one for one in self.changes if one.is_loss]

    def to_json(self) -> dict[str, Any]:
        ratios = {change.phase: asdict(change.ratio) for change in self.changes}
        figures = {f"{phase}_ratio": ratios.get(phase) for phase in PHASES}
        return {**self.new.to_json(), "old": self.old.to_json(), **figures, "slower": bool(self.losses)}


def paired(old: Row, new: Row) -> Pair:
    return Pair(old, new, tuple(changes([old.speed], [new.speed])))


def side_by_side(new: Launcher, probed: Sequence[Row], *, whole_ladder: bool) -> list[Pair]:
    """`new` has the other binary. With `whole_ladder`, rungs that it has measured before are shown too."""
    old = Launcher(new.home, new.profile, flags=new.flags)
    rows = {each.target: each for each in ladder(new) if each.admitted} if whole_ladder else {}
    rows |= {each.target: each for each in probed}
    pairs = []
    for target, after in rows.items():
        before = row(old, target)
        # A stale row's figures are not those of the build in use.
        is_current = before.status != "stale"
        pairs.append(paired(before, after) if is_current else Pair(Row(target, "stale", reason=before.reason), after))
    return pairs


def before_and_after(outdated: Sequence[Row], probed: Sequence[Row]) -> list[Pair]:
    """`outdated` are the stale rows from before the probes. Any other rung has nothing beside it."""
    earlier = {each.target: each for each in outdated}
    return [paired(earlier.get(each.target, Row(each.target, "unmeasured")), each) for each in probed]
