"""An engine's flags for when no binary is at hand. scripts/known_flags.py writes their data."""

import json
from importlib.resources import files

from glmlaunch.core.flags import FlagSpec


def known_specs(package: str) -> list[FlagSpec]:
    rows = json.loads(files(package).joinpath("known_flags.json").read_text(encoding="utf-8"))
    return [
        FlagSpec(tuple(row["names"]), row["values"], env=row.get("env", ""), opposite=row.get("opposite", ""))
        for row in rows
    ]
