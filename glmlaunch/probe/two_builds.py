"""Another build's measurements beside those of the one in use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.stats import Ratio, speed_ratio
from glmlaunch.launch.ladder import Row, ladder, row
from glmlaunch.launch.launcher import Launcher


@dataclass(frozen=True)
class Pair:
    """One rung on two builds."""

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
