"""`start`, `stop` and `restart`."""

from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument, bounded
from glmlaunch.cli.progress import showing_progress
from glmlaunch.home import Home, operator
from glmlaunch.service.runs.keeping import SAVE_S
from glmlaunch.service.unit import lifecycle


def start(profile: ProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Start the profile's systemd unit, and wait until the server has generated a token."""
    _start(Home(home), profile, as_json, restart=False)


def restart(profile: ProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Stop the profile's server, start its systemd unit, and wait until it has generated a token.

    If the new start would be refused, as after a rebuild, the running server is left alone.
    """
    _start(Home(home), profile, as_json, restart=True)


def _start(home: Home, profile: str | None, as_json: bool, *, restart: bool) -> None:
    name = home.profile_name(profile)
    with showing_progress() as progress:
        server = lifecycle.start(operator.as_owner(home), name, progress, restart=restart)
    if as_json:
        facts = {"pid": server.pid, "rung": server.rung and str(server.rung), "address": server.address}
        output.document({"profile": name, "running": True, **facts})
    else:
        output.say(f"{name} is serving {server.rung} on {server.address}.")


def stop(
    profile: ProfileArgument = None,
    save_timeout: Annotated[
        float,
        typer.Option(
            metavar="S",
            min=0.001,
            envvar="GLMLAUNCH_SAVE_TIMEOUT",
            callback=bounded,
            help="Seconds allowed for saving the conversation. For a unit, set GLMLAUNCH_SAVE_TIMEOUT in it instead.",
        ),
    ] = SAVE_S,
    save_only: Annotated[
        bool, typer.Option("--save-only", help="Only save the conversation, for a supervisor that ends the server.")
    ] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop the profile's unit, or its server that was started by hand, and wait until it has gone.

    With `keep_conversations` in the profile, the conversation is saved first.
    """
    place = Home(home)
    name = place.profile_name(profile)
    with showing_progress() as progress:
        if save_only:
            lifecycle.save(place, name, progress, save_timeout)
        stopped = not save_only and lifecycle.stop(place, name, progress, save_timeout)
    if as_json:
        output.document({"profile": name, "stopped": stopped})
    elif not save_only:
        output.say(f"{name} has stopped." if stopped else f"{name} was not running.")
