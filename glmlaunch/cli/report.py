"""`report`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, did_you_mean
from glmlaunch.home import Home
from glmlaunch.host.files import file_error, replace_file
from glmlaunch.launch.launcher import Launcher

FORMATS = ("md", "csv", "html")
_SPELLINGS = {name: name for name in FORMATS} | {"markdown": "md", "txt": "md", "htm": "html"}


def report(
    profile: ProfileArgument = None,
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="F",
            help="md, csv or html. Default: by the output's suffix, else md.",
            autocompletion=lambda: FORMATS,
        ),
    ] = None,
    path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write this file instead of stdout.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a report of which launch to run, and of all that was measured.

    Markdown is for a bug report, CSV for a spreadsheet, and HTML is one page with plots. Secrets and the paths
    of home folders are left out.
    """
    from glmlaunch.report import as_csv, as_html, as_markdown, gather

    path = None if path == Path("-") else path
    kind = _format(format_name, path)
    facts = gather(Launcher(Home(home), profile))
    text = {"md": as_markdown, "csv": as_csv, "html": as_html}[kind](facts)
    if path:
        _write(path, text.encode())
    if as_json:
        written = path and os.path.abspath(path)
        output.document({"profile": facts.profile, "format": kind, "path": written, "text": None if path else text})
    elif path:
        output.note(f"Wrote {path}")
    else:
        sys.stdout.buffer.write(text.encode())


def _format(typed: str | None, path: Path | None) -> str:
    word = (typed or (path.suffix[1:] if path else "") or "md").lower()
    if word in _SPELLINGS:
        return _SPELLINGS[word]
    problem = f"'{typed}' is not a format of a report." if typed else f"The suffix of {path} names no format."
    raise BadInput(problem, f"{did_you_mean(word, _SPELLINGS)}Pass --format with one of: {', '.join(FORMATS)}.")


def _write(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device is written to, never replaced.
            path.write_bytes(data)
        else:
            replace_file(path.resolve(), data)
    except OSError as error:
        raise file_error("write", path, error) from None
