"""Which load pays next. It follows from the records alone, so an interrupted tune resumes by starting again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Summary
from glmlaunch.core.rung import DEFAULT_DRAFT_LENGTH, MTP, PLAIN, Rung, Spec
from glmlaunch.core.target import Target
from glmlaunch.engine.llamacpp.flags import BY_NAME
from glmlaunch.gate.speed import Contender, Goal
from glmlaunch.home import Home
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.planner.arithmetic import DEFAULT_UBATCH, Prediction
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB, Planner, is_capped
from glmlaunch.probe.workload import DEFAULT_BATCH
from glmlaunch.progress import SILENT, Progress
from glmlaunch.tune.drafts import lengths_worth_a_load

# A measured rung that is this close to leaving the headroom is not worth measuring one step lower.
_HEADROOM_SLACK_MIB = 64


@dataclass(frozen=True)
class Wishes:
    goal: Goal = Goal.CHAT
    contexts: Sequence[int] = ()
    kv_types: Sequence[Kv] = ()
    ubatches: Sequence[int] = ()
    headroom_mib: int = DEFAULT_HEADROOM_MIB
    vram_mib: Sequence[int] = ()


@dataclass(frozen=True)
class Tuned(Contender):
    """An admitted rung. `ubatch` is set where it was measured with a size that the profile does not have."""

    ubatch: int | None = None

    @property
    def label(self) -> str:
        return f"{self.rung}{f' -ub {self.ubatch}' if self.ubatch else ''}"


@dataclass(frozen=True)
class Cell:
    """One place on the frontier; `--n-cpu-moe` and speculation are what is to be found for it."""

    ctx: int
    kv: Kv
    ubatch: int | None


@dataclass(frozen=True)
class Step:
    cell: Cell
    launcher: Launcher
    forecast: Prediction

    def __str__(self) -> str:
        return f"{self.forecast.rung}{f' -ub {self.cell.ubatch}' if self.cell.ubatch else ''}"


class Search:
    def __init__(self, home: Home, profile: str, wishes: Wishes, progress: Progress = SILENT) -> None:
        self.wishes = wishes
        self.launcher = Launcher(home, profile)
        command = self.launcher.prepare(Target(Rung(4096, 0, "f16", "f16", PLAIN))).command
        own, batch = command.number(Setting.UBATCH, DEFAULT_UBATCH), command.number(Setting.BATCH, DEFAULT_BATCH)
        self.frontiers: dict[int | None, Frontier] = {}
        for ubatch in dict.fromkeys(None if size == own else size for size in wishes.ubatches or [own]):
            launcher = Launcher(home, self.launcher.profile, flags=ubatch_flags(ubatch, batch))
            # One view of the records, so that each launcher sees what the others measure.
            launcher.records = self.launcher.records
            planner = Planner(launcher, headroom_mib=wishes.headroom_mib, vram_mib=wishes.vram_mib, progress=progress)
            self.frontiers[ubatch] = Frontier(planner, wishes.contexts, wishes.kv_types)

    @cached_property
    def cells(self) -> list[Cell]:
        """Most useful first: the two ends of the preferred KV type, the longest of all, then the rest."""
        first = next(iter(self.frontiers.values()))
        places = [(ctx, kv) for kv in first.kv_types for ctx in first.contexts[::-1]]
        cells = [Cell(ctx, kv, ubatch) for ctx, kv in places for ubatch in self.frontiers]
        fitting = [(cell.ctx, cell.kv) for cell in cells if self._best(cell, PLAIN).fits]
        preferred = [place for place in fitting if place[1] == fitting[0][1]]
        ends = [preferred[0], preferred[-1], max(fitting, key=lambda place: place[0])] if fitting else []
        order = list(dict.fromkeys([*ends, *places]))
        return sorted(cells, key=lambda cell: order.index((cell.ctx, cell.kv)))

    def pending(self) -> Iterator[Step]:
        """The loads that would pay as things stand, best first. Each load can change those after it."""
        for cell in self.cells:
            for spec in self._specs(cell):
                if step := self._step(cell, spec):
                    yield step

    def reachable(self, steps: Sequence[Step]) -> list[Cell]:
        """The cells that have an admitted rung, or one of `steps`."""
        return [cell for cell in self.cells if any(step.cell == cell for step in steps) or self.tuned(cell)]

    def confirmed(self, step: Step) -> Step | None:
        """`step` checked against the build's projection for its very rung, and eased until that fits."""
        frontier, rung = self.frontiers[step.cell.ubatch], step.forecast.rung
        for n_cpu_moe in range(rung.cpu_layers, max(frontier.layers(rung.speculation), rung.cpu_layers) + 1):
            target = frontier.target(replace(rung, n_cpu_moe=n_cpu_moe))
            record = self._record(step.cell, target)
            if record and not _ran_out(record):
                return None
            if not record and (forecast := frontier.planner.predict(target)).fits:
                return replace(step, forecast=forecast)
            if not step.forecast.room.devices:
                break
        return None

    def tuned(self, cell: Cell) -> list[Tuned]:
        """The admitted rungs of a cell."""
        frontier, found = self.frontiers[cell.ubatch], []
        for rung in self.launcher.records.rungs():
            if (rung.ctx, (rung.cache_type_k, rung.cache_type_v)) != (cell.ctx, cell.kv):
                continue
            target = frontier.target(rung)
            record = self._record(cell, target) if assess(frontier.launcher, target).admitted else None
            command = frontier.launcher.prepare(target).command if record else None
            # A pasted name gives the rung another cell's --ubatch-size.
            if record and command and not (cell.ubatch is None and self._is_other_ubatch(command)):
                found.append(Tuned(target, record, command.window, ubatch=cell.ubatch))
        return found

    def _is_other_ubatch(self, command: Command) -> bool:
        return command.number(Setting.UBATCH, DEFAULT_UBATCH) in self.frontiers

    def _best(self, cell: Cell, spec: Spec) -> Prediction:
        return self.frontiers[cell.ubatch].best(cell.ctx, cell.kv, spec)

    def _record(self, cell: Cell, target: Target) -> Summary | None:
        record = self.frontiers[cell.ubatch].launcher.decide(target).record
        return None if record is None or record.reported else record

    def _step(self, cell: Cell, spec: Spec) -> Step | None:
        # Draft lengths differ little in memory, and `confirmed` asks about the very one.
        forecast = self._best(cell, MTP if spec.has_mtp else PLAIN)
        frontier = self.frontiers[cell.ubatch]
        wanted = frontier.target(forecast.rung.with_spec(spec))
        room = forecast.room
        for one in self.tuned(cell):
            peaks = zip(one.record.memory.devices, room.devices.values(), strict=False)
            roomy = all((peak.vram_mib or 0) + room.headroom_mib - _HEADROOM_SLACK_MIB <= size for peak, size in peaks)
            if one.rung.spec == spec and roomy and (not room.devices or one.rung.cpu_layers <= wanted.rung.cpu_layers):
                return None
        record = self._record(cell, wanted)
        if not forecast.fits or (record and not _ran_out(record)) or is_capped(frontier.launcher.prepare(wanted)):
            return None
        return Step(cell, frontier.launcher, replace(forecast, target=wanted))

    def _specs(self, cell: Cell) -> list[Spec]:
        """Plain decode, then MTP: first at the length that did best so far, then at one that should do better."""
        if MTP not in self.frontiers[cell.ubatch].specs:
            return [PLAIN]
        plain, drafts = self._speeds(cell)
        if not drafts:
            return [PLAIN, _mtp(self._best_length_so_far())]
        length = max(drafts, key=lambda length: drafts[length].speed.decode_tps or 0)
        speed, lengths = drafts[length].speed, [length]
        if plain and speed.decode_tps and speed.acceptance is not None:
            lengths = lengths_worth_a_load(length, speed.acceptance, speed.decode_tps / plain, drafts)
        return [PLAIN, *map(_mtp, lengths)]

    def _speeds(self, cell: Cell) -> tuple[float, dict[int, Summary]]:
        """Plain decode's best tok/s, and the fastest MTP record of each draft length."""
        tuned = sorted(self.tuned(cell), key=lambda one: one.score(Goal.CHAT))
        plain = max((one.score(Goal.CHAT) for one in tuned if one.rung.spec == PLAIN), default=0)
        with_mtp = [one for one in tuned if one.rung.speculation.types == MTP.types]
        return plain, {one.rung.speculation.draft_length: one.record for one in with_mtp}

    def _best_length_so_far(self) -> int:
        for cell in self.cells:
            if drafts := self._speeds(cell)[1]:
                return max(drafts, key=lambda length: drafts[length].speed.decode_tps or 0)
        return DEFAULT_DRAFT_LENGTH


def ubatch_flags(ubatch: int | None, batch: int) -> list[Flag]:
    """The server caps a micro-batch at the batch, so that has to grow with it."""
    sizes = {Setting.UBATCH: ubatch, Setting.BATCH: ubatch if ubatch and ubatch > batch else None}
    return [Flag(BY_NAME.spelling(name), (str(size),)) for name, size in sizes.items() if size]


def _mtp(length: int) -> Spec:
    return replace(MTP, draft_length=length)


def _ran_out(record: Summary) -> bool:
    return bool(record.failure and record.failure.cause in ALLOCATION_CAUSES)
