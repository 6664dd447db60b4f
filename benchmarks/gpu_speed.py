"""The stages of benchmarks.gpu that time `tune`: a model of 17 GB with random weights, and 8,000 MiB of VRAM."""

import functools
import json
import math
import random
import statistics
import subprocess
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.harness import GLMLAUNCH
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.demo.model import Geometry, tensor_values, write_model
from glmlaunch.gate.speed import Contender, Goal, common_depth, turn_s
from glmlaunch.launch.targets import resolve
from glmlaunch.probe.session import Session

FREE_MIB, CTX, KV = 8000, 32768, "q8_0"
GEOMETRY = Geometry(
    layers=47, embd=2048, heads=32, kv_heads=4, head=128, ff=6144, ff_exp=768, experts=128, used=8, vocab=32768
)
# The fastest launch that was found by hand, with every expert on the CPU.
REFERENCE = {"-ngl": "99", "--moe-cache-mib": "1700", "-lm": "none", "-ub": "2048"}
# Sizes that no tune tries: micro-batch, and cache.
NEW_SIZES = ((1280, 1200), (3072, 600))
PROMPT_TOKENS, RUNS, TOKENS, LOADS = 4096, 3, 96, 2
SAMPLING = {"temperature": 1.5, "top_k": 40}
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


def tune(box, goal, targets):
    """Tune from nothing, and judge the search by its own records."""
    words = [*GLMLAUNCH, "tune", "--ctx", str(CTX), "--kv", KV, "--for", goal, "--use"]
    subprocess.run(words, env=box.env, check=True)
    launcher = box.launcher()
    records = [record for rung in launcher.records.rungs() for record in launcher.records.history(rung).records]
    records.sort(key=lambda record: record.id)
    for record in records:
        (device,) = record.memory.devices
        sizes = f"peak {device.vram_mib} MiB, projected {device.projected_mib}"
        print(record.label, record.outcome, sizes, f"hit rate {record.cache_hit_rate}, load {record.load_s} s")
    targets.at_most("loads, the baseline included", len(records), 10, "")
    targets.at_most("loads that failed", sum(not record.passed for record in records), 0, "")
    loads = [Contender(Target(Rung.parse(record.rung)), record) for record in records if record.passed]
    scores = [load.score(Goal(goal), common_depth(loads)) for load in loads]
    winner = resolve(launcher, None).label
    won = statistics.median(score for load, score in zip(loads, scores, strict=True) if load.record.label == winner)
    if won > scores[0] * 1.25:
        targets.at_least("share of the gain within 4 loads", (max(scores[:4]) - scores[0]) / (won - scores[0]), 0.8, "")


def predictions(box, targets):
    """After the agent's tune, which has measured two micro-batch sizes."""
    for ubatch, cache in NEW_SIZES:
        rung, flags = f"{CTX}/all/{KV}+none", ("-ub", ubatch, "-b", max(ubatch, 2048), "--moe-cache-mib", cache)
        (forecast,) = box.run("plan", rung, "--json", "--", *flags, "-lm", "none").json
        (row,) = box.probe(rung, "--", *flags, "-lm", "none")
        what = f"-ub {ubatch}, cache {cache}: {forecast['vram_mib']} MiB predicted, off by"
        targets.at_most(what, abs(forecast["vram_mib"] - row["vram_mib"]), 64, "MiB")


def timed_load(launcher, prepared, seed):
    """Prefill and decode in tok/s, by a method of its own: random tokens in, and a hot sampler."""
    prompt = random.Random(seed).choices(range(300, GEOMETRY.vocab), k=PROMPT_TOKENS)
    session = Session(launcher, prepared)
    with session.running() as client:
        client.complete(prompt[-16:], TOKENS, **SAMPLING)
        prefill, decodes = client.complete(prompt, 1, cache_prompt=True).sample("prefill", 0).prefill_tps, []
        for run in range(RUNS):
            answer = client.complete(prompt, TOKENS, cache_prompt=True, seed=seed * RUNS + run, **SAMPLING)
            prompt = prompt + answer.tokens
            decodes.append(answer.sample("depth", 0).decode_tps)
    return prefill, statistics.median(decodes), session.memory().vram_mib, session.load_s


def compare(boxes, targets):
    """The tuned launches of `boxes`, the reference launch and `llama-server --fit on` take turns."""
    launchers = {name: box.launcher() for name, box in boxes.items()}
    arms = {name: (each, each.prepare(resolve(each, None))) for name, each in launchers.items()}
    launcher = launchers["agent"]
    reference = launcher.variant(
        Target(Rung.parse(f"{CTX}/all/{KV}+none")), [Flag(name, (value,)) for name, value in REFERENCE.items()]
    )
    plain = launcher.prepare(Target(Rung.parse(f"{CTX}/0/{KV}+none")))
    fit = plain.command.without(["--n-cpu-moe"]).with_values({Setting.FIT: "on"})
    arms |= {"reference": (launcher, launcher.prepare(reference)), "default": (launcher, replace(plain, command=fit))}
    loads = {name: [] for name in arms}
    for seed in range(LOADS):
        for name, arm in arms.items() if seed % 2 else reversed(arms.items()):
            loads[name].append(timed_load(*arm, seed))
            print(name, json.dumps([round(figure or 0, 1) for figure in loads[name][-1]]), flush=True)
    prefill, decode = ({name: statistics.fmean(each[at] for each in loads[name]) for name in arms} for at in (0, 1))
    turn = {name: turn_s(prefill[name], decode[name]) for name in arms}
    for name, (_, prepared) in arms.items():
        words = " ".join(prepared.target.overlay.words)[:100]
        print(f"{name}: prefill {prefill[name]:.0f}, decode {decode[name]:.1f}, turn {turn[name]:.1f} s; {words}")
    targets.at_most("an agent's turn, tuned over the reference launch", turn["agent"] / turn["reference"], 1.05)
    print(f"        the default's turn over the tuned one: {turn['default'] / turn['agent']:.2f} x")
    targets.at_least("decode, tuned for chat over the default", decode["chat"] / decode["default"], 1.5)
    targets.at_least("the same with mmap in the profile", decode["mmap"] / decode["default"], 0.98)
