"""What a command names besides its weights: files, values that only the build can judge, and a wrapper."""

import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import FlagSpec, Role, Setting
from glmlaunch.core.profile import absolute
from glmlaunch.core.secrets import keys_in
from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.build import Build
from glmlaunch.engine.llamacpp.log import rejected
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host.hashes import file_hash


def require_paths(command: Command) -> None:
    for flag in command.all_flags:
        spec = command.table.spec(flag.name)
        if not spec.has(Role.INPUT):
            continue
        path, wants_folder = flag.values[0], spec.has(Role.INPUT_FOLDER)
        try:
            is_folder = stat.S_ISDIR(os.stat(os.path.join(command.cwd, path)).st_mode)
        except PermissionError:
            # The service's user may see what this one may not.
            continue
        except OSError:
            hint = "Create it, or correct the path in the profile."
            raise NotNow(f"{flag.name} names {path}, which is absent.", hint, kind=ErrorKind.ABSENT) from None
        if is_folder != wants_folder:
            wanted = "a folder" if wants_folder else "a file"
            raise BadInput(f"{flag.name} names {path}, which is not {wanted}.", "Correct the path in the profile.")


def require_values(build: Build, command: Command) -> None:
    """Have the build parse the harmless values, which may have changed since the probe."""
    unproved = [flag for flag in command.all_flags if _is_unproved(command.table.require(flag.name))]
    if unproved and (problem := build.complaint_about(*(word for flag in unproved for word in flag.words))):
        raise rejected(problem)


def _is_unproved(spec: FlagSpec) -> bool:
    """A probe proves every other flag. Paths are left out, since what they name can change under a cached answer."""
    return bool(spec.value_count) and spec.has(Role.HARMLESS) and not spec.has(Role.PATH | Role.OWNED | Role.SECRET)


def has_api_key(command: Command) -> bool:
    """llama-server takes a key file with no key in it, and then asks for none."""
    if command.env.get(API_KEY, "").strip(","):
        return True
    for flag in command.all_flags:
        if flag.name in command.table.names(Setting.API_KEY_FILE):
            path = Path(command.cwd, flag.values[0])
            try:
                # Reading a pipe would take the key from the server.
                if not path.is_file() or keys_in(path.read_text(errors="replace")):
                    return True
            except OSError:
                return True
    return False


def find_wrapper(words: Sequence[str], home: Home, env: Mapping[str, str]) -> tuple[str, ...]:
    if not words:
        return ()
    name, *arguments = words
    path = absolute(name, home.path, home.environ) if "/" in name else name
    found = shutil.which(path, path=env.get("PATH", os.defpath))
    if found is None:
        raise BadInput(f"The wrapper {name} is not a program here.", "Install it, or give its full path.")
    return (os.path.abspath(found), *arguments)


def script_hashes(command: Command, home: Home) -> dict[str, str]:
    """The scripts among the wrapper's words, by name: an edit to one can add any flag or variable."""
    paths = (os.path.join(command.cwd, word) for word in command.wrapper)
    return {os.path.basename(path): file_hash(path, home.cache) for path in paths if _is_script(path)}


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.endswith((".sh", ".py")) or file.read(2) == b"#!"
