"""Which load should pay next for one context and KV type. Pure, so it follows from the records alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glmlaunch.gate.speed import CLOSE, LOAD_NOISE, fastest, gain
from glmlaunch.tune.axes import AXES, Axis
from glmlaunch.tune.costs import Costs
from glmlaunch.tune.point import Move, Point, Rig, Trial

MOST_LOADS = 10
# The last loads are kept for confirming a close winner.
_MOST_NEW_LOADS = 8


@dataclass(frozen=True)
class Proposal:
    """A load, and the factor that it should gain. With `again` it is a second load of that trial."""

    point: Point
    gain: float = 1
    again: Trial | None = None


def best_trial(rig: Rig, trials: Sequence[Trial]) -> Trial | None:
    contenders = [trial.contender for trial in trials if trial.contender]
    winner = fastest(contenders, rig.goal) if contenders else None
    return next((trial for trial in trials if winner and trial.contender is winner), None)


def proposals(rig: Rig, trials: Sequence[Trial], loads: int, elsewhere: Sequence[Trial] = ()) -> list[Proposal]:
    """After the baseline, the likeliest large gain first. `loads` have been spent.

    `elsewhere` are the trials of a context that was tuned before: its winner is tried first, and its losers never.
    """
    if loads >= MOST_LOADS:
        return []
    best = best_trial(rig, trials)
    if best is None and trials:
        # The baseline failed, and the planner's own placement is the one thing left to build on.
        return [] if any(trial.point == Point() for trial in trials) else [Proposal(Point(), CLOSE)]
    found = list(_moves(Costs(rig, trials, best or Trial(Point())), elsewhere))
    found = [each for each in found if loads < _MOST_NEW_LOADS or each.point.ubatch in rig.asked_ubatches]
    ranked = {each.point: each for each in sorted(found, key=lambda each: each.gain)}
    return sorted(ranked.values(), key=lambda each: -each.gain) or _confirmations(rig, trials, best)


def _moves(costs: Costs, elsewhere: Sequence[Trial]) -> Iterator[Proposal]:
    rig, known = costs.rig, list(costs.trials)
    if (proven := best_trial(rig, elsewhere)) and not proven.point.fitted:
        here = next((trial for trial in known if trial.point == proven.point), None)
        if here is None and proven.point != Point():
            yield Proposal(proven.point, CLOSE**2)
        elif here and here.contender:
            # A draft's worth depends on the VRAM that it takes, which is another share at each context.
            known += [trial for trial in elsewhere if trial.contender and not trial.point.draft]
    for axis in AXES:
        if axis.name not in rig.open_axes and not (axis.name == "ubatch" and rig.asked_ubatches):
            continue
        for move in axis.moves(costs):
            point, hope = _moved(costs.point, move), costs.gain(move)
            if (hope > LOAD_NOISE or move.wanted) and not _is_spent(axis, point, known):
                yield Proposal(point, max(hope, LOAD_NOISE))


def _moved(point: Point, move: Move) -> Point:
    changes: dict[str, Any] = {"fitted": None, **move.changes}
    return replace(point, **changes)


def _is_spent(axis: Axis, point: Point, trials: Sequence[Trial]) -> bool:
    """Whether this value was already tested with the same related settings, or would repeat a load that failed."""
    names = (axis.field, *axis.depends_on)
    proven = {choice for trial in trials if trial.contender for choice in trial.point.choices}
    for trial in trials:
        suspects = trial.point.choices - proven
        if trial.failed and suspects and suspects <= point.choices:
            return True
        alike = all(getattr(trial.point, name) == getattr(point, name) for name in names)
        if trial.point == point or (trial.contender and alike):
            return True
    return False


def _confirmations(rig: Rig, trials: Sequence[Trial], best: Trial | None) -> list[Proposal]:
    """A close winner is loaded again, and then the runner-up, whose one load may have been a slow one."""
    if best is None or best.contender is None or best.contender.is_baseline:
        return []
    leads = [(gain(best.contender, trial.contender, rig.goal), trial) for trial in trials if trial.contender]
    # Where a rival only adds to the winner, the winner is the simpler of the two, and a tie is already its own.
    close = [
        (lead.value, trial)
        for lead, trial in leads
        if lead and lead.value < CLOSE and not trial.point.choices >= best.point.choices
    ]
    pair = [best, min(close, key=lambda each: each[0])[1]] if close else []
    return [Proposal(each.point, again=each) for each in pair if each.contender and len(each.contender.loads) < 2]
