"""`init`."""

from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ModelOption, server_flags
from glmlaunch.core.profile import Profile
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home


def init(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The new profile's name. Optional with --from.")
    ] = None,
    binary: Annotated[
        str | None, typer.Option(metavar="B", help="llama-server: a path, or a name on PATH. Default: llama-server.")
    ] = None,
    model: ModelOption = None,
    shipped: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="SHIPPED",
            help="Copy a profile that comes with glmlaunch, and its measurements: glm-4.7.",
            autocompletion=lambda: ["glm-4.7"],
        ),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented profile.

    It needs NAME and --model, or --from. Flags after `--` become its args. An existing profile is never overwritten.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.launch.copies import init_from
    from glmlaunch.launch.new_profile import binary_on_path, init_profile

    place, flags = Home(home), server_flags(context)
    with showing_progress() as progress:
        if shipped and flags:
            raise BadInput("--from takes no flags after --.", "Put them in the profile's [args] once it is written.")
        if shipped:
            path = init_from(place, shipped, name, binary, model, progress)
            notes = _absent(place.profile(path.stem))
        elif name and model:
            path, notes = init_profile(place, name, binary or binary_on_path(place), model, flags, progress)
        else:
            lacking = " and ".join(what for what, given in (("a NAME", name), ("--model", model)) if not given)
            example = place.command_line("init", name or "NAME", "--model", model or "FILE.gguf")
            raise BadInput(f"init needs {lacking}.", f"For example: {example}", kind=ErrorKind.USAGE)
    for note in notes:
        output.note(note)
    if as_json:
        output.document({"profile": path.stem, "path": str(path), "warnings": notes})
    elif shipped:
        output.say(f"Wrote {path}\nSee which of its rungs can start here: {place.command_line('rungs', path.stem)}")
    else:
        output.say(f"Wrote {path}\nSee which rungs should fit: {place.command_line('plan', path.stem)}")


def _absent(profile: Profile) -> list[str]:
    """A shipped profile has its first operator's paths."""
    files = {"binary": profile.binary, "model": profile.model}
    return [f"{path} is absent. Correct `{key}` in the profile." for key, path in files.items() if not path.exists()]
