"""Choose among the admitted rungs by speed, context and memory left over."""

from collections.abc import Collection
from dataclasses import dataclass

from glmlaunch.core.target import Target
from glmlaunch.errors import ErrorKind, Refused
from glmlaunch.gate.speed import Goal, fastest, why_fastest
from glmlaunch.host.memory import ram_room
from glmlaunch.launch.ladder import Row, ladder, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.resources import vram_available
from glmlaunch.launch.standing import Standing, assess_exactly
from glmlaunch.text import mib


@dataclass(frozen=True)
class Wish:
    """The fastest rung within the limits, or with `longest` the one with the most context."""

    longest: bool = False
    min_ctx: int | None = None
    headroom_mib: int | None = None
    goal: Goal = Goal.CHAT

    @property
    def limits(self) -> str:
        parts = [
            f"a context of at least {self.min_ctx:,}" if self.min_ctx else "",
            f"{mib(self.headroom_mib)} left free" if self.headroom_mib is not None else "",
        ]
        return f" with {' and '.join(filter(None, parts))}" if any(parts) else ""


def choose(launcher: Launcher, wish: Wish, leaving: Collection[int] = ()) -> Target:
    """`leaving` are the PIDs of servers whose memory counts as free."""
    admitted = [assess_exactly(launcher, row.target) for row in admitted_rows(launcher)]
    faults = {each.target: _fault(each, wish, leaving) for each in admitted}
    fitting = [row for row in admitted if not faults[row.target]]
    if not fitting:
        lines = [f"  {target.typed}: {fault}" for target, fault in faults.items()]
        raise Refused(
            "\n".join([f"{launcher.profile.name} has no admitted rung{wish.limits}:", *lines]),
            f"Lower the limits, or look for other rungs: {launcher.home.command_line('plan', launcher.profile.name)}",
            kind=ErrorKind.NO_RUNG,
        )
    if len(fitting) == 1:
        return fitting[0].target.because(f"the only admitted rung{wish.limits}")
    among = f"of {len(fitting)} admitted rungs{wish.limits}"
    contenders = [each.contender for each in fitting]
    if wish.longest:
        longest, second = sorted((each.window for each in contenders), reverse=True)[:2]
        contenders = [each for each in contenders if each.window == longest]
        if longest > second:
            return contenders[0].target.because(f"the longest {among}: {longest:,} tokens against {second:,}")
        among = f"at the longest context {among}"
    winner = fastest(contenders, wish.goal, selected_launch(launcher))
    return winner.target.because(f"the fastest {among}: {why_fastest(winner, contenders, wish.goal)}")


def admitted_rows(launcher: Launcher) -> list[Row]:
    rows = ladder(launcher)
    if admitted := [row for row in rows if row.admitted]:
        return admitted
    name, line = launcher.profile.name, launcher.home.command_line
    is_stale = any(row.status == "stale" for row in rows)
    unmeasured = [row.target.typed for row in rows if row.status in ("unmeasured", "reported")]
    words = ("probe", name, "--stale") if is_stale else ("probe", name, unmeasured[0]) if unmeasured else ("tune", name)
    raise Refused(
        "\n".join([f"{name} has no admitted rung.", *(f"  {row.target.typed}: {row.reason}" for row in rows)]),
        f"To measure one, run: {line(*words)}",
        kind=ErrorKind.NO_RUNG,
    )


def _fault(standing: Standing, wish: Wish, leaving: Collection[int]) -> str | None:
    if standing.why_not_picked:
        return standing.why_not_picked
    if wish.min_ctx and (window := standing.prepared.command.window) < wish.min_ctx:
        return f"one request gets a context of {window:,}"
    if wish.headroom_mib is None:
        return None
    left = _headroom(standing, leaving)
    if left is None:
        return "its memory was not measured"
    return f"it leaves {mib(left)}" if left < wish.headroom_mib else None


def _headroom(standing: Standing, leaving: Collection[int]) -> int | None:
    """What would be left on the fullest GPU; without a GPU, of RAM."""
    gpus, memory, need = standing.prepared.setup.gpus, standing.record.memory, standing.decision.need_mib
    if not gpus:
        room = ram_room(leaving, standing.launcher.profile.wrapper)
        return None if memory.ram_mib is None else room.resident_mib - memory.ram_mib
    if not any(need):
        return None
    # Where the driver can't say what the running server holds, what was free at the probe stands in.
    devices = zip(vram_available(standing.launcher.build, gpus, leaving), memory.devices, gpus, need, strict=False)
    return min((then.free_mib or gpu.total_mib if now is None else now) - peak for now, then, gpu, peak in devices)
