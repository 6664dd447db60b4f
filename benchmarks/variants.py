"""How the time of `rungs` grows from 50 to 400 variants of one rung. Linear growth is at most 8 times."""

import time

from benchmarks.harness import GLMLAUNCH, Targets, medians, scratch_box, timed
from glmlaunch.core.flags import Flag
from glmlaunch.core.measurement import Measurement, Tuning
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.demo.model import write_tiny
from tests.support import builds

RUNG, SIZES, ROUNDS = "512/0/f16+none", (50, 400), 3


def fill(launcher, real, count):
    """Copies of one real record, each under another micro-batch, as if `tune` had made them."""
    for size in range(1, count + 1):
        target = launcher.variant(Target(Rung.parse(RUNG)), [Flag("--ubatch-size", (str(size),))])
        changes = {"overlay": target.overlay.stored, "setup": launcher.prepare(target).setup}
        launcher.records.add(real.model_copy(update=changes | {"tuning": Tuning(goal="chat")}), "a log\n")


def main():
    targets = Targets()
    with scratch_box() as box:
        server, model = builds.old_server(), box.path / "tiny.gguf"
        write_tiny(model, "qwen35moe")
        box.profile(server, model)
        box.run("probe", "p", RUNG, "--tokens", "8")
        (path,) = box.records()
        for size in SIZES:
            box.profile(server, model, name=f"p{size}")
            fill(box.launcher(f"p{size}"), Measurement.from_toml(path.read_bytes(), path), size)
        # The cache takes a file only once it has stood still for a moment.
        time.sleep(2)
        for state, args in (("admitted", ""), ("stale", "--batch-size = 1024")):
            for size in SIZES:
                box.profile(server, model, name=f"p{size}", args=args)
            runs = {size: lambda name=f"p{size}": timed([*GLMLAUNCH, "rungs", name], box.env)[0] for size in SIZES}
            few, many = medians(runs, ROUNDS).values()
            targets.at_most(f"all {state}, {many:.2f} s over {few:.2f} s", many / few, SIZES[1] // SIZES[0])
    targets.finish()


if __name__ == "__main__":
    main()
