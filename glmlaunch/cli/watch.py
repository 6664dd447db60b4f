"""`watch`."""

import signal
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument, bounded
from glmlaunch.cli.output import Notes
from glmlaunch.cli.wait import PID_HELP
from glmlaunch.home import Home


def watch(
    profile: ProfileArgument = None,
    pid: Annotated[int | None, typer.Option(metavar="N", min=1, help=PID_HELP)] = None,
    stall: Annotated[
        float | None,
        typer.Option(
            metavar="S",
            min=0.001,
            envvar="GLMLAUNCH_STALL",
            callback=bounded,
            help="Seconds without progress that count as a hang. Default: five prompt batches' time, at least 60.",
        ),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """End the profile's server if it hangs, or if every request to it fails.

    Exits 4 after it has ended one, and 0 when the server ends by itself. `unit` installs it beside the server.
    """
    from glmlaunch.service.monitor.watch import watch as watch_server

    # That is how its unit is stopped, and it has nothing to clean up or to complain of.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    place = Home(home)
    name = place.profile_name(profile)
    ended = watch_server(place, name, pid=pid, stall_s=stall, progress=Notes())
    if as_json:
        output.document({"profile": name, "pid": ended, "hung": False})
    else:
        output.say(f"The server (PID {ended}) has ended by itself.")
