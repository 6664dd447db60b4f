"""What one and two RPC workers cost against none, on loopback, with and without added delay.

It takes a GGUF as its argument, and else generates a tiny one. Every layer lies on the workers, which compute on one
thread of the same CPU as the server does without them. So the difference is the cost of RPC alone.
"""

import contextlib
import sys
import time

from benchmarks.harness import GLMLAUNCH, Targets, medians, scratch_box, timed
from glmlaunch.demo.model import write_tiny
from tests.support.builds import NEW_SERVER
from tests.support.relay import Relay
from tests.support.workers import Worker, workers_line

RUNG, TOKENS = "1024/0/f16+none", 64
DELAYS_MS = (0, 1, 5)
ARGS = "-ngl = 99\n--no-repack = true"


def measure(box, model, name, workers):
    box.profile(NEW_SERVER, model, name=name, top=workers_line(*workers), args=ARGS)
    (row,) = box.run("probe", name, RUNG, "--quick", "--tokens", TOKENS, "--json").json
    assert len(row["devices"]) == len(workers), row
    return row


def show(count, delay_ms, row, alone):
    trip = max((device["round_trip_ms"] for device in row["devices"]), default=0)
    added_ms = 1000 / row["decode_tps"] - 1000 / alone["decode_tps"]
    figures = (
        f"{trip:.2f} | {row['decode_tps']:.1f} | {row['decode_tps'] / alone['decode_tps']:.2f} | {added_ms:.1f} | "
        f"{row['prefill_tps'] / alone['prefill_tps']:.2f} | {row['load_s']:.1f}"
    )
    print(f"| {count} | {delay_ms} | {figures} |", flush=True)
    return trip


def main(model):
    targets = Targets()
    with scratch_box() as box, contextlib.ExitStack() as stack:
        if model is None:
            write_tiny(model := box.path / "tiny.gguf", "glm4moe")
        workers = [Worker(box.path).start() for _ in range(2)]
        for worker in workers:
            stack.callback(worker.stop)
        print(
            "| workers | added delay, ms | round trip, ms | decode, tok/s | decode, ratio | added per token, ms "
            "| prefill, ratio | load, s |\n" + "| --- " * 8 + "|"
        )
        show(0, 0, alone := measure(box, model, "none", []), alone)
        trips = {}
        for delay_ms in DELAYS_MS:
            links = [stack.enter_context(contextlib.closing(Relay(w, delay_ms))) if delay_ms else w for w in workers]
            for count in (1, 2):
                row = measure(box, model, f"w{count}-{delay_ms}", links[:count])
                trips[delay_ms] = show(count, delay_ms, row, alone)
        longest = DELAYS_MS[-1]
        targets.at_most("the recorded round trip over the added delay", trips[longest] / longest, 1.2)
        # The cache takes a file only once it has stood still for a moment.
        time.sleep(2)
        runs = {
            name: lambda name=name: timed([*GLMLAUNCH, "serve", name, RUNG, "--dry-run"], box.env)[0]
            for name in ("none", "w2-0")
        }
        without, with_two = medians(runs).values()
        targets.at_most(f"the gate with two workers, over {without * 1000:.0f} ms without", with_two / without, 1.2)
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
