"""Files of NAME=VALUE lines. Compose and `docker run` each have their own rules for them."""

import re
from collections.abc import Callable, Iterator

from glmlaunch.errors import BadInput
from glmlaunch.importer.read.found import Place

_COMPOSE_ENTRY = re.compile(
    r"""^[ \t]*+(?:export[ \t]++)?(?P<name>[\w.-]++)[ \t]*+[=:][ \t]*+
    (?:'(?P<single>(?:\\'|[^'])*+)'|"(?P<double>(?:[^"\\]|\\[\s\S])*+)"|(?P<bare>.*))""",
    re.MULTILINE | re.VERBOSE,
)
_COMPOSE_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


def for_docker(text: str) -> list[str]:
    """Each line as `--env` takes it: everything after `=` is the value, and a bare name is passed on."""
    return re.findall(r"^[ \t]*+(\w++(?:=.*)?)$", text, re.MULTILINE)


def for_compose(text: str, file: str, interpolate: Callable[[str, Place], str]) -> Iterator[tuple[str, str]]:
    """Lazy, since a value may use the ones above it."""
    line, counted = 1, 0
    for entry in _COMPOSE_ENTRY.finditer(text):
        line, counted = line + text.count("\n", counted, entry.start()), entry.start()
        place = Place(file, line)
        if entry["single"] is not None:
            yield entry["name"], entry["single"].replace("\\'", "'")
        elif entry["double"] is not None:
            value = re.sub(r"\\(.)", lambda found: _COMPOSE_ESCAPES.get(found[1], found[0]), entry["double"])
            yield entry["name"], interpolate(value, place)
        elif entry["bare"].startswith(("'", '"')):
            raise BadInput(f"{place}: a quote is not closed.", "Close it.")
        else:
            yield entry["name"], interpolate(entry["bare"].partition(" #")[0].strip(), place)
