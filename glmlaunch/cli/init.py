"""`init`."""

from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, server_flags
from glmlaunch.home import Home


def init(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new profile's name.")],
    binary: Annotated[str, typer.Option(metavar="B", help="llama-server: a path, or a name on PATH.")],
    model: Annotated[
        str,
        typer.Option(
            metavar="M", help="A GGUF file (of a split model, the first), or ORG/REPO[:QUANT] on Hugging Face."
        ),
    ],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented profile.

    Flags after `--` become its args. An existing profile is never overwritten.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.launch.new_profile import init_profile

    place = Home(home)
    with showing_progress() as progress:
        path, notes = init_profile(place, name, binary, model, server_flags(context), progress)
    for note in notes:
        output.note(note)
    if as_json:
        output.document({"profile": name, "path": str(path), "warnings": notes})
    else:
        output.say(f"Wrote {path}\nSee which rungs should fit: {place.command_line('plan', name)}")
