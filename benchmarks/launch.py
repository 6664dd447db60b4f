"""The time of `serve`, a refusal and `verify` over the floor's: python -m benchmarks.launch"""

import itertools
import os
import struct
import subprocess
import time

from benchmarks.harness import FLOOR, GLMLAUNCH, Targets, medians, scratch_box, timed
from glmlaunch.core.rung import Rung
from glmlaunch.demo.model import write_tiny, write_twin
from glmlaunch.models.gguf import MAX_KEYS, MAX_STRINGS, MAX_TENSORS
from tests.support.builds import NEW_SERVER

RUNG, UNMEASURED = "4096/2/q8_0+mtp", "4096/3/q8_0"
RECORDS = 1000
# A file younger than this is not cached.
SETTLE_S = 2.1


def until_exec(box):
    started = time.perf_counter()
    with subprocess.Popen([*GLMLAUNCH, "serve", RUNG], env=box.env, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"Serving")
        while os.path.realpath(f"/proc/{process.pid}/exe") != str(NEW_SERVER):
            assert process.poll() is None
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


def serve_and_refusal(box, what, targets):
    time.sleep(SETTLE_S)
    runs = {
        "floor": lambda: timed(FLOOR, box.env)[0],
        "serve up to the exec": lambda: until_exec(box),
        "a refusal": lambda: timed([*GLMLAUNCH, "serve", UNMEASURED], box.env, code=2)[0],
    }
    seconds = medians(runs)
    floor = seconds.pop("floor")
    for name, taken in seconds.items():
        targets.at_most(f"{name}, {what}, over a floor of {floor * 1000:.0f} ms", taken / floor, 1.3)


def multiply_record(box, rungs):
    records = box.launcher().records
    real = records.read(rung := Rung.parse(RUNG), records.ids(rung)[0])
    for copy_of in itertools.islice(itertools.cycle(rungs), RECORDS - 1):
        records.add(real.model_copy(update={"rung": copy_of}), "")


def launches(targets):
    shapes = {
        "1 record": [],
        f"{RECORDS:,} records in 100 rungs": [RUNG, *(f"{256 * step}/4/q8_0+mtp" for step in range(1, 100))],
        f"{RECORDS:,} records of this rung": [RUNG],
    }
    for what, rungs in shapes.items():
        with scratch_box() as box:
            write_tiny(box.path / "tiny.gguf", "glm4moe")
            box.profile(NEW_SERVER, box.path / "tiny.gguf")
            box.run("probe", RUNG, "--tokens", "8")
            multiply_record(box, rungs)
            serve_and_refusal(box, what, targets)


def cold(box, argv, code, peaks):
    seconds, peak_mib = timed(argv, box.env | {"XDG_CACHE_HOME": str(box.path / os.urandom(4).hex())}, code)
    peaks.append(peak_mib * 2**20 / 1e6)
    return seconds


def distinct_setups(targets):
    """With an empty cache every record is read and compared, which must take no more than its share."""
    seconds = []
    for count in (RECORDS // 2, RECORDS * 2):
        with scratch_box() as box:
            write_tiny(box.path / "tiny.gguf", "glm4moe")
            box.profile(NEW_SERVER, box.path / "tiny.gguf")
            box.probe(RUNG)
            records = box.launcher().records
            real = records.read(rung := Rung.parse(RUNG), records.ids(rung)[0])
            for number in range(1, count):
                setup = real.setup.model_copy(update={"env": {"GGML_KNOB": str(number)}})
                text = real.model_copy(update={"setup": setup}).to_toml()
                records.path(rung, f"20200101T000000Z-probe-{number:06}").write_text(text)
            serve = [*GLMLAUNCH, "serve", RUNG, "--dry-run"]
            seconds.append(min(cold(box, serve, 0, []) for _ in range(3)))
    what = f"serve with {RECORDS * 2:,} distinct setups, over {seconds[0]:.1f} s with a quarter of them, empty cache"
    targets.at_most(what, seconds[1] / seconds[0], 4.4)


def cold_verify(targets):
    """The twin can't be probed on a CPU, so this exits 2. `verify` makes every other check all the same."""
    with scratch_box() as box:
        write_twin(box.path / "twin.gguf")
        box.profile(NEW_SERVER, box.path / "twin.gguf")
        words, peaks = ["verify", "32768/92/q5_1+mtp"], []
        assert box.run(*words, "--json", code=2).json["checks"]["mtp"]["status"] == "pass"
        runs = {"floor": lambda: timed(FLOOR, box.env)[0], "verify": lambda: cold(box, [*GLMLAUNCH, *words], 2, peaks)}
        seconds = medians(runs, rounds=11)
        targets.at_most("verify of the twin, empty cache", seconds["verify"] / seconds["floor"], 3)
        targets.at_most("its peak memory", max(peaks), 150, "MB")


def slowest_header():
    """As many strings, keys and tensors as the reader allows. The last tensor lies past the end of the file."""
    strings = struct.pack("<Q1sIIQ", 1, b"s", 9, 8, MAX_STRINGS) + bytes(8 * MAX_STRINGS)
    keys = (struct.pack("<Q6sII", 6, b"%06d" % number, 4, 0) for number in range(MAX_KEYS - 1))
    tensors = (struct.pack("<Q6sIQIQ", 6, b"%06d" % number, 1, 1, 0, 2**40) for number in range(MAX_TENSORS))
    return b"".join([struct.pack("<4sIQQ", b"GGUF", 3, MAX_TENSORS, MAX_KEYS), strings, *keys, *tensors])


def absurd_header(targets):
    with scratch_box() as box:
        (model := box.path / "absurd.gguf").write_bytes(slowest_header())
        os.truncate(model, 2**37)
        box.profile(NEW_SERVER, model)
        assert "is truncated: it has" in box.run("verify", RUNG, "--json", code=2).out
        peaks = []
        seconds = medians({"refusal": lambda: cold(box, [*GLMLAUNCH, "verify", RUNG], 2, peaks)}, rounds=5)
        targets.at_most("refusing an absurd header, empty cache", seconds["refusal"], 1, "s")
        targets.at_most("its peak memory", max(peaks), 200, "MB")


if __name__ == "__main__":
    targets = Targets()
    for stage in (launches, distinct_setups, cold_verify, absurd_header):
        stage(targets)
    targets.finish()
