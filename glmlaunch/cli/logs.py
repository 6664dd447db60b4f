"""`logs`, and the answer to `start`, `stop` and `restart`, which are systemctl's."""

import os
import signal
from collections.abc import Callable
from typing import Annotated

import typer

from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.host.systemd import Manager
from glmlaunch.service.unit.managed import Service, unit_name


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


def _pointing_to_systemctl(verb: str) -> Callable[..., None]:
    def command(profile: ProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
        """Print the systemctl line that does this for the profile."""
        place = Home(home)
        name = place.profile_name(profile)
        if service := Service.find(place, name):
            hint = f"Run: {service.manager.command_line(verb, service.unit)}"
        else:
            hint = (
                f"{name} has no unit yet. Install one: {place.command_line('unit', name, '--install')}\n"
                f"Then run: {Manager(False, place.environ).command_line(verb, unit_name(name))}\n"
                f"Or run it in this terminal: {place.command_line('serve', name)}"
            )
        raise BadInput(f"glmlaunch leaves `{verb}` to systemd.", hint, kind=ErrorKind.USAGE)

    return command


start, stop, restart = map(_pointing_to_systemctl, ("start", "stop", "restart"))
