"""`pin`."""

import sys
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.cli.probe import OptionalTokens, QuickOption, StopUnitOption, TimeoutOption
from glmlaunch.cli.use import RestartOption, choice_json
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.probe.run import Options
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S


def pin(
    profile: ProfileArgument = None,
    update: Annotated[
        bool, typer.Option("--update", help="Test the rebuilt binary, and pin it if it is as correct and as fast.")
    ] = False,
    accept_slower: Annotated[
        bool, typer.Option("--accept-slower", help="With --update, accept a build even if it is over 15% slower.")
    ] = False,
    off: Annotated[bool, typer.Option("--off", help="Stop using the copy, and run the profile's own binary.")] = False,
    restart: RestartOption = False,
    stop_unit: StopUnitOption = False,
    quick: QuickOption = False,
    tokens: OptionalTokens = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the measured llama.cpp build into the home and run that copy, so that a rebuild can't break it.

    --stop-unit, --quick, --tokens and --timeout are for the probe of --update.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.home import operator
    from glmlaunch.service.choice import builds, home_lock, pinning
    from glmlaunch.service.choice.switch import Switch

    if update and off:
        raise BadInput("--update and --off can't be combined.", "Give one of them.", kind=ErrorKind.USAGE)
    if (stop_unit or accept_slower) and not update:
        raise BadInput(
            "--stop-unit and --accept-slower apply only when --update tests a new build.",
            "Add --update, or leave them out. To switch the running server to the pinned copy, use --restart.",
            kind=ErrorKind.USAGE,
        )
    place = operator.as_owner(Home(home))
    name = place.profile_name(profile)
    launch = refusal = None
    with (
        operator.operating(place, name, sys.argv[1:]),
        showing_progress() as progress,
        home_lock.changing(place, progress),
    ):
        switch = Switch(place, name, restart, progress=progress)
        before = place.selection(name).build
        if off:
            refusal = pinning.unpin(switch) if before else None
        elif update:
            options = Options(quick, tokens, timeout_s=timeout)
            launch = pinning.update(switch, options, stop_unit=stop_unit, accept_slower=accept_slower)
        else:
            launch = pinning.pin(switch)
    launcher = switch.launcher()
    build, line = launcher.pinned, place.command_line
    if refusal:
        back = f"The pinned copy is kept. To go back to it: {line('use', name, '--previous')}"
        output.warn(f"The next start will be refused. {refusal.message}\n{refusal.hint}\n{back}")
    if as_json:
        output.document({**choice_json(switch, launch), "binary": launcher.binary, "changed": build != before})
        return
    if build is None:
        output.say(f"{name} is {'no longer' if before else 'not'} pinned: it runs {launcher.binary}.")
    elif build == before:
        output.say(f"{name} stays pinned to {build}{', because its own binary is still that build' if update else ''}.")
        if not update:
            output.say(f"After a rebuild, test and pin the new build with: {line('pin', name, '--update')}")
    else:
        size = builds.copy_size(place, build) / 1e6
        output.say(f"{name} is pinned to {build} ({size:,.0f} MB): it runs {launcher.binary}.")
        if before:
            output.say(f"To go back: {line('use', name, '--previous')}")
    server = switch.service and switch.service.now().server
    if server and server.pinned_build(place.path / "builds") != build and not refusal:
        again = line("pin", name, "--restart") if build else line("use", name, str(server.rung), "--restart")
        output.say(f"The running server keeps its build until its next start. To switch now: {again}")
