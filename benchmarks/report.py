"""How the time of `report` grows from 100 to 1,000 records. Linear growth is at most 10 times."""

import shutil
import time

from benchmarks.harness import GLMLAUNCH, Targets, medians, scratch_box, timed
from glmlaunch.core.measurement import Failure, Measurement
from glmlaunch.demo.model import write_tiny
from tests.support import builds

SIZES = (100, 1000)
RECORDS_A_RUNG = {"10 records a rung": 10, "1 record a rung": 1}
ROUNDS = 3


def fill(box, name, real, count, per_rung):
    """Copies of one real record under other rungs. Every tenth rung's newest record is a failure."""
    records = box.launcher(name).records
    for number in range(count):
        rung, nth = divmod(number, per_rung)
        changes = {"rung": f"{256 * (rung + 1)}/0/f16+none"}
        if rung % 10 == 9 and nth == per_rung - 1:
            changes |= {"outcome": "fail", "failure": Failure(cause="crash", message="the server ended")}
        records.add(real.model_copy(update=changes), "a log\n")


def main():
    targets = Targets()
    with scratch_box() as box:
        server, model = builds.old_server(), box.path / "tiny.gguf"
        write_tiny(model, "qwen35moe")
        box.profile(server, model)
        box.run("probe", "p", "512/0/f16+none", "--tokens", "8")
        (path,) = box.records()
        real = Measurement.from_toml(path.read_bytes(), path)
        for per_rung in RECORDS_A_RUNG.values():
            for size in SIZES:
                box.profile(server, model, name=f"p{size}-{per_rung}")
                fill(box, f"p{size}-{per_rung}", real, size, per_rung)
        # The cache takes a file only once it has stood still for a moment.
        time.sleep(2)

        def run(name, kind, cold=False):
            if cold:
                shutil.rmtree(box.path / ".cache" / "glmlaunch", ignore_errors=True)
            return timed([*GLMLAUNCH, "report", name, "--format", kind], box.env)[0]

        for shape, per_rung in RECORDS_A_RUNG.items():
            for kind, cold in (("md", True), ("md", False), ("csv", False), ("html", False)):
                runs = {size: lambda a=(f"p{size}-{per_rung}", kind, cold): run(*a) for size in SIZES}
                few, many = medians(runs, ROUNDS).values()
                what = f"{kind}{', no cache' * cold}, {shape}, {many:.2f} s over {few:.2f} s"
                targets.at_most(what, many / few, SIZES[1] // SIZES[0])
    targets.finish()


if __name__ == "__main__":
    main()
