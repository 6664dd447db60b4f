"""`export`."""

import sys
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, ErrorKind, did_you_mean
from glmlaunch.home import Home
from glmlaunch.launch.launcher import Launcher

FORMATS = ("llama-swap", "router", "shell")


def export(
    format_name: Annotated[
        str, typer.Argument(metavar="FORMAT", help="llama-swap, router or shell.", autocompletion=lambda: FORMATS)
    ],
    profile: ProfileArgument = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the rungs that `serve` would start, in the format of another tool.

    `llama-swap` is a config that starts each model with `glmlaunch serve`. Without PROFILE it has every profile.
    `router` is a preset for llama-server's router, which starts models without glmlaunch's checks.
    `shell` is a script that checks the rung, the build and the model itself, for a host without Python.
    """
    from glmlaunch.export import router_preset, shell_script, swap_config

    kind = format_name.lower().replace("_", "-")
    if kind not in FORMATS:
        raise BadInput(
            f"'{format_name}' is not a format to export.",
            f"{did_you_mean(kind, FORMATS)}Write glmlaunch export FORMAT [PROFILE], with one of: {', '.join(FORMATS)}.",
            kind=ErrorKind.USAGE,
        )
    place = Home(home)
    if kind == "llama-swap":
        names = (profile is None and place.profile_names()) or [place.profile_name(profile)]
        result = swap_config([Launcher(place, name) for name in names])
    else:
        result = (router_preset if kind == "router" else shell_script)(Launcher(place, profile))
    for warning in result.warnings:
        output.warn(warning)
    if as_json:
        rungs = [entry.to_json() for entry in result.entries]
        output.document({"format": kind, "text": result.text, "rungs": rungs, "warnings": result.warnings})
    else:
        # A file, not a message: its bytes must not depend on the locale.
        sys.stdout.buffer.write(result.text.encode(errors="surrogateescape"))
