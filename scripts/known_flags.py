"""Write the flag table that `import` uses without a binary.

Usage: python scripts/known_flags.py NEWEST_LLAMA_SERVER [OLDER_LLAMA_SERVER...]
"""

import json
import subprocess
import sys
from pathlib import Path

from glmlaunch.core.flags import FlagSpec
from glmlaunch.engine.llamacpp.helptext import parse_help

TARGET = Path(__file__).resolve().parent.parent / "glmlaunch/engine/llamacpp/known_flags.json"


def merged(binaries: list[str]) -> list[FlagSpec]:
    """The first build that has a flag describes it; later ones add spellings that it has lost."""
    specs: list[FlagSpec] = []
    for binary in binaries:
        shown = subprocess.run([binary, "--help"], capture_output=True, text=True, check=True).stdout
        for spec in parse_help(shown):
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
    rows = [as_json(spec) for spec in merged(sys.argv[1:])]
    TARGET.write_text("[\n" + ",\n".join(rows) + "\n]\n")
    print(f"Wrote {len(rows)} flags to {TARGET}")
