"""The arguments that commands share, their completion, and telling a profile from a rung."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from glmlaunch.core.flags import Flag
from glmlaunch.core.profile import match_name
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, did_you_mean
from glmlaunch.gate.speed import Goal
from glmlaunch.home import Home

# As seconds, about the most that poll(2) can wait.
_LARGEST = 2e6


def profile_and_rungs(home: Home, words: Sequence[str | None]) -> tuple[str, list[str]]:
    """A first word is a profile if one has that name, else a rung of the only profile."""
    typed = [word for word in words if word is not None]
    names = home.profile_names()
    if typed and match_name(typed[0], names):
        return home.profile_name(typed[0]), typed[1:]
    if not typed or "/" in typed[0]:
        if typed and typed[0].endswith(".toml"):
            raise BadInput(f"{typed[0]} is a path.", "Give the profile's name, and its home with --home DIR.")
        return home.profile_name(), typed
    if len(names) == 1:
        profile = home.profile(names[0])
        if profile.rung_name(typed[0].partition("@")[0]):
            return names[0], typed
        raise BadInput(
            f"There is no profile or rung named '{typed[0]}' in {home.path}.",
            f"{did_you_mean(typed[0], [*names, *profile.rungs])}The profile here is {names[0]}.",
            kind=ErrorKind.NO_PROFILE,
        )
    return home.profile_name(typed[0]), typed[1:]


def profile_and_rung(home: Home, profile: str | None, rung: str | None) -> tuple[str, str | None]:
    name, rungs = profile_and_rungs(home, [profile, rung])
    if len(rungs) > 1:
        raise BadInput(f"{' and '.join(rungs)} are two rungs.", "Name one.", kind=ErrorKind.USAGE)
    return name, rungs[0] if rungs else None


def server_flags(context: typer.Context) -> list[Flag]:
    """The flags after `--`."""
    return list(context.obj or ())


def _rung_words(home: Home, name: str) -> list[str]:
    measured = [record.label for record in home.records(name).summaries()]
    return [*home.profile(name).rungs, *dict.fromkeys(measured)]


def complete_profile(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        home = Home(ctx.params.get("home"))
        names = home.profile_names()
        words = [*names, *(_rung_words(home, names[0]) if len(names) == 1 and incomplete else [])]
    except GlmlaunchError:
        return []
    return [word for word in words if word.startswith(incomplete)]


def complete_rung(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        home = Home(ctx.params.get("home"))
        words = _rung_words(home, profile_and_rungs(home, [ctx.params.get("profile")])[0])
    except GlmlaunchError:
        return []
    return [word for word in words if word.startswith(incomplete)]


def complete_words(ctx: typer.Context, incomplete: str) -> list[str]:
    """For an argument `words` that mixes profiles and rungs: the rungs are those of the last profile typed."""
    try:
        home = Home(ctx.params.get("home"))
        names = home.profile_names()
        typed = [name for word in ctx.params.get("words") or () if (name := match_name(word, names))]
        if not typed:
            return complete_profile(ctx, incomplete)
        words = _rung_words(home, typed[-1])
    except GlmlaunchError:
        return []
    if ctx.params["words"][-1] not in names:
        words += names
    return [word for word in words if word.startswith(incomplete)]


def bounded(value: float | None) -> float | None:
    """For an option in seconds. `inf` is a fair way to say no limit, and more than a system call takes."""
    if value is not None and math.isnan(value):
        raise typer.BadParameter("nan is not a number.")
    return value and min(value, _LARGEST)


HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="The home. Default: `$GLMLAUNCH_HOME`, else `~/.config/glmlaunch`."),
]
GoalOption = Annotated[
    Goal | None,
    typer.Option(
        "--for",
        metavar="chat|agent",
        case_sensitive=False,
        help="What to be fastest at: a chat, which is mostly decode, or a coding agent's whole session.",
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="M", help="A GGUF file (of a split model, the first), or ORG/REPO[:QUANT] on Hugging Face."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
ProfileArgument = Annotated[
    str | None,
    typer.Argument(metavar="[PROFILE]", help="Optional if the home has only one.", autocompletion=complete_profile),
]
RungArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUNG]", help="A rung or its name. Default: the selected one.", autocompletion=complete_rung
    ),
]
RungsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[RUNG]...", help="Rungs or their names.", autocompletion=complete_rung)
]
