"""`use`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import (
    GoalOption,
    HomeOption,
    JsonOption,
    ProfileArgument,
    bounded,
    complete_profile,
    complete_rung,
    profile_and_rung,
    server_flags,
)
from glmlaunch.core.rung import parse_ctx
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.gate.speed import Goal
from glmlaunch.home import Home

if TYPE_CHECKING:
    from glmlaunch.launch.admission import Launch
    from glmlaunch.service.choice.switch import Switch

RestartOption = Annotated[bool, typer.Option("--restart", help="Restart the unit, and go back if it does not come up.")]


def use(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: Annotated[
        str | None,
        typer.Argument(metavar="[RUNG]", help="A rung or its name. Default: pick one.", autocompletion=complete_rung),
    ] = None,
    fastest: Annotated[
        bool, typer.Option("--fastest", help="Choose the measured rung that generates fastest.")
    ] = False,
    longest: Annotated[bool, typer.Option("--longest", help="Choose the measured rung with the most context.")] = False,
    goal: GoalOption = None,
    min_ctx: Annotated[str | None, typer.Option(metavar="N", help="Require at least this context, as in 64k.")] = None,
    headroom: Annotated[
        int | None, typer.Option(metavar="MIB", min=0, help="Only rungs that leave this much free on each GPU.")
    ] = None,
    previous: Annotated[bool, typer.Option("--previous", help="Go back to the rung and pin before this one.")] = False,
    restart: RestartOption = False,
    replace: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER", help="Like --restart, but stop that profile's unit first.", autocompletion=complete_profile
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            min=0.001,
            callback=bounded,
            help="Seconds for the new rung to come up. Default: from its load time.",
        ),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the rung that `serve` and the unit start. It must have passed a probe.

    To choose a variant that was probed with extra flags, give RUNG@TAG, or RUNG and those flags after `--`.
    --min-ctx and --headroom narrow the choice. Given alone, they choose the fastest rung that meets them.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.home import operator
    from glmlaunch.service.choice import home_lock
    from glmlaunch.service.choice.choose import Wish, choose
    from glmlaunch.service.choice.switch import Switch

    place = operator.as_owner(Home(home))
    name, typed = profile_and_rung(place, profile, rung)
    wish = Wish(longest, None if min_ctx is None else parse_ctx(min_ctx), headroom, goal or Goal.CHAT)
    has_wish = fastest or goal is not None or wish != Wish()
    if (fastest and longest) or sum(map(bool, (typed, has_wish, previous))) > 1:
        raise BadInput(
            "The rung was chosen in more than one way.",
            "Give one of RUNG, --previous, --fastest and --longest. The last two take --min-ctx and --headroom.",
            kind=ErrorKind.USAGE,
        )
    flags = server_flags(context)
    if flags and not typed:
        raise BadInput("Flags after -- need a rung to apply to.", "Name the rung before the --.", kind=ErrorKind.USAGE)
    other = place.profile_name(replace) if replace is not None else None
    restart = restart or other is not None
    target: str | Target | None = typed
    if not (typed or has_wish or previous):
        target = _ask(Switch(place, name, restart, other), as_json)
    with (
        operator.operating(place, name, sys.argv[1:]),
        showing_progress() as progress,
        home_lock.changing(place, progress),
    ):
        switch = Switch(place, name, restart, other, timeout, progress)
        switch.require_no_override()
        launch = (
            switch.back() if previous else switch.to(target or choose(switch.launcher(), wish, switch.leaving), flags)
        )
    why = "the previous choice" if previous else launch.target.why
    if as_json:
        output.document({**choice_json(switch, launch), "why": why, "replaced": other})
    else:
        _report(switch, launch, why)


def _ask(switch: "Switch", as_json: bool) -> Target:
    from glmlaunch.launch.ladder import ladder
    from glmlaunch.launch.refusals import figures
    from glmlaunch.service.choice.choose import admitted_rows

    switch.require_no_override()
    launcher = switch.launcher()
    admitted = admitted_rows(launcher)
    can_draw = sys.stdout.isatty() and switch.home.environ.get("TERM") not in ("dumb", "unknown")
    if can_draw and sys.stdin.isatty() and not as_json:
        from glmlaunch.cli.picker import pick

        return pick(switch.profile, [row for row in ladder(launcher) if not row.beaten_by])
    lines = [
        f"  {row.target}  {figures(row.record) if row.record else ''}".rstrip() for row in admitted if not row.beaten_by
    ]
    example = switch.home.command_line("use", switch.profile, admitted[0].target.typed)
    raise BadInput(
        "\n".join(["No rung was named, and there is no terminal to pick one on. Admitted:", *lines]),
        f"Name one, or pass --fastest or --longest: {example}",
        kind=ErrorKind.NO_RUNG,
    )


def choice_json(switch: "Switch", launch: "Launch | None") -> dict[str, Any]:
    saved = switch.home.selection(switch.profile)
    return {
        "profile": switch.profile,
        "rung": str(launch.rung) if launch else saved.rung,
        "name": launch.target.name if launch else saved.name,
        "target": launch and launch.target.typed,
        "args": launch.target.overlay.words if launch else [],
        "build": saved.build,
        "measurement": launch and launch.measurement.id,
        "previous": saved.previous and saved.previous.model_dump(),
        "restarted": switch.restart,
        "warnings": launch.warnings if launch else [],
    }


def _report(switch: "Switch", launch: "Launch", why: str) -> None:
    from glmlaunch.launch.refusals import figures

    build = switch.home.selection(switch.profile).build
    verb, pinned = "now runs" if switch.restart else "now uses", f" on the pinned build {build}" if build else ""
    output.say(f"{switch.profile} {verb} {launch.target}{pinned}: {figures(launch.measurement)}.")
    if why:
        output.say(f"It is {why}.")
    if switch.restart:
        return
    if switch.service is None:
        output.say(f"Start it: {switch.home.command_line('serve', switch.profile)}")
        return
    line = switch.home.command_line("use", switch.profile, launch.target.typed, "--restart")
    output.say(f"{switch.service.unit} takes it at its next start. To switch now: {line}")
