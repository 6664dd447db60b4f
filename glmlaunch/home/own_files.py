"""Which files in a home glmlaunch wrote. Whatever deletes anything there asks this module first.

A name is never enough: a record and a choice must read as one, and a pinned copy must hash to its folder's name.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from glmlaunch.core.measurement import Measurement
from glmlaunch.core.selection import Selection
from glmlaunch.core.setup import EXECUTABLE
from glmlaunch.engine.build import is_own_library, library_role
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.home.records import RECORD_ID
from glmlaunch.host.hashes import file_hash

_COPY = re.compile(r"[0-9a-f]{16}")
_IN_A_COPY = re.compile(r"bin/llama-server|(bin|lib)(/lib[^/]+\.so[^/]*)?")
_UNFINISHED_COPY = re.compile(r"\.[0-9a-f]{16}\.[0-9a-f]{8}")
_HALF_REMOVED = re.compile(r"\.removed-[0-9a-f]{8}")
_UNFINISHED_FILE = re.compile(r"\..+\.(toml|json|log|gitignore)\.[0-9a-f]{8}\.tmp|\.trial-\d+\.tmp")
_FOLDERS_WITH_FILES = ("profiles", "selected", "builds", "references/*", "measurements/*", "measurements/*/*")


def build_name(files: Iterable[tuple[str, str | None]]) -> str:
    """The name of a build's copy, from the role and the SHA-256 of each of its files."""
    return hashlib.sha256("\n".join(f"{role} {sha256}" for role, sha256 in files).encode()).hexdigest()[:16]


def copies(home: Home) -> list[Path]:
    """The folders that `pin` made and nobody has changed."""
    return [folder for folder in sorted(home.path.glob("builds/*")) if is_copy(home, folder)]


def is_copy(home: Home, folder: Path) -> bool:
    if not (_COPY.fullmatch(folder.name) and _holds_only_a_build(folder)):
        return False
    own = (path for path in map(str, folder.glob("*/*")) if is_own_library(path) and not os.path.islink(path))
    files = [(EXECUTABLE, str(folder / "bin/llama-server")), *sorted((library_role(path), path) for path in own)]
    try:
        return build_name((role, file_hash(path, home.cache)) for role, path in files) == folder.name
    except OSError:
        return False


def unfinished_name(copy: Path) -> Path:
    """Where a copy lies while it is written or removed."""
    return copy.with_name(f".{copy.name}.{os.urandom(4).hex()}")


def half_removed_name(records: Path) -> Path:
    """Where a profile's records lie while they are removed."""
    return records.with_name(f".removed-{os.urandom(4).hex()}")


def _holds_only_a_build(folder: Path) -> bool:
    inside = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    return folder.is_dir() and not folder.is_symlink() and all(map(_IN_A_COPY.fullmatch, inside))


def records_in(folder: Path) -> list[Path]:
    """The records in one profile's folder. Where a link leads is the operator's own arrangement."""
    files = (path for path in sorted(folder.glob("*/*.toml")) if RECORD_ID.fullmatch(path.stem))
    linked = folder.is_symlink()
    return [path for path in files if not (linked or path.parent.is_symlink()) and _reads_as(Measurement, path)]


def is_choice(path: Path) -> bool:
    return _reads_as(Selection, path)


def _reads_as(kind: type[Measurement] | type[Selection], path: Path) -> bool:
    try:
        return path.is_file() and bool(kind.from_toml(path.read_bytes(), path))
    except (OSError, GlmlaunchError):
        return False


def unfinished_copies(home: Home) -> list[Path]:
    folders = sorted(home.path.glob("builds/.*"))
    return [folder for folder in folders if _UNFINISHED_COPY.fullmatch(folder.name) and _holds_only_a_build(folder)]


def half_removed(home: Home) -> list[Path]:
    """Folders that a killed command left, and that hold records or nothing at all."""
    folders = (path for path in sorted(home.path.glob("measurements/.*")) if _HALF_REMOVED.fullmatch(path.name))
    return [one for one in folders if records_in(one) or (one.is_dir() and all(map(Path.is_dir, one.rglob("*"))))]


def unfinished_files(home: Home) -> Iterator[Path]:
    """The temporary files of a killed command. Each has the random mark that `replace_file` gave it."""
    for folder in _FOLDERS_WITH_FILES:
        for path in sorted(home.path.glob(f"{folder}/.*.tmp")):
            is_hidden = any(part.startswith(".") for part in path.parent.relative_to(home.path).parts)
            if _UNFINISHED_FILE.fullmatch(path.name) and path.is_file() and not (path.is_symlink() or is_hidden):
                yield path
