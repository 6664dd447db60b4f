"""`compare`, on records with known samples."""

from datetime import UTC, datetime

import pytest

from glmlaunch.audit.shares import Share, chance_of_excess
from glmlaunch.core.measurement import Audit, DeviceMemory, Failure, Measurement, Memory
from glmlaunch.core.setup import BuildFile, Setup
from glmlaunch.core.speed import Sample, Speed

PLAIN, MTP = "4096/0/f16+none", "4096/0/f16+mtp"


@pytest.fixture
def record(box):
    """The profile's build and model are absent, as on a machine that only has the home."""
    box.profile("/absent/llama-server", "/absent/model.gguf")

    def add(rung, short=(10, 10.1), deep=(5, 5.1), kept=0, vram=1000, flags=(), diverged=None, **fields):
        runs = [("prose", 50, speed) for speed in short] + [("depth", 3000, speed) for speed in deep]
        drafts = {"drafted": 200, "accepted": kept} if kept else {}
        samples = [
            Sample(
                workload=kind, depth=depth, prompt_tokens=1, prompt_ms=1, tokens=101, decode_ms=1e5 / speed, **drafts
            )
            for kind, depth, speed in runs
        ]
        if diverged is not None:
            figures = {"status": "warn", "diverged": diverged, "positions": 1024, "worst_gap": 0.25}
            fields |= {"kind": "audit", "audit": Audit(verdict="warn", checks={"divergence": figures})}
        usual = {"kind": "probe", "outcome": "pass", "time": datetime.now(UTC), "samples": samples}
        memory = Memory(devices=[DeviceMemory(name="CUDA0", vram_mib=vram)])
        measurement = Measurement(rung=rung, memory=memory, **usual | {"setup": Setup(flags=flags)} | fields)
        return box.launcher("p").records.add(measurement, "").id

    return add


def test_two_rungs(box, record):
    record(PLAIN)
    record(MTP, short=(15, 15.2), deep=(4, 6), kept=120, vram=3000, flags=[("--ubatch-size", "256")])
    audit = record(MTP, diverged=20, flags=[("--ubatch-size", "256")])
    record(MTP, diverged=500, flags=[("--ubatch-size", "8")])
    result = box.run("compare", "p", "4k/0/F16+none", MTP, "--json").json
    assert [(each["subject"], each["a"], each["b"]) for each in result["differences"]] == [
        ("rung", PLAIN, MTP),
        ("--ubatch-size", "not set", "256"),
    ]
    assert result["vram_mib"] == {"a": 1000, "b": 3000, "significant": True}
    short, deep = result["decode_tps"]
    assert (round(short["ratio"], 2), short["significant"]) == (1.5, True)
    assert (deep["depth"], deep["significant"]) == (3000, False)
    assert result["acceptance"] == {"a": None, "b": 0.6, "significant": None}
    assert (result["b"]["audit"], result["divergence"]["b"]) == (audit, 20 / 1024)
    lines = {line.split("  ")[0]: line for line in box.run("compare", PLAIN, MTP).out.splitlines()}
    assert "not significant" in lines["tok/s, at 3,000"]
    assert "1.50x" in lines["tok/s, short prompts"] and "not significant" not in lines["tok/s, short prompts"]
    assert "+2,000" in lines["VRAM, MiB"]


@pytest.mark.parametrize(("kept", "diverged", "significant"), [(112, 5, False), (60, 30, True)])
def test_two_audits_by_id_and_by_file(box, record, kept, diverged, significant):
    first = record(MTP, kept=120, diverged=2)
    record(MTP, kept=kept, diverged=diverged)
    result = box.run("compare", first[-12:], box.records()[-1], "--json").json
    assert result["differences"] == []
    assert result["acceptance"]["significant"] is result["divergence"]["significant"] is significant


def audited(record, speeds, kept, prompts):
    """An audit of the operator's own prompts, each asked once."""
    usual = {"workload": "own", "depth": 50, "prompt_tokens": 1, "prompt_ms": 1, "tokens": 101, "drafted": 200}
    samples = [Sample(decode_ms=1e5 / speed, accepted=kept, **usual) for speed in speeds]
    audit = Audit(verdict="pass", checks={"acceptance": {"status": "pass", "prompts": prompts}})
    return record(MTP, kind="audit", audit=audit, samples=samples)


@pytest.mark.parametrize("same", [True, False])
def test_audits_pair_prompt_by_prompt_if_they_asked_the_same(box, record, same):
    first = audited(record, [10, 20, 40], 60, "one file")
    second = audited(record, [12, 24.2, 47.9], 120, "one file" if same else "another")
    result = box.run("compare", first, second, "--json").json
    short = result["decode_tps"][0]
    assert (short["a"], short["ratio"]) == pytest.approx((20, 1.2), rel=0.01)
    assert (result["acceptance"]["a"], result["acceptance"]["b"]) == (0.3, 0.6)
    assert result["same_prompts"] is short["significant"] is result["acceptance"]["significant"] is same
    assert ("not significant (other prompts)" in box.run("compare", first, second).out) is not same


def test_many_changed_files_do_not_hide_a_changed_flag(box, record):
    def setup(digit, size):
        names = [f"libggml-cpu-{number}" for number in range(20)]
        files = [BuildFile(role=name, path=f"/opt/llama/{name}.so", sha256=digit * 64) for name in names]
        return Setup(build=files, flags=[("--ubatch-size", size)])

    out = box.run("compare", record(PLAIN, setup=setup("a", "128")), record(PLAIN, setup=setup("b", "256"))).out
    assert "--ubatch-size" in out and "libggml-cpu-0.so" in out and "and 16 more" in out
    assert "/opt/llama" not in out and "a" * 13 not in out


def test_one_sample_a_side_or_none_tells_nothing(box, record):
    one, other = record(PLAIN, short=[10], deep=[]), record(MTP, short=[20], deep=[])
    reported = record(MTP, reported=True, reported_speed=Speed(decode_tps=30), samples=[])
    assert "2.00x, not significant" in box.run("compare", one, other).out
    assert "3.00x, not significant" in box.run("compare", one, reported).out


def test_a_failed_probe_shows_its_cause_and_no_figures(box, record):
    record(PLAIN)
    record(MTP, outcome="fail", failure=Failure(cause="kv-cache", message="the KV cache does not fit"))
    assert "the KV cache does not fit" in box.run("compare", PLAIN, MTP).out
    assert box.run("compare", PLAIN, MTP, "--json").json["vram_mib"]["b"] is None


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([PLAIN], "takes two"),
        ([PLAIN, MTP], f"Measure it: glmlaunch probe p {MTP}"),
        ([PLAIN, "20200101T000000Z"], "There is no measurement"),
        ([PLAIN, "probe-"], "2 ids contain"),
        ([PLAIN, "absent.toml"], "absent.toml"),
        (["q", PLAIN, PLAIN], "no profile 'q'"),
    ],
)
def test_a_bad_call(box, record, words, says):
    record(PLAIN)
    record(PLAIN)
    assert says in box.run("compare", *words, code=2).err


def test_fishers_test_gives_the_tea_tasters_figure():
    assert chance_of_excess(Share(4, 4), Share(0, 4)) == pytest.approx(1 / 70)
    assert chance_of_excess(Share(3, 4), Share(1, 4)) == pytest.approx(17 / 70)
