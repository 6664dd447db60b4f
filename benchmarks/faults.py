"""Thirty random faults on a real server, and how many end with one answering. An argument is the seed.

The loop below stands in for the unit: it starts `serve`, `wait` and `watch`, and does so again when the server ends.
"""

import contextlib
import random
import signal
import subprocess
import sys
import time
from collections import Counter

from benchmarks.harness import Targets, scratch_box
from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.client import Client
from tests.support.card import CARD_MIB, LARGE, SharedCard

ROUNDS = 30
STALL_S, PATIENCE_S = 3, 60
FAULTS = ("kill", "stop", "busy card")


def start(box):
    """The server, its watcher, and the rung that answers, if one does."""
    server = box.start("serve", "--wait", PATIENCE_S, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    ready = box.run("wait", "--pid", server.pid, "--timeout", PATIENCE_S, "--json", code=None)
    if ready.code:
        return server, None, None
    watcher = box.start("watch", "--pid", server.pid, "--stall", STALL_S)
    watcher.stderr.readline()
    with Client(f"http://127.0.0.1:{box.port}") as client:
        return server, watcher, ready.json["rung"] if len(client.complete("Hello", 4).tokens) == 4 else None


def main():
    chance, targets = random.Random(sys.argv[1] if sys.argv[1:] else "1"), Targets()
    outcomes = Counter()
    with scratch_box() as box:
        write_tiny(box.path / "tiny.gguf", "glm4moe")
        card = SharedCard(box, box.path / "tiny.gguf")
        server, watcher, _ = start(box)
        for number in range(1, ROUNDS + 1):
            fault, began = chance.choice(FAULTS), time.monotonic()
            card.leave(card.large_mib - 1 if fault == "busy card" else CARD_MIB)
            # A card matters only to a start, so the server is restarted in the orderly way.
            server.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}.get(fault, signal.SIGTERM))
            rung = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in filter(None, (watcher, server)):
                    process.wait(PATIENCE_S)
                server, watcher, rung = start(box)
            outcome = "no answer" if rung is None else "the selected rung" if rung == LARGE else "the fallback"
            outcomes[fault, outcome] += 1
            print(f"{number:2} {fault}: {outcome} after {time.monotonic() - began:.1f} s", flush=True)
    for (fault, outcome), count in sorted(outcomes.items()):
        print(f"{fault}, {outcome}: {count}")
    answering = sum(count for (_, outcome), count in outcomes.items() if outcome != "no answer")
    targets.at_least(f"faults of {ROUNDS} that ended with a server answering", answering, ROUNDS, "")
    targets.finish()


if __name__ == "__main__":
    main()
