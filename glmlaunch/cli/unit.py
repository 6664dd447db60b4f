"""`unit`."""

import sys
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.home import Home


def unit(
    profile: ProfileArgument = None,
    user: Annotated[
        bool, typer.Option("--user", help="A unit for your own service manager; it needs no root.")
    ] = False,
    install: Annotated[bool, typer.Option("--install", help="Write the unit and reload systemd.")] = False,
    run_as: Annotated[
        str | None, typer.Option(metavar="USER", help="The system unit's user. Default: the home's owner.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print or install the systemd unit that serves a profile."""
    from glmlaunch.home.operator import operating
    from glmlaunch.service.install import plan_unit

    place = Home(home)
    name = place.profile_name(profile)
    with operating(place, name, sys.argv[1:]):
        planned = plan_unit(place, name, user=user, run_as=run_as)
        if install:
            planned.install()
    steps = planned.next_steps() if install else []
    for warning in planned.warnings:
        output.warn(warning)
    if as_json:
        output.document(
            {
                "profile": name,
                "unit": planned.name,
                "scope": planned.manager.scope,
                "path": str(planned.path),
                "installed": install,
                "run_as": planned.run_as,
                "text": planned.text,
                "next": steps,
                "warnings": planned.warnings,
            }
        )
    elif install:
        output.say(f"Wrote {planned.path} and reloaded systemd. Next:")
        for step in (*steps, place.command_line("status", name)):
            output.say(f"  {step}")
    else:
        output.verbatim(planned.text.rstrip("\n"))
