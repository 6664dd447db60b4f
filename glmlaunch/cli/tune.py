"""`tune`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.cli.options import GoalOption, HomeOption, JsonOption, ProfileArgument
from glmlaunch.cli.plan import (
    ContextsOption,
    HeadroomOption,
    KvOption,
    VramOption,
    axes,
    items,
    numbers,
    room_line,
    warning_lines,
)
from glmlaunch.cli.probe import TimeoutOption, TokensOption
from glmlaunch.cli.progress import showing_progress
from glmlaunch.engine.overlays import short
from glmlaunch.errors import ErrorKind, Refused, RunFailed
from glmlaunch.gate.speed import Contender, Goal
from glmlaunch.home import Home, operator
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.access import require_startable
from glmlaunch.launch.launcher import Launcher
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S
from glmlaunch.progress import Progress
from glmlaunch.service.choice.switch import Switch, select
from glmlaunch.text import counted, duration, parse_duration
from glmlaunch.tune import run
from glmlaunch.tune.first_run import tested_winner
from glmlaunch.tune.results import Results
from glmlaunch.tune.search import Search, Step, Wishes

BudgetOption = Annotated[str, typer.Option(metavar="TIME", help="How long to go on, as in 30m or 2h.")]
_LISTED_STEPS = 12


def tune(
    profile: ProfileArgument = None,
    contexts: ContextsOption = None,
    kv_types: KvOption = None,
    budget: BudgetOption = "30m",
    goal: GoalOption = Goal.CHAT,
    ubatch: Annotated[str | None, typer.Option(metavar="LIST", help="Also try these --ubatch-size values.")] = None,
    vary: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Also search what the profile sets: threads,ubatch or all."),
    ] = None,
    use: Annotated[bool, typer.Option("--use", help="Test the fastest at its full window, then choose it.")] = False,
    headroom: HeadroomOption = DEFAULT_HEADROOM_MIB,
    vram: VramOption = None,
    quick: Annotated[
        bool, typer.Option("--quick/--full", help="With --full each probe fills the whole window.")
    ] = True,
    tokens: TokensOption = run.TOKENS,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each prompt.")] = run.ROUNDS,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and load nothing.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search for the fastest launch, and compare it with `llama-server --fit on`.

    It tries placement, the expert cache, locked memory, micro-batch, threads and drafts, the likeliest large
    gain first. Run it again to resume where it stopped.
    """
    place, budget_s = operator.as_owner(Home(home)), parse_duration(budget)
    name = place.profile_name(profile)
    sizes, room = numbers(ubatch, "--ubatch"), numbers(vram, "--vram")
    launcher = Launcher(place, name)
    wishes = Wishes(goal or Goal.CHAT, *axes(launcher, contexts, kv_types), sizes, headroom, room, items(vary), timeout)
    options = Options(quick=quick, tokens=tokens, rounds=runs, timeout_s=timeout)
    with operator.operating(place, name, sys.argv[1:]), showing_progress() as progress:
        if use and not dry_run:
            require_startable(Switch(place, name).launcher())
        search = Search(launcher, wishes, progress)
        _check(search, progress)
        outcome = run.Outcome(left=search.pending())
        _announce(search, outcome.left, options, budget_s, progress)
        if outcome.left and not dry_run:
            with measuring_lock(place.environ):
                outcome = run.tune(search, options, budget_s, progress)
        chosen = None
        if use and not dry_run and Results(search).winners:
            with measuring_lock(place.environ):
                chosen = tested_winner(search, options, progress)
            select(place, name, chosen.target, progress=progress)
        results = Results(search, chosen)
    if as_json:
        output.document(results.to_json() | {"loads": len(outcome.loads), "left": list(map(str, outcome.left))})
    elif results.all:
        _show(results, chosen, is_unfinished=bool(outcome.left))
        if outcome.left and not dry_run:
            left = counted(len(outcome.left), "more load")
            output.say(f"The budget ended with {left} to go. The same command goes on from here.")
    if not (results.all or dry_run):
        output.note(f"No rung passed. See why: {place.command_line('rungs', name)}")
        raise typer.Exit(RunFailed.exit_code)


