"""A passed probe means right answers."""

import shutil

import gguf
import numpy as np
import pytest

from glmlaunch.demo.model import write_tiny
from tests.support import faulty
from tests.support.box import QUICK

F16, Q8, Q4, MTP = "512/0/f16+none", "512/0/q8_0+none", "512/0/q4_0+none", "512/0/f16+mtp"


def spoiled(path, model, change):
    """A copy of `model`, once `change(tensors)` has had its way."""
    shutil.copy(model, path)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    change(tensors)
    tensors["output.weight"].flush()
    return path


def all_nan(tensors):
    for values in tensors.values():
        values[:] = np.nan


def all_zero(tensors):
    for values in tensors.values():
        values[:] = 0


def one_token(tensors):
    tensors["token_embd.weight"][:] += 20
    tensors["output.weight"][700] = 0.2


@pytest.fixture(scope="module")
def other_glm(models):
    write_tiny(models / "other-glm.gguf", "glm4moe", seed=2)
    return models / "other-glm.gguf"


def failure(box, *words):
    return box.probe(*words, code=4)[0]["failure"]


def references(box):
    return {path.name: path.read_bytes() for path in box.home.glob("references/*/*")}


@pytest.mark.parametrize(
    ("change", "says"),
    [(all_nan, "NaN"), (all_zero, "flat"), (one_token, "one token, over and over: ' ")],
    ids=["nan", "zeros", "one-token"],
)
def test_broken_weights_fail(box, any_server, tiny_glm, change, says):
    box.profile(any_server, spoiled(box.path / "broken.gguf", tiny_glm, change))
    found = failure(box, F16)
    assert found["cause"] == "output"
    assert says in found["message"]
    assert not references(box)
    box.run("serve", F16, "--dry-run", code=2)


def test_an_answer_that_ends_in_a_loop_passes(box, new_server, tiny_glm):
    def absorbing(tensors):
        embedding, output = tensors["token_embd.weight"], tensors["output.weight"]
        embedding[259:] += 3
        output[700] = 0.1

    box.profile(new_server, spoiled(box.path / "loop.gguf", tiny_glm, absorbing))
    assert box.probe(F16)[0]["status"] == "ok"
    with box.serving(F16) as (_, client):
        assert client.complete("Hello", 16).tokens[-8:] == [700] * 8


def test_check_output_off_needs_its_own_probes_and_shows(box, new_server, tiny_glm):
    model = spoiled(box.path / "zeros.gguf", tiny_glm, all_zero)
    box.profile(new_server, model, top="check_output = false")
    assert box.probe(F16)[0]["check_output"] is False
    assert "check_output = false" in box.run("rungs").out
    box.profile(new_server, model)
    assert "check_output" in box.run("serve", F16, "--dry-run", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("empty", "without a token: {}"),
        ("error_body", "out of ideas"),
        ("no_tokens", "without a token"),
        ("nan_timings", "timings are invalid"),
    ],
)
def test_an_answer_with_nothing_in_it_fails(box, new_server, tiny_glm, fault, says):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, fault)
    found = failure(box, F16)
    assert found["cause"] == "output"
    assert says in found["message"]


