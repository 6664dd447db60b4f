"""`audit PROFILE RUNG`, with the gate, `rungs`, `show` and `compare`."""

import signal
import sys
import tomllib

import pytest

from glmlaunch.demo.model import write_tiny
from tests.support.box import until

RUNG, PLAIN = "512/0/f16+mtp", "512/0/f16+none"


@pytest.fixture
def logged(box):
    """A wrapper that lists each load's command in `loads`, and fails those that have the word in `fail`."""
    script = box.path / "wrapper"
    script.write_text(
        f'#!/bin/sh\necho "$*" >> {box.path}/loads\n'
        f'if [ -e {box.path}/fail ] && echo "$*" | grep -q $(cat {box.path}/fail); then exit 1; fi\nexec "$@"\n'
    )
    script.chmod(0o755)
    return f'wrapper = ["{script}"]'


def loads(box):
    return (box.path / "loads").read_text().splitlines()


@pytest.mark.slow
def test_an_audit_is_two_loads_and_one_record(box, any_server, tiny_qwen, logged):
    box.profile(
        any_server, tiny_qwen, top=logged, args="--parallel = 2\n--spec-draft-p-min = 0\n--spec-ngram-mod-n-max = 50"
    )
    report = box.run("audit", "1792/0/f16", "--json").json
    found = {name: check["status"] for name, check in report["checks"].items()}
    assert found.pop("payoff") in ("pass", "warn")
    assert [name for name in found if found[name] != "pass"] == ["ignore_eos", "tool_call", "fidelity"]
    assert ["--spec-" in line for line in loads(box)] == [True, False]
    (record,) = box.records()
    stored = tomllib.loads(record.read_text())
    assert (record.stem, stored["rung"], stored["outcome"]) == (report["measurement"], "1792/0/f16+mtp", "pass")
    assert stored["audit"]["checks"]["divergence"]["positions"] == 1024
    assert "==== 1792/0/f16+none ====" in record.with_suffix(".log").read_text()
    assert "no passing measurement" in box.run("serve", "1792/0/f16+mtp", "--dry-run", code=2).err


@pytest.mark.slow
def test_a_failed_audit_vetoes_the_rung_until_its_check_passes(box, new_server, tiny_glm, logged):
    box.profile(
        new_server,
        tiny_glm,
        top=logged,
        tables=f'[rungs.fast]\nrung = "{RUNG}"\nargs = {{ --spec-synth-rates = "1,1" }}',
    )
    box.probe(RUNG, PLAIN)
    failed = box.run("audit", "fast", "--only", "divergence", "--fail-gap", "0.1", code=4)
    assert "`serve` now refuses" in failed.out and "synth" not in loads(box)[-1]
    refusal = box.run("serve", RUNG, "--dry-run", code=2).err
    assert "divergence: " in refusal and "the limit is a gap of 0.1" in refusal
    assert f"Serve the plain rung: glmlaunch serve p {PLAIN}" in refusal
    assert box.run("serve", PLAIN, "--dry-run", "--json").json["rung"] == PLAIN
    rows = {row["rung"]: (row["status"], row["audit"]) for row in box.run("rungs", "--json").json}
    assert rows == {RUNG: ("failed", "fail"), PLAIN: ("ok", None)}
    first = box.run("show", RUNG, "--json").json["history"][-1]
    assert first["verdict"] == "fail"

    # Neither leaving the check out, nor losing the reference that it needs, lifts the veto.
    other = box.run("audit", RUNG, "--only", "acceptance", "--json", code=4).json
    assert other["checks"]["acceptance"]["status"] == "pass"
    (box.path / "fail").write_text("-v spec-type")
    report = box.run("audit", RUNG, "--only", "divergence", "--fail-gap", "50", "--json", code=4).json
    assert report["checks"]["divergence"]["failed_in"] == first["id"]
    assert first["id"] in box.run("serve", RUNG, "--dry-run", code=2).err

    (box.path / "fail").unlink()
    assert "Start it: " in box.run("audit", RUNG, "--only", "divergence", "--fail-gap", "50").out
    assert box.run("serve", RUNG, "--dry-run", "--json").json["rung"] == RUNG
    assert box.run("show", RUNG, "--json").json["audit"] == "warn"
    divergence = box.run("compare", PLAIN, RUNG, "--json").json["divergence"]
    assert divergence["a"] is None and divergence["b"] > 0.1


@pytest.mark.slow
def test_a_load_that_fails_vetoes_nothing(box, old_server, tiny_qwen, logged):
    box.profile(old_server, tiny_qwen, top=logged)
    box.probe(RUNG)
    (box.path / "fail").write_text("-v spec-type")
    report = box.run("audit", RUNG, "--only", "identity,ignore_eos", "--json").json
    assert report["verdict"] == "warn"
    assert "not held against speculation" in report["warnings"][0]
    assert report["checks"]["identity"]["reason"].startswith("plain decode failed")
    (box.path / "fail").write_text("spec-type")
    assert "could not be audited" in box.run("audit", RUNG, code=4).err
    assert box.run("serve", RUNG, "--dry-run", "--json").json["rung"] == RUNG


