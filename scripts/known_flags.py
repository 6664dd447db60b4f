"""Write the flag table that `import` uses without a binary, for the engine that these builds belong to.

Usage: python scripts/known_flags.py NEWEST_LLAMA_SERVER [OLDER_LLAMA_SERVER...]
"""

import json
import sys
from pathlib import Path

from glmlaunch.core.flags import FlagSpec
from glmlaunch.engine.build import Build
from glmlaunch.engine.engines import IK
from glmlaunch.host.cache import Cache

ENGINE_FOLDER = Path(__file__).resolve().parent.parent / "glmlaunch/engine"


def merged(builds: list[Build]) -> list[FlagSpec]:
    """The first build that has a flag describes it; later ones add spellings that it has lost."""
    specs: list[FlagSpec] = []
    for build in builds:
        for spec in build.table:
            owners = {name: at for at, known in enumerate(specs) for name in known.names}
            at = next((owners[name] for name in spec.names if name in owners), None)
            if at is None:
                specs.append(spec)
            else:
                lost = tuple(name for name in spec.names if name not in owners)
                specs[at] = specs[at]._replace(names=specs[at].names + lost)
    return specs


def as_json(spec: FlagSpec) -> str:
    row = {"names": spec.names, "values": spec.value_count, "env": spec.env, "opposite": spec.opposite}
    return json.dumps({key: value for key, value in row.items() if value != ""})


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    builds = [Build(binary, {}, Cache(None)) for binary in sys.argv[1:]]
    target = ENGINE_FOLDER / ("ik" if builds[0].engine is IK else "llamacpp") / "known_flags.json"
    rows = [as_json(spec) for spec in merged(builds)]
    target.write_text("[\n" + ",\n".join(rows) + "\n]\n")
    print(f"Wrote {len(rows)} flags to {target}")
