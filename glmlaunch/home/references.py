"""What each model is known to predict: `references/MODEL/KV-KIND.json`, shared by all profiles."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from glmlaunch.core.flags import FlagTable, Role
from glmlaunch.core.measurement import Fidelity
from glmlaunch.core.passage import Passage
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import Model, first_problem
from glmlaunch.core.setup import Setup
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.host.files import file_error, replace_file

SHORT = "short"
# These help the model, and don't change what it predicts from a text.
_HELPERS = ("draft model", "projector")


class Reference(Model):
    """A passage as one passing launch saw it. `noise` is that launch against itself, in other batches."""

    format: Literal[1] = 1
    profile: str
    rung: str
    label: str
    version: str
    passage: Passage
    noise: Fidelity | None = None

    @property
    def kv_bits(self) -> float:
        return Rung.parse(self.rung).kv_bits

    def label_for(self, profile: str, version: str) -> str:
        """With its profile and its build, where those are others."""
        where = "" if profile == self.profile else f"{self.profile} "
        return f"{where}{self.label}" + ("" if version == self.version else f" on build {self.version}")


def model_key(setup: Setup, table: FlagTable) -> str:
    """Equal for launches that should predict alike: the same weights, and the same settings that change the model."""
    weights = [(file.header_sha256, file.sample_sha256) for file in setup.weights if file.role not in _HELPERS]
    settings = [(table.spec(flag.name), " ".join(flag.values)) for flag in setup.passed_flags]
    settings += [(spec, value) for name, value in setup.env.items() if (spec := table.set_by(name))]
    changes = sorted(
        # The weights stand for their paths.
        (spec.name, [scale for _, scale in spec.paths(value)] if spec.has(Role.PATH) else [spec.normal(value)])
        for spec, value in settings
        if spec.has(Role.CHANGES_MODEL)
    )
    return hashlib.sha256(repr((weights, changes)).encode()).hexdigest()[:16]


class References:
    """One model's references. A `kind` is SHORT, for the probe's passage, or the depth of an audit's.

    Each KV type has files of its own, so a more precise launch adds to them and replaces nothing.
    """

    def __init__(self, home: Home, setup: Setup, table: FlagTable) -> None:
        self.folder = home.path / "references" / model_key(setup, table)

    def best(self, kind: str = SHORT) -> Reference | None:
        """The one with the most precise cache."""
        found = map(_read, sorted(self.folder.glob(f"*-{kind}.json")))
        return max(found, key=lambda reference: reference.kv_bits, default=None)

    def is_newer_than(self, record: Path) -> bool:
        """Whether all of the probe's references were taken after that record."""
        return all(path.stat().st_mtime > record.stat().st_mtime for path in self.folder.glob(f"*-{SHORT}.json"))

    def add(self, reference: Reference, kind: str = SHORT, *, alone: bool = False) -> None:
        """With `alone` all others go, once this one is safe."""
        path = self.folder / f"{Rung.parse(reference.rung).kv.replace(':', '.')}-{kind}.json"
        try:
            replace_file(path, reference.model_dump_json().encode())
            for other in set(self.folder.glob("*.json")) - {path} if alone else ():
                other.unlink()
        except OSError as error:
            raise file_error("write", path, error) from None


def _read(path: Path) -> Reference:
    try:
        reference = Reference.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise file_error("read", path, error) from None
    except ValidationError as error:
        raise BadInput(
            f"The reference {path} is damaged: {first_problem(error)}.",
            "Restore it, or probe a rung that you trust with --renew-reference.",
            kind=ErrorKind.DAMAGED,
        ) from None
    return reference
