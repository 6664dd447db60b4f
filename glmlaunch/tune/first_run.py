"""From a model to a launch that is tuned and fully probed, for an operator who knows nothing of rungs."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.measurement import Tuning
from glmlaunch.core.rung import PLAIN
from glmlaunch.core.target import Target
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, ErrorKind, Refused, RunFailed
from glmlaunch.gate.speed import Contender, Goal
from glmlaunch.home import Home
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.access import require_startable
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.new_profile import binary_on_path, find_binary, init_profile, typed_model
from glmlaunch.launch.resources import require_address
from glmlaunch.launch.standing import Standing, State, assess_exactly, assess_selected
from glmlaunch.models.hub import HubReference
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import USUAL_CTX, by_precision, kv_with_room
from glmlaunch.probe.batch import Prefixed
from glmlaunch.probe.run import Options, probe
from glmlaunch.progress import Progress
from glmlaunch.service.choice.switch import select
from glmlaunch.text import duration
from glmlaunch.tune import run
from glmlaunch.tune.results import Results
from glmlaunch.tune.search import Search, Wishes

_SHORTEST_CTX = 4096
_TUNING = Options(quick=True, tokens=run.TOKENS, rounds=run.ROUNDS)
_MOST_FULL_PROBES = 3


@dataclass(frozen=True)
class Request:
    """What the operator asked of `up`. None leaves it to an earlier run, or else to the default."""

    ctx: int | None
    goal: Goal | None
    budget_s: float


def default_name(model: str) -> str:
    """From a file's name, an address or `ORG/REPO:QUANT`."""
    model = re.sub(r"\?.*|/tree/.*", "", model) if "://" in model else model
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$|-gguf(?=:|$)", "", Path(model).name, flags=re.IGNORECASE)
    return re.sub(r"[^a-z0-9._]+", "-", stem.lower())[:48].strip("-._") or "model"


def profile_for(home: Home, name: str, model: str, binary: str | None, port: int | None, progress: Progress) -> str:
    """Write the profile, or check that the one of this name is for the same model and build. Returns its name."""
    if name.lower() not in map(str.lower, home.profile_names()):
        flags = [] if port is None else [Flag(BY_NAME.spelling(Setting.PORT), (str(port),))]
        path, notes = init_profile(home, name, binary or binary_on_path(home), model, flags, progress)
        for note in (f"Wrote {path}", *notes):
            progress.note(note)
        return path.stem
    profile = home.profile(name)
    # A repository's name without a quant still means the one that this profile took from it.
    is_kept = (hub := HubReference.parse(model, home.environ)) and hub.may_mean(profile.model, home.environ)
    files = {} if is_kept else {"model": (typed_model(home, model, progress).path, profile.model)}
    if binary:
        files["binary"] = find_binary(binary, home), profile.binary
    for what, (asked, has) in files.items():
        if os.path.realpath(asked) != os.path.realpath(has):
            raise BadInput(
                f"The profile {profile.name} has another {what}: {has}.",
                f"Choose a new profile with --name, or change `{what}` in {profile.path}.",
            )
    return profile.name


def select_tested(launcher: Launcher, request: Request, progress: Progress) -> None:
    """Do what is left to do until the selected launch is tuned, admitted and tested at its full window."""
    before = _chosen_before(launcher, request)
    if before and before.admitted and not all(record.quick for record in before.decision.passes):
        return
    # A taken port or a missing key is better known now than after the tune.
    require_startable(launcher)
    require_address(launcher)
    with measuring_lock(launcher.home.environ):
        if before and _probe_again(before, progress):
            return
        winner = _tune_and_probe(launcher, request, progress)
    select(launcher.home, launcher.profile.name, winner, progress=progress)


def _chosen_before(launcher: Launcher, request: Request) -> Standing | None:
    """The launch that an earlier run selected, if it is admitted or only stale, and is what is asked for now."""
    standing = assess_selected(launcher)
    if standing is None or standing.state not in (State.ADMITTED, State.CHANGED):
        return None
    tuning = _tuning_of(standing)
    other_goal = request.goal and tuning and tuning.goal != request.goal
    return None if other_goal or request.ctx not in (None, standing.prepared.command.window) else standing


