"""Values that only a run could give.

Each travels as one private-use character inside ordinary text. It so survives quoting, splitting and
joining in every format, and is an error only where it reaches a launch.
"""

import re
from dataclasses import dataclass

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place

_FIRST = 0xF0000
MARKER = re.compile("[\U000f0000-\U000ffffd]")


@dataclass(frozen=True)
class Unknown:
    """A value that only a run would give. `name` is what `--set` calls it."""

    name: str
    place: Place
    reason: str
    # The script gave it no variable, so `name` is made up.
    anonymous: bool = False
    # Merely never set: tests and defaults see it as empty.
    unset: bool = False
    # The file whose content it is.
    file: str | None = None
    # For a test: its answer on this machine, which need not be the machine that the file is for.
    here: bool | None = None
    example: str = "VALUE"

    def refusal(self) -> BadInput:
        return BadInput(
            f"{self.place}: {self.name} can't be known without running anything: {self.reason}.",
            f"Supply it with --set {self.name}={self.example}, or import the running server with --pid.",
            kind=ErrorKind.UNKNOWN_VALUE,
        )


def first_marker(*texts: str) -> str | None:
    return next((found[0] for text in texts if (found := MARKER.search(text))), None)


class Unknowns:
    def __init__(self) -> None:
        self._markers: dict[Unknown, str] = {}
        self._by_marker: dict[str, Unknown] = {}

    def marker(self, unknown: Unknown) -> str:
        if unknown not in self._markers:
            limits.UNKNOWNS.check(len(self._markers) + 1, unknown.place)
            self._markers[unknown] = marker = chr(_FIRST + len(self._markers))
            self._by_marker[marker] = unknown
        return self._markers[unknown]

    def first(self, *texts: str) -> Unknown | None:
        return self._by_marker.get(first_marker(*texts) or "")

    def require(self, text: str) -> str:
        if unknown := self.first(text):
            raise unknown.refusal()
        return text

    def without_unset(self, text: str) -> str:
        return MARKER.sub(lambda found: "" if (known := self.first(found[0])) and known.unset else found[0], text)
