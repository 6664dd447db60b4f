"""Spend a time budget on the search's loads."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from glmlaunch.core.measurement import Summary
from glmlaunch.core.target import Target
from glmlaunch.gate.speed import Contender, Goal, common_depth
from glmlaunch.host.cpus import usable_cpus
from glmlaunch.launch.launcher import Launcher
from glmlaunch.models.weights import EXPERT_TENSOR, Weights
from glmlaunch.probe.batch import Prefixed
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.run import Options, probe
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import duration
from glmlaunch.tune.search import Search, Step

# For guessing times before the first load: a SATA disk, and desktop RAM feeding the experts.
_DISK_BYTES_PER_S = 8e8
_RAM_BYTES_PER_S = 3e10
# A few cores can't work through all that the RAM delivers.
_CORE_BYTES_PER_S = 3e9
_PREFILL_OVER_DECODE_ON_GPU, _PREFILL_OVER_DECODE_ON_CPU = 15, 3
_START_S = 2
# The runs at depth decide. Those before them warm a cache, and show what a draft gains.
TOKENS, ROUNDS = 96, 1


@dataclass
class Outcome:
    """The loads of one tune. `left` are the loads that the budget did not reach."""

    loads: list[Summary] = field(default_factory=list)
    left: list[Step] = field(default_factory=list)


def expected_s(launcher: Launcher, target: Target, options: Options) -> float:
    """From an earlier probe's times, or before any from the model's size."""
    prepared = launcher.prepare(target)
    schedule = options.schedule(prepared)
    pace = Pace.like(nearest_timing(launcher, target.rung), SILENT, schedule.prefill_tokens, schedule.decode_tokens)
    if pace.work_left_s is None:
        model = launcher.model
        cores, _ = usable_cpus()
        pace.decode_tps = min(_RAM_BYTES_PER_S, cores * _CORE_BYTES_PER_S) / max(_active_bytes(model), 1)
        faster = _PREFILL_OVER_DECODE_ON_GPU if prepared.setup.gpus else _PREFILL_OVER_DECODE_ON_CPU
        pace.prefill_tps = pace.decode_tps * faster
        pace.load_s = sum(file.size for file in model.files) / _DISK_BYTES_PER_S
    return _START_S + (pace.load_s or 0) + (pace.work_left_s or 0)


def _active_bytes(model: Weights) -> float:
    share = model.number("expert_used_count") / max(model.number("expert_count"), 1)
    return sum(size * (share if EXPERT_TENSOR.match(name) else 1) for name, size in model.tensors.items())


def step_s(search: Search, step: Step, options: Options) -> float:
    return expected_s(search.launcher, step.forecast.target, replace(options, tuning=search.tuning(step)))


def tune(
    search: Search,
    options: Options,
    budget_s: float,
    progress: Progress = SILENT,
    reserve_s: Callable[[], float] = lambda: 0,
) -> Outcome:
    """A load is started only if it is expected to end within the budget, less `reserve_s`; the first always is.

    The caller holds `measuring_lock`.
    """
    result, started = Outcome(), time.monotonic()
    while pending := search.pending():
        left_s = budget_s - (time.monotonic() - started)
        if result.loads and step_s(search, pending[0], options) > left_s - reserve_s():
            result.left = pending
            break
        if (step := search.placed(pending[0])) is None:
            continue
        label, target = f"load {len(result.loads) + 1}, {step}", step.forecast.target
        record = probe(search.launcher, target, replace(options, tuning=search.tuning(step)), Prefixed(progress, label))
        result.loads.append(record)
        if not search.learned_from(record, target):
            search.settle(step)
        said = record.failure.message if record.failure else _figures(Contender(target, record), search.wishes.goal)
        progress.note(f"{label}: {said}; {duration(time.monotonic() - started)} of {duration(budget_s)} used")
    return result


def _figures(one: Contender, goal: Goal) -> str:
    decode = one.decode_tps(common_depth([one]))
    if goal is Goal.AGENT or not decode:
        return f"prefill {one.prefill_tps():,.0f} tok/s" + (f", decode {decode:.2f}" if decode else "")
    return f"{decode:.2f} tok/s"
