"""What to hope of a launch that was never loaded: the cost model's prediction, corrected by the loads so far."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from glmlaunch.gate.speed import LOAD_NOISE, Scale
from glmlaunch.tune.axes import AXES
from glmlaunch.tune.costs import Figures, fitted
from glmlaunch.tune.point import Point, Rig, Trial

_DOUBTS = {axis.field: axis.doubt for axis in AXES}
# How far one value of a setting may surprise, as a share of how far setting it at all may.
_VALUE_DOUBT = 0.5
# A setting that gains less than this is better left out.
_COST_OF_A_SETTING = 0.003


class Outlook:
    """Launches set against the one at `start`. Speeds are logarithms, so a lead of 0.1 is about 10%.

    Where the cost model missed a load, it likely misses other launches with the same settings. That is a Gaussian
    process over its errors, which also tells how unsure each prediction still is.
    """

    def __init__(self, rig: Rig, trials: Sequence[Trial], start: Point) -> None:
        self._costs, self._start = fitted(rig, trials), start
        passed = [(trial.point, trial.contender) for trial in trials if trial.contender]
        scale = Scale.of([one for _, one in passed], rig.goal)
        scored = [(point, score, len(one.loads)) for point, one in passed if (score := scale.score(one))]
        self._seen = [_traits(point) for point, _, _ in scored]
        noise = np.diag([math.log(LOAD_NOISE) ** 2 / loads for _, _, loads in scored])
        alike = np.array([[_alike(one, other) for other in self._seen] for one in self._seen]).reshape(noise.shape)
        self._inverse = np.linalg.inv(alike + noise)
        errors = [math.log(score) - self._modelled(point) for point, score, _ in scored]
        self._weights = self._inverse @ np.array(errors).reshape(len(scored), len(self._costs.rates.pass_s))
        self._start_speed = self._modelled(start)
        self.lead = functools.cache(self._lead)

    def _modelled(self, point: Point) -> Figures:
        return -np.log(self._costs.seconds(point)) - _COST_OF_A_SETTING * len(point.choices)

    def _lead(self, point: Point) -> NormalDist:
        mine, theirs = _traits(point), _traits(self._start)
        alike = np.array([_alike(mine, each) - _alike(theirs, each) for each in self._seen])
        leads = self._modelled(point) - self._start_speed + alike @ self._weights
        unshared = _alike(mine, mine) + _alike(theirs, theirs) - 2 * _alike(mine, theirs)
        return NormalDist(leads.mean(), math.sqrt(max(unshared - alike @ self._inverse @ alike + leads.var(), 1e-9)))

    def hope(self, point: Point) -> float:
        """What a load of it should gain on average, since a launch that loses is simply not used."""
        lead = self.lead(point)
        return lead.mean * (1 - lead.cdf(0)) + lead.variance * lead.pdf(0)


def _traits(point: Point) -> dict[object, float]:
    """What a launch can share with another, each with the variance of its effect."""
    traits: dict[object, float] = {"any launch": 100}
    for field, value in point.choices:
        kinds = point.lever_names if field == "levers" else [field]
        traits |= dict.fromkeys(kinds, _DOUBTS.get(field, 0) ** 2)
        traits[field, value] = (_DOUBTS.get(field, 0) * _VALUE_DOUBT) ** 2
    return traits


def _alike(one: dict[object, float], other: dict[object, float]) -> float:
    return sum(variance for trait, variance in one.items() if trait in other)
