"""`tune`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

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
from glmlaunch.errors import GlmlaunchError, Refused, RunFailed
from glmlaunch.home import Home
from glmlaunch.home.template import as_args, named_rung
from glmlaunch.launch.ladder import Row, is_same, settled_selection
from glmlaunch.launch.targets import saved_target
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S
from glmlaunch.probe.workload import DEFAULT_TOKENS
from glmlaunch.progress import Progress
from glmlaunch.text import duration, parse_duration
from glmlaunch.tune import run
from glmlaunch.tune.ranking import AGENT_TURN_TOKENS, Goal, Tuned, agent_turn_s, fastest, longest
from glmlaunch.tune.search import Search, Step, Wishes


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
            kind="too-large",
        )
    report = _Report(search, by_cell)
    for line in report.cautions():
        output.warn(line)
    if as_json:
        output.document(report.to_json() | {"loads": len(result.loads), "left": list(map(str, result.left))})
    else:
        report.show()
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


class _Report:
    def __init__(self, search: Search, by_cell: Sequence[Sequence[Tuned]]) -> None:
        self.search, self.goal = search, search.wishes.goal
        self.picks = [fastest(found, self.goal) for found in by_cell]
        self.all = sorted(
            (one for found in by_cell for one in found),
            key=lambda one: (-one.rung.ctx, -one.rung.kv_bits, -one.score(self.goal)),
        )
        self.winners = (
            {"fastest": fastest(self.all, self.goal), "longest": longest(self.all, self.goal)} if self.all else {}
        )

    def beaten_by(self, one: Tuned) -> Tuned | None:
        rivals = [other for other in self.all if other.beats(one, self.goal)]
        return max(rivals, key=lambda other: other.score(self.goal), default=None)

    def new_name(self, one: Tuned) -> str:
        size = f"{one.rung.ctx // 1024}k" if one.rung.ctx % 1024 == 0 else str(one.rung.ctx)
        return f"{size}-{one.rung.kv.replace(':', '.')}-{one.rung.spec}-ub{one.ubatch}".replace("+", "-")

    def needs_pasting(self, one: Tuned) -> bool:
        return bool(one.ubatch) and self.new_name(one) not in self.search.launcher.profile.rungs

    def winners_to_paste(self) -> list[Tuned]:
        """Once each, since the fastest can also be the longest."""
        return list({self.new_name(one): one for one in self.winners.values() if self.needs_pasting(one)}.values())

    def table_to_paste(self, one: Tuned) -> str:
        launcher = self.search.frontiers[one.ubatch].launcher
        named = launcher.profile.rungs[one.target.name].args if one.target.name else {}
        table = launcher.build.table
        replaced = {table.canonical(flag.name) for flag in launcher.flags}
        kept = [flag for name, flags in named.items() if table.canonical(name) not in replaced for flag in flags]
        return named_rung(self.new_name(one), str(one.rung), as_args([*kept, *launcher.flags], table))

    def use_command(self, one: Tuned) -> str:
        launcher = self.search.launcher
        return launcher.home.command_line(
            "use", launcher.profile.name, self.new_name(one) if one.ubatch else one.target.typed
        )

    def cautions(self) -> Iterator[str]:
        if self.goal is Goal.AGENT and self.all and not any(one.score(self.goal) for one in self.all):
            yield (
                f"No window holds an agent's turn of {AGENT_TURN_TOKENS:,} tokens, so these are ranked by decode. "
                "Try --ctx 16k."
            )
        launcher, saved = self.search.launcher, None
        with contextlib.suppress(GlmlaunchError):
            saved = saved_target(launcher)
        by_name = launcher.selection.name if launcher.selection.rung else "/" not in (launcher.profile.default or "")
        for one in self.winners_to_paste():
            if saved and saved.rung.includes(one.rung) and not by_name:
                yield (
                    f"`serve` starts {saved.rung} now, and the table to paste changes what that means. "
                    f"Once it is pasted, choose by name: {self.use_command(one)}"
                )

    def to_json(self) -> dict[str, Any]:
        selected = settled_selection(self.search.launcher)
        rungs = [
            Row(one.target, "ok", True, is_same(one.target, selected) and not one.ubatch, one.record).to_json()
            | {
                "ubatch": one.ubatch,
                "best_variant": one in self.picks,
                "beaten_by": _label(rival) if (rival := self.beaten_by(one)) else None,
                "agent_turn_s": agent_turn_s(one.record.speed),
            }
            for one in self.all
        ]
        winners = {
            what: {
                "rung": str(one.rung),
                "use": self.use_command(one),
                "paste": self.table_to_paste(one) if self.needs_pasting(one) else None,
            }
            for what, one in self.winners.items()
        }
        return {"goal": self.goal.value, "rungs": rungs, "fastest": None, "longest": None} | winners

    def show(self) -> None:
        if not self.all:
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
        render.show(render.table(headers, map(self._cells, self.all), numeric=headers[2:8]))
        output.say("> the best variant for its context and KV type")
        tables = [self.table_to_paste(one) for one in self.winners_to_paste()]
        if tables:
            output.say(
                f"\nPaste this at the end of {self.search.launcher.profile.path}:\n\n" + "\n\n".join(tables) + "\n"
            )
        for what, one in self.winners.items():
            output.say(f"The {what}: {self.use_command(one)}")

    def _cells(self, one: Tuned) -> list[str | Text]:
        speed, rival = one.record.speed, self.beaten_by(one)
        return [
            ">" if one in self.picks else "",
            Text(str(one.rung), "dim" if rival else ""),
            str(one.ubatch or ""),
            render.number(one.record.memory.vram_mib or None),
            render.speed(speed.decode_tps),
            render.speed(speed.prefill_tps),
            render.percent(speed.acceptance),
            render.number(agent_turn_s(speed) if self.goal is Goal.AGENT and one.score(self.goal) else None, 1),
            _label(rival) if rival else "",
        ]


def _label(one: Tuned) -> str:
    return f"{one.rung}{f' -ub {one.ubatch}' if one.ubatch else ''}"
