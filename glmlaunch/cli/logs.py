"""`logs`."""

import os
import signal
from typing import Annotated

import typer

from glmlaunch.cli.options import HomeOption, ProfileArgument
from glmlaunch.home import Home
from glmlaunch.service.unit.managed import Service


def logs(
    profile: ProfileArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=0, help="How many of the last lines.")] = 200,
    home: HomeOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each line.")] = False,
) -> None:
    """Show the journal of the profile's unit and of its watcher."""
    place = Home(home)
    service = Service.require(place, place.profile_name(profile))
    options = [f"--lines={lines}", *(["--follow"] if follow else []), *(["--output=json"] if as_json else [])]
    argv = service.manager.journal_argv(service.units, *options)
    # Python ignores this signal, and `logs -f | head` would never end.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(argv[0], argv)
