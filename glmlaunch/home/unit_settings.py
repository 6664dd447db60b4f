"""The files beside a profile's unit that hold its key and its variables. They lie outside the home, and out of git."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.host.cache import xdg_folder
from glmlaunch.progress import Progress

SETTINGS_FOLDER = "glmlaunch.d"
KEY, VARIABLES = ".key", ".env"


def config_folder(environ: Mapping[str, str], *, user: bool) -> Path:
    """What %E stands for in a user unit, or in a system unit."""
    return xdg_folder(environ, "XDG_CONFIG_HOME", ".config") if user else Path("/etc")


def settings_file(environ: Mapping[str, str], profile: str, suffix: str, *, user: bool) -> Path:
    return config_folder(environ, user=user) / SETTINGS_FOLDER / f"{profile}{suffix}"


def may_exist(path: Path) -> bool:
    """Also where its folder is closed to this user."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def copy_settings(environ: Mapping[str, str], profile: str, new: str, progress: Progress) -> None:
    """Give a new name the key and variables of a profile. The old files stay: another home can have that name too."""
    for user in (False, True):
        for suffix in (KEY, VARIABLES):
            old, copy = (settings_file(environ, name, suffix, user=user) for name in (profile, new))
            if not os.path.lexists(old):
                if suffix == KEY and may_exist(old):
                    progress.warn(f"This user can't see whether {old} exists. If it does, copy it to {copy.name}.")
                continue
            if os.path.lexists(copy):
                _require_same(old, copy)
                continue
            try:
                with old.open("rb") as source, open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    shutil.copyfileobj(source, file)
            except OSError as error:
                line = shlex.join([*([] if user else ["sudo"]), "cp", "-p", str(old), str(copy)])
                raise BadInput(
                    f"{new} needs a copy of {old}, which can hold its API key, and that failed: {error.strerror}.",
                    f"Copy it yourself, then run this command again: {line}",
                    kind=ErrorKind.API_KEY,
                ) from None
            progress.note(f"Copied {old} to {copy.name}.")


def _require_same(old: Path, copy: Path) -> None:
    """One that this user can't read is taken for the copy that the operator was asked to make."""
    with contextlib.suppress(OSError):
        if old.read_bytes() != copy.read_bytes():
            raise BadInput(
                f"{copy} exists and differs from {old}, so the server would get another key or other variables.",
                "If it is left from a profile that is gone, remove it. Otherwise choose another name.",
                kind=ErrorKind.API_KEY,
            )
