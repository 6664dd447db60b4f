"""What a command names besides its weights: files, values that only the build can judge, and a wrapper."""

import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from glmlaunch.core import roles
from glmlaunch.core.command import Command
from glmlaunch.core.profile import absolute
from glmlaunch.engine.build import Build
from glmlaunch.engine.llamacpp.log import rejected
from glmlaunch.errors import BadInput, NotNow
from glmlaunch.home import Home
from glmlaunch.host.hashes import file_hash

# A probe proves every flag that binds. Paths are left out, since what they name can change under a cached answer.
_UNPROVED_FLAGS = roles.HARMLESS_FLAGS - roles.PATH_FLAGS - {"--host", "--port", *roles.SECRET_FLAGS}


def require_paths(command: Command) -> None:
    for flag in command.all_flags:
        names = command.table.names(flag.name)
        if roles.INPUT_PATH_FLAGS.isdisjoint(names):
            continue
        path, wants_folder = flag.values[0], not roles.FOLDER_FLAGS.isdisjoint(names)
        try:
            is_folder = stat.S_ISDIR(os.stat(os.path.join(command.cwd, path)).st_mode)
        except PermissionError:
            # The service's user may see what this one may not.
            continue
        except OSError:
            hint = "Create it, or correct the path in the profile."
            raise NotNow(f"{flag.name} names {path}, which is absent.", hint, kind="absent") from None
        if is_folder != wants_folder:
            wanted = "a folder" if wants_folder else "a file"
            raise BadInput(f"{flag.name} names {path}, which is not {wanted}.", "Correct the path in the profile.")


def require_values(build: Build, command: Command) -> None:
    """Have the build parse the harmless values, which may have changed since the probe."""
    specs = ((flag, command.table.require(flag.name)) for flag in command.all_flags)
    unproved = [flag for flag, spec in specs if spec.value_count and not _UNPROVED_FLAGS.isdisjoint(spec.names)]
    if unproved and (problem := build.complaint_about(*(word for flag in unproved for word in flag.words))):
        raise rejected(problem)


def has_api_key(command: Command) -> bool:
    """llama-server takes a key file with no key in it, and then asks for none."""
    if command.env.get("LLAMA_API_KEY", "").strip(","):
        return True
    for flag in command.all_flags:
        if command.table.canonical(flag.name) == "--api-key-file":
            path = Path(command.cwd, flag.values[0])
            try:
                # Reading a pipe would take the key from the server.
                lines = path.read_bytes().split(b"\n") if path.is_file() else [b"?"]
            except OSError:
                return True
            if any(line and not line.startswith(b"#") for line in lines):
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
