"""Spend a time budget on the search's loads."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from glmlaunch.core.measurement import Summary
from glmlaunch.core.speed import Sample
from glmlaunch.core.stats import median
from glmlaunch.core.target import Target
from glmlaunch.core.work import AGENT_SESSION
from glmlaunch.engine.expert_memory import is_locked
from glmlaunch.gate.speed import Contender, Goal, Scale
from glmlaunch.host.cache import cache_folder
from glmlaunch.host.cpus import usable_cpus
from glmlaunch.launch.launcher import Launcher
from glmlaunch.models.weights import EXPERT_TENSOR, Weights
from glmlaunch.planner.conversations import forecast_memory
from glmlaunch.probe.batch import Prefixed
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.run import Options, probe
from glmlaunch.probe.steps import append_sizes
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import duration
from glmlaunch.tune.costs import LOCKED_UPLOAD_GB_PER_S, MAPPED_UPLOAD_GB_PER_S
from glmlaunch.tune.search import Search, Step

# For guessing times before the first load: a SATA disk, and desktop RAM feeding the experts.
_DISK_BYTES_PER_S = 8e8
_RAM_BYTES_PER_S = 3e10
# A few cores can't work through all that the RAM delivers.
_CORE_BYTES_PER_S = 3e9
_PREFILL_OVER_DECODE_ON_CPU = 3
# For what a load does beside its timed requests: the planner's questions, the output check and the server's end.
_START_S, _UNTIMED_SHARE = 2, 0.3
# The steps at depth decide. The runs before them warm a cache, and show what a draft gains.
TOKENS, ROUNDS = 48, 1
_DISK_TO_LEAVE_MIB = 1024


@dataclass
class Outcome:
    """The loads of one tune. `left` are the loads that the budget did not reach."""

    loads: list[Summary] = field(default_factory=list)
    left: list[Step] = field(default_factory=list)


def expected_s(launcher: Launcher, target: Target, options: Options, *, restores: bool = False) -> float:
    """From an earlier probe, or else from the model's size. A load that `restores` reads no long prompt."""
    prepared = launcher.prepare(target)
    schedule = options.schedule(prepared)
    appended = sum(append_sizes(schedule.step_depth, schedule.ubatch))
    read = schedule.batch + appended if restores else schedule.prefill_tokens
    pace = Pace.like(nearest_timing(launcher, target.rung), SILENT, read, schedule.decode_tokens)
    if pace.work_left_s is None:
        size, on_gpu = sum(file.size for file in launcher.model.files), bool(prepared.setup.gpus)
        cores, _ = usable_cpus()
        pace.decode_tps = min(_RAM_BYTES_PER_S, cores * _CORE_BYTES_PER_S) / max(_cpu_bytes(launcher.model, on_gpu), 1)
        # Beside a GPU, each micro-batch waits for an upload of the experts.
        upload = 1e9 * (LOCKED_UPLOAD_GB_PER_S if is_locked(prepared.command) else MAPPED_UPLOAD_GB_PER_S)
        pace.prefill_tps = schedule.ubatch * upload / size if on_gpu else pace.decode_tps * _PREFILL_OVER_DECODE_ON_CPU
        pace.load_s = size / _DISK_BYTES_PER_S
    return _START_S + (pace.load_s or 0) + (pace.work_left_s or 0) * (1 + _UNTIMED_SHARE)


def _cpu_bytes(model: Weights, on_gpu: bool) -> float:
    """What the CPU reads for one token."""
    share = model.number("expert_used_count") / max(model.number("expert_count"), 1)
    return sum(size * (share if EXPERT_TENSOR.match(name) else not on_gpu) for name, size in model.tensors.items())