def _probe_again(standing: Standing, progress: Progress) -> bool:
    """After a rebuild or another change, or after only a quick probe. Returns whether it passed."""
    if not standing.admitted:
        progress.note("The build, model or flags have changed, so the launch is tested again.")
    return _full_probe(standing.launcher, standing.target, Options(tuning=_tuning_of(standing)), progress)


def _tune_and_probe(launcher: Launcher, request: Request, progress: Progress) -> Target:
    """The winner, which has passed a full probe. The caller holds `measuring_lock`."""
    search = _search(launcher, request, progress)
    cell = search.cells[0]
    plain = search.frontier.best(cell.ctx, cell.kv, PLAIN).target

    window = launcher.prepare(plain).command.window

    def full_probe_s() -> float:
        winner = Results(search).winners.get("fastest")
        return run.expected_s(launcher, winner.target if winner else plain, Options())

    tuning_s = sum(run.step_s(search, step, _TUNING) for step in search.pending())
    takes = max(min(tuning_s + full_probe_s(), request.budget_s), full_probe_s())
    progress.note(
        f"Tuning {launcher.profile.name} for {search.wishes.goal}, with a context of {window:,} and the "
        f"KV type {plain.rung.kv}. That should take about {duration(takes)}, of a budget of "
        f"{duration(request.budget_s)}. Ctrl-C keeps what was measured."
    )
    run.tune(search, _TUNING, request.budget_s, progress, full_probe_s)
    return tested_winner(search, Options(), progress).target


def tested_winner(search: Search, options: Options, progress: Progress) -> Contender:
    """The fastest launch that has passed at its full window. The caller holds `measuring_lock`."""
    launcher, tested = search.launcher, list[Target]()
    while len(tested) < _MOST_FULL_PROBES:
        if (winner := Results(search).winners.get("fastest")) is None:
            break
        if any(not record.quick for record in winner.passes):
            return winner
        tuning = Tuning(goal=search.wishes.goal.value, baseline=winner.is_baseline)
        if winner.target in tested:
            break
        tested.append(winner.target)
        if _full_probe(launcher, winner.target, replace(options, quick=False, tuning=tuning), progress):
            return assess_exactly(launcher, winner.target).contender
    see = launcher.home.command_line("rungs", launcher.profile.name, "--all")
    raise RunFailed(f"No launch of {launcher.profile.name} passed.", f"Try a smaller --ctx, or see why: {see}")


def _full_probe(launcher: Launcher, target: Target, options: Options, progress: Progress) -> bool:
    takes = duration(run.expected_s(launcher, target, options))
    progress.note(f"Testing {target.typed} with a full window. That should take about {takes}.")
    record = probe(launcher, target, options, Prefixed(progress, "testing the whole window"))
    said = record.failure.message if record.failure else "passed"
    progress.note(f"The full test of {target.typed}: {said}")
    return record.passed


def _tuning_of(standing: Standing) -> Tuning | None:
    records = standing.launcher.history(standing.target).of(standing.target.overlay).records
    return next((record.tuning for record in reversed(records) if record.tuning), None)


def _search(launcher: Launcher, request: Request, progress: Progress) -> Search:
    trained = launcher.model.training_ctx or USUAL_CTX
    window = request.ctx or min(USUAL_CTX, trained)
    wanted = launcher.bare_command.context_for(window)
    contexts = [wanted]
    while request.ctx is None and contexts[-1] // 2 >= _SHORTEST_CTX:
        contexts.append(contexts[-1] // 2)
    planner, wishes = Planner(launcher, progress=progress), Wishes(request.goal or Goal.CHAT)
    for ctx in contexts:
        frontier = Frontier(planner, [ctx])
        if kv := _tuned_kv(launcher, ctx) or kv_with_room(frontier, ctx):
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
    return search


def _tuned_kv(launcher: Launcher, ctx: int) -> Kv | None:
    """A run that is resumed keeps its KV type, though the planner has learned since."""
    for rung in launcher.records.rungs():
        if rung.ctx == ctx and any(record.tuning for record in launcher.records.history(rung).passes(False)):
            return rung.cache_type_k, rung.cache_type_v
    return None