def test_the_most_precise_launch_becomes_the_reference(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    assert [row["fidelity"]["against"] for row in box.probe(Q8, Q4, F16)] == [None, Q8, None]
    kept = references(box)
    rounded = box.probe(Q4)[0]["fidelity"]
    assert rounded["against"] == F16
    assert 0 < rounded["kld_mean"] < 0.05
    box.probe(F16, "--", "--ubatch-size", "16")
    assert references(box) == kept


def test_one_reference_serves_both_builds_with_and_without_mtp(box, old_server, new_server, tiny_qwen):
    box.profile(new_server, tiny_qwen)
    assert box.probe(F16, MTP)[1]["fidelity"]["kld_mean"] < 0.001
    box.profile(old_server, tiny_qwen, args="--spec-draft-p-min = 0")
    result = box.run("probe", MTP, *QUICK, "--json")
    assert result.json[0]["fidelity"]["kld_mean"] < 0.001
    assert "no log-probabilities for drafted tokens" in result.err


def test_other_predictions_fail_until_the_reference_is_renewed(box, new_server, tiny_glm, other_glm):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    faulty.set_fault(box, "swap", other_glm)
    box.probe(F16)
    wrong = references(box)
    faulty.set_fault(box, "flags")
    result = box.run("probe", Q8, *QUICK, code=4)
    assert f"far from the reference, {F16}" in result.out
    assert f"glmlaunch probe p {Q8} --renew-reference" in result.out
    assert references(box) == wrong
    assert box.probe(Q8, "--renew-reference")[0]["admitted"]
    assert list(references(box)) == ["q8_0-short.json"]


def test_unverified_drafts_fail(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(F16)
    assert box.probe(MTP)[0]["status"] == "ok"
    write_tiny(box.path / "head.gguf", "glm4moe", seed=3)
    draft = ("--model-draft", box.path / "head.gguf", "--spec-draft-p-min", "0", "--spec-synth-rates", "1,1")
    assert failure(box, "512/0/f16+draft-simple", "--", *draft)["cause"] == "output"


def test_a_setting_that_changes_the_model_has_its_own_reference(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(F16)
    assert box.probe(F16, "--", "--rope-freq-scale", "0.5")[0]["fidelity"]["against"] is None
    assert len(list((box.home / "references").iterdir())) == 2


@pytest.mark.slow
def test_garbage_after_a_long_prompt_fails_probe_and_audit(box, new_server, tiny_glm):
    rung = "1024/0/f16+mtp"
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    box.probe(rung)
    faulty.set_fault(box, "garbage_after_a_long_prompt")
    report = box.run("audit", rung, "--only", "long_prompt", "--json", code=4).json
    assert "after the long prompts" in report["checks"]["long_prompt"]["detail"]
    assert "after the long prompts" in failure(box, rung)["message"]


@pytest.mark.slow
def test_a_server_without_probabilities_passes_and_says_so(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top=faulty.wrapper(box))
    box.probe(F16)
    faulty.set_fault(box, "no_probabilities")
    assert "gives no log-probabilities" in box.run("probe", Q8, *QUICK).err


def test_a_damaged_reference_is_named_before_a_load(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(F16)
    (path,) = box.home.glob("references/*/*")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
    assert box.probe(Q8)[0]["fidelity"]["against"] == F16
    path.write_bytes(path.read_bytes()[:100])
    assert f"{path} is damaged" in box.run("probe", Q8, code=2).err
    assert box.probe(F16, "--renew-reference")[0]["status"] == "ok"


def test_a_profiles_sampling_does_not_reach_a_measurement(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen, args="--spec-draft-p-min = 0")
    greedy = box.probe(MTP, "--tokens", "64")[0]
    sampling = '--samplers = "xtc"\n--xtc-probability = 1\n--logit-bias = "700+100"'
    box.profile(any_server, tiny_qwen, args=f"--spec-draft-p-min = 0\n{sampling}")
    assert box.probe(MTP, "--tokens", "64")[0]["acceptance"] == greedy["acceptance"]


def ruined_by_q4(tensors):
    """One huge channel in each key, which no query reads, leaves q4_0 no bits for the others."""
    for name, values in tensors.items():
        if name.endswith("attn_k.bias"):
            values[-1] = 10
        elif "attn_k_norm" in name:
            values[-1] = 6
        elif "attn_q_norm" in name:
            values[:] *= 64
            values[-1] = 0
        elif "attn_output" in name:
            values[:] *= 1000


@pytest.fixture
def fragile(box, new_server, tiny_glm):
    box.profile(new_server, spoiled(box.path / "fragile.gguf", tiny_glm, ruined_by_q4))
    return box


def test_the_more_precise_launch_is_the_judge_and_the_other_is_judged_again(fragile):
    fragile.probe(Q4)
    assert f"now count as failed: {Q4}" in fragile.run("probe", F16, *QUICK).err
    assert f"more precise {F16}" in fragile.run("serve", Q4, "--dry-run", code=2).err.replace("\n", " ")
    assert fragile.run("use", "--fastest", "--json").json["rung"] == F16
    assert F16 in failure(fragile, Q4)["message"]


@pytest.mark.slow
def test_a_launch_that_an_audit_found_wrong_starts_only_by_its_exact_name(fragile, new_server):
    box, long_q4 = fragile, "1024/0/q4_0+none"
    box.profile(new_server, box.path / "fragile.gguf", top="check_output = false")
    box.probe(long_q4)
    box.run("audit", long_q4, "--against", F16, "--only", "fidelity", code=4)
    box.run("audit", long_q4, "--against", Q4, "--only", "fidelity")
    assert box.run("rungs", "--json").json[0]["status"] == "suspect"
    for words in ((), ("1024/0/q4_0",)):
        assert "Only its exact name" in box.run("serve", *words, "--dry-run", code=2).err
    assert "are wrong" in box.run("serve", long_q4, "--dry-run").err
    box.probe(F16)
    assert "less precise" in box.run("audit", F16, "--against", long_q4, "--only", "fidelity").out
    assert {box.run("use", wish, "--json").json["rung"] for wish in ("--fastest", "--longest")} == {F16}


def test_a_model_that_was_damaged_in_place_is_held_to_its_old_reference(box, new_server, tiny_glm):
    box.profile(new_server, model := spoiled(box.path / "model.gguf", tiny_glm, lambda _: None))
    box.probe(Q8)
    before = references(box)
    spoiled(model, tiny_glm, lambda tensors: tensors["output.weight"][::2].fill(0))
    for rung in (Q8, F16):
        assert "changed in place" in failure(box, rung)["message"]
    assert "may be damaged" in box.run("probe", Q8, *QUICK, "--", "--rope-freq-base", "500000").err
    (link := box.path / "link.gguf").symlink_to(model)
    box.profile(new_server, link)
    assert "changed in place" in failure(box, Q8)["message"]
    assert references(box) == before
    box.probe(F16, "--renew-reference")
    box.probe(Q8)


def test_a_reference_that_cannot_be_written_costs_no_record(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    (box.home / "references").touch()
    assert "did not become the reference" in box.run("probe", F16, *QUICK).err
    box.run("serve", "--dry-run")
