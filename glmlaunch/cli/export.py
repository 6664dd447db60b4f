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
    """Print the admitted rungs for another tool.

    `llama-swap` is a config whose models start through the gate; without PROFILE it has every profile.
    `router` is a preset for llama-server's router, where the gate does not apply.
    `shell` is a script with its own guard and hash check, for a host without Python.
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
