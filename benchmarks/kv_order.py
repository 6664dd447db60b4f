"""`audit`'s fidelity beside llama-perplexity's KL divergence: both must put the KV types in one order.

    python -m benchmarks.kv_order SMOLLM2.gguf

The model is SmolLM2-135M-Instruct in q8_0.
"""

import re
import subprocess
import sys
from pydoc_data.topics import topics

from benchmarks.harness import Targets, scratch_box
from tests.support import builds

WINDOW = 1024
KV_TYPES = ("q8_0", "q5_1", "q4_0")


def audited(box, kv):
    words = ("audit", f"{WINDOW}/0/{kv}+none", "--only", "fidelity", "--json")
    found = box.run(*words).json["checks"]["fidelity"]
    return found["kld_mean"], found["top1_agreement"]


def perplexity(box, model, kv, *options):
    argv = [builds.NEW_SERVER.with_name("llama-perplexity"), "-m", model, "-f", "text", "-c", WINDOW, "-b", WINDOW]
    argv += ["--chunks", 2, "-t", 1, "-ctk", kv, "-ctv", kv, "--kl-divergence-base", "base", *options]
    done = subprocess.run(list(map(str, argv)), cwd=box.path, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def independent(box, model, kv):
    log = perplexity(box, model, kv, "--kl-divergence")
    return float(re.search(r"Mean +KLD: +([\d.]+)", log)[1]), float(re.search(r"Same top p: +([\d.]+)", log)[1]) / 100


def main(model):
    with scratch_box() as box:
        (box.path / "text").write_text(topics["execmodel"] + topics["objects"])
        perplexity(box, model, "f16")
        box.profile(builds.NEW_SERVER, model)
        box.probe(f"{WINDOW}/0/f16+none")
        ours, theirs = {}, {}
        for kv in KV_TYPES:
            ours[kv], theirs[kv] = audited(box, kv), independent(box, model, kv)
            print(kv, "audit {:.5f} {:.1%}, llama-perplexity {:.5f} {:.1%}".format(*ours[kv], *theirs[kv]), flush=True)
    orders = [sorted(KV_TYPES, key=figures.get) for figures in (ours, theirs)]
    targets = Targets()
    targets.at_most("KV types in another place", sum(a != b for a, b in zip(*orders, strict=True)), 0, "types")
    targets.finish()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
