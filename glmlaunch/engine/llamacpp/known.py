"""The flag table for when no binary is at hand. scripts/known_flags.py writes its data."""

import json
from functools import cache
from importlib.resources import files

from glmlaunch.core.flags import FlagSpec, FlagTable
from glmlaunch.engine.llamacpp.flags import flag_table


@cache
def known_flags() -> FlagTable:
    rows = json.loads(files("glmlaunch.engine.llamacpp").joinpath("known_flags.json").read_text(encoding="utf-8"))
    return flag_table(
        FlagSpec(tuple(row["names"]), row["values"], env=row.get("env", ""), opposite=row.get("opposite", ""))
        for row in rows
    )
