"""What the planner would choose: the placement for `CTX/auto/KV`, and a context and KV type for a first tune."""

import re
from collections.abc import Sequence

from glmlaunch.core.rung import PLAIN
from glmlaunch.errors import ErrorKind, Refused
from glmlaunch.launch.targets import measurable
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.placer import Placer
from glmlaunch.planner.predict import Planner
from glmlaunch.text import mib

USUAL_CTX = 32768
_AUTO = re.compile(r"(?<=/)\s*auto\s*(?=/)", re.IGNORECASE)
_UNQUANTIZED_BITS = 16


def is_auto(typed: str) -> bool:
    return bool(_AUTO.search(typed))


def auto_placed(planner: Planner, typed: str) -> list[Prediction]:
    """Each launch that `CTX/auto/KV` means, with the most experts on the GPUs. One that can't fit has the fewest."""
    found = []
    for target in measurable(planner.launcher, _AUTO.sub("all", typed), planner.progress):
        placer = Placer(planner, target.rung.with_spec(PLAIN))
        anchor = planner.predict(planner.launcher.variant(placer.anchor(target.rung)))
        found.append(placer.confirmed(anchor) or anchor)
    return found


def require_one_fitting(planner: Planner, typed: str, forecasts: Sequence[Prediction]) -> None:
    if any(forecast.fits for forecast in forecasts):
        return
    least, launcher = min(forecasts, key=lambda forecast: forecast.vram_mib), planner.launcher
    hint = f"See what should fit: {launcher.home.command_line('plan', launcher.profile.name)}"
    if all(spare >= 0 for spare in least.spare_mib):
        why = f"does not fit in this machine's {mib(least.room.ram_mib)} of RAM"
    else:
        why = "does not fit in VRAM, even with every expert on the CPU"
    if least.fits_mapped:
        hint = f"To page the experts in from disk, {launcher.build.engine.paging_advice}.\n{hint}"
    raise Refused(f"{typed} {why}, with {mib(least.room.headroom_mib)} kept free.", hint, kind=ErrorKind.TOO_LARGE)


def by_precision(frontier: Frontier) -> list[Kv]:
    return sorted(frontier.kv_types, key=lambda kv: -frontier.anchor(frontier.contexts[0], kv, PLAIN).rung.kv_bits)


def kv_with_room(frontier: Frontier, ctx: int) -> Kv | None:
    """The most precise type that leaves the experts as much VRAM as it takes, or all that they need.

    Below 8 bits a cache begins to cost answers, so room for experts is no reason to go that far.
    """
    fitting = [kv for kv in by_precision(frontier) if frontier.best(ctx, kv, PLAIN).fits]
    for kv in fitting:
        anchor, best = frontier.anchor(ctx, kv, PLAIN), frontier.best(ctx, kv, PLAIN)
        has_all = frontier.placer.host_expert_mib(anchor, best) < 1
        if has_all or sum(anchor.spare_mib) >= anchor.split["kv"] or best.rung.kv_bits < _UNQUANTIZED_BITS:
            return kv
    return next(iter(fitting), None)


def first_choice(frontier: Frontier) -> Prediction | None:
    """The usual context, or the nearest that fits. A longer one costs speed, and a long probe."""
    for ctx in sorted(frontier.contexts, key=lambda ctx: (ctx > USUAL_CTX, abs(ctx - USUAL_CTX))):
        if kv := kv_with_room(frontier, ctx):
            return frontier.best(ctx, kv, PLAIN)
    return None
