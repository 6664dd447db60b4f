"""The stages of benchmarks.gpu that judge `tune`: a model of 17 GB with random weights, and 11,000 MiB of VRAM."""

import functools
import json
import math
import os
import statistics
import subprocess
import time

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks import replay
from benchmarks.harness import GLMLAUNCH
from glmlaunch.demo.model import Geometry, tensor_values, write_model
from glmlaunch.tune.point import Point
from glmlaunch.tune.search import Search, Wishes

FREE_MIB, CTX, KV = int(os.environ.get("FREE_MIB", 11000)), 65536, "q8_0"
GEOMETRY = Geometry(
    layers=47, embd=2048, heads=32, kv_heads=4, head=128, ff=6144, ff_exp=768, experts=128, used=8, vocab=32768, ctx=CTX
)
# The fastest launch that was found by hand. Its expert cache takes the VRAM that is left.
REFERENCE = Point(cache=1.0, cpu_share=0.3, load_mode="none", ubatch=1024, ngram=True, ngram_length=16, ngram_match=12)
# Sizes that no tune tries: micro-batch, and cache.
NEW_SIZES = ((1280, 1200), (3072, 600))
NOISE = 0.1


def write_random_moe(path):
    """The tiny models' recipe at scale. Layers share their random weights, but each router has its own."""
    rng = np.random.default_rng(1)

    def kind(name, shape):
        return Type.Q4_0 if "_exps" in name else Type.F32 if len(shape) == 1 or "gate_inp" in name else Type.F16

    def fresh(name, shape):
        if "_exps" not in name:
            width = "<f2" if kind(name, shape) == Type.F16 else "<f4"
            return tensor_values(name, shape, rng, NOISE).astype(width).tobytes()
        count = math.prod(shape) // 32
        blocks = np.frombuffer(bytearray(rng.bytes(count * 18)), dtype=[("scale", "<f2"), ("values", "u1", 16)])
        # 4.6 is the deviation of four uniform bits. Random signs cancel their mean.
        blocks["scale"] = rng.choice([-1, 1], count) * (NOISE if "down" in name else 1) / 4.6 / shape[0] ** 0.5
        return blocks.tobytes()

    shared = functools.cache(fresh)

    def content(name, shape):
        is_own = "gate_inp" in name or not name.startswith("blk.")
        return fresh(name, shape) if is_own else shared(name.split(".", 2)[2], shape)

    write_model(path, "glm4moe", GEOMETRY, kind, content, mtp=False)


def tune(box):
    """Tune from nothing. The result is kept beside the home, with the time and the winner's command."""
    started = time.monotonic()
    words = [*GLMLAUNCH, "tune", "--ctx", str(CTX), "--kv", KV, "--for", "agent", "--json"]
    result = json.loads(subprocess.run(words, env=box.env, cwd=box.path, stdout=subprocess.PIPE, check=True).stdout)
    result["seconds"] = time.monotonic() - started
    box.run("use", result["fastest"]["target"])
    result["launch"] = box.run("serve", "--dry-run", "--json").json
    (box.path / "tuned.json").write_text(json.dumps(result, indent=1))
    print(f"{result['loads']} loads in {result['seconds']:.0f} s, announcing {result['speedup']}", flush=True)


def _result(box):
    return json.loads(path.read_text()) if (path := box.path / "tuned.json").exists() else None


def _replayed(name, argv, env, history, stretch):
    load = replay.replay(argv, env, history, stretch)
    print(f"{name}:", *argv[3:], *(f"{key}={value}" for key, value in env.items() if "GGML_OP" in key))
    print(f"    {_figures(load.times)}, with {load.dictation_ms:.1f} ms a token for dictating", flush=True)
    return load


def _figures(times):
    parts = f"first prompt {times.first_prompt_s:.1f} s, append {times.mean_append_s:.2f} s"
    return f"{parts}, {times.decode_tps:.1f} tok/s at {times.depth}, session {times.total_s:.0f} s"


def _session_seconds(loads):
    """Dictating costs every launch the same, and one load's figure for it is noisier than the load itself."""
    cost_ms = statistics.median(load.dictation_ms for each in loads.values() for load in each)
    print(f"Without {cost_ms:.1f} ms a token for dictating:")
    times = {name: [load.without(cost_ms) for load in each] for name, each in loads.items()}
    for name, each in times.items():
        print(f"    {name}:", "; ".join(map(_figures, each)))
    return {name: statistics.median(load.total_s for load in each) for name, each in times.items()}


def judge(box, released_box, session, targets):
    """Replay the real `session` on the tunes' winners, on the reference launch and on `llama-server --fit on`."""
    tuned, released = _result(box), _result(released_box)
    launcher = box.launcher()
    search = Search(launcher, Wishes(contexts=[CTX], kv_types=[(KV, KV)]))
    cell = search.cells[0]
    reference = launcher.prepare(search.place(cell, REFERENCE).target).command
    fit = [launcher.binary, "-m", str(launcher.profile.model), "-c", str(CTX), "-ctk", KV, "-ctv", KV, "-np", "1"]
    launches = {
        "the pick": (tuned["launch"]["argv"], tuned["launch"]["env"]),
        "the reference": (reference.argv, reference.env),
    }
    if released:
        launches["the released pick"] = released["launch"]["argv"], released["launch"]["env"]
    text = replay.typical_stretch(replay.read_steps(session, GEOMETRY.vocab))
    loads = {name: [_replayed(name, *launch, *text)] for name, launch in launches.items()}
    loads["--fit on"] = [_replayed("--fit on", [*fit, "--fit", "on"], reference.env, *text)]
    for name, launch in launches.items():
        loads[name].append(_replayed(name, *launch, *text))
    seconds = _session_seconds(loads)
    pick, by_hand, default = seconds["the pick"], seconds["the reference"], seconds["--fit on"]
    announced = next(row for row in tuned["rungs"] if row["target"] == tuned["fastest"]["target"])
    targets.at_most("the pick's time over the reference's", pick / by_hand, 1.03)
    targets.at_least(f"the pick over --fit on (the reference: {default / by_hand:.2f})", default / pick, 2.5)
    errors = {"speed-up": tuned["speedup"]["value"] / (default / pick), "session_s": announced["session_s"] / pick}
    for what, ratio in errors.items():
        targets.at_most(f"the announced {what} is {ratio:.2f} of the replay's, off by", abs(ratio - 1) * 100, 15, "%")
    targets.at_most("loads", tuned["loads"], 10, "")
    if released:
        targets.at_least("the pick over the released pick", seconds["the released pick"] / pick, 1.2)
        targets.at_most("tuning time over the released tune's", tuned["seconds"] / released["seconds"], 1.5)
    else:
        print("The stage `released` has not run, so nothing was compared with it.")


def predictions(box, targets):
    """After the agent's tune, which has measured two micro-batch sizes."""
    for ubatch, cache in NEW_SIZES:
        rung, flags = f"{CTX}/all/{KV}+none", ("-ub", ubatch, "-b", max(ubatch, 2048), "--moe-cache-mib", cache)
        (forecast,) = box.run("plan", rung, "--json", "--", *flags, "-lm", "none").json
        (row,) = box.probe(rung, "--", *flags, "-lm", "none")
        what = f"-ub {ubatch}, cache {cache}: {forecast['vram_mib']} MiB predicted, off by"
        targets.at_most(what, abs(forecast["vram_mib"] - row["vram_mib"]), 64, "MiB")
