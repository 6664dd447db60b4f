"""`status` against the floor with an httpx client, on both builds, with and without a running server."""

import time

from benchmarks.harness import FLOOR, GLMLAUNCH, Targets, medians, scratch_box, timed
from glmlaunch.demo.model import write_tiny
from tests.support import builds

RUNGS = ("512/0/f16+none", "512/0/f16+mtp", "1024/0/f16+none")
TARGET = 1.5


def compare(box, what, targets):
    runs = {
        "floor": lambda: timed([*FLOOR, "--httpx"], box.env)[0],
        "status": lambda: timed([*GLMLAUNCH, "status"], box.env)[0],
    }
    floor, status = medians(runs).values()
    targets.at_most(f"status, {what}, {status * 1000:.0f} ms over {floor * 1000:.0f} ms", status / floor, TARGET)


def main():
    targets = Targets()
    for build, server in (("b9222", builds.old_server()), ("f5e6915c2", builds.NEW_SERVER)):
        with scratch_box() as box:
            write_tiny(box.path / "tiny.gguf", "qwen35moe")
            box.profile(server, box.path / "tiny.gguf", args="--batch-size = 64")
            box.probe(*RUNGS)
            box.run("use", RUNGS[1])
            # The cache takes a file only once it has stood still for a moment.
            time.sleep(2)
            compare(box, f"{build}, no server", targets)
            with box.serving():
                # A status that gave up early would be fast for the wrong reason.
                found = box.run("status", "--json").json
                assert (found["rung"], found["health"], found["restart"]["admitted"]) == (RUNGS[1], "ok", True), found
                compare(box, f"{build}, serving", targets)
    targets.finish()


if __name__ == "__main__":
    main()
