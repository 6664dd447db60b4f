"""`wait`."""

from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument, bounded
from glmlaunch.core.measurement import Task
from glmlaunch.home import Home
from glmlaunch.text import duration

PID_HELP = "The server's process ID. Default: the unit's server, or the one that runs."


def wait(
    profile: ProfileArgument = None,
    pid: Annotated[int | None, typer.Option(metavar="N", min=1, envvar="MAINPID", help=PID_HELP)] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", min=0.001, callback=bounded, help="Seconds to wait. Default: from the load time."),
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="H", help="The --host that `serve` was given.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="The --port that `serve` was given.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Wait until the profile's server has produced a token, and restore a conversation that was kept.

    Exits 4 if the server dies, its output is broken, its context size is not the rung's, or the time runs out.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.service.monitor.waiting import wait_for

    with showing_progress() as progress:
        ready = wait_for(Home(home), profile, pid=pid, timeout_s=timeout, host=host, port=port, progress=progress)
    server = ready.server
    if as_json:
        rung = server.rung and str(server.rung)
        waited_s = round(ready.waited_s, 2)
        output.document(
            {"ready": True, "pid": server.pid, "rung": rung, "address": server.address, "waited_s": waited_s}
        )
    else:
        verb = "is generating" if ready.task is Task.TEXT else "answers"
        output.say(f"{server.rung or 'The server'} {verb} on {server.address}, after {duration(ready.waited_s)}.")
