"""What a `case` tests, traced back to the variables that decide it."""

import re
from typing import NamedTuple

from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.shell.state import State

VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=?][^{}]*|,,)?\}|(\w+))")
_LONGEST_SUBJECT = 1024


class CaseSeen(NamedTuple):
    """A `case` that was reached, in an arm of the one `within`. `subjects` has the most traced form first.

    `arms` has each arm's patterns, as typed.
    """

    place: Place
    subjects: tuple[str, ...]
    arms: list[list[str]]
    within: Place | None
    has_locals: bool


def seen(place: Place, subject: str, arms: list[list[str]], within: Place | None, state: State) -> CaseSeen:
    subject = subject.replace('"', "")
    # A variable that only joins others stands for those.
    if (alone := VARIABLE.fullmatch(subject)) and len(VARIABLE.findall(source := _source(alone, state))) > 1:
        subject = source
    has_locals = any(_is_local(found, state) for found in VARIABLE.finditer(subject))
    return CaseSeen(place, tuple(dict.fromkeys((traced(subject, state), subject))), arms, within, has_locals)


def parses_options(arms: list[list[str]], words: list[str]) -> bool:
    """Such a `case` takes its values from the command line, so its arms are no list of combinations."""
    has_options = any(pattern.strip("\"'").startswith("-") for patterns in arms for pattern in patterns)
    takes_value = any(re.search(r"^shift$|\$\{?2\b", word) for word in words)
    return (has_options and takes_value) or any("OPTARG" in word for word in words)


def traced(word: str, state: State) -> str:
    """With a function's local variables and arguments replaced by the words that they were given."""

    def local(found: re.Match[str]) -> str:
        source = _source(found, state)
        return source if _is_local(found, state) and VARIABLE.search(source) else found[0]

    def argument(found: re.Match[str]) -> str:
        return dict(state.passed).get(found[1] or found[2], found[0])

    word = word.replace('"', "")
    for replacement in (local, argument):
        word = VARIABLE.sub(replacement, word[:_LONGEST_SUBJECT])
    return word[:_LONGEST_SUBJECT]


def _source(variable: re.Match[str], state: State) -> str:
    held = state.variables.get(variable[1] or variable[2])
    return held.source.replace('"', "")[:_LONGEST_SUBJECT] if held else ""


def _is_local(variable: re.Match[str], state: State) -> bool:
    return any((variable[1] or variable[2]) in frame for frame in state.hidden)
