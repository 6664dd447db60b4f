"""From a model to a launch that is tuned and fully probed, for an operator who knows nothing of rungs."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Tuning
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.target import Target
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.engine.process import Server
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow, RunFailed
from glmlaunch.gate.speed import CLOSE, Contender, Goal, gain
from glmlaunch.host.lock import measuring_lock
from glmlaunch.host.systemd import Manager
from glmlaunch.launch.access import require_startable
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.resources import require_address
from glmlaunch.launch.standing import Standing, State, assess_exactly, assess_selected
from glmlaunch.probe.batch import Prefixed
from glmlaunch.probe.run import Options, probe
from glmlaunch.progress import Progress
from glmlaunch.service.choice import home_lock, pinning
from glmlaunch.service.choice.builds import build_id
from glmlaunch.service.choice.switch import Switch, select
from glmlaunch.text import duration
from glmlaunch.tune import run
from glmlaunch.tune.first_search import Request, first_search
from glmlaunch.tune.results import Results
from glmlaunch.tune.search import Search

_TUNING = Options(quick=True, tokens=run.TOKENS, rounds=run.ROUNDS)
_MOST_FULL_PROBES = 3


def require_unit_possible(launcher: Launcher) -> None:
    """What would keep a user unit from running the launch is better known before the tune than after it."""
    stored = launcher.home.profile(launcher.profile.name)
    if (stored.host, stored.port) != (launcher.profile.host, launcher.profile.port):
        raise BadInput(
            f"A unit listens where its profile says, which is {stored.host}, port {stored.port}.",
            f"Change `host` or `port` in {stored.path}, and leave out --host and --port.",
        )
    Manager(True, launcher.home.environ).run("show", "--property=Version")


def require_nothing_to_do(
    launcher: Launcher, request: Request, server: Server, typed: Collection[Setting], progress: Progress
) -> None:
    """For a profile whose server runs, and so holds the memory that any measurement would need.

    `typed` are the parts of the address that the operator gave this time.
    """
    name, line = launcher.profile.name, launcher.home.command_line
    address = {Setting.HOST: launcher.profile.host, Setting.PORT: str(launcher.profile.port)}
    unmet = None
    if other := next((each for each in typed if server.setting(each) != address[each]), None):
        unmet = f"started with {BY_NAME.spelling(other)} {address[other]}"
    elif (request.ctx or request.kv or request.goal) and not _chosen_before(launcher, request):
        unmet = "tuned for what you ask now"
    if unmet:
        hint = f"Stop it, then run this again: {line('stop', name)}"
        raise NotNow(f"{name} is running, and was not {unmet}.", hint, kind=ErrorKind.BUSY)
    if _is_rebuilt(launcher):
        progress.note(f"The server was rebuilt. To test the new build, run this again after: {line('stop', name)}")


def select_tested(look: Callable[[], Launcher], request: Request, progress: Progress) -> None:
    """Do what is left to do until the selected launch is tuned, tested at its full window, and pinned."""
    if _is_rebuilt(launcher := look()):
        _update_pin(launcher, progress)
    launcher = look()
    has_choice = launcher.home.selection_path(launcher.profile.name).exists()
    was_measured = _measure(launcher, request, progress)
    if launcher.pinned:
        return
    if has_choice and not was_measured:
        # The operator may have ended the pin on purpose.
        pin = launcher.home.command_line("pin", launcher.profile.name)
        progress.note(f"The build is not pinned, so a rebuild can't be undone. To pin it: {pin}")
    elif _try(launcher, pinning.pin, "The build is not pinned, so a rebuild can't be undone.", progress):
        progress.note("A copy of the build is now pinned, so a rebuild changes nothing until it has been tested.")


def _update_pin(launcher: Launcher, progress: Progress) -> None:
    own = Launcher(launcher.home, launcher.profile, binary=launcher.profile.binary)
    if (standing := assess_selected(own)) and standing.state is State.FAILED:
        again = launcher.home.command_line("pin", launcher.profile.name, "--update")
        progress.note(f"The rebuilt server failed its test, so the pinned build stays. To test it again: {again}")
        return
    progress.note("The server was rebuilt, so the new build is tested against the pinned one.")
    _try(launcher, lambda switch: pinning.update(switch, Options()), "The pinned build stays in use.", progress)


def _is_rebuilt(launcher: Launcher) -> bool:
    """Whether the profile's own binary is there, and is not the pinned build."""
    with contextlib.suppress(GlmlaunchError):
        own = Launcher(launcher.home, launcher.profile, binary=launcher.profile.binary)
        return bool(launcher.pinned) and build_id(own.build) != launcher.pinned
    return False


def _try(launcher: Launcher, change: Callable[[Switch], object], otherwise: str, progress: Progress) -> bool:
    """A change of the pin that fails is no reason not to serve."""
    try:
        with home_lock.changing(launcher.home, progress):
            change(Switch(launcher.home, launcher.profile.name, progress=progress))
    except GlmlaunchError as error:
        progress.warn(f"{otherwise} {error.message}\n{error.hint}")
        return False
    return True


