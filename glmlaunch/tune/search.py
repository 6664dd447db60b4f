"""Which load pays next. It follows from the records alone, so an interrupted tune resumes by starting again."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from glmlaunch.core.measurement import ALLOCATION_CAUSES, Summary, Task, Tuning
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.target import Target, targets_for
from glmlaunch.engine import overlays
from glmlaunch.engine.projection import TIMEOUT_S
from glmlaunch.errors import BadInput, RunFailed
from glmlaunch.gate.speed import Contender, Goal
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB, Planner, is_capped
from glmlaunch.probe.schedule import SHORTEST_WINDOW_FOR_STEPS
from glmlaunch.progress import SILENT, Progress
from glmlaunch.tune import settings, strategy
from glmlaunch.tune.point import Point, Rig, Trial
from glmlaunch.tune.rig import survey
from glmlaunch.tune.strategy import Proposal

# A measured launch that is this close to leaving the headroom counts as leaving it.
_HEADROOM_SLACK_MIB = 64
# A desktop's share of the card moves from day to day. An earlier tune is resumed unless the room moved by more.
_SAME_ROOM = 0.03
# Gains from this size on are taken at every context before any context gets its small ones.
_LARGE_GAIN = 1.15
_FITTED = Point(fitted=True).choices


@dataclass(frozen=True)
class Wishes:
    """With `spill`, a context is tuned even if whole layers must stay on the CPU, which only `--fit on` does."""

    goal: Goal = Goal.CHAT
    contexts: Sequence[int] = ()
    kv_types: Sequence[Kv] = ()
    ubatches: Sequence[int] = ()
    headroom_mib: int = DEFAULT_HEADROOM_MIB
    vram_mib: Sequence[int] = ()
    vary: Collection[str] = ()
    timeout_s: float = TIMEOUT_S
    spill: bool = False


@dataclass(frozen=True)
class Cell:
    """A context and a KV type. The rest of the launch is what the search is to find."""

    ctx: int
    kv: Kv

    def holds(self, rung: Rung) -> bool:
        return (rung.ctx, (rung.cache_type_k, rung.cache_type_v)) == (self.ctx, self.kv)


@dataclass(frozen=True)
class Step:
    """A load that should pay. `forecast` is a rough one until `Search.placed` has asked about the very launch.

    Without a `proposal` it is the baseline.
    """

    cell: Cell
    proposal: Proposal | None
    forecast: Prediction

    @property
    def is_large(self) -> bool:
        return self.proposal is None or self.proposal.gain >= _LARGE_GAIN

    def __str__(self) -> str:
        target = self.forecast.target
        if self.proposal is None:
            return f"{target.rung} (the baseline)"
        notes = [overlays.short(target.overlay)]
        if self.proposal.point.cache and not self.forecast.split["cache"]:
            notes.insert(0, "cache")
        if self.proposal.again:
            notes.append("again")
        return f"{target.rung} ({said})" if (said := ", ".join(filter(None, notes))) else str(target.rung)


class Search:
    def __init__(self, launcher: Launcher, wishes: Wishes, progress: Progress = SILENT) -> None:
        self.launcher, self.wishes = launcher, wishes
        self.vary = settings.varied(wishes.vary, launcher.build.table)
        self.planner = Planner(
            launcher,
            headroom_mib=wishes.headroom_mib,
            vram_mib=wishes.vram_mib,
            progress=progress,
            timeout_s=wishes.timeout_s,
        )
        self.frontier = Frontier(self.planner, wishes.contexts, wishes.kv_types)
        self._rigs: dict[Cell, Rig] = {}
        self._fits: dict[Cell, Target | None] = {}
        # What this run has settled without a record of its own: points that don't fit, or that were probed by hand.
        self._settled: dict[Cell, dict[Point, Target | None]] = {}
        self._unconfirmable: set[tuple[Cell, Point]] = set()

    @cached_property
    def cells(self) -> list[Cell]:
        """Those that fit, most useful first: the two ends of the preferred KV type, the longest of all, the rest."""
        every = [Cell(ctx, kv) for kv in self.frontier.kv_types for ctx in self.frontier.contexts[::-1]]
        fitting = [cell for cell in every if self._can_run(cell) or self.contenders(cell)]
        preferred = [cell for cell in fitting if cell.kv == fitting[0].kv]
        ends = [preferred[0], preferred[-1], max(fitting, key=lambda cell: cell.ctx)] if fitting else []
        return list(dict.fromkeys([*ends, *fitting]))

    def _can_run(self, cell: Cell) -> bool:
        plain = self.frontier.best(cell.ctx, cell.kv, PLAIN)
        return (plain.fits or self.wishes.spill) and not is_capped(self.launcher.prepare(plain.target))

    def had_alternatives(self, cell: Cell) -> bool:
        """Whether `tune` has loaded anything here beside the baseline."""
        return any(trial.was_loaded for trial in self._trials(cell)[0] if trial.point.choices - _FITTED)

    def rig(self, cell: Cell) -> Rig:
        if cell not in self._rigs:
            wishes = self.wishes
            self._rigs[cell] = survey(self.frontier, cell.ctx, cell.kv, wishes.goal, self.vary, wishes.ubatches)
        return self._rigs[cell]

    def tuning(self, step: Step) -> Tuning:
        again = step.proposal.again if step.proposal else None
        is_baseline = step.proposal is None or bool(again and again.contender and again.contender.is_baseline)
        by_fit = is_baseline and self._fitted(step.cell) is not None
        point = (
            step.proposal.point
            if step.proposal
            else Point(fitted=(by_fit and bool(step.forecast.target.overlay)) or None)
        )
        return Tuning(
            goal=self.wishes.goal.value,
            baseline=is_baseline,
            by_fit=by_fit or None,
            room_mib=self._room_mib,
            point=dict(sorted(point.choices)),
        )

    def slot_name(self, step: Step) -> str:
        """Loads whose steps have the same name can read each other's saved slots."""
        point = step.proposal.point if step.proposal else Point()
        return "-".join(map(str, (step.cell.ctx, *step.cell.kv, bool(point.draft), point.draft_kv, *point.lever_names)))

    def pending(self) -> list[Step]:
        """The loads that would pay as things stand, best first. Each load changes those after it."""
        steps, earlier = list[Step](), list[Trial]()
        for cell in self.cells:
            trials, loads, has_baseline = self._trials(cell)
            rig = self.rig(cell)
            found: list[Proposal | None] = list(strategy.proposals(rig, trials, loads + (not has_baseline), earlier))
            if not has_baseline:
                # The opener reads a long prompt much faster, and the baseline can then restore it.
                opens = rig.has_card and found[:1] == [strategy.opener(rig, earlier)]
                found.insert(opens, None)
            found = [each for each in found if not (each and (cell, each.point) in self._unconfirmable)]
            steps += [Step(cell, each, self._rough(cell, each.point if each else Point())) for each in found]
            earlier = earlier or [trial for trial in trials if trial.contender]
        return sorted(steps, key=lambda step: not step.is_large)

    def placed(self, step: Step) -> Step | None:
        """`step` with its very launch. None, and not proposed again, if that doesn't fit or needs no load."""
        proposal, cell = step.proposal, step.cell
        if proposal and proposal.again and proposal.again.contender:
            return replace(step, forecast=self._refilled(cell, proposal.point, proposal.again.contender.target))
        try:
            forecast = self.place(cell, proposal.point) if proposal else self._baseline(cell)
        except (RunFailed, BadInput) as error:
            self.planner.progress.warn(f"Leaving out {step}: {error.message}")
            forecast = None
        record = self._record(forecast.target) if forecast else None
        known = self._contender(forecast.target) if forecast else None
        is_outdated = known and not self._has_its_figures(known)
        if forecast and (record is None or is_outdated or (proposal is None and known and not known.is_baseline)):
            return replace(step, forecast=forecast)
        self.settle(step, known.target if known else None)
        return None

    def _refilled(self, cell: Cell, point: Point, target: Target) -> Prediction:
        """The first load is placed by a cautious guess. If it wins, its second load takes the room that it left."""
        forecast = self.planner.predict(target)
        with contextlib.suppress(RunFailed, BadInput):
            if (fuller := self.place(cell, point)) and self._record(fuller.target) is None:
                gained_mib = sum(forecast.spare_mib) - sum(fuller.spare_mib)
                return fuller if gained_mib > self._room_mib * _SAME_ROOM else forecast
        return forecast

    def learned_from(self, record: Summary, target: Target) -> bool:
        """An interrupted or outweighed run decides nothing, and must not be repeated for ever."""
        deciding = self._record(target)
        return deciding is not None and deciding.id == record.id

    def settle(self, step: Step, measured: Target | None = None) -> None:
        """Keep `step` from being proposed again in this run. `measured` is its launch, if that has passed before."""
        if step.proposal and step.proposal.again:
            self._unconfirmable.add((step.cell, step.proposal.point))
        else:
            point = step.proposal.point if step.proposal else Point(fitted=True)
            self._settled.setdefault(step.cell, {})[point] = measured

    def contenders(self, cell: Cell) -> list[Contender]:
        """What `tune` may recommend: the admitted launches that leave the headroom, and the output as it is."""
        found = filter(None, map(self._contender, self._targets(cell)))
        return [one for one in found if any(map(self._is_ours, one.loads)) or self._leaves_headroom(one.record)]

    def _contender(self, target: Target) -> Contender | None:
        standing = assess_exactly(self.launcher, target)
        return standing.contender if standing.may_be_picked and not standing.record.reported else None

    def _targets(self, cell: Cell) -> Iterator[Target]:
        for rung in filter(cell.holds, self.launcher.records.rungs()):
            for overlay in self.launcher.records.history(rung).overlays:
                yield targets_for(self.launcher.profile, rung)[0].with_overlay(overlay)

    def _record(self, target: Target) -> Summary | None:
        record = self.launcher.decide(target).record
        return None if record is None or record.reported else record

    def _trials(self, cell: Cell) -> tuple[list[Trial], int, bool]:
        """What `tune` has tried in this room, how many loads that took, and whether the baseline is among them."""
        settled, loads = self._settled.get(cell, {}).items(), 0
        trials = [Trial(point, self._as_searched(target) if target else None) for point, target in settled]
        has_baseline = any(trial.point.fitted for trial in trials)
        for target in self._targets(cell):
            if not any(record.tuning for record in self.launcher.history(target).of(target.overlay).records):
                continue
            decision = self.launcher.decide(target)
            runs = {record.id: record for record in (*decision.passes, decision.record) if record}
            ours = [record.tuning for record in runs.values() if record.tuning and self._is_ours(record)]
            window, passes = self.launcher.prepare(target).command.window, decision.passes
            if passes and not self._has_its_figures(Contender(target, passes[-1], window, passes)):
                continue
            loads += sum(tuning.goal == self.wishes.goal for tuning in ours)
            is_baseline = any(tuning.baseline for tuning in ours)
            has_baseline |= is_baseline
            # After a failed allocation the planner knows better, so the point gets another placement.
            points = [Point.of(tuning.point) for tuning in ours if tuning.point is not None]
            if (points or is_baseline) and decision.record and (is_baseline or not _ran_out(decision.record)):
                contender = self._as_searched(target)
                point = points[0] if points else Point(fitted=bool(target.overlay) or None)
                trials.append(Trial(point, contender, failed=contender is None))
        return trials, loads, has_baseline

    def _as_searched(self, target: Target) -> Contender | None:
        """By the search's own loads where they suffice, so that the winner's full probe does not reopen the search."""
        one = self._contender(target)
        if not (one and (own := tuple(filter(self._is_ours, one.passes)))):
            return one
        searched = replace(one, record=own[-1], passes=own)
        return searched if self._has_its_figures(searched) else one

    def _has_its_figures(self, one: Contender) -> bool:
        """A launch that only a quick probe or a tune for chat has timed must be loaded again to be ranked."""
        has_no_steps = one.window < SHORTEST_WINDOW_FOR_STEPS or one.record.task is not Task.TEXT
        return has_no_steps or bool(one.steps(self.wishes.goal))

    def _is_ours(self, record: Summary) -> bool:
        then = record.tuning.room_mib if record.tuning else None
        return then is not None and abs(then - self._room_mib) <= abs(self._room_mib) * _SAME_ROOM

    def _leaves_headroom(self, record: Summary) -> bool:
        room = self._sample.room
        peaks = zip(record.memory.devices, room.devices.values(), strict=False)
        return all((peak.vram_mib or 0) + room.headroom_mib - _HEADROOM_SLACK_MIB <= size for peak, size in peaks)

    @cached_property
    def _sample(self) -> Prediction:
        return self.frontier.best(self.frontier.contexts[0], self.frontier.kv_types[0], PLAIN)

    @property
    def _room_mib(self) -> int:
        room = self._sample.room
        return sum(size - room.headroom_mib for size in room.devices.values())

    def _anchor(self, cell: Cell, point: Point) -> Target:
        rig = self.rig(cell)
        flags = settings.flags_of(point, rig, self.launcher.prepare(self._sample.target).command)
        return self.frontier.placer.anchor(Rung(cell.ctx, "all", *cell.kv, settings.spec_of(point, rig)), flags)

    def _rough(self, cell: Cell, point: Point) -> Prediction:
        """Without a projection of its own, which takes seconds."""
        anchor = self._anchor(cell, point)
        forecast = self.frontier.best(cell.ctx, cell.kv, self.frontier.specs[-1] if point.draft else PLAIN)
        rung = anchor.rung if point.cache == 1 else replace(anchor.rung, n_cpu_moe=forecast.rung.n_cpu_moe)
        return replace(forecast, target=replace(anchor, rung=rung))

    def place(self, cell: Cell, point: Point) -> Prediction | None:
        """The launch of a point, with the GPUs filled. None if it does not fit."""
        return self.frontier.placer.confirmed(self.planner.predict(self._anchor(cell, point)), point.cache or 0)

    def _baseline(self, cell: Cell) -> Prediction | None:
        """Where `--fit on` has nothing to place, or gives up, it is the profile's flags with the planner's rung."""
        return self.planner.predict(target) if (target := self._fitted(cell)) else self.place(cell, Point())

    def _fitted(self, cell: Cell) -> Target | None:
        if cell not in self._fits:
            self._fits[cell] = self.frontier.placer.as_fit_would(Rung(cell.ctx, 0, *cell.kv, PLAIN))
        return self._fits[cell]


def _ran_out(record: Summary) -> bool:
    return bool(record.failure and record.failure.cause in ALLOCATION_CAUSES and not record.failure.on_host)
