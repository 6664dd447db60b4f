"""The stages of benchmarks.gpu that time `tune`: a model of 17 GB with random weights, and 8,000 MiB of VRAM."""

import contextlib
import functools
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
from glmlaunch.core.stats import t95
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
PROMPT_TOKENS, ROUNDS, TOKENS = 4096, 12, 64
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


class Arm:
    """A loaded launch, timed by a method of its own: random tokens in, and a hot sampler."""

    def __init__(self, client):
        self.client, self.decodes = client, []
        self.prompt = random.Random(0).choices(range(300, GEOMETRY.vocab), k=PROMPT_TOKENS)
        client.complete(self.prompt[-16:], 2 * TOKENS, **SAMPLING)
        self.prefill = client.complete(self.prompt, 1, cache_prompt=True).sample("prefill", 0).prefill_tps

    def decode(self):
        answer = self.client.complete(self.prompt, TOKENS, cache_prompt=True, seed=len(self.decodes), **SAMPLING)
        self.prompt += answer.tokens
        self.decodes.append(answer.sample("depth", 0).decode_tps)

    @property
    def turns(self):
        return [turn_s(self.prefill, decode) for decode in self.decodes]


def paired(over, under):
    """The geometric mean of the rounds' ratios, and its 95% interval in words."""
    logs = [math.log(a / b) for a, b in zip(over, under, strict=True)]
    mean, margin = statistics.fmean(logs), t95(len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5
    return math.exp(mean), f"from {math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f}"


def compare(boxes, small_card, targets):
    """The tuned launches of `boxes`, the reference launch and `llama-server --fit on`.

    A shared CPU's speed drifts by a quarter within minutes, so all are loaded at once and take short turns. Only
    `--fit on` looks at the free memory, so only it starts inside `small_card`.
    """
    launchers = {name: box.launcher() for name, box in boxes.items()}
    launches = {name: (each, each.prepare(resolve(each, None))) for name, each in launchers.items()}
    launcher = next(iter(launchers.values()))
    if "agent" in boxes:
        flags = [Flag(name, (value,)) for name, value in REFERENCE.items()]
        reference = launcher.variant(Target(Rung.parse(f"{CTX}/all/{KV}+none")), flags)
        launches["reference"] = launcher, launcher.prepare(reference)
    plain = launcher.prepare(Target(Rung.parse(f"{CTX}/0/{KV}+none")))
    fit = plain.command.without(["--n-cpu-moe"]).with_values({Setting.FIT: "on"})
    with contextlib.ExitStack() as stack:
        with small_card:
            arms = {"default": Arm(stack.enter_context(Session(launcher, replace(plain, command=fit)).running()))}
        arms |= {name: Arm(stack.enter_context(Session(*launch).running())) for name, launch in launches.items()}
        for number in range(ROUNDS):
            for arm in arms.values() if number % 2 else reversed(arms.values()):
                arm.decode()
            print(*(f"{name} {arm.decodes[-1]:.1f}" for name, arm in arms.items()), flush=True)
    for name, arm in arms.items():
        words = " ".join(launches[name][1].target.overlay.words)[:100] if name in launches else "--fit on"
        decode, turn = statistics.geometric_mean(arm.decodes), statistics.geometric_mean(arm.turns)
        print(f"{name}: prefill {arm.prefill:.0f}, decode {decode:.1f}, turn {turn:.1f} s; {words}")
    if "agent" in arms:
        ratio, interval = paired(arms["agent"].turns, arms["reference"].turns)
        targets.at_most(f"an agent's turn, tuned over the reference launch, {interval}", ratio, 1.05)
        ratio, interval = paired(arms["default"].turns, arms["agent"].turns)
        print(f"        the default's turn over the tuned one, {interval}: {ratio:.2f} x")
    for name, target in (("chat", 1.5), ("mmap", 0.98)):
        if name in arms:
            ratio, interval = paired(arms[name].decodes, arms["default"].decodes)
            targets.at_least(f"decode of {name} over the default, {interval}", ratio, target)
