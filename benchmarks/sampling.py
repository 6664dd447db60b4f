"""Decode speed lost to the probe's memory sampling: python -m benchmarks.sampling LLAMA_SERVER MODEL"""

import statistics
import sys

from benchmarks.harness import Targets, scratch_box
from glmlaunch.core.stats import t95
from glmlaunch.launch.targets import resolve
from glmlaunch.probe import prompts
from glmlaunch.probe.monitor import MemoryMonitor
from glmlaunch.probe.session import Session


def measure(launcher, rung, targets, pairs=30, tokens=48):
    """One server, decoding with the sampler on and off in turn; the order alternates, so drift cancels."""
    prepared = launcher.prepare(resolve(launcher, rung))
    session = Session(launcher, prepared)
    with session.running() as client:
        session.monitor.stop()
        prompt = client.chat_tokens(prompts.PROSE)

        def decode_tps(sampled):
            monitor = MemoryMonitor(launcher.build, prepared.setup.gpus)
            if sampled:
                monitor.start(session.server.pid, wrapped=False)
            speed = client.complete(prompt, tokens, cache_prompt=True).sample("prose", 0).decode_tps
            monitor.stop()
            return speed

        decode_tps(False)
        losses = []
        for pair in range(pairs):
            speeds = {sampled: decode_tps(sampled) for sampled in (bool(pair % 2), not pair % 2)}
            losses.append(100 * (1 - speeds[True] / speeds[False]))
    margin = t95(pairs - 1) * statistics.stdev(losses) / pairs**0.5
    targets.at_most(f"decode lost to sampling, mean of {pairs} pairs, ±{margin:.2f}", statistics.mean(losses), 2, "%")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    targets = Targets()
    with scratch_box() as box:
        box.run("init", "p", "--binary", sys.argv[1], "--model", sys.argv[2])
        measure(box.launcher(), "4096/0/f16+none", targets)
    targets.finish()
