"""What the files in a home share: TOML, a format number, and errors that name the key."""

import re
import tomllib
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.text import decode

PROFILE_FORMAT = 1
# Of records and choices.
FORMAT = 2
# tomllib's memory grows with the square of the parts of one key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
# A path can have bytes that are not UTF-8, and TOML can't. Each is stored as a code point for private use.
_STORED_BYTES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_RESTORED_BYTES = {stored: escaped for escaped, stored in _STORED_BYTES.items()}


class Model(BaseModel):
    # Deferred, so that `serve` builds only the validators that it uses.
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


def parse_toml(raw: bytes, source: object, hint: str, newest: int) -> dict[str, Any]:
    """Parse a versioned file. Errors give the place and never the text, which can hold a secret."""
    text = decode(raw, source).translate(_RESTORED_BYTES)
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise BadInput(f"{source}: line {line} has a key with over 64 dots, which no setting has.", hint)
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid TOML: {error}.", hint) from None
    version = data.get("format", newest)
    if type(version) is not int or version < 1:
        raise BadInput(f"{source}: format must be a whole number.", f"Write format = {newest}.")
    if version > newest:
        raise BadInput(
            f"{source} is in format {version}, newer than this glmlaunch reads ({newest}).",
            "Upgrade glmlaunch.",
            kind=ErrorKind.NEWER_FORMAT,
        )
    return data


def encode_toml(text: str) -> bytes:
    return text.translate(_STORED_BYTES).encode(errors="replace")


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    place = ".".join(map(str, problem["loc"]))
    what = "is missing" if problem["type"] == "missing" else problem["msg"].replace("Input ", "", 1)
    return f"{place} {what}".strip()


def without_nulls(value: Any) -> Any:
    """TOML has no null: an unknown value is an absent key."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value if item is not None]
    return value
