"""The measurements of one profile: `RUNG[@TAG]/ID.toml` and `ID.log`, written once and never changed."""

import contextlib
import os
import re
import shlex
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from glmlaunch.core.conversation import Conversation
from glmlaunch.core.measurement import Coverage, Damaged, Measurement, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import Model, encode_toml
from glmlaunch.core.setup import Setup
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, GlmlaunchError
from glmlaunch.gate.decision import History
from glmlaunch.home import upgrade
from glmlaunch.host.cache import Cache, is_settled
from glmlaunch.host.files import create_file, file_error, file_errors, listing, replace_file, signature

RECORD_ID = re.compile(r"\d{8}T\d{6}\d*Z-[a-z]+-\w+")
_STAMP = "%Y%m%dT%H%M%S"
_LARGEST_RECORD_BYTES = 16 * 2**20


def read_measurement(path: Path, salt: str) -> Measurement:
    return upgrade.measurement(Measurement.from_toml(path.read_bytes(), path), salt, BY_NAME)


class Records:
    """The stored measurements of one profile."""

    def __init__(self, folder: Path, cache: Cache, salt: str) -> None:
        self.salt = salt
        self.folder = folder
        self.cache = cache
        self._histories: dict[Rung, History] = {}
        self._known_places: dict[Rung, dict[str, str]] = {}

    def rungs(self, within: Rung | None = None) -> list[Rung]:
        """The rungs with a folder here, their own or a variant's; with `within`, only those that it includes."""
        prefix = f"{within.triple.folder}+" if within else ""
        found = filter(None, (_rung_of(name) for name in self._folders if name.startswith(prefix)))
        return [rung for rung in found if within is None or within.includes(rung)]

    def path(self, rung: Rung, record_id: str, suffix: str = ".toml") -> Path:
        return self.folder / self._places(rung).get(record_id, rung.folder) / f"{record_id}{suffix}"

    def ids(self, rung: Rung) -> list[str]:
        return sorted(self._places(rung))

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        """The folders of each rung and its variants, by the rung's own."""
        folders: dict[str, list[str]] = {}
        for name in listing(self.folder):
            folders.setdefault(name.partition("@")[0], []).append(name)
        return folders

    def _places(self, rung: Rung) -> dict[str, str]:
        """The folder of each record."""
        if rung not in self._known_places:
            self._known_places[rung] = {
                record_id: folder
                for folder in self._folders.get(rung.folder, ())
                for name in listing(self.folder / folder)
                if name.endswith(".toml") and RECORD_ID.fullmatch(record_id := name.removesuffix(".toml"))
            }
        return self._known_places[rung]

    def read(self, rung: Rung, record_id: str) -> Measurement:
        path = self.path(rung, record_id)
        with file_errors("read", path):
            if not path.is_file() or path.stat().st_size > _LARGEST_RECORD_BYTES:
                raise BadInput(
                    f"{path} is damaged: it is not a regular file, or is too large for a record.", "Remove it."
                )
            measurement = read_measurement(path, self.salt)
        if measurement.rung != str(rung) or path.parent.name != rung.folder + measurement.variant.suffix:
            raise BadInput(f"{path} is misplaced: it measured {measurement.label}.", "Move it to that rung's folder.")
        return measurement

    def history(self, rung: Rung) -> History:
        if rung not in self._histories:
            self._histories[rung] = self._read_history(rung)
        return self._histories[rung]

    def summaries(self) -> list[Summary]:
        """Of every rung."""
        return [record for rung in self.rungs() for record in self.history(rung).records]

    def measured_setups(self) -> list[Setup]:
        return list({id(record.setup): record.setup for record in self.summaries() if not record.reported}.values())

    def with_clear_secrets(self) -> list[Path]:
        return [self.path(Rung.parse(one.rung), one.id) for one in self.summaries() if one.has_clear_secrets]

    def masked_files(self, path: Path) -> dict[Path, bytes]:
        """A record and its log, as they are without the values that may not be shown."""
        stored, log = Measurement.from_toml(path.read_bytes(), path), path.with_suffix(".log")
        logs = {log: upgrade.masked_log(stored, log.read_text(errors="replace"), BY_NAME)} if log.exists() else {}
        # The log goes first, since only the record tells what to look for.
        texts = logs | {path: upgrade.masked(stored, self.salt, BY_NAME).to_toml()}
        return {file: encode_toml(text) for file, text in texts.items()}

    def mask_secrets(self) -> list[Path]:
        """Write the records that hold secrets again without them. Each admits what it did before."""
        for path in (paths := self.with_clear_secrets()):
            with file_errors("write", path):
                for file, content in self.masked_files(path).items():
                    replace_file(file, content)
        self.forget()
        return paths

    def forget(self) -> None:
        """Look at the disk again at the next question."""
        self._histories.clear()
        self._known_places.clear()
        self.__dict__.pop("_folders", None)

    def require_writable(self) -> None:
        """Find out before a long load that its result could not be stored."""
        trial = self.folder / f".trial-{os.getpid()}.tmp"
        with file_errors("write to", self.folder):
            create_file(trial, bytes(256 * 1024))
            trial.unlink()

    def add(self, measurement: Measurement, log: str) -> Summary:
        rung = Rung.parse(measurement.rung)
        self.forget()
        record_id = self._new_id(rung, measurement.kind)
        path = self.folder / (rung.folder + measurement.variant.suffix) / f"{record_id}.toml"
        text = encode_toml(measurement.to_toml())
        try:
            create_file(path, text)
        except OSError as error:
            raise _rescue(file_error("write", path, error), path, text) from None
        finally:
            self.forget()
        # The record goes first: with room for only one of the two, it is the one to keep.
        with contextlib.suppress(OSError):
            create_file(path.with_suffix(".log"), log.encode(errors="replace"))
        return measurement.summary(record_id)

    def _new_id(self, rung: Rung, kind: str) -> str:
        stamp = datetime.now(UTC).replace(tzinfo=None, microsecond=0)
        for record_id in self.ids(rung):
            with contextlib.suppress(ValueError, OverflowError):
                stamp = max(stamp, datetime.fromisoformat(record_id[:15]) + timedelta(seconds=1))
        return f"{stamp.strftime(_STAMP)}Z-{kind}-{os.urandom(3).hex()}"

    def _read_history(self, rung: Rung) -> History:
        """Parsing a record takes milliseconds, so their summaries are cached, each for as long as its file stays."""
        root, places = str(self.folder), self._places(rung)
        slot = f"records {root}/{rung.folder}"
        cached = (self.cache.load(slot) if places else None) or {"shared": [], "rows": {}}
        shared = _SharedParts(cached["shared"])
        records, damaged, keep = [], [], {}
        for record_id in sorted(places):
            try:
                file = signature(f"{root}/{places[record_id]}/{record_id}.toml")
            except OSError:
                file = [0]
            row = cached["rows"].get(record_id)
            if row and row["file"] == file:
                summary = Summary.model_validate({**row["summary"], **shared.of(row)})
            else:
                try:
                    summary = self.read(rung, record_id).summary(record_id)
                except GlmlaunchError as error:
                    damaged.append(Damaged(id=record_id, problem=error.message))
                    continue
                row = _row(summary, file, shared)
                summary = summary.model_copy(update=shared.of(row))
            records.append(summary)
            if is_settled(file):
                keep[record_id] = row
        if keep != cached["rows"]:
            self.cache.store(slot, {"shared": shared.stored(), "rows": keep})
        return History(tuple(records), tuple(damaged))