def steps_s(search: Search, steps: Sequence[Step], options: Options) -> list[float]:
    """A guess at each load's time."""
    seconds, saved = [], set[str]()
    for step in steps:
        own, name = replace(options, tuning=search.tuning(step)), search.slot_name(step)
        seconds.append(expected_s(search.launcher, step.forecast.target, own, restores=name in saved))
        saved.add(name)
    return seconds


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
    result, started, goal = Outcome(), time.monotonic(), search.wishes.goal
    clock = _Clock(search, options)
    with _slot_folder(search.launcher) as folder:
        while pending := search.pending():
            left_s = budget_s - (time.monotonic() - started) - reserve_s()
            if result.loads and clock.expected_s(pending[0]) > left_s:
                result.left = pending
                break
            if not result.loads and sum(steps_s(search, pending[:2], options)) > left_s:
                # With time for one load alone, it is the one that is likeliest to run.
                pending = sorted(pending[:2], key=lambda step: step.proposal is not None)
            began = time.monotonic()
            if (step := search.placed(pending[0])) is None:
                continue
            label, target = f"load {len(result.loads) + 1}, {step}", step.forecast.target
            saved_slot = folder / search.slot_name(step)
            # A conversation takes time, so it is held until one load has passed it, and again with the winner.
            converse = not any(each.passed for each in result.loads) or bool(step.proposal and step.proposal.again)
            shared = saved_slot if saved_slot.exists() or _has_room_for_a_slot(folder, step) else None
            own = replace(options, tuning=search.tuning(step), saved_slot=shared, converse=converse)
            # The baseline uses the fewest new features of the server, so the others' output is judged by its own.
            awaits_baseline = any(each.proposal is None and each.cell == step.cell for each in pending[1:])
            own = replace(own, gives_reference=step.proposal is None or not awaits_baseline)
            record = probe(search.launcher, target, own, Prefixed(progress, label))
            result.loads.append(record)
            samples = search.launcher.records.read(target.rung, record.id).samples if record.passed else ()
            clock.note(samples, time.monotonic() - began, saved_slot)
            options = replace(
                options, dictation_ms=next((s.dictation_ms for s in samples if s.dictation_ms), options.dictation_ms)
            )
            if not search.learned_from(record, target):
                search.settle(step)
            said = record.failure.message if record.failure else _figures(search.launcher, target, record, goal)
            used_s = time.monotonic() - started
            to_go = min(clock.to_go_s(search.pending()), max(budget_s - used_s, 0))
            progress.note(f"{label}: {said}; {duration(used_s)} used, about {duration(to_go)} left")
    return result


class _Clock:
    """How long the next loads will take: by a guess at first, and then by those of this run."""

    def __init__(self, search: Search, options: Options) -> None:
        self.search, self.options = search, options
        self.loads_s: list[float] = []

    def note(self, samples: Sequence[Sample], seconds: float, saved_slot: Path) -> None:
        """Later loads restore the long prompt, so the time for reading it is left out."""
        if samples:
            fill_s = sum(sample.prompt_ms for sample in samples if sample.workload == "fill") / 1000
            self.loads_s.append(seconds - (fill_s if saved_slot.exists() else 0))

    def expected_s(self, step: Step) -> float:
        return median(self.loads_s) or steps_s(self.search, [step], self.options)[0]

    def to_go_s(self, pending: Sequence[Step]) -> float:
        """The pending loads, and one to confirm the winner where that is still to come."""
        is_to_come = any(not (step.proposal and step.proposal.again) for step in pending)
        confirmation_s = (median(self.loads_s) or 0) if is_to_come else 0
        return sum(map(self.expected_s, pending)) + confirmation_s


@contextlib.contextmanager
def _slot_folder(launcher: Launcher) -> Iterator[Path]:
    """On a disk, since a slot can take many GB. Its name is fixed, so that the next run clears what a kill left."""
    folder = cache_folder(launcher.home.environ) / "tune-slots"
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _has_room_for_a_slot(folder: Path, step: Step) -> bool:
    """A slot that filled the disk would leave no room for the load's own record."""
    slot_mib = (forecast_memory(step.forecast).state_mib or 0) * min(AGENT_SESSION.depth / step.cell.ctx, 1)
    return folder.is_dir() and shutil.disk_usage(folder).free / 2**20 > slot_mib + _DISK_TO_LEAVE_MIB


def _figures(launcher: Launcher, target: Target, record: Summary, goal: Goal) -> str:
    one = Contender(target, record, launcher.prepare(target).command.window)
    return (
        f"prefill {record.speed.prefill_tps or 0:,.0f} tok/s"
        if record.only_reads
        else Scale.of([one], goal).describe(one)
    )
