"""A variant is a rung with settings over the profile's, and is typed RUNG@TAG wherever a rung is."""

import re
import shutil
import subprocess
import tomllib

import pytest

from glmlaunch.core.flags import split_words
from glmlaunch.core.measurement import Failure, Tuning
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.launch.targets import resolve
from glmlaunch.probe.run import Options, probe

PLAIN, OTHER = "512/2/q8_0+none", "256/0/f16+none"
SETTINGS = ("GGML_OP_OFFLOAD_MIN_BATCH=64", "--ubatch-size", "128")


def variant(box, rung, *words):
    launcher = box.launcher()
    return launcher.variant(resolve(launcher, rung), split_words(words, BY_NAME))


def tuned(box, rung, *words):
    target = variant(box, rung, *words)
    probe(box.launcher(), target, Options(quick=True, tokens=8, tuning=Tuning(goal="chat")))
    return target.typed


def test_a_tag_is_the_same_for_every_spelling(measured):
    spellings = [
        ("-ub", "128", "-fa", "on"),
        ("--flash_attn", "1", "--ubatch-size=128"),
        ("-ub", "128", "-fa", "on", "--alias", "mine", "--api-key", "k", "--spec-draft-p-min", "0.5"),
    ]
    assert {variant(measured, PLAIN, *words).typed for words in spellings} == {f"{PLAIN}@43c76f"}
    assert variant(measured, PLAIN, "--alias", "mine").typed == PLAIN


def test_a_variant_is_probed_listed_chosen_served_and_exported(measured):
    box = measured
    (row,) = box.probe(PLAIN, "--", *SETTINGS)
    target = row["target"]
    assert (row["rung"], row["args"], row["status"]) == (PLAIN, list(SETTINGS), "ok")
    (record,) = box.records("p/*@*/*.toml")
    assert tomllib.loads(record.read_text())["format"] == 2
    assert "offload 64, ub 128" in box.run("rungs").out
    assert box.run("show", target, "--json").json["admitted"]
    assert "--ubatch-size" in box.run("compare", PLAIN, target).out
    assert "--ubatch-size" not in box.run("serve", PLAIN, "--dry-run").out

    assert box.run("use", PLAIN, "--json", "--", "GGML_OP_OFFLOAD_MIN_BATCH=64", "-ub", "128").json["target"] == target
    assert tomllib.loads((box.home / "selected/p.toml").read_text())["format"] == 2
    with box.serving():
        running = box.run("status", "p", "--json").json
    assert (running["rung"], running["target"]) == (PLAIN, target)
    assert box.run("pin", "--json").json["target"] == target
    assert box.run("serve", "--dry-run", "--json").json["env"]["GGML_OP_OFFLOAD_MIN_BATCH"] == "64"

    assert f"serve p {target}" in box.run("export", "llama-swap").out
    script = box.run("export", "shell").out
    assert target in subprocess.check_output(["bash", "-c", script, "-", "--check"], env=box.env, text=True)
    assert target in box.run("report").out
    completing = {"_GLMLAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": "glmlaunch use p 512", "COMP_CWORD": "3"}
    assert target in box.run(env=completing).out.split()


def test_the_gate_compares_whole_launches(measured, new_server, tiny_glm):
    box = measured
    target = box.probe(OTHER, "--", "-ub", "128")[0]["target"]
    assert [row["target"] for row in box.run("rungs", "--json").json if row["rung"] == OTHER] == [target]
    box.run("serve", OTHER, code=2)
    box.run("serve", target, "--", "-b", "256", code=2)
    assert "has no variant @ffffff" in box.run("serve", f"{OTHER}@ffffff", code=2).err
    box.profile(new_server, tiny_glm, args="-ub = 128")
    assert box.run("serve", OTHER, "--dry-run", "--json").json["target"] == OTHER


def test_an_edited_profile_makes_a_variant_stale_and_it_is_probed_with_its_overlay(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    target = box.probe(OTHER, "--", "-ub", "128")[0]["target"]
    box.profile(new_server, tiny_glm, args="-b = 256")
    assert [(row["target"], row["status"]) for row in box.run("rungs", "--json").json] == [(target, "stale")]
    assert [(row["target"], row["status"]) for row in box.probe("--stale")] == [(target, "ok")]


def test_a_record_moved_to_another_variants_folder_is_misplaced(measured):
    measured.probe(OTHER, "--", "-ub", "128")
    (record,) = measured.records("p/*@*/*.toml")
    shutil.move(record.parent, record.parent.with_name("256-0-f16+none"))
    assert "misplaced" in measured.run("serve", OTHER, code=2).err


def test_tunes_best_variant_stands_in_unless_the_rung_failed(measured):
    box = measured
    targets = [tuned(box, OTHER, "-ub", size) for size in ("32", "64", "128")]
    launch = box.run("serve", OTHER, "--dry-run", "--json")
    assert launch.json["target"] in targets
    assert "the best of tune's variants" in launch.err
    # The best for a chat and the best for an agent stand, and they can be the same.
    assert re.search("Not shown: [12] beaten variant", box.run("rungs").out)
    assert all(target in box.run("rungs", "--all").out for target in targets)

    box.probe(OTHER, "--tokens", "4")
    records, rung = box.launcher().records, resolve(box.launcher(), OTHER).rung
    own = records.read(rung, records.ids(rung)[-1])
    failure = Failure(cause="crash", message="it crashed")
    records.add(own.model_copy(update={"outcome": "fail", "failure": failure}), "")
    assert "it crashed" in box.run("serve", OTHER, code=2).err


def test_fastest_leaves_out_a_variant_that_can_change_the_output(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(OTHER, "--", "--rope-freq-base", "5000")
    assert "chosen only by name" in box.run("use", "--fastest", code=2).err


@pytest.mark.parametrize("word", ["CUDA_VISIBLE_DEVICES=1", "HF_TOKEN=hunter2", "WHO_KNOWS=hunter2"])
def test_only_a_setting_can_vary(measured, word):
    refusal = measured.run("probe", PLAIN, "--", word, code=2).err
    assert "[env]" in refusal
    assert "hunter2" not in refusal


def test_a_variant_whose_cache_did_not_happen_has_failed(box, new_server, tiny_glm, emulated):
    box.profile(new_server, tiny_glm, tables=emulated("G:Card:2048"))
    (without,) = box.probe("256/0/f16+none", "--", "--moe-cache-mib", "4", code=4)
    assert without["failure"]["cause"] == "not-applied"
    (cached,) = box.probe("256/all/f16+none", "--", "--moe-cache-mib", "4")
    assert 0 < cached["cache_hit_rate"] <= 1


def test_the_hint_after_a_probe_repeats_only_what_the_tag_leaves_out(measured):
    said = measured.run("probe", PLAIN, "--quick", "--tokens", "8", "--", "-ub", "128", "--alias", "mine").out
    typed = variant(measured, PLAIN, "-ub", "128").typed
    assert f"Start it: glmlaunch serve p {typed} -- --alias mine\n" in said
