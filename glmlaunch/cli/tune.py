"""`tune`."""

from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.cli.plan import (
    ContextsOption,
    HeadroomOption,
    KvOption,
    VramOption,
    axes,
    numbers,
    room_line,
    warning_lines,
)
from glmlaunch.cli.probe import TimeoutOption, TokensOption
from glmlaunch.cli.progress import showing_progress
from glmlaunch.errors import ErrorKind, Refused, RunFailed
from glmlaunch.gate.speed import Goal, agent_turn_s
from glmlaunch.home import Home
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S
from glmlaunch.probe.workload import DEFAULT_TOKENS
from glmlaunch.progress import Progress
from glmlaunch.text import duration, parse_duration
from glmlaunch.tune import run
from glmlaunch.tune.results import Results
from glmlaunch.tune.search import Search, Step, Tuned, Wishes


def tune(
    profile: ProfileArgument = None,
    contexts: ContextsOption = None,
    kv_types: KvOption = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long to go on, as in 30m or 2h.")] = "30m",
    goal: Annotated[
        Goal,
        typer.Option(
            "--for",
            metavar="chat|agent",
            case_sensitive=False,
            help="chat ranks decode; agent a 12,000-token prompt and 500 more.",
        ),
    ] = Goal.CHAT,
    ubatch: Annotated[str | None, typer.Option(metavar="LIST", help="Also try these --ubatch-size values.")] = None,
    headroom: HeadroomOption = DEFAULT_HEADROOM_MIB,
    vram: VramOption = None,
    quick: Annotated[
        bool, typer.Option("--quick/--full", help="With --full each probe also measures the depths.")
    ] = True,
    tokens: TokensOption = DEFAULT_TOKENS,
    runs: Annotated[int, typer.Option(metavar="N", min=1, help="Runs of each prompt.")] = 2,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and load nothing.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Probe the frontier, most useful rung first, and end with the ladder.

    Speculation and draft length are decided by measurement. Run it again to resume: nothing is measured twice.
    """
    place, budget_s = Home(home), parse_duration(budget)
    wishes = Wishes(goal, *axes(contexts, kv_types), numbers(ubatch, "--ubatch"), headroom, numbers(vram, "--vram"))
    options = Options(quick=quick, tokens=tokens, rounds=runs, timeout_s=timeout)
    with showing_progress() as progress:
        search = Search(place, place.profile_name(profile), wishes, progress)
        steps = list(search.pending())
        for ctx in sorted(set(wishes.contexts) - {cell.ctx for cell in search.reachable(steps)}):
            progress.warn(f"Leaving out a context of {ctx:,}: it exceeds the memory or the model's, or has failed.")
        _announce(steps, options, budget_s, progress)
        result = run.Tuning(left=steps) if dry_run else run.tune(search, options, budget_s, progress)
    by_cell = [found for cell in search.cells if (found := search.tuned(cell))]
    if not (by_cell or steps):
        raise Refused(
            "All that was asked for exceeds the memory or the model's context, or has failed before.",
            f"Try a smaller --ctx, --kv or --headroom. See: {place.command_line('plan', search.launcher.profile.name)}",
            kind=ErrorKind.TOO_LARGE,
        )
    report = Results(search, by_cell)
    for line in report.cautions():
        output.warn(line)
    if as_json:
        output.document(report.to_json() | {"loads": len(result.loads), "left": list(map(str, result.left))})
    else:
        _show(report)
        if result.left and not dry_run:
            output.say(
                f"The budget ended with {len(result.left)} more loads to go. The same command goes on from here."
            )
    if result.loads and not by_cell:
        output.note(f"No rung passed. See why: {place.command_line('rungs', search.launcher.profile.name)}")
        raise typer.Exit(RunFailed.exit_code)


def _announce(steps: Sequence[Step], options: Options, budget_s: float, progress: Progress) -> None:
    if not steps:
        progress.note("Nothing is left to measure.")
        return
    progress.note(room_line(steps[0].forecast))
    times, total = [run.expected_s(step, options) for step in steps], 0.0
    width = max(len(str(step)) for step in steps)
    for number, (step, seconds) in enumerate(zip(steps, times, strict=True), start=1):
        total += seconds
        late = "  past the budget" if total > budget_s and number > 1 else ""
        size = step.forecast.vram_mib or step.forecast.ram_mib
        progress.note(f"{number:>3}. {step!s:<{width}}  {size:>7,} MiB  about {duration(seconds)}{late}")
    for line in warning_lines([step.forecast for step in steps]):
        progress.warn(line)
    progress.note(
        f"{len(steps)} loads, expected to take {duration(total)}; the budget is {duration(budget_s)}. "
        "Each load corrects the plan, and can add a draft length."
    )


def _show(results: Results) -> None:
    if not results.all:
        return
    headers = (
        "",
        "rung",
        "-ub",
        "VRAM\nMiB",
        "decode\ntok/s",
        "prefill\ntok/s",
        "drafts\nkept",
        "turn\ns",
        "beaten by",
    )
    render.show(render.table(headers, (_cells(results, one) for one in results.all), numeric=headers[2:8]))
    output.say("> the best for its context and KV type")
    tables = [results.table_to_paste(one) for one in results.winners_to_paste()]
    if tables:
        output.say(
            f"\nPaste this at the end of {results.search.launcher.profile.path}:\n\n" + "\n\n".join(tables) + "\n"
        )
    for what, one in results.winners.items():
        output.say(f"The {what}: {results.use_command(one)}")


def _cells(results: Results, one: Tuned) -> list[str | Text]:
    speed, rival = one.record.speed, results.beaten_by(one)
    return [
        ">" if one in results.picks else "",
        Text(str(one.rung), "dim" if rival else ""),
        str(one.ubatch or ""),
        render.number(one.record.memory.vram_mib or None),
        render.speed(speed.decode_tps),
        render.speed(speed.prefill_tps),
        render.percent(speed.acceptance),
        render.number(agent_turn_s(speed) if results.goal is Goal.AGENT and one.score(results.goal) else None, 1),
        rival.label if rival else "",
    ]
