"""Remember what is slow to find out. A missing, damaged or read-only cache costs time and nothing else."""

import contextlib
import hashlib
import json
import marshal
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from glmlaunch.host.files import Signature, replace_file, signature
from glmlaunch.version import __version__

T = TypeVar("T")

# Within one tick of a coarse file-system clock, a file can change again and keep its timestamps.
_SETTLED_NS = 2_000_000_000


def cache_folder(environ: Mapping[str, str]) -> Path:
    return xdg_folder(environ, "XDG_CACHE_HOME", ".cache") / "glmlaunch"


def xdg_folder(environ: Mapping[str, str], variable: str, below_home: str) -> Path:
    if os.path.isabs(environ.get(variable, "")):
        return Path(environ[variable])
    return Path(environ.get("HOME") or os.path.expanduser("~"), below_home)


def is_settled(file: Signature) -> bool:
    return abs(time.time_ns() - file[-1]) > _SETTLED_NS


class Cache:
    """JSON values, one to a slot. With no folder it remembers nothing.

    One that `distrusts` finds everything out once more, and so corrects what is stored.
    """

    def __init__(self, folder: Path | None, *, distrusts: bool = False) -> None:
        self.folder = folder
        self.distrusts = distrusts

    def load(self, slot: str) -> Any:
        if self.folder is None or self.distrusts:
            return None
        try:
            checksum, _, body = self._path(self.folder, slot).read_bytes().partition(b"\n")
            # marshal reads the summaries of a thousand records in a third of JSON's time.
            return marshal.loads(body) if checksum == self._checksum(slot, body) else None
        except OSError:
            return None

    def store(self, slot: str, value: Any) -> None:
        if self.folder is not None:
            # The way through JSON turns enums and the like into the plain types that marshal takes.
            body = marshal.dumps(json.loads(json.dumps(value)))
            with contextlib.suppress(OSError):
                replace_file(self._path(self.folder, slot), self._checksum(slot, body) + b"\n" + body, durable=False)

    def about(
        self, topic: str, paths: Sequence[str], find_out: Callable[[], T], *, given: Any = None, fresh: bool = False
    ) -> T:
        """`find_out()`, which returns JSON data, remembered while `paths` and `given` stay as they are."""
        slot, files = f"{topic} {paths[0]}", [signature(path) for path in paths]
        key = _key(files, given)
        entry = None if fresh else self.load(slot)
        if entry and entry["key"] == key:
            return cast(T, entry["value"])
        settled = all(map(is_settled, files))
        value = find_out()
        if settled and files == [signature(path) for path in paths]:
            self.store(slot, {"key": key, "value": value})
        return value

    def known(self, topic: str, path: str) -> Any:
        """What `about` remembers of one file, or None."""
        entry = self.load(f"{topic} {path}")
        return entry["value"] if entry and entry["key"] == _key([signature(path)], None) else None

    @staticmethod
    def _path(folder: Path, slot: str) -> Path:
        return folder / f"{slot.partition(' ')[0]}-{hashlib.sha256(os.fsencode(slot)).hexdigest()[:24]}"

    @staticmethod
    def _checksum(slot: str, body: bytes) -> bytes:
        # With the versions, so that nothing is read by another release or another Python than the one that wrote it.
        digest = hashlib.sha256(os.fsencode(f"{__version__} {sys.implementation.cache_tag} {slot}"))
        digest.update(body)
        return digest.hexdigest().encode()


def _key(files: Sequence[Signature], given: Any) -> str:
    return hashlib.sha256(json.dumps([files, given], sort_keys=True).encode()).hexdigest()
