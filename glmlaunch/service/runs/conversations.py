"""The conversations that a profile keeps on disk, and which launches may read them."""

import contextlib
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from glmlaunch.core import variables
from glmlaunch.core.flags import Role
from glmlaunch.core.schema import Model
from glmlaunch.home import Home
from glmlaunch.home.references import model_key
from glmlaunch.host.files import replace_file
from glmlaunch.launch.launcher import Prepared
from glmlaunch.service.runs.ledger import Ledger

_LEAVES_CACHE_ALONE = Role.HARMLESS | Role.SPEED_ONLY | Role.SPECULATION | Role.PROMPT_CACHE | Role.OWNED | Role.WEIGHTS


def cache_identity(prepared: Prepared) -> dict[str, str]:
    """Everything that decides what a slot's file means. The file names none of it, and the server checks none.

    Builds have changed the meaning of a cache without changing the file's version, so only the same one is trusted.
    """
    setup, table = prepared.setup, prepared.command.table
    flags = [flag for flag in prepared.command.all_flags if not table.spec(flag.name).has(_LEAVES_CACHE_ALONE)]
    own = [name for name in setup.env if name.startswith("LLAMA_") and variables.can_vary(name)]
    parts = {
        "model, adapter or RoPE setting": model_key(setup, table),
        "projector": [file.sample_sha256 for file in setup.weights if file.role == "projector"],
        "KV type": prepared.target.rung.kv,
        "build": sorted((file.role, file.sha256) for file in setup.build),
        "flag that may change the KV cache": (sorted(flags), sorted((name, setup.env[name]) for name in own)),
    }
    return {part: hashlib.sha256(repr(value).encode()).hexdigest()[:16] for part, value in parts.items()}


class Saved(Model):
    """One slot's conversation. `checksums` are by file name. It `was_spared` if a stop kept it over a shorter one."""

    name: str
    tokens: int
    identity: dict[str, str]
    checksums: dict[str, str]
    was_spared: bool = False


class Index(Model):
    """The conversations by slot. `elsewhere` is the folder of their files, if the profile names one of its own."""

    slots: dict[int, Saved] = {}
    elsewhere: str | None = None


@dataclass(frozen=True)
class Store:
    """A folder beside a profile's ledger that only its owner can open. A file counts once the index lists it."""

    folder: Path

    @classmethod
    def all_of(cls, home: Home, profile: str) -> list["Store"]:
        """Those that exist, of this user and of the system unit."""
        return [cls(one.conversations) for one in Ledger.all_of(home, profile) if os.path.isdir(one.conversations)]

    @property
    def prefix(self) -> str:
        """Of the names of its files, which tells them from others in a folder that the profile names."""
        return f"glmlaunch-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}-"

    def read(self) -> Index:
        try:
            return Index.model_validate_json((self.folder / "index.json").read_bytes())
        except (OSError, ValidationError):
            return Index()

    def write(self, index: Index) -> None:
        """Then delete what it does not list, such as the half of a file that a killed save left."""
        before = self.read()
        try:
            replace_file(self.folder / "index.json", index.model_dump_json().encode())
        except OSError:
            self._sweep(before, keep=before)
            raise
        self._sweep(before, keep=index)
        self._sweep(index, keep=index)

    def discard(self) -> None:
        self._sweep(self.read(), keep=Index())
        shutil.rmtree(self.folder)

    def _sweep(self, index: Index, keep: Index) -> None:
        folder = Path(index.elsewhere or self.folder)
        for path in {*folder.glob(f"{self.prefix}*"), *map(folder.joinpath, _names(index))}:
            if path.name not in _names(keep) or index.elsewhere != keep.elsewhere:
                with contextlib.suppress(OSError):
                    path.unlink()


def _names(index: Index) -> list[str]:
    return [name for saved in index.slots.values() for name in saved.checksums]
