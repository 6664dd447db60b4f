"""The `speed` stage of benchmarks.gpu: a model of 7 GB with random weights, and too little VRAM for it."""

import math
import subprocess
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks import sampling
from benchmarks.harness import GLMLAUNCH
from glmlaunch.core.flags import Flag
from glmlaunch.core.stats import speed_ratio
from glmlaunch.core.target import parse_target
from glmlaunch.demo.model import Geometry, tensor_values, write_model
from glmlaunch.probe import prompts
from glmlaunch.probe.session import Session

FREE_MIB = 6000
CTX, KV, TOKENS, LOADS, THREADS = 32768, "q8_0", 128, 3, 8
GEOMETRY = Geometry(
    layers=32, embd=2048, heads=16, kv_heads=4, head=128, ff=4096, ff_exp=1024, experts=32, used=4, vocab=32768
)
NOISE = 0.1


def write_random_moe(path, geometry=GEOMETRY):
    """The tiny models' recipe at scale, with the experts as random Q8_0 blocks."""
    rng = np.random.default_rng(1)

    def content(name, shape):
        if "_exps" not in name:
            return (
                tensor_values(name, shape, rng, NOISE)
                .astype("<f2" if kind(name, shape) == Type.F16 else "<f4")
                .tobytes()
            )
        count = math.prod(shape) // 32
        blocks = np.frombuffer(bytearray(rng.bytes(count * 34)), dtype=[("scale", "<f2"), ("values", "i1", 32)])
        # 74 is the deviation of a uniform byte.
        blocks["scale"] = (NOISE if "down" in name else 1) / 74 / shape[0] ** 0.5
        return blocks.tobytes()

    def kind(name, shape):
        return Type.Q8_0 if "_exps" in name else Type.F32 if len(shape) == 1 or "gate_inp" in name else Type.F16

    write_model(path, "glm4moe", geometry, kind, content)


def cpu_layers(rung):
    return int(rung.split("/")[1])


def compare(box, targets):
    words = ["tune", "--ctx", str(CTX), "--kv", KV, "--tokens", str(TOKENS)]
    subprocess.run([*GLMLAUNCH, *words], env=box.env, check=True)
    tuned = box.run(*words, "--json").json
    plain = min((row["rung"] for row in tuned["rungs"] if row["rung"].endswith("+none")), key=cpu_layers)
    launcher = box.launcher()
    arms = {rung: launcher.prepare(parse_target(launcher.profile, rung)) for rung in (tuned["fastest"]["rung"], plain)}
    command = arms[plain].command.without(["--n-cpu-moe", "--n-gpu-layers", "--fit"])
    fit = replace(arms[plain], command=replace(command, flags=(*command.flags, Flag("--fit", ("on",)))))
    speeds = {name: {kind: [] for kind in prompts.PROMPTS} for name in (*arms, "--fit on")}
    for _ in range(LOADS):
        for name, prepared in (*arms.items(), ("--fit on", fit)):
            session = Session(launcher, prepared)
            with session.running() as client:
                client.complete(client.chat_tokens(prompts.WARM_UP), 16)
                for kind, text in prompts.PROMPTS.items():
                    speeds[name][kind].append(
                        client.complete(client.chat_tokens(text), TOKENS).sample(kind, 0).decode_tps
                    )
            peak = session.monitor.memory(session.server.log).vram_mib
            print(name, f"{peak} MiB", *(f"{runs[-1]:.1f}" for runs in speeds[name].values()), flush=True)
    for rung in arms:
        ratio = speed_ratio(speeds[rung], speeds["--fit on"])
        line = f"{rung} over --fit on is {ratio.value:.3f}, from {ratio.low:.3f} up to"
        if rung == tuned["fastest"]["rung"]:
            targets.at_least(line, ratio.high, 1.0)
        else:
            print(f"        {line} {ratio.high:.3f}")
    sampling.measure(launcher, plain, targets)
