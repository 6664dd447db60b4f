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
from glmlaunch.cli.upgrade import say_how_to_move, show_builds, show_pairs, warn_of_losses
from glmlaunch.core.measurement import Soak
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.gate.speed import fastest
from glmlaunch.home import Home, operator
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.ladder import Row, row, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.new_profile import find_binary
from glmlaunch.launch.standing import assess, assess_exactly
from glmlaunch.probe.batch import Outcome, jobs_for, probe_all, stale_rows
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S
from glmlaunch.probe.two_builds import before_and_after, side_by_side
from glmlaunch.service.unit.control import room_to_measure
from glmlaunch.text import duration, mib, parse_duration

_SOAK = ("after", "requests", "VRAM\nMiB", "RAM\nMiB", "tok/s")
_LONGEST_SOAK_S = 720 * 3600

QuickOption = Annotated[bool, typer.Option("--quick", help="Skip the depths; still prefill one full batch.")]
TokensOption = Annotated[int, typer.Option(metavar="N", min=4, help="Tokens in each speed run.")]
OptionalTokens = Annotated[
    int | None,
    typer.Option(metavar="N", min=4, help="Tokens in each speed run. Default: 256, or as in the probe it replaces."),
]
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
    tokens: OptionalTokens = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs of each prompt. Default: 2, or 1 if quick.")
    ] = None,
    stale: Annotated[bool, typer.Option("--stale", help="Measure again what a changed setup has outdated.")] = False,
    soak: Annotated[
        str | None, typer.Option(metavar="T", help="Then send mixed traffic this long, as 90s or 2h, and watch memory.")
    ] = None,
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
        soak_s=0 if soak is None else _soak_seconds(soak),
    )
    with operator.operating(place, name, sys.argv[1:]), showing_progress() as progress:
        outdated = stale_rows(launcher) if stale else []
        jobs = jobs_for(launcher, typed, options, stale=outdated, progress=progress)
        with measuring_lock(place.environ), room_to_measure(launcher, progress, stop_unit=stop_unit and bool(jobs)):
            outcome = probe_all(launcher, jobs, progress)
    if binary:
        pairs = side_by_side(launcher, outcome.rows, whole_ladder=stale)
    else:
        pairs = before_and_after(outdated, outcome.rows) if outdated else []
    warn_of_losses(pairs)
    if as_json:
        rows = [pair.new for pair in pairs] or outcome.rows
        documents = [each.to_json() for each in pairs or outcome.rows]
        for document, soaked in zip(documents, (_soak_of(launcher, each) for each in rows), strict=True):
            document["soak"] = soaked and soaked.model_dump()
        output.document(documents)
    elif binary and pairs:
        show_builds(launcher, pairs)
        _show_details(launcher, outcome)
        say_how_to_move(launcher, pairs)
    elif outcome.rows:
        if pairs:
            show_pairs(pairs)
        else:
            render.show(render.ladder_table(outcome.rows), *render.ladder_notes(outcome.rows))
        _show_details(launcher, outcome)
        _suggest(launcher, outcome, keep_selected=not typed)
    else:
        output.say("Nothing is stale.")
    if outcome.failed:
        raise typer.Exit(RunFailed.exit_code)
    if outcome.skipped:
        output.note(f"{len(outcome.skipped)} of {len(jobs)} rungs could not be measured; the warnings say why.")
        raise typer.Exit(outcome.skipped[0].exit_code)


def _soak_seconds(typed: str) -> float:
    if not 0 < (seconds := parse_duration(typed)) <= _LONGEST_SOAK_S:
        raise BadInput(f"--soak {typed} is no time to soak for.", "Give from 1s to 720h.", kind=ErrorKind.USAGE)
    return seconds


def _suggest(launcher: Launcher, outcome: Outcome, *, keep_selected: bool) -> None:
    """Who measures the ladder again wants the rung back that was in use."""
    selected = selected_launch(launcher) if keep_selected else None
    if selected and row(launcher, selected).admitted:
        output.say(f"Start it: {launcher.command_line('serve', selected)}")
        return
    standings = (assess_exactly(launcher, each.target) for each in outcome.rows)
    if admitted := [each.contender for each in standings if each.admitted and not each.failed_fidelity]:
        best = fastest(admitted).target
        if selected:
            use = launcher.command_line("use", best)
            output.say(f"The selected rung, {selected.typed}, is not admitted. To choose another: {use}")
        else:
            output.say(f"Start it: {launcher.command_line('serve', best)}")


def _soak_of(launcher: Launcher, probed: Row) -> Soak | None:
    record = probed.record
    return launcher.records.read(probed.rung, record.id).soak if record and record.coverage.soak_s else None


def _show_details(launcher: Launcher, outcome: Outcome) -> None:
    for each in outcome.rows:
        label, record = each.target.label, each.record
        if depths := each.speed.depth_medians:
            speeds = ", ".join(f"{render.speed(speed)} at {depth:,}" for depth, speed in depths.items())
            output.say(f"{label}: tok/s by depth: {speeds}")
        if soak := _soak_of(launcher, each):
            _show_soak(label, soak)
        if record and record.passed and each.status == "failed" and (refusal := assess(launcher, each.target).refusal):
            output.say(f"{label} stays refused: this run does not outweigh its earlier failure.\n{refusal.hint}")
        if record and not record.passed:
            output.say(f"Its log: {launcher.records.path(each.rung, record.id, '.log')}")
            if record.fidelity and record.fidelity.failed and record.fidelity.against:
                renew = launcher.command_line("probe", each.target, "--renew-reference")
                output.say(f"If this text is right and the reference was taken on a bad build: {renew}")
            if each.admitted:
                output.say(f"{label} stays admitted: this run does not outweigh its earlier pass.")


def _show_soak(label: str, soak: Soak) -> None:
    shown = dict.fromkeys(soak.points[(len(soak.points) - 1) * n // 4] for n in range(5)) if soak.points else {}
    rows = [
        (
            duration(at.elapsed_s),
            f"{at.requests:,}",
            render.number(at.vram_mib),
            f"{at.ram_mib:,}",
            render.speed(at.tps),
        )
        for at in shown
    ]
    render.show("", f"{label}: a soak of {duration(soak.seconds)}", render.table(_SOAK, rows, numeric=_SOAK))
    if soak.ram_full_mib:
        output.say("RAM is without mapped weights and the prompt cache, which --cache-ram limits.")
        output.say(f"With full caches: {mib(soak.ram_full_mib)}")
