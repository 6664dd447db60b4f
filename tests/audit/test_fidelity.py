"""`audit` on any rung, and its `fidelity` check."""

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.demo.model import TINY, Geometry, write_tiny
from glmlaunch.launch.standing import assess_exactly
from tests.support import faulty

F16, Q8, Q4 = "512/0/f16+none", "512/0/q8_0+none", "512/0/q4_0+none"


@pytest.fixture(scope="module")
def stranger(models):
    """Other weights with the same tokenizer."""
    write_tiny(models / "stranger.gguf", "glm4moe", seed=2)
    return models / "stranger.gguf"


def fidelity(box, *words, code=0):
    return box.run("audit", *words, "--only", "fidelity", "--json", code=code).json["checks"]["fidelity"]


def test_a_plain_rung_gets_the_checks_that_need_no_speculation(box, new_server, scripted):
    model, template = scripted
    box.profile(new_server, model, args=f'--chat-template-file = "{template}"')
    box.probe("1024/0/f16+none")
    checks = box.run("audit", "1024/0/f16+none", "--json").json["checks"]
    assert {name for name in checks if checks[name]["status"] == "pass"} == {"long_prompt", "tool_call", "fidelity"}
    assert checks["identity"]["reason"] == "the rung has no speculation"


def test_an_open_rung_is_plain_where_mtp_cannot_work(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm)
    report = box.run("audit", "512/0/f16", "--json").json
    assert report["subject"] == F16
    assert "probe a rung first" in report["checks"]["fidelity"]["reason"]


@pytest.mark.slow
def test_kv_types_are_ordered_and_the_text_at_depth_is_written_once(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(F16, Q8, Q4)
    first = box.run("audit", Q4, "--only", "fidelity")
    assert "writing the text" in first.err
    assert "noise floor" in first.out
    second = box.run("audit", Q8, "--only", "fidelity")
    assert "writing the text" not in second.err
    rows = {row["rung"]: row["fidelity"] for row in box.run("rungs", "--json").json}
    assert (rows[Q4]["against"], rows[Q4]["depth"], rows[Q4]["positions"]) == (F16, 376, 128)
    assert rows[Q4]["kld_mean"] > 10 * rows[Q8]["kld_mean"] > 0
    assert box.run("compare", Q8, Q4, "--json").json["fidelity"] == {"a": rows[Q8], "b": rows[Q4]}
    assert f"B's KL divergence is from {F16}" in box.run("compare", Q8, Q4).out


@pytest.mark.slow
def test_the_only_rung_says_that_its_kv_type_was_not_judged(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(Q4)
    assert "says nothing of the KV type" in fidelity(box, Q4)["detail"]


@pytest.mark.slow
def test_a_build_that_goes_wrong_loses_its_rung(box, new_server, tiny_glm, stranger):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    box.probe(F16)
    assert fidelity(box, F16)["status"] == "pass"
    faulty.set_fault(box, "swap", stranger)
    assert fidelity(box, F16, code=4)["depth"] == 376
    assert "fidelity: far more than rounding" in box.run("serve", F16, "--dry-run", code=2).err
    # An audit with --against gives nothing back either.
    assert fidelity(box, F16, "--against", Q8)["status"] == "pass"
    box.run("serve", F16, "--dry-run", code=2)
    faulty.set_fault(box, "flags")
    fidelity(box, F16)
    box.run("serve", F16, "--dry-run")


def test_against_another_profile_can_fail_and_takes_nothing_away(box, new_server, tiny_glm, stranger):
    box.profile(new_server, tiny_glm)
    box.profile(new_server, stranger, name="other")
    box.probe("p", F16)
    found = fidelity(box, "p", F16, "--against", f"other:{F16}", code=4)
    assert found["against"] == f"other {F16}"
    assert found["top1_agreement"] < 0.1
    box.run("serve", "p", F16, "--dry-run")
    assert assess_exactly(box.launcher("p"), Target(Rung.parse(F16))).failed_fidelity


@pytest.mark.slow
def test_against_another_build(box, old_server, new_server, tiny_qwen):
    box.profile(new_server, tiny_qwen)
    box.profile(old_server, tiny_qwen, name="old", top=f'default = "{F16}"')
    assert fidelity(box, "p", "512/0/f16+mtp", "--against", "old")["kld_mean"] < 0.001


def test_different_tokenizers_exit_2_before_a_load(box, new_server, tiny_glm):
    write_tiny(box.path / "wide.gguf", "glm4moe", geometry=Geometry(vocab=TINY.vocab + 32))
    box.profile(new_server, tiny_glm)
    box.profile(new_server, box.path / "wide.gguf", name="wide")
    result = box.run("audit", "p", F16, "--against", f"wide:{F16}", code=2)
    assert "different tokenizers" in result.err
    assert "loading" not in result.err
