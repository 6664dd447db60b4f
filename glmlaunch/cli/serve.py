"""`serve` and `verify`."""

import os
import shlex
import time
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import (
    HomeOption,
    JsonOption,
    ProfileArgument,
    RungArgument,
    bounded,
    profile_and_rung,
    server_flags,
)
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host.cache import Cache
from glmlaunch.launch import admission
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.refusals import figures

_RETRY_S = 1.0


def serve(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    host: Annotated[str | None, typer.Option(metavar="H", help="Listen here instead of the profile's host.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="Listen here instead of the profile's port.")] = None,
    wait: Annotated[
        float, typer.Option(metavar="S", min=0, callback=bounded, help="Retry for S seconds what would exit 75.")
    ] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command instead of starting it.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Gate a rung, then become llama-server.

    Flags after `--` go to the server, and must have been measured like any other.
    """
    deadline, waiting_for = time.monotonic() + wait, None
    while True:
        try:
            place = Home(home)
            if wait and not os.path.isdir(place.path):
                raise NotNow(
                    f"The home {place.path} is absent.", "Mount its disk, or correct --home.", kind=ErrorKind.ABSENT
                )
            name, typed = profile_and_rung(place, profile, rung)
            launcher = Launcher(place, name, flags=server_flags(context), host=host, port=port)
            launch = admission.admit(launcher, typed, strict=not dry_run)
            break
        except NotNow as error:
            if time.monotonic() >= deadline:
                raise
            if error.kind != waiting_for:
                waiting_for = error.kind
                output.note(f"Waiting: {error.message}")
            time.sleep(min(_RETRY_S, max(deadline - time.monotonic(), 0)))
    for warning in launch.warnings:
        output.warn(warning)
    why = f"; {launch.target.why}" if launch.target.why else ""
    output.note(f"{'Would serve' if dry_run else 'Serving'} {name} {launch.target}: {figures(launch.measurement)}{why}")
    if as_json:
        output.document(
            {
                "profile": name,
                "rung": str(launch.rung),
                "argv": launch.command.masked_argv,
                "env": launch.command.masked_env,
                "measurement": launch.measurement.id,
                "warnings": launch.warnings,
                "name": launch.target.name,
                "target": launch.target.typed,
                "args": launch.target.overlay.words,
                "why": launch.target.why,
                "cwd": launch.command.cwd,
            }
        )
    elif dry_run:
        variables = [f"{key}={value}" for key, value in launch.command.masked_env.items()]
        output.say(shlex.join(["env", "-i", "-C", launch.command.cwd, *variables, *launch.command.masked_argv]))
    if not dry_run:
        launch.exec()


def verify(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    deep: Annotated[bool, typer.Option("--deep", help="Ignore the cache, and compare whole-model hashes too.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every check of `serve`, and exit as it would.

    A taken port or VRAM is only a warning, so this works beside the running server.
    """
    from glmlaunch.launch import verification

    place = Home(home)
    if deep:
        place.cache = Cache(None)
    name, typed = profile_and_rung(place, profile, rung)
    result = verification.verify(Launcher(place, name, flags=server_flags(context)), typed, deep=deep)
    if as_json:
        checks = {
            check.name: {
                "status": check.status,
                "detail": check.detail,
                "hint": check.error.hint if check.error else None,
            }
            for check in result.checks
        }
        output.document(
            {
                "verdict": result.verdict,
                "checks": checks,
                "profile": name,
                "rung": str(result.target.rung),
                "target": result.target.typed,
            }
        )
    else:
        from glmlaunch.cli import render

        rows = [(render.status(check.status), check.name, check.detail) for check in result.checks]
        render.show(render.table(("", "", ""), rows), "", f"{name} {result.target}: {result.verdict}")
    if result.error:
        output.note(result.error.hint)
        raise typer.Exit(result.error.exit_code)