def _check(search: Search, progress: Progress) -> None:
    """What the operator should hear before the loads, and not after."""
    launcher = search.launcher
    if not (search.pending() or any(map(search.contenders, search.cells))):
        plan = launcher.home.command_line("plan", launcher.profile.name)
        trained = launcher.model.training_ctx
        is_too_long = trained and min(search.wishes.contexts, default=0) > launcher.bare_command.context_for(trained)
        raise Refused(
            f"The model's context is {trained:,} tokens, which is less than was asked for."
            if is_too_long
            else "All that was asked for exceeds the memory, or has failed before.",
            f"Try a smaller --ctx, --kv or --headroom. See: {plan}",
            kind=ErrorKind.TOO_LARGE,
        )
    for ctx in sorted(set(search.wishes.contexts) - {cell.ctx for cell in search.cells}):
        progress.warn(f"Leaving out a context of {ctx:,}: it exceeds the memory or the model's.")


def _announce(search: Search, steps: Sequence[Step], options: Options, budget_s: float, progress: Progress) -> None:
    if not steps:
        progress.note("Nothing is left to measure.")
        return
    progress.note(room_line(steps[0].forecast))
    total, width = 0.0, max(len(str(step)) for step in steps[:_LISTED_STEPS])
    for number, (step, seconds) in enumerate(zip(steps, run.steps_s(search, steps, options), strict=True), start=1):
        total += seconds
        late = "  past the budget" if total > budget_s and number > 1 else ""
        if number <= _LISTED_STEPS:
            progress.note(f"{number:>3}. {step!s:<{width}}  about {duration(seconds)}{late}")
    for line in warning_lines([step.forecast for step in steps]):
        progress.warn(line)
    progress.note(
        f"{counted(len(steps), 'load')}, expected to take {duration(total)}; the budget is {duration(budget_s)}. "
        "Each load changes those after it."
    )


def _show(results: Results, chosen: Contender | None, *, is_unfinished: bool) -> None:
    total = "session\ns" if results.goal is Goal.AGENT else "chat\ns"
    headers = [
        "",
        "rung",
        "VRAM\nMiB",
        "depth",
        "first\nprompt s",
        "append\ns",
        "decode\ntok/s",
        total,
        "over\nbaseline",
    ]
    cells = (_cells(results, one) for one in results.all)
    render.show(render.table(headers, cells, numeric=headers[2:], spare=["first\nprompt s", "append\ns", "VRAM\nMiB"]))
    output.say("> marks the best for its context and KV type.")
    if results.scale.by_steps:
        output.say(results.goal.work.describe())
    fastest, longest = results.winners["fastest"], results.winners["longest"]
    if any(cell.holds(fastest.rung) for cell in results.untried) and fastest.is_baseline:
        output.say(
            "Only the baseline was loaded. "
            + ("Nothing else has been tried yet." if is_unfinished else "No other setting applies here, or fits.")
        )
    else:
        speedup = results.speedup(fastest)
        for line in speedup.lines if speedup else ["No baseline has passed for its context and KV type."]:
            output.say(line)
    if chosen:
        output.say(f"{results.launcher.profile.name} now uses {chosen.target.typed}.")
    else:
        output.say(f"The fastest: {results.use_command(fastest)}")
    if longest.window > fastest.window:
        output.say(f"The longest: {results.use_command(longest)}")


def _cells(results: Results, one: Contender) -> list[str | Text]:
    settings = f"the baseline: {one.baseline_name}" if one.is_baseline else short(one.target.overlay)
    name = Text(one.target.typed, "" if one in results.picks else "dim")
    times, over = one.times(results.goal), results.speedup(one)
    return [
        ">" if one in results.picks else "",
        name + Text(f"\n  {settings}", "dim") if settings else name,
        render.number(one.record.memory.vram_mib or None),
        render.number(times.depth) if times else "short",
        render.number(times.first_prompt_s if times else None, 1),
        render.number(times.mean_append_s if times else None, 2),
        render.speed(times.decode_tps if times else one.record.speed.decode_tps),
        render.number(times.total_s if times else None, 1),
        render.number(over.ratio.value if over else None, 2),
    ]
