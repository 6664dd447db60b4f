"""How long a whole audit of a tiny model takes, both loads included."""

import json
import sys
import time

from benchmarks.harness import Targets, scratch_box
from glmlaunch.demo.model import write_tiny
from tests.support import builds

RUNG = "4096/0/f16+mtp"
TARGET_S = 40
# The tiny models never end an answer or call a tool, and the rung has one slot.
NOT_EXERCISED = {"ignore_eos", "tool_call", "concurrency"}


def main():
    targets = Targets()
    cases = {
        "tiny-qwen, b9222": ("qwen35moe", builds.old_server()),
        "tiny-glm, f5e6915c2": ("glm4moe", builds.NEW_SERVER),
    }
    for name, (architecture, server) in cases.items():
        with scratch_box() as box:
            write_tiny(box.path / "tiny.gguf", architecture)
            box.profile(server, box.path / "tiny.gguf")
            # The fidelity check needs the reference that a probe stores.
            box.probe("4096/0/f16+none")
            started = time.perf_counter()
            checks = box.run("audit", RUNG, "--json").json["checks"]
            seconds = time.perf_counter() - started
        # An audit that skips its work is quick too.
        if skipped := {key: checks[key] for key in checks.keys() - NOT_EXERCISED if checks[key]["status"] == "skipped"}:
            sys.exit(f"the audit of {name} skipped {json.dumps(skipped)}")
        targets.at_most(f"audit of {name}, {RUNG}", seconds, TARGET_S, "s")
    targets.finish()


if __name__ == "__main__":
    main()
