"""Plain output. It needs no rich, which `serve` has no time to import."""

import contextlib
import io
import json
import logging
import os
import re
import sys
from typing import TextIO

from glmlaunch.core import secrets
from glmlaunch.errors import GlmlaunchError
from glmlaunch.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMAND = re.compile(
    r"(?:^ *|(?<=: ))(?:glmlaunch (?!has |never |is |can)[a-z-]|(?:sudo|env|systemctl|journalctl|pip|install) )"
)
_HANGING = re.compile(r" *(?:\S+(?: \S+)?  +)?")


def printable(text: str) -> str:
    """Names and log lines can hold escape codes, which must not reach a terminal as such."""
    return _CONTROL.sub("?", text)


def fitted(text: str, stream: TextIO) -> str:
    """For a terminal, folded between words. A pipe gets whole lines."""
    text = printable(text)
    if not stream.isatty() or not (width := os.get_terminal_size(stream.fileno()).columns):
        return text
    return "\n".join(line if len(line) <= width else folded(line, width) for line in text.split("\n"))


def folded(line: str, width: int) -> str:
    """A command at the line's end stays in one piece, so that it can be pasted."""
    import textwrap

    command = _COMMAND.search(line)
    prose = line[: command.start()] if command else line
    if not prose:
        return line
    hanging = _HANGING.match(prose)
    indent = " " * min(hanging.end() if hanging else 0, width // 3)
    lines = textwrap.wrap(prose, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    if command:
        lines.append(f"{indent or '  '}{line[command.start() :]}")
    return "\n".join(lines)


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


class _MaskedLog(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(secrets.scrubbed(without_secrets(super().format(record))))


def start_debug_log() -> None:
    """On stderr: glmlaunch's own steps, and each answer that httpx gets."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MaskedLog("debug %(relativeCreated)7.0f ms %(name)s: %(message)s"))
    for name, level in (("glmlaunch", logging.DEBUG), ("httpx", logging.INFO)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)


def say(text: str = "") -> None:
    """A result, on stdout."""
    print(fitted(text, sys.stdout))


def verbatim(text: str) -> None:
    """A file's text or a log, on stdout: never folded."""
    print(printable(text))


def note(text: str) -> None:
    """Progress or advice, on stderr."""
    # A closed terminal must not stop a probe from being recorded.
    with contextlib.suppress(OSError):
        print(fitted(text, sys.stderr), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    _labelled("warning", "33", text)


class Notes(Progress):
    """Plain lines on stderr, without any progress."""

    def note(self, text: str) -> None:
        note(text)

    def warn(self, text: str) -> None:
        warn(text)


def document(value: object) -> None:
    """The one JSON document of a `--json` run."""
    print(json.dumps(value, indent=2))


def error(problem: GlmlaunchError, as_json: bool) -> None:
    message, hint = map(without_secrets, (problem.message, problem.hint))
    _labelled("error", "1;31", f"{message}\n{hint}".strip())
    if as_json:
        document({"error": {"kind": problem.kind, "message": message, "hint": hint}})


def without_secrets(text: str) -> str:
    """A library's error can quote what it was given."""
    return secrets.without(secrets.values_in(os.environ), text)


def _labelled(label: str, colour: str, text: str) -> None:
    # What follows an empty line is a file's text.
    message, gap, attached = text.partition("\n\n")
    with contextlib.suppress(OSError):
        text = fitted(f"{label}: {message}", sys.stderr) + gap + printable(attached)
        if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{colour}m{label}\x1b[0m{text.removeprefix(label)}"
        print(text, file=sys.stderr, flush=True)
