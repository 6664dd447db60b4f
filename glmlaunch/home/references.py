"""What each model is known to predict: `references/MODEL/KV-KIND.json`, shared by all profiles."""

import hashlib
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, ValidationError

from glmlaunch.core.flags import FlagTable, Role
from glmlaunch.core.measurement import Fidelity
from glmlaunch.core.passage import Passage
from glmlaunch.core.rung import KV_TYPES, Rung
from glmlaunch.core.schema import Model, first_problem
from glmlaunch.core.setup import Setup
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.gate.differences import is_rewritten
from glmlaunch.home import Home, upgrade
from glmlaunch.host.files import file_error, file_errors, replace_file

SHORT = "short"
_KV_TYPE = "|".join(KV_TYPES)
_FILE = re.compile(rf"({_KV_TYPE})(\.({_KV_TYPE}))?-({SHORT}|\d+)\.json")


class Reference(Model):
    """A passage as one passing launch saw it. `noise` is that launch against itself, in other batches."""

    format: Literal[1] = 1
    profile: str
    rung: str
    label: str
    version: str
    passage: Passage
    noise: Fidelity | None = None
    taken: AwareDatetime | None = None

    @property
    def kv_bits(self) -> float:
        return Rung.parse(self.rung).kv_bits

    def label_for(self, profile: str, version: str) -> str:
        """With its profile and its build, where those are others."""
        where = "" if profile == self.profile else f"{self.profile} "
        return f"{where}{self.label}" + ("" if version == self.version else f" on build {self.version}")


def model_key(setup: Setup, table: FlagTable) -> str:
    """Equal for launches that should predict alike: the same weights, and the same settings that change the model."""
    weights = [(file.header_sha256, file.sample_sha256) for file in setup.own_weights]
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

    Each KV type has files of its own, so a more precise launch adds to them and replaces nothing. A model file that
    was rewritten in place may be damaged, so it `is_held` to any references of what was there, and adds none.
    """

    def __init__(self, home: Home, setup: Setup, table: FlagTable) -> None:
        self._own_folder = self.folder = home.path / "references" / model_key(setup, table)
        self.is_held = False
        if not _has_reference(self.folder):
            measured = (one for name in home.profile_names() for one in home.records(name).measured_setups())
            earlier = [one.weights for one in measured if is_rewritten(one, setup)]
            keys = (model_key(setup.model_copy(update={"weights": weights}), table) for weights in earlier)
            folders = filter(_has_reference, map(self.folder.with_name, keys))
            self.folder, self.is_held = max(folders, key=_last_taken, default=self.folder), bool(earlier)

    def best(self, kind: str = SHORT) -> Reference | None:
        """The one with the most precise cache."""
        found = map(_read, sorted(self.folder.glob(f"*-{kind}.json")))
        return max(found, key=lambda reference: reference.kv_bits, default=None)

    def add(self, reference: Reference, kind: str = SHORT, *, alone: bool = False) -> None:
        """With `alone` all others go, once this one is safe."""
        if self.is_held and not alone:
            return
        path = self._own_folder / f"{Rung.parse(reference.rung).kv.replace(':', '.')}-{kind}.json"
        stored = reference.model_copy(update={"taken": datetime.now(UTC).replace(microsecond=0)})
        with file_errors("write", path):
            replace_file(path, stored.model_dump_json().encode())
            for other in set(path.parent.iterdir()) - {path} if alone else ():
                if _FILE.fullmatch(other.name):
                    other.unlink()


def _has_reference(folder: Path) -> bool:
    return any(folder.glob(f"*-{SHORT}.json"))


def _last_taken(folder: Path) -> datetime:
    return max(reference.taken for reference in map(_read, folder.glob(f"*-{SHORT}.json")) if reference.taken)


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
    return reference if reference.taken else reference.model_copy(update={"taken": upgrade.written(path)})
