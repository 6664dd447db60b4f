"""The context and KV type that `up` tunes."""

from dataclasses import dataclass, replace

from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.errors import ErrorKind, Refused
from glmlaunch.gate.speed import Goal
from glmlaunch.launch.launcher import Launcher
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import USUAL_CTX, by_precision, kv_with_room
from glmlaunch.progress import Progress
from glmlaunch.tune.costs import fitted
from glmlaunch.tune.point import Point
from glmlaunch.tune.rig import survey
from glmlaunch.tune.search import Search, Wishes
from glmlaunch.tune.strategy import opener

_SHORTEST_CTX = 4096
# An agent's first prompt and a few files fill a smaller window than the first of these.
_AGENT_WINDOWS = (65_536, 98_304, 131_072)
# A longer window may make a session this much slower than one of the usual size does.
_LITTLE_COST = 0.1
# A KV cache of fewer bits begins to cost answers, which is too much to pay for a window beyond the first.
_LEAST_KV_BITS = 8


@dataclass(frozen=True)
class Request:
    """What the operator asked of `up`. None leaves it to an earlier run, or else to the default."""

    ctx: int | None
    kv: Kv | None
    goal: Goal | None
    budget_s: float


def first_search(launcher: Launcher, request: Request, progress: Progress) -> Search:
    planner, wishes = Planner(launcher, progress=progress), Wishes(request.goal or Goal.CHAT)
    trained, kv_types = launcher.model.training_ctx or USUAL_CTX, [request.kv] if request.kv else []
    window = request.ctx or min(USUAL_CTX, trained)
    if request.ctx is None and wishes.goal is Goal.AGENT and trained > window:
        window = _agent_window(planner, sorted({min(size, trained) for size in _AGENT_WINDOWS}), kv_types)
    contexts = [wanted := launcher.bare_command.context_for(window)]
    while request.ctx is None and contexts[-1] // 2 >= _SHORTEST_CTX:
        contexts.append(contexts[-1] // 2)
    for ctx in contexts:
        frontier = Frontier(planner, [ctx], kv_types)
        if kv := (None if request.kv else _tuned_kv(launcher, ctx)) or kv_with_room(frontier, ctx):
            break
    else:
        ctx, kv = wanted, by_precision(frontier)[0]
        room = frontier.anchor(contexts[-1], kv, PLAIN).room
        wishes = replace(wishes, spill=bool(room.devices) and not room.in_ram)
    search = Search(launcher, replace(wishes, contexts=[ctx], kv_types=[kv]), progress)
    if not search.cells:
        raise Refused(
            f"A context of {window:,} exceeds the model's {trained:,} tokens."
            if window > trained
            else f"With a context of {window:,} the model exceeds this machine's memory.",
            f"Try a smaller --ctx or quant. See: {launcher.home.command_line('plan', launcher.profile.name)}",
            kind=ErrorKind.TOO_LARGE,
        )
    if ctx < wanted:
        progress.note(f"There is no room for a context of {window:,}, so it is {window * ctx // wanted:,}.")
    if wishes.goal is Goal.AGENT and window * ctx // wanted < _AGENT_WINDOWS[0]:
        progress.warn(
            f"Coding agents struggle with a context under {_AGENT_WINDOWS[0]:,} tokens: they soon have to summarise "
            "the conversation, and then it is read again."
        )
    return search


def _agent_window(planner: Planner, windows: list[int], kv_types: list[Kv]) -> int:
    """The longest that costs little speed, by the cost model. The first is taken at any cost, if it fits."""
    launcher, seconds = planner.launcher, dict[int, float]()
    contexts = {window: launcher.bare_command.context_for(window) for window in (USUAL_CTX, *windows)}
    frontier = Frontier(planner, list(contexts.values()), kv_types)
    for window, ctx in contexts.items():
        kv = kv_with_room(frontier, ctx)
        if kv and (kv_types or window <= windows[0] or Rung(ctx, 0, *kv).kv_bits >= _LEAST_KV_BITS):
            rig = survey(frontier, ctx, kv, Goal.AGENT, (), ())
            first = opener(rig)
            seconds[window] = fitted(rig, ()).seconds(first.point if first else Point()).mean()
    if not {USUAL_CTX, windows[0]} <= seconds.keys():
        return USUAL_CTX
    costs = {window: max(seconds[window] / seconds[USUAL_CTX] - 1, 0) for window in windows if window in seconds}
    # A run that is resumed keeps its context, though the planner has learned since.
    tuned = [window for window in costs if _tuned_kv(launcher, contexts[window])]
    window = max(tuned or [each for each, cost in costs.items() if cost <= _LITTLE_COST] or windows[:1])
    planner.progress.note(
        f"The context is {window:,} tokens. By estimate, a session takes {costs[window]:.0%} longer with it than with "
        f"{USUAL_CTX:,}. --ctx chooses another."
    )
    return window


def _tuned_kv(launcher: Launcher, ctx: int) -> Kv | None:
    """A run that is resumed keeps its KV type, though the planner has learned since."""
    for rung in launcher.records.rungs():
        if rung.ctx == ctx and any(record.tuning for record in launcher.records.history(rung).passes(False)):
            return rung.cache_type_k, rung.cache_type_v
    return None