@cache
def _rung_of(folder: str) -> Rung | None:
    with contextlib.suppress(BadInput):
        rung = Rung.from_folder(folder)
        if rung.spec is not None and rung.folder == folder:
            return rung
    return None


class _SharedParts:
    """The parts that most records of a rung have alike. Each is stored once, and is one object for all of them."""

    KINDS: ClassVar[dict[str, type[Model]]] = {"setup": Setup, "coverage": Coverage, "conversation": Conversation}

    def __init__(self, stored: list[tuple[str, dict[str, Any]]]) -> None:
        self._all = [(field, self.KINDS[field].model_validate(part)) for field, part in stored]

    def stored(self) -> list[tuple[str, dict[str, Any]]]:
        return [(field, part.model_dump()) for field, part in self._all]

    def of(self, row: dict[str, Any]) -> dict[str, Model]:
        return dict(self._all[place] for place in row["shared"])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {repr(part): place for place, (_, part) in enumerate(self._all)}

    def place(self, field: str, part: Model) -> int:
        place = self._places.setdefault(repr(part), len(self._all))
        if place == len(self._all):
            self._all.append((field, part))
        return place


def _row(summary: Summary, file: list[int], shared: _SharedParts) -> dict[str, Any]:
    fields = summary.model_dump(mode="json", exclude={*shared.KINDS, "stored_speed"}, exclude_defaults=True)
    fields["speed"] = summary.speed.model_dump_json(exclude_defaults=True)
    places = [shared.place(field, part) for field, part in summary if field in shared.KINDS and part]
    return {"file": file, "shared": places, "summary": fields}


def _rescue(error: GlmlaunchError, path: Path, text: bytes) -> GlmlaunchError:
    """A measurement can have taken an hour, so one that can't be stored goes to another disk, or into the message."""
    import tempfile

    with contextlib.suppress(OSError):
        copy = Path(tempfile.mkdtemp(prefix="glmlaunch-")) / path.name
        create_file(copy, text)
        move = shlex.join(["install", "-D", "-m", "644", str(copy), str(path)])
        error.hint = f"The record is safe in {copy}. Once there is room and access: {move}"
        return error
    error.hint = f"Once there is room and access, save the following as {path}:\n\n{text.decode()}"
    return error
