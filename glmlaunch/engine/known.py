"""An engine's flags for when no binary is at hand. scripts/known_flags.py writes their data."""

import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from glmlaunch.core.flags import FlagSpec, FlagTable


@cache
def known_table(package: str, make: Callable[[Iterable[FlagSpec]], FlagTable]) -> FlagTable:
    rows = json.loads((Path(__file__).parent / package.rpartition(".")[2] / "known_flags.json").read_bytes())
    return make(
        FlagSpec(tuple(row["names"]), row["values"], env=row.get("env", ""), opposite=row.get("opposite", ""))
        for row in rows
    )
