"""Names that a profile, a URL, an INI section and a shell pattern all take."""

import re
from collections.abc import Container
from itertools import count

from glmlaunch.core.rung import Rung

_LONGEST = 72


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:_LONGEST].strip("-.")


def rung_slug(rung: Rung) -> str:
    return slug(rung.folder)


def unused(name: str, taken: Container[str]) -> str:
    """`name`, else `name-2`, `name-3` and so on."""
    return next(free for number in count(1) if (free := f"{name}-{number}" if number > 1 else name) not in taken)
