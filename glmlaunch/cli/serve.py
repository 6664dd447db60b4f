"""`serve` and `verify`."""

import os
import shlex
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
from glmlaunch.cli.output import Notes
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host.cache import Cache
from glmlaunch.launch.access import require_key
from glmlaunch.launch.launcher import Launcher
from glmlaunch.service.runs import serving


def serve(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    host: Annotated[str | None, typer.Option(metavar="H", help="Listen here instead of the profile's host.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="Listen here instead of the profile's port.")] = None,
    wait: Annotated[
        float,
        typer.Option(metavar="S", min=0, callback=bounded, help="Wait up to S seconds for a busy port, GPU or disk."),
    ] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command instead of starting it.")] = False,
    needs_key: Annotated[
        bool, typer.Option("--require-key", help="Refuse to start without an API key, on any address.")
    ] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that a rung has passed a probe with today's setup, then run llama-server.

    Flags after `--` go to the server. The rung must have been probed with them.
    Without RUNG, it starts the profile's `fallback` if memory is taken or the selected rung keeps crashing.
    """

    def look() -> tuple[Launcher, str | None]:
        place = Home(home)
        if wait and not os.path.isdir(place.path):
            raise NotNow(
                f"The home {place.path} is absent.", "Mount its disk, or correct --home.", kind=ErrorKind.ABSENT
            )
        name, typed = profile_and_rung(place, profile, rung)
        return Launcher(place, name, flags=server_flags(context), host=host, port=port), typed

    launch = serving.await_launch(look, wait_s=wait, dry_run=dry_run, progress=Notes())
    if needs_key:
        require_key(launch.command)
    serving.announce(launch, Notes(), "Would serve" if dry_run else "Serving")
    if as_json:
        output.document(
            {
                "profile": launch.profile,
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
                "instead_of": launch.fallback and launch.fallback.instead_of.typed,
                "quick_tokens": launch.quick_tokens,
            }
        )
    elif dry_run:
        variables = [f"{key}={value}" for key, value in launch.command.masked_env.items()]
        output.say(shlex.join(["env", "-i", "-C", launch.command.cwd, *variables, *launch.command.masked_argv]))
    if not dry_run:
        serving.become(Home(home), launch)


def verify(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    deep: Annotated[bool, typer.Option("--deep", help="Ignore the cache, and compare whole-model hashes too.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the checks of `serve` and list their results, without starting a server.

    It exits as `serve` would, except that a taken port or memory, and a missing secret, tool or worker, are only
    warnings. So it works beside the running server.
    """
    from glmlaunch.launch import verification

    place = Home(home)
    if deep:
        place.cache = Cache(place.cache.folder, distrusts=True)
    name, typed = profile_and_rung(place, profile, rung)
    result = verification.verify(Launcher(place, name, flags=server_flags(context)), typed, deep=deep)
    if as_json:
        checks = {
            check.name: {"status": check.status, "detail": check.detail, "hint": check.error and check.error.hint}
            for check in result.checks
        }
        target = {"rung": str(result.target.rung), "target": result.target.typed}
        output.document({"verdict": result.verdict, "checks": checks, "profile": name, **target})
    else:
        from glmlaunch.cli import render

        rows = [(render.status(check.status), check.name, check.detail) for check in result.checks]
        render.show(render.table(("", "", ""), rows), "", f"{name} {result.target}: {result.verdict}")
    if result.error:
        output.note(result.error.hint)
        raise typer.Exit(result.error.exit_code)
