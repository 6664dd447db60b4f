"""`status`."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home

if TYPE_CHECKING:
    from glmlaunch.engine.process import Server
    from glmlaunch.service.monitor.live import Meter
    from glmlaunch.service.monitor.status import Status

_REFRESH_S = 2


def status(
    profile: ProfileArgument = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh it in place, until Ctrl-C.")] = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print it in Prometheus's text format.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what is running, how fast it is, and whether a restart would be allowed.

    Without PROFILE, it shows every profile of the home.
    """
    from glmlaunch.cli.status_view import screen
    from glmlaunch.service.monitor.status import status_of

    if sum((watch, prometheus, as_json)) > 1:
        raise BadInput(
            "Only one output format can be used at a time.",
            "Give one of --watch, --prometheus and --json.",
            kind=ErrorKind.USAGE,
        )
    place = Home(home)
    is_overview = profile is None and len(place.profile_names()) > 1
    names = place.profile_names() if is_overview else [place.profile_name(profile)]
    meters: dict[Server, Meter] = {}

    def look() -> list["Status"]:
        return [status_of(Home(home), name, meters) for name in names]

    def text() -> str:
        return "\n\n".join(screen(place, each) for each in look())

    if as_json:
        documents = [each.to_json() for each in look()]
        output.document({"profiles": documents} if is_overview else documents[0])
    elif prometheus:
        from glmlaunch.service.monitor.prometheus import exposition

        output.verbatim(exposition(look()).rstrip("\n"))
    elif watch:
        # That is how it is meant to end.
        with contextlib.suppress(KeyboardInterrupt):
            _refresh(text)
    else:
        output.say(text())


def _refresh(text: Callable[[], str]) -> None:
    """A pipe gets one screen after another."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            began = time.monotonic()
            if console.is_interactive:
                live.update(Text(output.fitted(text(), sys.stdout)), refresh=True)
            else:
                console.out(output.printable(text()) + "\n", highlight=False)
            time.sleep(max(began + _REFRESH_S - time.monotonic(), _REFRESH_S / 4))