def _measure(launcher: Launcher, request: Request, progress: Progress) -> bool:
    """Returns whether there was anything to measure."""
    before = _chosen_before(launcher, request)
    is_tested = before and before.admitted and not all(record.quick for record in before.decision.passes)
    if before and is_tested and not before.has_untested_template:
        return False
    # A taken port or a missing key is better known now than after the tune.
    require_startable(launcher)
    require_address(launcher)
    with measuring_lock(launcher.home.environ):
        if before and _probe_again(before, progress):
            return True
        winner = _tune_and_probe(launcher, _as_before(launcher, request), progress)
    select(launcher.home, launcher.profile.name, winner, progress=progress)
    return True


def _as_before(launcher: Launcher, request: Request) -> Request:
    """Another context or KV type keeps the goal of the last tune, and another KV type its context too."""
    standing = assess_selected(launcher)
    tuning = _tuning_of(standing) if standing and standing.state in (State.ADMITTED, State.CHANGED) else None
    if not (standing and tuning) or request.goal not in (None, tuning.goal):
        return request
    ctx = request.ctx or (standing.prepared.command.window if request.kv else None)
    return replace(request, goal=Goal(tuning.goal), ctx=ctx)


def _chosen_before(launcher: Launcher, request: Request) -> Standing | None:
    """The launch that an earlier run selected, if it is admitted or only stale, and is what is asked for now."""
    standing = assess_selected(launcher)
    if standing is None or standing.state not in (State.ADMITTED, State.CHANGED):
        return None
    # A tune can choose a launch that was probed by hand, which then has no goal of its own.
    tunings = [tuning] if (tuning := _tuning_of(standing)) else [each.tuning for each in launcher.records.summaries()]
    other_goal = request.goal and not any(each and each.goal == request.goal for each in tunings)
    other_kv = request.kv not in (None, (standing.target.rung.cache_type_k, standing.target.rung.cache_type_v))
    return None if other_goal or other_kv or request.ctx not in (None, standing.prepared.command.window) else standing


def _probe_again(standing: Standing, progress: Progress) -> bool:
    """After a rebuild or another change, or after only a quick probe. Returns whether it passed."""
    if not standing.admitted or standing.has_untested_template:
        progress.note("The build, model, flags or chat template have changed, so the launch is tested again.")
    return _full_probe(standing.launcher, standing.target, Options(tuning=_tuning_of(standing)), progress)


def _tune_and_probe(launcher: Launcher, request: Request, progress: Progress) -> Target:
    """The winner, which has passed a full probe. The caller holds `measuring_lock`."""
    search = first_search(launcher, request, progress)
    cell = search.cells[0]
    plain = search.frontier.best(cell.ctx, cell.kv, PLAIN).target

    window = launcher.prepare(plain).command.window

    def full_probe_s() -> float:
        winner = Results(search).winners.get("fastest")
        return run.expected_s(launcher, winner.target if winner else plain, Options())

    tuning_s = sum(run.steps_s(search, search.pending(), _TUNING))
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
    passed: Contender | None = None
    while len(tested) < _MOST_FULL_PROBES:
        if (winner := Results(search).winners.get("fastest")) is None:
            break
        if any(not record.quick for record in winner.passes):
            return winner
        # The full probe is one more sample of its speed. Another one is long, so only a large lead is worth it.
        if passed and (lead := gain(winner, passed, search.wishes.goal)) and lead.value < CLOSE:
            break
        by_fit = any(record.tuning and record.tuning.by_fit for record in winner.passes)
        tuning = Tuning(goal=search.wishes.goal.value, baseline=winner.is_baseline, by_fit=by_fit or None)
        if winner.target in tested:
            break
        tested.append(winner.target)
        if _full_probe(launcher, winner.target, replace(options, quick=False, tuning=tuning), progress):
            passed = assess_exactly(launcher, winner.target).contender
    if passed is None:
        raise _none_passed(launcher)
    return passed


def _none_passed(launcher: Launcher) -> RunFailed:
    """With the reason for the last failure."""
    records = (record for rung in launcher.records.rungs() for record in launcher.records.history(rung).records)
    last = max((record for record in records if record.failure), key=lambda record: record.id, default=None)
    said, hint = "", f"See each one: {launcher.home.command_line('rungs', launcher.profile.name, '--all')}"
    if last and last.failure:
        said = f" The last one failed because {last.failure.message.rstrip('.')}."
        hint = f"Its log: {launcher.records.path(Rung.parse(last.rung), last.id, '.log')}"
        hint = f"Try a smaller --ctx. {hint}" if last.failure.cause in ALLOCATION_CAUSES else hint
    return RunFailed(f"No launch of {launcher.profile.name} passed.{said}", hint)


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
