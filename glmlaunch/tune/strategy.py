"""Which load should pay next for one context and KV type. Pure, so it follows from the records alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from glmlaunch.gate.speed import CLOSE, fastest
from glmlaunch.tune.axes import AXES, Axis
from glmlaunch.tune.outlook import Outlook
from glmlaunch.tune.point import Point, Rig, Trial

# The last is kept for the winner, whose first load may have won by luck.
_LOADS = 6
# A draft, or the engine's own settings, add axes that only a load can judge.
_LOADS_WITH_MORE_AXES = 8
# With one more to confirm the winner, a search stays within ten.
_LOADS_WITH_FAILURES = 9
# Another value of a setting that has been tried is worth a load only if it should gain this much on average.
_LEAST_HOPE = 0.006


@dataclass(frozen=True)
class Proposal:
    """A load, and the factor that it may gain. With `again` it is a second load of that trial."""

    point: Point
    gain: float = 1
    again: Trial | None = None


def best_trial(rig: Rig, trials: Sequence[Trial]) -> Trial | None:
    contenders = [trial.contender for trial in trials if trial.contender]
    winner = fastest(contenders, rig.goal) if contenders else None
    return next((trial for trial in trials if winner and trial.contender is winner), None)


def opener(rig: Rig, elsewhere: Sequence[Trial] = ()) -> Proposal | None:
    """The best first guess: the winner of a context that was tuned before, or else what the cost model prefers."""
    if (proven := best_trial(rig, elsewhere)) and not proven.point.fitted:
        point = proven.point
    else:
        axes = [axis for axis in AXES if axis.is_safe and axis.name in rig.open_axes and rig.offloads]
        outlook = Outlook(rig, (), Point())
        point = _climbed(rig, axes, Point(), lambda each: outlook.lead(each).mean, lambda _: True)
    return Proposal(point, CLOSE**2) if point != Point() else None


def proposals(rig: Rig, trials: Sequence[Trial], loads: int, elsewhere: Sequence[Trial] = ()) -> list[Proposal]:
    """All but the baseline, the likeliest large gain first, for as long as loads are left. `loads` have been spent."""
    best, tried = best_trial(rig, trials), {trial.point for trial in trials}
    if best is None and any(trial.failed and trial.point.fitted for trial in trials):
        # Nothing has passed, and the planner's own placement is the one thing left to build on.
        return [] if Point() in tried else [Proposal(Point(), CLOSE)]
    start = replace(best.point, fitted=None) if best else Point()
    sizes = [size for size in rig.asked_ubatches if not any(point.ubatch == size for point in tried)]
    asked = [Proposal(replace(start, ubatch=size)) for size in sizes]
    found, most_loads = [], _most_loads(rig, trials)
    if (room := most_loads - 1 - loads - len(asked)) > 0:
        first = (
            opener(rig, elsewhere) if all(trial.point.fitted or not trial.point.choices for trial in trials) else None
        )
        found = [*([first] if first else []), *_promising(rig, trials, start)]
        found = list({each.point: each for each in found[::-1]}.values())[::-1][:room]
    # The load that was kept for the winner may have gone to a fuller placement of it, which then lost.
    has_repeated = any(trial.contender and len(trial.contender.loads) > 1 for trial in trials)
    may_confirm = loads < (most_loads if has_repeated else most_loads + 1)
    return found + asked or (_confirmation(trials, best) if may_confirm else [])


def _most_loads(rig: Rig, trials: Sequence[Trial]) -> int:
    """Loads that failed, and those that the user asked for, take none away from the search."""
    usual = _LOADS_WITH_MORE_AXES if rig.draft_type or rig.levers else _LOADS
    return min(usual + sum(trial.failed for trial in trials), _LOADS_WITH_FAILURES) + len(rig.asked_ubatches)


def _promising(rig: Rig, trials: Sequence[Trial], start: Point) -> list[Proposal]:
    """The most promising combination of changes, then the most promising change on each axis.

    An axis that no load has varied is always among them, whatever the cost model thinks of it.
    """
    hope, axes = Outlook(rig, trials, start).hope, [axis for axis in AXES if axis.name in rig.open_axes]

    def is_open(point: Point) -> bool:
        return _is_open(point, trials)

    combined = _climbed(rig, [axis for axis in axes if axis.combines], start, hope, is_open)
    points = [point for point in (combined, start) if is_open(point) and hope(point) > _LEAST_HOPE]
    loaded = [trial.point for trial in trials if trial.was_loaded]
    for axis in axes:
        if point := max(filter(is_open, _neighbours(rig, axis, start)), key=hope, default=None):
            was_varied = len({getattr(each, axis.field) for each in (start, *loaded)}) > 1
            if hope(point) > _LEAST_HOPE or not was_varied:
                points.append(point)
    return [Proposal(point, math.exp(hope(point))) for point in sorted(points, key=hope, reverse=True)]


def _neighbours(rig: Rig, axis: Axis, point: Point) -> Iterator[Point]:
    return (replace(point, **changes) for changes in axis.changes(rig, point))


def _climbed(
    rig: Rig, axes: Sequence[Axis], point: Point, hope: Callable[[Point], float], is_open: Callable[[Point], bool]
) -> Point:
    """Take the best single change for as long as there is one that helps."""
    height = hope(point) if is_open(point) else -math.inf
    while True:
        around = [each for axis in axes for each in _neighbours(rig, axis, point) if is_open(each)]
        higher = max(around, key=hope, default=None)
        if higher is None or hope(higher) <= height:
            return point
        point, height = higher, hope(higher)


def _is_open(point: Point, trials: Sequence[Trial]) -> bool:
    """Not if it was tried, or needs as much memory as a launch that did not fit.

    After a failure, a launch may have half of the settings that were new in it, so that the cause is narrowed down.
    """
    proven = {choice for trial in trials if trial.contender for choice in trial.point.choices}
    proven_fields = {field for field, _ in proven}

    def unproven(one: Point) -> set[object]:
        """Until one value of a setting has passed, all its values count as the same suspect."""
        return {choice if choice[0] in proven_fields else choice[0] for choice in one.choices - proven}

    for trial in trials:
        if trial.point == point or (not trial.was_loaded and point.needs_as_much_as(trial.point)):
            return False
        if trial.failed and 2 * len(unproven(trial.point) & unproven(point)) > len(unproven(trial.point)):
            return False
    return True


def _confirmation(trials: Sequence[Trial], best: Trial | None) -> list[Proposal]:
    """The fastest of several loads is also the luckiest, so its figure would overstate the gain."""
    passed = [(trial.point, trial.contender) for trial in trials if trial.contender]
    if len(passed) < 2 or not (best and best.contender) or best.contender.is_baseline:
        return []
    # A fuller placement that beat the first load of the same settings is their second load.
    is_repeat = any(point == best.point and one.record.id < best.contender.record.id for point, one in passed)
    return [] if is_repeat or len(best.contender.loads) > 1 else [Proposal(best.point, again=best)]
