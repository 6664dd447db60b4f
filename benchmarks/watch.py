"""What `watch` costs beside an idle server and a busy one, with the default stall and a short one."""

import contextlib
import threading
import time

import psutil

from benchmarks.harness import Targets, scratch_box
from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.client import RequestFailed
from tests.support import builds

SECONDS = 60
MOST_CPU_PERCENT, MOST_MB = 1, 60
STALLS = {"default stall": (), "--stall 10": ("--stall", 10)}


def keep_busy(client):
    with contextlib.suppress(RequestFailed):
        while True:
            client.complete("Hello", 400)


def measure(box, what, targets):
    """From its first look on: the start is paid once."""
    watchers = {name: box.start("watch", *words) for name, words in STALLS.items()}
    for watcher in watchers.values():
        assert "Watching PID" in watcher.stderr.readline()
    time.sleep(2)
    processes = {name: psutil.Process(watcher.pid) for name, watcher in watchers.items()}
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    time.sleep(SECONDS)
    for name, process in processes.items():
        # One that had ended would be cheap for the wrong reason.
        assert watchers[name].poll() is None
        percent = 100 * (sum(process.cpu_times()[:2]) - before[name]) / SECONDS
        targets.at_most(f"watch, {what}, {name}, CPU", percent, MOST_CPU_PERCENT, "% of a core")
        targets.at_most(f"watch, {what}, {name}, resident", process.memory_info().rss / 1e6, MOST_MB, "MB")
        watchers[name].kill()


def main():
    targets = Targets()
    with scratch_box() as box:
        write_tiny(box.path / "tiny.gguf", "qwen35moe")
        box.profile(builds.NEW_SERVER, box.path / "tiny.gguf", args="--batch-size = 64\n--parallel = 4")
        box.probe("2048/0/f16+none")
        with box.serving() as (_, client):
            measure(box, "idle", targets)
            threading.Thread(target=keep_busy, args=[client], daemon=True).start()
            measure(box, "busy", targets)
    targets.finish()


if __name__ == "__main__":
    main()
