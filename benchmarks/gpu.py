"""Every check and target that needs an NVIDIA GPU.

    python -m benchmarks.gpu LLAMA_SERVER FOLDER STAGE...

LLAMA_SERVER is a CUDA build of the newer llama.cpp. FOLDER keeps models and records between stages, and gets
recorded.json, the source of tests/data/gpu-runs.json. It needs cupy, and more than 32,100 MiB of VRAM.

    check     probe, serve and refuse the twin; plan beside the running server
    plan      time one prediction and the frontier (after check)
    accuracy  probe more rungs of the twin, and judge the predictions of check's two probes by them
    agent     tune a random model for an agent
    released  the same with the glmlaunch of commit 9829850, whose checkout $RELEASED names
    replay    replay the pi session log that $SESSION names on both winners, a reference launch and `--fit on`
    sizes     predict and probe new micro-batch and cache sizes (after agent)
    sampling  what reading the GPU's memory costs a probe (after agent)
    converse  a long conversation with the twin, after a side request and after a restart; it takes 70,000 MiB
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import conversation, gpu_speed, sampling
from benchmarks.harness import GLMLAUNCH, Targets, medians, timed
from glmlaunch.core.target import parse_target
from glmlaunch.demo.model import write_twin
from glmlaunch.engine.llamacpp.projection import projection_log
from glmlaunch.host.gpu import nvml
from glmlaunch.host.ports import free_port
from glmlaunch.launch.targets import resolve
from tests.support.box import Box

FREE_MIB = 32100
REFERENCE_RUNG, REFERENCE_PEAK_MIB = "32768/92/q5_1+mtp", 17308
OTHER_RUNGS = ("32768/auto/q5_1", "32768/auto/f16", "65536/auto/q5_1", "98304/auto/q5_1")
RANDOM_MODEL_STAGES = ("agent", "released", "replay", "sizes", "sampling")
# Enough experts are on the GPU for 128 GB of RAM to hold the rest and a prompt cache.
CONVERSATION_RUNG = "28672/58/f16+none"
TOO_LARGE = "131072/92/q8_0"
# The holder tops up until NVML, which also counts the holder's own context, shows the wanted figure.
BALLAST = """
import sys, cupy
from glmlaunch.host.gpu import nvml
held = [cupy.cuda.runtime.malloc(2**21)]
while (spare := nvml.read(nvml.cards()[0].uuid).free_mib - int(sys.argv[1])) >= 2:
    held.append(cupy.cuda.runtime.malloc(spare // 2 * 2**21))
print("held", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def leaving_free(mib):
    """Stand in for a smaller card."""
    argv = [sys.executable, "-c", BALLAST, str(mib)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "the ballast failed"
        yield


class Bench:
    def __init__(self, binary, folder):
        self.binary, self.folder, self.targets = binary, folder, Targets()

    def model(self, name, write):
        if not (path := self.folder / name).exists():
            write(path)
        return path

    def box(self, name, model=None, flags=("-ngl", "99", "--numa", "distribute"), source=None):
        """A home of its own. --numa distribute keeps llama.cpp from prefetching the twin's 145 GB."""
        (self.folder / name).mkdir(exist_ok=True)
        box = Box(self.folder / name)
        box.env["PYTHONPATH"] = ":".join([source, *sys.path] if source else sys.path)
        if not box.home.exists():
            weights = model or self.model("twin.gguf", write_twin)
            box.run("init", "p", "--binary", self.binary, "--model", weights, "--", *flags)
            if model is None:
                # The twin's weights are zeros, so it writes one token over and over.
                profile = box.home / "profiles/p.toml"
                profile.write_text("check_output = false\n" + profile.read_text())
        return box

    def record(self, **entries):
        path = self.folder / "recorded.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | entries, indent=1))

    def check(self):
        box, card = self.box("calibrated"), nvml.cards()[0]
        self.record(card=asdict(card), driver=nvml.driver_version(), idle=asdict(nvml.read(card.uuid)))
        self.record(listed=box.launcher().build.ask("--list-devices").stdout)
        (row,) = box.probe(REFERENCE_RUNG)
        print(json.dumps(row))
        log = box.records("*/*/*.log")[0].read_text()
        self.record(buffers_log="".join(re.findall(r".*(?:CUDA0 .* buffer size|constructing llama_context).*\n", log)))
        assert row["devices"][0]["source"] == "nvml"
        error = 100 * abs(row["vram_mib"] / REFERENCE_PEAK_MIB - 1)
        self.targets.at_most(f"peak of {row['vram_mib']} MiB, off the reference by", error, 2, "%")
        with box.serving(REFERENCE_RUNG, "--port", box.port) as (process, client):
            assert Path(f"/proc/{process.pid}/exe").resolve() == Path(self.binary).resolve()
            print("served, drafts:", client.complete("hello", 8).body["timings"]["draft_n"])
            self.record(serving=asdict(nvml.read(card.uuid)))
            for words in (("serve", REFERENCE_RUNG, "--port", free_port()), ("probe", REFERENCE_RUNG)):
                taken = box.run(*words, code=75).err
                assert f"PID {process.pid} (llama-server)" in taken, taken
            print(taken, box.run("plan", "65536/92/q5_1+mtp").text)
            with leaving_free(200):
                print("With 200 MiB free:", box.run("plan", "131072/93/q5_1+mtp").text)
        print(box.run("probe", TOO_LARGE + "+none", code=75).err)
        (failed,) = box.probe(TOO_LARGE + "+none", "--anyway", code=4)
        assert (failed["failure"]["cause"], failed["failure"]["asked_mib"]) == ("kv-cache", 25024), failed
        self.record(failed_log="".join(box.records("*/*q8_0*/*.log")[0].read_text().splitlines(True)[-14:]))
        started = time.monotonic()
        refusal = box.run("serve", TOO_LARGE, code=2).err
        assert "25,024 MiB" in refusal
        print(f"Refused in {time.monotonic() - started:.2f} s:\n{refusal}")
        print(json.dumps(box.probe("32768/92/q5_1+none")))

    def plan(self):
        box = self.box("calibrated")
        launcher, contexts = box.launcher(), iter(range(40960, 200000, 256))
        for spec in ("none", "mtp"):

            def bare(spec=spec):
                command = launcher.prepare(parse_target(launcher.profile, f"{next(contexts)}/92/q5_1+{spec}")).command
                started = time.perf_counter()
                projection_log(command)
                return time.perf_counter() - started

            def predicted(spec=spec):
                # A new context each time, so that no projection comes from the cache.
                return timed([*GLMLAUNCH, "plan", f"{next(contexts)}/92/q5_1+{spec}"], box.env)[0]

            seconds = medians({"bare": bare, "plan": predicted}, rounds=3)
            self.targets.at_most(
                f"one prediction, +{spec}, over {seconds['bare']:.2f} s", seconds["plan"] / seconds["bare"], 1.5
            )
        started = time.perf_counter()
        shown = box.run("plan", env={"XDG_CACHE_HOME": str(self.folder / f"empty-{time.time()}")})
        self.targets.at_most("the whole frontier, empty cache", time.perf_counter() - started, 30, "s")
        print(shown.out, *(line for line in shown.err.splitlines() if "warning" in line), sep="\n")

    def accuracy(self):
        passed = self.box("others").probe(*OTHER_RUNGS, "--tokens", "4")
        box, runs, worst = self.box("calibrated"), [], 0
        calibrating = [row for row in box.run("rungs", "--json").json if row["status"] == "ok"]
        assert len(calibrating) == 2
        launcher = box.launcher()
        for row in (*calibrating, *passed):
            command = launcher.prepare(parse_target(launcher.profile, row["rung"])).command
            (forecast,) = box.run("plan", row["rung"], "--json").json
            run = {"rung": row["rung"], "peak_mib": row["vram_mib"], "calibrating": row in calibrating}
            runs.append(run | {"fit_params_mib": self.fit_params(command), "log": projection_log(command)})
            print(*run.values(), "plan:", forecast["vram_mib"], "llama-fit-params:", runs[-1]["fit_params_mib"])
            self.record(runs=runs)
            assert forecast["calibrated"]
            worst = max(worst, abs(forecast["vram_mib"] - row["vram_mib"]))
        self.targets.at_most(f"worst error over {len(passed)} other rungs", worst, 64, "MiB")

    def fit_params(self, command):
        """llama-fit-params takes no speculation flags."""
        kept = ("--model", "--ctx-size", "--n-cpu-moe", "--cache-type-k", "--cache-type-v", "--n-gpu-layers")
        words = [word for name in kept for word in (name, command.value(name))]
        tool = Path(self.binary).with_name("llama-fit-params")
        answer = subprocess.run([tool, *words, "-lv", "4"], capture_output=True, text=True, env={})
        found = re.search(r"projected to use (\d+) MiB", answer.stderr)
        return found and int(found[1])

    def random_box(self, name):
        source = os.path.abspath(os.environ["RELEASED"]) if name == "released" else None
        return self.box(name, self.model("random-moe.gguf", gpu_speed.write_random_moe), (), source)

    def agent(self):
        gpu_speed.tune(self.random_box("agent"))

    def released(self):
        gpu_speed.tune(self.random_box("released"))

    def replay(self):
        gpu_speed.judge(*map(self.random_box, ("agent", "released")), Path(os.environ["SESSION"]), self.targets)

    def converse(self):
        box = self.box("converse", flags=("-ngl", "99", "--numa", "distribute", "-ub", "2048"))
        conversation.measure(box, CONVERSATION_RUNG, self.targets)

    def sizes(self):
        gpu_speed.predictions(self.random_box("agent"), self.targets)

    def sampling(self):
        launcher = self.random_box("agent").launcher()
        sampling.measure(launcher, resolve(launcher, None), self.targets)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    bench = Bench(str(Path(sys.argv[1]).absolute()), Path(sys.argv[2]).absolute())
    print(nvml.cards()[0].name, "driver", nvml.driver_version())
    for stage in sys.argv[3:]:
        free_mib = gpu_speed.FREE_MIB if stage in RANDOM_MODEL_STAGES else FREE_MIB
        with contextlib.nullcontext() if stage == "converse" else leaving_free(free_mib):
            getattr(bench, stage)()
    bench.targets.finish()
