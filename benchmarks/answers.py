"""Where the output check's limit lies between honest launches and faults, on two trained models, and what it costs.

    python -m benchmarks.answers SMOLLM2.gguf GRANITE.gguf

The models are SmolLM2-135M-Instruct and granite-3.1-1b-a400m-instruct, both in q8_0.
"""

import shutil
import sys
import time
from itertools import product

import gguf
import numpy as np

from benchmarks.harness import Targets, scratch_box
from glmlaunch.core.passage import GROSS_KLD
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.probe.run import Options, probe
from glmlaunch.progress import Progress
from tests.support import builds, faulty

WINDOW = 128
REFERENCE = f"{WINDOW}/0/f16+none"
CHECK_SHARE = 0.10


def honest_launches(servers, kv_types, micro_batches):
    for (name, server), kv, size in product(servers.items(), kv_types, micro_batches):
        yield f"{name}, {kv}, -ub {size}", server, f"{WINDOW}/0/{kv}+none", f"--ubatch-size = {size}"
    for name, server in servers.items():
        yield f"{name}, no flash attention", server, REFERENCE, '--flash-attn = "off"'


def spoiled(box, model, part, change):
    """The model with the tensors that have `part` in their name changed, as by a wrong kernel."""
    path = shutil.copy(model, box.path / "spoiled.gguf")
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if part in tensor.name:
            tensor.data[:] = change(np.array(tensor.data))
            tensor.data.flush()
    return "swap", path


def faults(box, model, *, has_experts):
    """Each runs on a real server, behind the probe's back."""
    yield "RoPE base 100", ("flags", "--rope-freq-base", "100")
    yield "RoPE positions at an eighth", ("flags", "--rope-freq-scale", "0.125")
    yield "V rows in the wrong order", spoiled(box, model, "attn_v", lambda rows: rows[::-1])
    yield "K rows in the wrong order", spoiled(box, model, "attn_k", lambda rows: rows[::-1])
    yield "the first block's down projection zero", spoiled(box, model, "blk.0.ffn_down", np.zeros_like)
    if has_experts:
        yield "the wrong experts", spoiled(box, model, "ffn_gate_inp", lambda rows: rows[::-1])
        yield "one expert of eight", ("flags", "--override-kv", "granitemoe.expert_used_count=int:1")


def score(box, what, rung):
    (row,) = box.probe(rung, "--tokens", "4", code=None)
    found, cause = row["fidelity"] or {}, row["failure"] and row["failure"]["cause"]
    kld = found.get("kld_mean")
    # A fault such as flat logits fails before any comparison.
    figures = "not compared" if kld is None else f"{kld:.4f}  {found['top1_agreement']:4.0%}"
    print(f"{figures:>16}  {cause or 'ok':7} {what}", flush=True)
    return kld, cause


def survey(model, servers, kv_types, micro_batches, *, has_experts):
    print(model)
    with scratch_box() as box:
        box.profile(builds.NEW_SERVER, model)
        box.probe(REFERENCE)
        honest = []
        for what, server, rung, args in honest_launches(servers, kv_types, micro_batches):
            box.profile(server, model, args=args)
            honest.append(score(box, what, rung))
        box.profile(builds.NEW_SERVER, model, top=faulty.wrapper(box))
        wrong = []
        for what, fault in faults(box, model, has_experts=has_experts):
            faulty.set_fault(box, *fault)
            wrong.append(score(box, f"fault: {what}", REFERENCE))
    return honest, wrong


class Stopwatch(Progress):
    """Adds up the time under the output check's labels."""

    def __init__(self):
        self.label, self.since, self.checking_s = "", 0, 0

    def update(self, label, fraction=None, eta_s=None):
        if self.label.startswith("checking the output"):
            self.checking_s += time.perf_counter() - self.since
        self.label, self.since = label, time.perf_counter()

    def note(self, text):
        self.update("")

    warn = note


def added_time(model):
    """On the KV type that departs from the reference most often, which costs the most requests."""
    with scratch_box() as box:
        box.profile(builds.NEW_SERVER, model)
        box.probe(REFERENCE)
        watch, began = Stopwatch(), time.perf_counter()
        probe(box.launcher(), Target(Rung.parse("4096/0/q4_0+none")), Options(quick=True), watch)
        watch.update("")
        return watch.checking_s / (time.perf_counter() - began - watch.checking_s)


def main(dense, moe):
    targets, servers = Targets(), {"f5e6915c2": builds.NEW_SERVER, "b9222": builds.old_server()}
    # Granite aborts with a quantized cache.
    surveys = [
        survey(dense, servers, ("f16", "q8_0", "q5_1", "q4_0"), (512, 8), has_experts=False),
        survey(moe, servers, ("f16", "bf16"), (512, 32, 4), has_experts=True),
    ]
    honest, wrong = ([each for part in side for each in part] for side in zip(*surveys, strict=True))
    caught = [kld for kld, cause in wrong if cause == "output"]
    compared = [kld for kld, cause in honest if kld is not None and cause is None]
    worst = max(kld for kld, _ in honest if kld is not None)
    mildest = min(kld for kld, _ in wrong if kld is not None)
    targets.at_least("honest probes that were compared and passed", len(compared), 30, "probes")
    targets.at_most("honest probes that failed", sum(cause is not None for _, cause in honest), 0, "probes")
    targets.at_most("faults that passed", len(wrong) - len(caught), 0, "faults")
    print(f"worst honest {worst:.4f}, limit {GROSS_KLD}, mildest fault {mildest:.4f}")
    targets.at_most("time that the output check adds to a quick probe", added_time(dense), CHECK_SHARE)
    targets.finish()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
