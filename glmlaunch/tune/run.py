"""Spend a time budget on the search's loads."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from glmlaunch.core.measurement import Summary
from glmlaunch.host.lock import measuring_lock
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
_PREFILL_OVER_DECODE_ON_GPU, _PREFILL_OVER_DECODE_ON_CPU = 15, 3
_START_S = 2


@dataclass
class Tuning:
    """The loads of one tune. `left` are the loads that the budget did not reach."""

    loads: list[Summary] = field(default_factory=list)
    left: list[Step] = field(default_factory=list)


def expected_s(step: Step, options: Options) -> float:
    """From an earlier probe's times, or before any from the model's size."""
    target = step.forecast.target
    prepared = step.launcher.prepare(target)
    schedule = options.schedule(prepared)
    pace = Pace.like(
        nearest_timing(step.launcher, target.rung), SILENT, schedule.prefill_tokens, schedule.decode_tokens
    )
    if pace.work_left_s is None:
        model = step.launcher.model
        pace.decode_tps = _RAM_BYTES_PER_S / max(_active_bytes(model), 1)
        faster = _PREFILL_OVER_DECODE_ON_GPU if prepared.setup.gpus else _PREFILL_OVER_DECODE_ON_CPU
        pace.prefill_tps = pace.decode_tps * faster
        pace.load_s = sum(file.size for file in model.files) / _DISK_BYTES_PER_S
    return _START_S + (pace.load_s or 0) + (pace.work_left_s or 0)


def _active_bytes(model: Weights) -> float:
    share = model.number("expert_used_count") / max(model.number("expert_count"), 1)
    return sum(size * (share if EXPERT_TENSOR.match(name) else 1) for name, size in model.tensors.items())


def tune(search: Search, options: Options, budget_s: float, progress: Progress = SILENT) -> Tuning:
    """A load is started only if it is expected to end within the budget; the first always is."""
    result, started, tried = Tuning(), time.monotonic(), set[str]()

    def fresh() -> Iterator[Step]:
        # An interrupted or outweighed run decides nothing, and must not be repeated for ever.
        return (step for step in search.pending() if str(step) not in tried)

    with measuring_lock(search.launcher.home.environ):
        while wish := next(fresh(), None):
            left_s = budget_s - (time.monotonic() - started)
            if result.loads and expected_s(wish, options) > left_s:
                result.left = list(fresh())
                break
            step = search.confirmed(wish)
            repeated = step is not None and str(step) in tried
            tried.add(str(wish))
            if step is None or repeated:
                continue
            tried.add(str(step))
            label = f"load {len(result.loads) + 1}, {step}"
            record = probe(step.launcher, step.forecast.target, options, Prefixed(progress, label))
            result.loads.append(record)
            outcome = record.failure.message if record.failure else f"{record.speed.decode_tps or 0:.2f} tok/s"
            progress.note(f"{label}: {outcome}; {duration(time.monotonic() - started)} of {duration(budget_s)} used")
    return result
