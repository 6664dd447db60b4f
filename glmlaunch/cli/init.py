"""`init`."""

from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, server_flags
from glmlaunch.home import Home
from glmlaunch.launch.new_profile import init_profile


def init(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new profile's name.")],
    binary: Annotated[str, typer.Option(metavar="B", help="llama-server: a path, or a name on PATH.")],
    model: Annotated[str, typer.Option(metavar="M", help="The GGUF file; of a split model, the first.")],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented profile.

    Flags after `--` become its args. An existing profile is never overwritten.
    """
    place = Home(home)
    path, notes = init_profile(place, name, binary, model, server_flags(context))
    for note in notes:
        output.note(note)
    if as_json:
        output.document({"profile": name, "path": str(path), "warnings": notes})
    else:
        output.say(f"Wrote {path}\nSee which rungs should fit: {place.command_line('plan', name)}")
