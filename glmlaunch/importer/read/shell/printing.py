"""The few programs whose output follows from their arguments, for `$(...)`."""

import os
import re
import shlex
from collections.abc import Sequence

from glmlaunch.importer.read import limits
from glmlaunch.importer.read.shell.patterns import unescape
from glmlaunch.importer.read.shell.variables import Variables
from glmlaunch.importer.read.unknowns import first_marker

_CONVERSION = re.compile(r"%(-?0?[0-9]{0,3})(.)", re.DOTALL)


def output_of(name: str, arguments: Sequence[str], document: str | None, variables: Variables) -> str | None:
    """None when only a run could tell."""
    operands = [word for word in arguments if not word.startswith("-")]
    if name == "echo":
        options = arguments[0] if arguments and re.fullmatch("-[neE]+", arguments[0]) else ""
        text = " ".join(arguments[bool(options) :])
        return (unescape(text, "\\") if "e" in options else text) + ("" if "n" in options else "\n")
    if name == "printf":
        return formatted(arguments, variables)
    if name == "pwd":
        folder = variables.working_folder()
        return (os.path.realpath(folder) if "-P" in arguments and not first_marker(folder) else folder) + "\n"
    if name == "cat" and not operands:
        return document
    takes_a_line = name == "head" and "".join(arguments[:-1]) in ("-1", "-n1")
    if ((name == "cat" and len(arguments) == 1) or takes_a_line) and operands:
        # It is often a key, so it is never opened.
        if marker := first_marker(path := variables.host_path(arguments[-1]) or variables.path(arguments[-1])):
            return marker
        return variables.unknown(path, f"it is the content of {path}", file=path)
    if name == "seq" and 0 < len(arguments) <= 3 and all(re.fullmatch("[0-9]{1,18}", word) for word in arguments):
        first, step = int(arguments[0]) if len(arguments) > 1 else 1, int(arguments[1]) if len(arguments) > 2 else 1
        numbers = range(first, int(arguments[-1]) + 1, step or 1)
        limits.WORDS.check(len(numbers), variables.place)
        return "".join(f"{number}\n" for number in numbers)
    if name in ("dirname", "basename", "realpath", "readlink") and operands:
        path_text = first_marker(operands[0]) or _path_tool(name, arguments, operands, variables)
        return path_text and path_text + "\n"
    return None


def _path_tool(name: str, arguments: Sequence[str], operands: Sequence[str], variables: Variables) -> str | None:
    path = operands[0].rstrip("/") or operands[0][:1]
    if name == "dirname":
        return os.path.dirname(path) or "."
    if name == "basename":
        return os.path.basename(path).removesuffix(operands[1] if len(operands) > 1 else "")
    if name == "readlink" and not {"-f", "-e", "-m"}.intersection(arguments):
        return None
    return first_marker(variables.path(path)) or os.path.realpath(variables.path(path))


def formatted(arguments: Sequence[str], variables: Variables) -> str | None:
    template, *values = arguments[arguments[0] == "--" :] or [""] if arguments else [""]
    if any(found[2] not in "sdiqb%" for found in _CONVERSION.finditer(template)):
        return None
    values.reverse()

    def convert(found: re.Match[str]) -> str:
        if found[2] == "%":
            return "%"
        value = values.pop() if values else "0" if found[2] in "di" else ""
        value = shlex.quote(value) if found[2] == "q" else unescape(value, "\\") if found[2] == "b" else value
        width = int(found[1].lstrip("-") or 0)
        if found[1].startswith("-"):
            return value.ljust(width)
        return value.zfill(width) if found[1].startswith("0") else value.rjust(width)

    text = ""
    while True:
        before = len(values)
        text = variables.context.sized(text + _CONVERSION.sub(convert, unescape(template)), variables.place)
        if len(values) in (0, before):
            return text
