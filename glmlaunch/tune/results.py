"""What a tune found: the winners, what beats what, and the speed-up over the baseline."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from glmlaunch.core.stats import Ratio
from glmlaunch.core.target import Target
from glmlaunch.engine.expert_memory import is_locked
from glmlaunch.gate.speed import C, Contender, Goal, Scale, fastest, speedup
from glmlaunch.launch.ladder import ladder, row, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly
from glmlaunch.text import duration, mib
from glmlaunch.tune.search import Search


def longest(contenders: Sequence[C], goal: Goal) -> C:
    window = max(one.window for one in contenders)
    return fastest([one for one in contenders if one.window == window], goal)


def beats(one: Contender, other: Contender, goal: Goal) -> bool:
    """In every respect: context, KV precision, speed and VRAM."""
    mine, theirs = ((each.window, each.rung.kv_bits, -(each.record.memory.vram_mib or 0)) for each in (one, other))
    no_worse = all(a >= b for a, b in zip(mine, theirs, strict=True))
    return no_worse and fastest([other, one], goal) is not other


@dataclass(frozen=True)
class Speedup:
    """A launch's gain over the baseline. `lines` say it, and what it costs."""

    baseline: Contender
    ratio: Ratio
    lines: Sequence[str]


def speedup_of(launcher: Launcher, target: Target) -> Speedup | None:
    """Of an admitted launch, for the goal that it was tuned for."""
    one = assess_exactly(launcher, target).contender
    others = [assess_exactly(launcher, row.target).contender for row in ladder(launcher) if row.admitted]
    goals = [Goal(record.tuning.goal) for record in one.passes if record.tuning]
    return _speedup(launcher, one, others, goals[-1] if goals else Goal.CHAT)


def _speedup(launcher: Launcher, one: Contender, others: Sequence[Contender], goal: Goal) -> Speedup | None:
    if (found := speedup(one, others, goal)) is None:
        return None
    baseline, ratio = found
    if baseline.target == one.target:
        had_rivals = any(each.record.tuning and not each.is_baseline for each in others)
        outcome = "Nothing that was tried is faster than" if had_rivals else "No other launch has passed beside"
        return Speedup(*found, [f"{outcome} {baseline.baseline_name}."])
    scale = Scale.of([one, baseline], goal)
    what = goal.work.name.capitalize() if scale.by_steps or goal is Goal.AGENT else "Decode"
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}"
    lines = [f"{what} is {ratio.value:.2f} times as fast as with {baseline.baseline_name} ({interval})."]
    if not ratio.significant:
        lines.append(
            "The same launch can run that much faster in one load than in another, so this gain is not certain."
        )
    locks, locked_before = (is_locked(launcher.prepare(each.target).command) for each in (one, baseline))
    if locks and not locked_before:
        memory = one.record.memory
        lines.append(
            f"It locks the experts, so it holds {mib(memory.ram_held_mib or memory.ram_mib or 0)} of RAM, and a "
            f"start takes {duration(one.record.load_s or 0)} against {duration(baseline.record.load_s or 0)}."
        )
    return Speedup(*found, lines)


class Results:
    """The admitted launches of a search, ranked for its goal. One that was just `chosen` stands as the fastest."""

    def __init__(self, search: Search, chosen: Contender | None = None) -> None:
        self.launcher, self.goal = search.launcher, search.wishes.goal
        self.selected = chosen.target if chosen else selected_launch(self.launcher)
        by_cell = [found for cell in search.cells if (found := search.contenders(cell))]
        self.picks = [fastest(found, self.goal, self.selected) for found in by_cell]
        every = [one for found in by_cell for one in found]
        self.untried = [cell for cell in search.cells if not search.had_alternatives(cell)]
        self.scale = Scale.of([one for one in every if one.steps(self.goal)] or every, self.goal)
        self.all = sorted(every, key=lambda one: (-one.rung.ctx, -one.rung.kv_bits, -self.scale.score(one)))
        self.winners: dict[str, Contender] = {}
        if every:
            self.winners["fastest"] = chosen or fastest(self.all, self.goal, self.selected)
            self.winners["longest"] = longest(self.picks, self.goal)

    def beaten_by(self, one: Contender) -> Contender | None:
        rivals = [other for other in self.all if beats(other, one, self.goal)]
        return max(rivals, key=self.scale.score, default=None)

    def speedup(self, one: Contender) -> Speedup | None:
        return _speedup(self.launcher, one, self.all, self.goal)

    def use_command(self, one: Contender) -> str:
        return self.launcher.home.command_line("use", self.launcher.profile.name, one.target.typed)

    def to_json(self) -> dict[str, Any]:
        winners = {
            what: {"rung": str(one.rung), "target": one.target.typed, "use": self.use_command(one)}
            for what, one in self.winners.items()
        }
        found = self.speedup(self.winners["fastest"]) if self.winners else None
        return {
            "goal": self.goal.value,
            "rungs": [self._row(one) for one in self.all],
            "fastest": None,
            "longest": None,
            "baseline": self._row(found.baseline) if found else None,
            "speedup": asdict(found.ratio) if found else None,
        } | winners

    def _row(self, one: Contender) -> dict[str, Any]:
        rival, found = self.beaten_by(one), self.speedup(one)
        return row(self.launcher, one.target, self.selected).to_json() | {
            "best_variant": one in self.picks,
            "beaten_by": rival.target.typed if rival else None,
            "is_baseline": one.is_baseline,
            "speedup": asdict(found.ratio) if found else None,
        }
