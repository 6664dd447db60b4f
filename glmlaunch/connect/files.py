"""Put our entries into a client's JSON or TOML file, and keep everything else in it."""

import json
import os
import re
import tomllib
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Table

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.host.files import file_error, replace_file
from glmlaunch.text import decode


class AtLeast(int):
    """A number that leaves a larger one of the user's alone."""


@dataclass(frozen=True)
class ClientFile:
    """Each of the `entries` replaces the value at its path of keys."""

    path: Path
    entries: dict[tuple[str, ...], Any]

    @property
    def text(self) -> str:
        """The entries alone, to paste."""
        return self._merged("")

    def new_content(self) -> bytes | None:
        """None if the file has the entries already. Raises if it can't be rewritten without loss."""
        if not os.path.lexists(self.path):
            return self.text.encode()
        status = self.path.stat()
        if not (self.path.is_file() and status.st_mode & 0o222 and os.access(self.path, os.W_OK)):
            raise ValueError("it is not a file that this user may write")
        if status.st_nlink > 1:
            raise ValueError("it has hard links, which a new file would not share")
        raw = self.path.read_bytes()
        old = decode(raw, self.path)
        new = self._merged(old)
        return None if new == old else (new.replace("\n", "\r\n") if b"\r\n" in raw else new).encode()

    def _merged(self, text: str) -> str:
        is_toml = self.path.suffix == ".toml"
        parse = tomllib.loads if is_toml else _parse_json
        wanted = self._with_entries(parse(text))
        if wanted == parse(text):
            return text
        new = tomlkit.dumps(self._with_entries(tomlkit.parse(text))) if is_toml else _json_like(text, wanted)
        # tomlkit keeps comments, but a table that it adds among dotted keys takes in the keys that follow.
        if parse(new) != wanted:
            raise ValueError("the new table can't be added without moving other settings")
        if is_toml and not all(comment in new for comment in re.findall(r"(?m)^[ \t]*(#.*)", text)):
            raise ValueError("a comment would go with the settings that are replaced")
        return new

    def _with_entries(self, document: Any) -> Any:
        for keys, value in self.entries.items():
            _put(document, keys, value)
        return document


def write_all(files: Sequence[ClientFile]) -> dict[Path, str | None]:
    """The files that changed, each with its backup if it existed. If one can't be merged, none is written."""
    contents = {}
    for file in files:
        try:
            contents[file.path] = file.new_content()
        except (ValueError, ArithmeticError, RecursionError, TOMLKitError, OSError, BadInput) as error:
            reason = str(getattr(error, "strerror", error)).rstrip(".")
            raise BadInput(
                f"{file.path} can't be rewritten without loss: {reason}. Nothing was changed.",
                f"Merge these settings by hand.\n\n{to_paste(files)}",
                kind=ErrorKind.FILE,
            ) from None
    return {path: _write(path, content) for path, content in contents.items() if content is not None}


def to_paste(files: Sequence[ClientFile]) -> str:
    return "\n".join(f"# {file.path}\n{file.text}" for file in files).rstrip()


def _write(path: Path, content: bytes) -> str | None:
    """A link stays a link. The backup lies beside it, and so outside the repository of dotfiles that it may lead to."""
    real, backup = path.resolve(), None
    try:
        if real.exists():
            backup = next(name for number in count(1) if not os.path.lexists(name := f"{path}.{number}.bak"))
            replace_file(Path(backup), real.read_bytes(), like=real)
        replace_file(real, content, like=real if backup else None)
    except OSError as error:
        raise file_error("write", path, error) from None
    return backup


def _put(table: Any, keys: Sequence[str], value: Any) -> None:
    key, *inner = keys
    if not isinstance(table, MutableMapping):
        raise ValueError(f"'{key}' belongs in a table, and there is another value in that table's place")
    old = table.get(key)
    if inner and key in table:
        _put(old, inner, value)
    elif isinstance(old, Table) and isinstance(value, dict):
        # In place, because the comment above the next table counts as a part of this one.
        for stale in old.keys() - value.keys():
            del old[stale]
        old.update(value)
    elif not (isinstance(value, AtLeast) and isinstance(old, int) and old > value):
        table[key] = reduce(lambda nested, name: {name: nested}, reversed(inner), value)


def _parse_json(text: str) -> Any:
    if not text.strip():
        return {}
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"at line {error.lineno} it has a comment, or something else that is not plain JSON") from None
    if _pieces(_json_like(text, document)) != _pieces(text):
        raise ValueError("it repeats a key, or has a number or an escape that would not come out the same")
    return document


def _pieces(text: str) -> list[str | Decimal]:
    """Without the whitespace, and with each number as its exact value."""
    found = re.findall(r'([0-9][0-9.eE+-]*)|("(?:\\.|[^"\\])*"|\S)', text)
    return [Decimal(number) if number else other for number, other in found]


def _json_like(text: str, document: Any) -> str:
    """With the indent of `text`, and with escapes if that has them."""
    indent = re.search(r'^[ \t]+(?=")', text, re.MULTILINE)
    has_escapes = text.isascii() and "\\u" in text
    return json.dumps(document, indent=indent[0] if indent else 2, ensure_ascii=has_escapes) + "\n"
