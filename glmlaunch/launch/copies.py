"""A new profile from one that exists, in this home or among those that glmlaunch ships."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import tomli_w

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.home.template import as_path
from glmlaunch.home.unit_settings import copy_settings
from glmlaunch.host.files import create_file, file_error, replace_file
from glmlaunch.launch.new_profile import find_binary, typed_model
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import decode

# A home inside the package. In a checkout it links to the repository's own profiles and measurements.
_SHIPPED = Path(__file__).parent.parent / "shipped"
_LIBRARY_PATH = "LD_LIBRARY_PATH"


def copy_profile(home: Home, name: str, new: str, model: str | None = None, progress: Progress = SILENT) -> Path:
    """With its records, choice and pin, and with `model` on that file.

    The profile is written last, so a copy that was killed is no profile.
    """
    home.require_no_profile(new)
    source = home.profile_path(name)
    text = _text(source)
    if model:
        text = _with_values(text, source, {"model": as_path(model, home.environ)})
    copy_settings(home.environ, name, new, progress)
    # A reported record names no weights, so it would admit any quant.
    carry_over(home, name, home, new, with_reported=not model)
    path = home.create_profile(new, text)
    shutil.copymode(source, path)
    return path


def init_from(
    home: Home, shipped: str, new: str | None, binary: str | None, model: str | None, progress: Progress = SILENT
) -> Path:
    """A shipped profile with its reported records, on this machine's binary and model where they are given."""
    source = Home(_SHIPPED, home.environ)
    if (name := shipped.lower()) not in (names := source.profile_names()):
        copying = home.command_line("profile", "copy", shipped, "NEW")
        hint = f"It ships {', '.join(names)}. To copy one of yours: {copying}"
        raise BadInput(f"glmlaunch ships no profile '{shipped}'.", hint, kind=ErrorKind.NO_PROFILE)
    home.require_no_profile(new := new or name)
    values = {}
    if binary:
        if not os.path.isfile(found := find_binary(binary, home)):
            raise BadInput(f"The binary {found} is absent.", "Check --binary.", kind=ErrorKind.ABSENT)
        values["binary"] = as_path(found, home.environ)
        values[_LIBRARY_PATH] = as_path(os.path.dirname(found), home.environ)
    if model:
        values["model"] = as_path(typed_model(home, model, progress).path, home.environ)
    text = _with_values(_text(source.profile_path(name)), source.profile_path(name), values)
    carry_over(source, name, home, new, with_measured=False)
    return home.create_profile(new, text)


def carry_over(
    source: Home, name: str, home: Home, new: str, *, with_reported: bool = True, with_measured: bool = True
) -> None:
    """Copy a profile's records and choice. A record never changes, so one that is there already is that one."""
    records, folder = source.records(name), home.records(new).folder
    reported = {each.id for each in records.summaries() if each.reported}
    try:
        masked = {
            file: text for one in records.with_clear_secrets() for file, text in records.masked_files(one).items()
        }
        for file in _files(records.folder):
            copy = folder / file.relative_to(records.folder)
            wanted = with_reported if file.stem in reported else with_measured
            if wanted and not copy.exists():
                create_file(copy, masked[file] if file in masked else file.read_bytes())
        if source.selection_path(name).exists():
            replace_file(home.selection_path(new), source.selection_path(name).read_bytes())
        else:
            home.selection_path(new).unlink(missing_ok=True)
    except OSError as error:
        raise file_error("copy the records to", folder, error) from None


def _files(path: Path) -> Iterator[Path]:
    """Newest first, so that no pass is copied without the failure after it. Unlike a glob, it hides no error."""
    if path.is_dir():
        for entry in sorted(path.iterdir(), reverse=True):
            yield from _files(entry)
    elif path.is_file():
        yield path


def _text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise file_error("read", path, error) from None


def _with_values(text: str, path: Path, values: Mapping[str, str]) -> str:
    """Only those values change, so that the comments stay."""
    for key, value in values.items():
        pattern = rf"""(?mi)^[ \t]*(["']?){key}\1[ \t]*=[ \t]*("(?:[^"\\\n]|\\.)+"|'[^'\n]+')"""
        if not (found := re.search(pattern, text)):
            raise BadInput(
                f'{path} has no line of the form {key} = "..." to change.',
                "Copy it without that option, then edit the copy.",
            )
        text = text[: found.start()] + tomli_w.dumps({key: value}).rstrip("\n") + text[found.end() :]
    return text
