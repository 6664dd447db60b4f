"""systemd's file syntax: text that stays text in a unit, and environment files."""

import re
from collections.abc import Sequence

from glmlaunch.errors import BadInput

_PLAIN = re.compile(r"[\w@%+=,./$-]+", re.ASCII)
_UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_ENTRY = re.compile(
    r"""^[ \t]*+(?:[#;].*|(?P<name>[^=\n]*+)=[ \t]*+
    (?P<quoted>(?:'[^']*+'[ \t]*+|"(?:[^"\\]|\\[\s\S])*+"[ \t]*+)*+)
    (?P<bare>(?:[^\\\n]|\\[\s\S])*+))""",
    re.MULTILINE | re.VERBOSE,
)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)


def word(text: str) -> str:
    """One item of a setting that takes a list, such as Environment= or ReadWritePaths=."""
    if _UNWRITABLE.search(text):
        raise BadInput(f"A unit can't hold {text!r}: it has a control character or is not UTF-8.", "Rename it.")
    text = text.replace("%", "%%")
    return text if _PLAIN.fullmatch(text) else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def argument(text: str) -> str:
    """One argument of a command, where `$` would expand too."""
    return word(text.replace("$", "$$"))


def command(words: Sequence[str]) -> str:
    # systemd refuses quotes and backslashes in a program's path, and has no way to write $ there.
    relay = ["/bin/sh", "-c", 'exec "$@"', "sh"] if re.search(r"""["'\\$]""", words[0]) else []
    return " ".join(map(argument, [*relay, *words]))


def parse_environment_file(text: str) -> dict[str, str]:
    """Nothing expands, `#` starts a comment only at the start of a line, and quotes count only at a value's start."""
    env = {}
    for entry in _ENTRY.finditer(text):
        name = (entry["name"] or "").strip()
        if name.isidentifier():
            parts = (single or _unescape(double, r'["\\`$]') for single, double in _QUOTED.findall(entry["quoted"]))
            env[name] = "".join(parts) + _unescape(entry["bare"].rstrip(" \t"), ".")
    return env


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", lambda found: found[1] or "", text)
