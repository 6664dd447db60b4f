"""What the benchmarks share. Run each from the checkout, as in `python -m benchmarks.launch`."""

import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.box import Box
from tests.support.usage import measure

FLOOR = [sys.executable, str(Path(__file__).with_name("floor.py"))]
GLMLAUNCH = [sys.executable, "-m", "glmlaunch"]


@contextlib.contextmanager
def scratch_box():
    """A temporary home and cache, with the tests' helpers for running glmlaunch in it."""
    with tempfile.TemporaryDirectory(prefix="glmlaunch-bench-") as folder:
        box = Box(Path(folder))
        box.env |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        try:
            yield box
        finally:
            box.close()


def timed(argv, env, code=0):
    """Seconds and peak MiB of one run, which must exit with `code`."""
    exited, seconds, peak_mib = measure(argv, env)
    if exited != code:
        sys.exit(f"{argv} exited with {exited}, not {code}")
    return seconds, peak_mib


def medians(runs, rounds=21):
    """The median seconds of each named function. They take turns, so that a busy moment costs all alike."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            seconds[name].append(run())
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


class Targets:
    """Prints each figure beside its target; `finish` exits 1 if one was missed."""

    def __init__(self):
        self.missed = False

    def at_most(self, what, figure, target, unit="x"):
        self._row(what, figure, figure <= target, f"at most {target}", unit)

    def at_least(self, what, figure, target, unit="x"):
        self._row(what, figure, figure >= target, f"at least {target}", unit)

    def _row(self, what, figure, met, target, unit):
        self.missed |= not met
        print(f"{'met   ' if met else 'MISSED'}  {what}: {figure:.2f} {unit} ({target})", flush=True)

    def finish(self):
        sys.exit(int(self.missed))
