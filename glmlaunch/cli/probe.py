"""`probe`."""

import sys
from typing import Annotated

import typer

from glmlaunch.cli import output, render
from glmlaunch.cli.options import (
    HomeOption,
    JsonOption,
    ProfileArgument,
    RungsArgument,
    bounded,
    profile_and_rungs,
    server_flags,
)
from glmlaunch.cli.progress import showing_progress
from glmlaunch.cli.upgrade import show_pairs
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.gate.speed import Contender, fastest
from glmlaunch.home import Home, operator
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.new_profile import find_binary
from glmlaunch.probe.batch import Outcome, jobs_for, probe_all
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S
from glmlaunch.probe.two_builds import side_by_side
from glmlaunch.probe.workload import DEFAULT_TOKENS
from glmlaunch.service.control import room_to_measure

QuickOption = Annotated[bool, typer.Option("--quick", help="Skip the depths; still prefill one full batch.")]
TokensOption = Annotated[int, typer.Option(metavar="N", min=4, help="Tokens in each speed run.")]
TimeoutOption = Annotated[
    float,
    typer.Option(
        metavar="S", min=0.001, callback=bounded, help="Seconds allowed for the load, and for each silence after it."
    ),
]
StopUnitOption = Annotated[
    bool, typer.Option("--stop-unit", help="Stop the profile's service for the probe, and always start it again.")
]


def probe(
    context: typer.Context,
    profile: ProfileArgument = None,
    rungs: RungsArgument = None,
    quick: QuickOption = False,
    tokens: TokensOption = DEFAULT_TOKENS,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs of each prompt. Default: 2, or 1 if quick.")
    ] = None,
    stale: Annotated[bool, typer.Option("--stale", help="Measure again what a changed setup has outdated.")] = False,
    deep: Annotated[bool, typer.Option("--deep", help="Also record hashes of the whole model.")] = False,
    anyway: Annotated[bool, typer.Option("--anyway", help="Load a rung that the planner says can't fit.")] = False,
    renew_reference: Annotated[
        bool, typer.Option("--renew-reference", help="Replace the model's reference output, if that was itself wrong.")
    ] = False,
    binary: Annotated[
        str | None, typer.Option(metavar="B", help="Measure on this build, and compare with the one in use.")
    ] = None,
    stop_unit: StopUnitOption = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load rungs, measure them, and record the outcome.

    A rung without +SPEC is measured as +none and, where model and build support it, as +mtp.
    Flags after `--` go to the server and make a variant, which is typed as RUNG@TAG from then on.
    """
    place = operator.as_owner(Home(home))
    name, typed = profile_and_rungs(place, [profile, *(rungs or [])])
    if not typed and not stale:
        raise BadInput(
            "No rung to probe was named.",
            f"Name one, such as 32768/0/f16, or pass --stale. See what should fit: {place.command_line('plan', name)}",
            kind=ErrorKind.USAGE,
        )
    launcher = Launcher(place, name, flags=server_flags(context), binary=binary and find_binary(binary, place))
    options = Options(
        quick=quick,
        tokens=tokens,
        rounds=runs,
        deep=deep,
        anyway=anyway,
        timeout_s=timeout,
        renew_reference=renew_reference,
    )
    with operator.operating(place, name, sys.argv[1:]), showing_progress() as progress:
        jobs = jobs_for(launcher, typed, options, stale=stale, progress=progress)
        with measuring_lock(place.environ), room_to_measure(launcher, progress, stop_unit=stop_unit and bool(jobs)):
            outcome = probe_all(launcher, jobs, progress)
    pairs = side_by_side(launcher, outcome.rows, whole_ladder=stale) if binary else []
    if as_json:
        output.document([each.to_json() for each in pairs or outcome.rows])
    elif pairs:
        show_pairs(launcher, pairs)
        _show_details(launcher, outcome)
    else:
        _show(launcher, outcome)
    if outcome.failed:
        raise typer.Exit(RunFailed.exit_code)
    if outcome.skipped:
        raise typer.Exit(outcome.skipped[0].exit_code)


def _show(launcher: Launcher, outcome: Outcome) -> None:
    if not outcome.rows:
        output.say("Nothing is stale.")
        return
    render.show(render.ladder_table(outcome.rows), *render.ladder_notes(outcome.rows))
    _show_details(launcher, outcome)
    if admitted := [Contender(row.target, row.record) for row in outcome.rows if row.admitted and row.record]:
        best = fastest(admitted)
        output.say(f"Start it: {launcher.command_line('serve', best.target)}")


def _show_details(launcher: Launcher, outcome: Outcome) -> None:
    for row in outcome.rows:
        if depths := row.speed.depth_medians:
            speeds = ", ".join(f"{render.speed(speed)} at {depth:,}" for depth, speed in depths.items())
            output.say(f"{row.target.label}: tok/s by depth: {speeds}")
        if row.record and not row.record.passed:
            output.say(f"Its log: {launcher.records.path(row.rung, row.record.id, '.log')}")
            if row.admitted:
                output.say(f"{row.target.label} stays admitted: this run does not outweigh its earlier pass.")
