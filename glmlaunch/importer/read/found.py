"""What reading gives. No field here ever holds a secret's value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from glmlaunch.core.flags import Flag
from glmlaunch.core.rung import Rung
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.engine.rungflags import RungFlags
from glmlaunch.models.hub import HubReference

Format = Literal["shell", "systemd", "quadlet", "llama-swap", "router", "compose", "dockerfile", "process"]

_JSON_KEYS = (
    "name", "binary", "model", "ctx", "n_cpu_moe", "cache_type_k", "cache_type_v", "spec_type", "spec_draft_n_max",
    "port",
)  # fmt: skip


class Place(NamedTuple):
    """Line 0 stands for the whole file."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file


class Note(NamedTuple):
    place: Place
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


class SecretReference(NamedTuple):
    """A secret that a launch needs.

    `variable` should hold the secret at launch. `file` is set when the original read it from that file.
    """

    flag: str | None
    variable: str
    file: str | None = None


class TableRung(NamedTuple):
    """An allowed combination: its `case` pattern, and the flags and variables that not all combinations share.

    `is_default` marks the one that the file starts as it stands.
    """

    label: str
    rung: Rung
    flags: tuple[Flag, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    is_default: bool = False
    says_draft_length: bool = True


@dataclass(frozen=True)
class FoundLaunch(RungFlags):
    """One launch as llama-server would take it. None means that the file does not say.

    For a container, `model`, `host` and `port` are as seen inside. The `host_*` fields and the paths in
    `flags` are always this machine's. With `rungs`, `flags` and `env` hold what all of them share. `guard` is what
    kept strangers from it, other than a key of its own.
    """

    place: Place
    name: str | None = None
    binary: str | None = None
    model: str | None = None
    host: str | None = None
    port: int | None = None
    rungs: tuple[TableRung, ...] | None = None
    flags: tuple[Flag, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    wrapper: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    folder: str | None = None
    search_path: str | None = None
    secrets: tuple[SecretReference, ...] = ()
    hub: HubReference | None = None
    image: str | None = None
    host_model: str | None = None
    host_address: str | None = None
    host_port: int | None = None
    engine: str = LLAMA_CPP.name
    guard: str | None = None

    def to_json(self) -> dict[str, object]:
        rungs = None if self.rungs is None else [str(entry.rung) for entry in self.rungs]
        return {key: getattr(self, key) for key in _JSON_KEYS} | {"rungs": rungs}


@dataclass(frozen=True)
class Reading:
    format: Format
    launches: list[FoundLaunch]
    warnings: list[Note]
    left_out: list[Note]
