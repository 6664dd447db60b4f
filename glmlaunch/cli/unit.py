"""`unit`."""

import sys
from functools import partial
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home

_of_worker = partial(typer.Option, rich_help_panel="A worker")


def unit(
    profile: ProfileArgument = None,
    user: Annotated[bool, typer.Option("--user", help="Make a user unit, which needs no root.")] = False,
    install: Annotated[bool, typer.Option("--install", help="Write the unit and reload systemd.")] = False,
    watcher: Annotated[bool, typer.Option("--watcher", help="Print the unit of the hang watcher instead.")] = False,
    run_as: Annotated[
        str | None, typer.Option(metavar="USER", help="The system unit's user. Default: the home's owner.")
    ] = None,
    worker: Annotated[bool, _of_worker("--worker", help="The unit of an RPC worker. It needs no profile.")] = False,
    listen: Annotated[
        str | None, _of_worker(metavar="IP[:PORT]", help="The address of this machine to listen on.")
    ] = None,
    allow: Annotated[
        list[str] | None, _of_worker(metavar="LIST", help="The addresses or networks that may connect.")
    ] = None,
    binary: Annotated[str | None, _of_worker(metavar="B", help="Default: ggml-rpc-server on the PATH.")] = None,
    device: Annotated[str | None, _of_worker(metavar="LIST", help="The devices to offer. Default: all.")] = None,
    threads: Annotated[int | None, _of_worker(metavar="N", min=1, help="For a worker that offers its CPU.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print or install the systemd units that serve a profile and watch it, or the unit of an RPC worker."""
    from glmlaunch.home.operator import operating
    from glmlaunch.service.unit.install import plan_unit
    from glmlaunch.service.unit.worker_unit import WorkerWish, plan_worker

    if worker and (profile or user or watcher):
        raise BadInput(
            "A worker has no profile or watcher, and only a system unit can limit who connects to it.",
            "Leave out PROFILE, --user and --watcher.",
            kind=ErrorKind.USAGE,
        )
    if not worker and (listen or allow or binary or device or threads):
        raise BadInput(
            "--listen, --allow, --binary, --device and --threads apply only to a worker's unit.",
            "Add --worker, or leave them out.",
            kind=ErrorKind.USAGE,
        )
    place = Home(home)
    name, address = None if worker else place.profile_name(profile), None
    with operating(place, name, sys.argv[1:]):
        if name:
            planned = plan_unit(place, name, user=user, run_as=run_as)
        else:
            wish = WorkerWish(binary, listen, allow or (), device, threads, run_as)
            planned, address = plan_worker(wish, place.environ)
        if install:
            planned.install()
    steps = planned.next_steps() if install else []
    for warning in planned.warnings:
        output.warn(warning)
    if as_json:
        files = [{"path": str(planned.folder / file), "text": text} for file, text in planned.texts.items()]
        output.document(
            {
                "profile": name,
                "unit": planned.name,
                "scope": planned.manager.scope,
                "installed": install,
                "run_as": planned.run_as,
                **files[0],
                "companions": files[1:],
                "worker": address,
                "next": steps,
                "warnings": planned.warnings,
            }
        )
    elif install:
        output.say(f"Wrote {' and '.join(planned.texts)} in {planned.folder}, and reloaded systemd. Next:")
        last = place.command_line("status", name) if name else f'in the server\'s profile: workers = ["{address}"]'
        for step in (*steps, last):
            output.say(f"  {step}")
    else:
        output.verbatim(list(planned.texts.values())[-1 if watcher else 0].rstrip("\n"))