@pytest.mark.slow
def test_a_crash_that_only_speculation_has_fails(box, old_server, tiny_qwen):
    """The wrapper kills a speculating server at its first request."""
    script = box.path / "crash.py"
    script.write_text(
        "import os, subprocess, sys\n"
        "server = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE)\n"
        "for line in server.stderr:\n"
        "    if b'processing task' in line and '--spec-type' in sys.argv:\n"
        "        server.kill()\n"
        "        os.abort()\n"
    )
    box.profile(old_server, tiny_qwen, top=f'wrapper = ["{sys.executable}", "{script}"]')
    report = box.run("audit", RUNG, "--json", code=4).json
    assert "SIGABRT" in report["checks"]["identity"]["detail"]
    assert [check["status"] for check in report["checks"].values()] == ["fail"] + ["skipped"] * 10
    assert tomllib.loads(box.records()[0].read_text())["failure"]["cause"] == "audit"


@pytest.mark.slow
def test_acceptance_lost_in_an_upgrade_warns(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    ask = ("audit", RUNG, "--only", "acceptance", "--json")
    first, second = box.run(*ask).json, box.run(*ask).json
    assert second["checks"]["acceptance"]["previous"]["measurement"] == first["measurement"]
    assert second["verdict"] == "pass"
    write_tiny(box.path / "worse.gguf", "glm4moe", noise=0.2)
    box.profile(new_server, box.path / "worse.gguf")
    third = box.run(*ask).json
    assert third["verdict"] == "warn" and "down from" in third["checks"]["acceptance"]["detail"]
    result = box.run("compare", second["measurement"], third["measurement"], "--json").json
    assert [difference["part"] for difference in result["differences"]] == ["model"]
    assert result["acceptance"]["significant"]


@pytest.mark.slow
def test_draft_lengths_cost_one_load_each_and_the_fastest_is_named(box, new_server, tiny_glm, logged):
    box.profile(new_server, tiny_glm, top=logged)
    (box.path / "own.jsonl").write_text('{"prompt": "Tell me of tides.", "kind": "chat"}\n"And of moons."\n')
    words = ("--only", "payoff,acceptance", "--draft", "1,2,4", "--prompts", "own.jsonl", "--json")
    checks = box.run("audit", RUNG, *words).json["checks"]
    assert [line.partition("--spec-draft-n-max ")[2][:1] for line in loads(box)] == ["2", "", "1", "4"]
    rows = checks["payoff"]["draft_lengths"]
    assert [row["rung"] for row in rows] == [f"{RUNG}1", RUNG, f"{RUNG}4"]
    assert rows[0]["tokens_per_pass"] < rows[1]["tokens_per_pass"] < rows[2]["tokens_per_pass"]
    assert checks["payoff"]["best_draft"] == max(rows, key=lambda row: row["ratio"])["draft"]
    assert {"chat", "own", "copy"} <= set(checks["acceptance"]["by_kind"])


@pytest.mark.slow
def test_a_draft_model_is_audited_and_kept_from_the_reference(box, old_server, tiny_glm, logged):
    box.profile(old_server, tiny_glm, top=logged, args=f'--model-draft = "{tiny_glm}"\n--spec-draft-p-min = 0')
    report = box.run("audit", "512/0/f16+draft-simple", "--only", "identity,stop", "--json").json
    assert [report["checks"][name]["status"] for name in ("identity", "stop")] == ["pass", "pass"]
    assert "draft" not in loads(box)[1].replace(str(box.path), "")


def test_ctrl_c_leaves_no_server_and_no_record(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    process = box.start("audit", "32768/0/f16+mtp")
    assert any("text 1 of" in line for line in process.stderr)
    assert box.servers()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    until(lambda: not box.servers())
    assert not box.records()


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        ([PLAIN, "--only", "identity"], 2, "has no speculation to audit"),
        ([PLAIN, "--skip", "fidelity", "--against", PLAIN], 2, "--against is part of the fidelity check"),
        ([PLAIN, "--against", PLAIN, "--depth", "4096"], 2, "needs a context of 4,616 tokens"),
        ([PLAIN, "--against", "nowhere:512/0/f16"], 2, "nowhere"),
        (["512/0/f16+ngram-simple", "--draft", "1,2"], 2, "To try an n-gram length"),
        (["128/0/f16+ngram-simple"], 2, "too small for an audit"),
        ([RUNG], 3, "MTP"),
    ],
)
def test_what_cannot_be_audited_is_refused_before_a_load(box, old_server, tiny_glm, logged, words, code, says):
    box.profile(old_server, tiny_glm, top=logged)
    assert says in box.run("audit", *words, code=code).err
    assert not (box.path / "loads").exists()
