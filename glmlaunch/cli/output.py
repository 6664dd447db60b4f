"""Plain output. It needs no rich, which `serve` has no time to import."""

import contextlib
import io
import json
import os
import re
import sys

from glmlaunch.errors import GlmlaunchError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and log lines can hold escape codes, which must not reach a terminal as such."""
    return _CONTROL.sub("?", text)


def prepare_streams() -> None:
    """Any text can be written, and a stream that the caller has closed leads nowhere."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            # In this order each gets its own descriptor back, which the server inherits.
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def say(text: str = "") -> None:
    """A result, on stdout."""
    print(printable(text))


def note(text: str) -> None:
    """Progress or advice, on stderr."""
    # A closed terminal must not stop a probe from being recorded.
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    _labelled("warning", "33", text)


def document(value: object) -> None:
    """The one JSON document of a `--json` run."""
    print(json.dumps(value, indent=2))


def error(problem: GlmlaunchError, as_json: bool) -> None:
    if as_json:
        document({"error": {"kind": problem.kind, "message": problem.message, "hint": problem.hint}})
    _labelled("error", "1;31", f"{problem.message}\n{problem.hint}".strip())


def _labelled(label: str, colour: str, text: str) -> None:
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        label = f"\x1b[{colour}m{label}\x1b[0m"
    with contextlib.suppress(OSError):
        print(f"{label}: {printable(text)}", file=sys.stderr, flush=True)
