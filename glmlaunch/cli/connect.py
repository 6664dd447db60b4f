"""`connect`."""

import re
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, complete_profile
from glmlaunch.connect.clients import CLIENTS, Settings
from glmlaunch.connect.connection import Connection, connection_to
from glmlaunch.connect.files import to_paste, write_all
from glmlaunch.errors import BadInput, ErrorKind, did_you_mean
from glmlaunch.home import Home
from glmlaunch.text import duration

_IN_JSON = ("model", "window", "max_output", "timeout_s", "key_variable", "warnings")


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    return [*CLIENTS, *(() if ctx.params.get("words") else complete_profile(ctx, incomplete))]


def connect(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROFILE] CLIENT", help=f"CLIENT is one of {', '.join(CLIENTS)}.", autocompletion=_complete
        ),
    ] = None,
    write: Annotated[
        bool, typer.Option("--write", help="Merge the settings into the client's files, and keep a backup.")
    ] = False,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The server's address, if the client uses a proxy or another name."),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the settings that connect a coding agent or an SDK to your server.

    They are for the running rung, or else the selected one. The token limits fit its context, and the timeouts fit its
    measured speed. An API key is never printed: the settings name the variable that holds it.
    """
    *named, typed = words or [""]
    if (client := typed.lower().replace("_", "-")) not in CLIENTS or len(named) > 1:
        raise BadInput(
            f"'{typed}' is not a client." if typed and client not in CLIENTS else "Name one client.",
            f"{did_you_mean(client, CLIENTS)}Write glmlaunch connect [PROFILE] CLIENT, with: {', '.join(CLIENTS)}.",
            kind=ErrorKind.USAGE,
        )
    if url is not None and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise BadInput("--url takes an address without a login or a query.", "Write it as in http://gpu-box:8080.")
    place = Home(home)
    profile = place.profile_name(*named)
    to = connection_to(place, profile, url and url.rstrip("/").removesuffix("/v1"))
    settings = CLIENTS[client](to, place.environ)
    for warning in to.warnings:
        output.warn(warning)
    backups = write_all(settings.files) if write else {}
    if as_json:
        files = [
            {"path": str(one.path), "text": one.text, "written": one.path in backups, "backup": backups.get(one.path)}
            for one in settings.files
        ]
        facts = {name: getattr(to, name) for name in _IN_JSON}
        output.document({"client": client, "base_url": settings.base_url, **facts, "env": settings.env, "files": files})
        return
    output.note(
        f"The profile {profile} {'serves' if to.is_running else 'is not running. It will serve'} {to.model} at "
        f"{settings.base_url}, with a window of {to.window:,} tokens and a timeout of {duration(to.timeout_s)}."
    )
    if not settings.files:
        output.note("This client has no settings file. Set these variables:")
    elif write:
        for file in settings.files:
            kept = f" The old file is kept as {backup}." if (backup := backups.get(file.path)) else ""
            output.say(f"Wrote {file.path}.{kept}" if file.path in backups else f"{file.path} is up to date.")
    else:
        output.note("Merge these settings into the client's files, or let --write do it.")
        output.verbatim(to_paste(settings.files) + "\n")
    _say_how_to_start(to, settings)


def _say_how_to_start(to: Connection, settings: Settings) -> None:
    if settings.note:
        output.note(settings.note)
    if to.url.startswith("https:"):
        output.note(
            "The server's certificate must name the host in that address; if it names another, pass --url. "
            f"If it is self-signed, set {settings.ca_variable} to its file."
        )
    if to.key_variable and not to.key_export:
        output.note(f"Where the client starts, {to.key_variable} must hold the server's API key.")
    if settings.files:
        output.say("Start the client with:")
    output.verbatim("\n".join(filter(None, (to.key_export, settings.use))))
