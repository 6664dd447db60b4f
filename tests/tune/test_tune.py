"""`tune` on real builds, with and without an emulated GPU."""

import shutil
import signal
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from glmlaunch.core.measurement import Measurement, Tuning
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import parse_target
from glmlaunch.demo.model import write_tiny
from glmlaunch.planner import arithmetic
from glmlaunch.probe import run as probe_run
from glmlaunch.probe.run import Options
from glmlaunch.progress import SILENT
from glmlaunch.tune import first_run, run
from glmlaunch.tune.point import Trial
from glmlaunch.tune.results import Results
from glmlaunch.tune.search import Search, Wishes

SHORT = ("--kv", "f16", "--tokens", "8")
ON_A_CARD = ("tune", "--ctx", "512", "--headroom", "8", *SHORT)


def measured_rungs(box):
    return [path.parent.name for path in box.records()]


@pytest.mark.slow
def test_an_interrupted_tune_resumes(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    words = ("tune", "--ctx", "512,1024", *SHORT)
    process = box.start(*words)
    assert any("loads, expected to take" in line for line in process.stderr)
    assert any(line.startswith("load 2") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert measured_rungs(box) == ["1024-0-f16+none"]
    assert not box.servers()

    resumed = box.run(*words, "--json")
    assert len(measured_rungs(box)) == resumed.json["loads"] + 1
    loads = Counter(measured_rungs(box))
    assert loads.total() - len(loads) == resumed.err.count("again): loading")
    assert max(loads.values()) <= 2
    assert max(Counter(rung.partition("-")[0] for rung in loads.elements()).values()) <= 8
    assert resumed.json["longest"]["rung"].startswith("1024/")
    assert resumed.json["left"] == []
    box.run(*resumed.json["fastest"]["use"].split()[1:])
    assert box.run("serve", "--dry-run", "--json").json["target"] == resumed.json["fastest"]["target"]
    assert "Nothing is left" in box.run(*words).err


def test_the_budget_ends_it_after_the_most_useful_rung(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    words = ("tune", "--ctx", "512,1024", *SHORT)
    assert "past the budget" in box.run(*words, "--budget", "1s", "--dry-run").err
    assert not box.records()
    said = box.run(*words, "--budget", "1s").out
    assert "more loads to go" in said
    assert "Only the baseline was loaded. Nothing else has been tried yet." in said
    assert measured_rungs(box) == ["1024-0-f16+none"]


def test_no_load_is_spent_on_a_context_that_the_server_would_cap(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    result = box.run("tune", "--ctx", "512,64k", *SHORT, "--dry-run", "--json")
    assert {step.partition("/")[0] for step in result.json["left"]} == {"512"}
    assert "context of 65,536" in result.err
    box.run("tune", "--ctx", "64k", *SHORT, code=2)


def test_a_named_micro_batch_is_tried_beside_the_profiles_own(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm)
    result = box.run("tune", "--ctx", "512", "--ubatch", "32", *SHORT, "--json").json
    (variant,) = (row for row in result["rungs"] if "--ubatch-size" in row["args"])
    assert "--ubatch-size 32" in box.run("serve", variant["target"], "--dry-run").out


@pytest.mark.slow
def test_every_command_gives_one_launch_the_same_session(box, every_server, tiny_glm):
    box.profile(every_server, tiny_glm)
    tuned = box.run("tune", "--ctx", "2048", "--for", "agent", "--kv", "f16", "--json")
    sessions = {row["target"]: row["session_s"] for row in tuned.json["rungs"]}
    assert any("ngram-mod" in target for target in sessions)
    assert sessions == {row["target"]: row["session_s"] for row in box.run("rungs", "--json").json}
    assert sessions[winner := tuned.json["fastest"]["target"]] <= min(sessions.values()) * 1.015
    assert box.run("use", "--fastest", "--for", "agent", "--json").json["target"] == winner
    assert not (box.path / ".cache/glmlaunch/tune-slots").exists()

    records = [Measurement.from_toml(path.read_bytes(), path) for path in box.records()]
    fills = [sum(each.prompt_tokens for each in record.samples if each.workload == "fill") for record in records]
    assert min(fills) < 10 < max(fills)
    # Only a launch with an MTP head needs the short prompts of every kind.
    assert {("mtp" in record.rung, len(record.speed.by_prompt)) for record in records} <= {(False, 1), (True, 3)}
    copies = [
        each for record in records if "ngram" in record.rung for each in record.samples if each.workload == "copied"
    ]
    assert any(0 < each.accepted < each.drafted for each in copies)


def test_a_thread_count_that_means_all_can_be_tuned(box, ik_server, tiny_glm):
    path = box.profile(ik_server, tiny_glm)
    path.write_text(path.read_text().replace("--threads = 1", "--threads = -1"))
    assert box.run("tune", "--ctx", "512", "--kv", "f16", "--dry-run", "--json").json["left"]


@pytest.mark.parametrize(("free_mib", "is_saved"), [(1000, False), (2000, True)])
def test_no_slot_is_saved_to_a_disk_that_is_nearly_full(box, new_server, tiny_glm, monkeypatch, free_mib, is_saved):
    box.profile(new_server, tiny_glm)
    search = Search(box.launcher(), Wishes(contexts=[1024], kv_types=[("f16", "f16")]))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    (record,) = run.tune(search, Options(quick=True, tokens=4), 0).loads
    stored = search.launcher.records.read(Rung.parse(record.rung), record.id)
    assert record.passed
    assert ("tune-slots" in " ".join(stored.command.argv)) == is_saved


def test_a_winner_that_is_far_slower_in_its_full_probe_gives_way(box, old_server, tiny_glm, monkeypatch):
    box.profile(old_server, tiny_glm)
    box.probe("512/0/f16+none", "512/all/f16+none")
    probed, measure = [], probe_run.measure

    def slow_at_first(launcher, target, *rest):
        record, log = measure(launcher, target, *rest)
        probed.append(target)
        factor = 1000 if len(probed) == 1 else 1
        samples = tuple(each.model_copy(update={"decode_ms": factor * each.decode_ms}) for each in record.samples)
        return record.model_copy(update={"samples": samples}), log

    monkeypatch.setattr(probe_run, "measure", slow_at_first)
    search = Search(box.launcher(), Wishes(contexts=[512], kv_types=[("f16", "f16")]))
    assert first_run.tested_winner(search, Options(tokens=8), SILENT).target == probed[1] != probed[0]


def test_the_winners_full_probe_does_not_reopen_the_search(box, old_server, tiny_glm, monkeypatch):
    box.profile(old_server, tiny_glm)
    measure = probe_run.measure

    def baseline_wins_until_its_full_probe(launcher, target, options, *rest):
        record, log = measure(launcher, target, options, *rest)
        token_ms = 12.5 if not options.quick else 10 if options.tuning.baseline else 10.5
        samples = tuple(each.model_copy(update={"decode_ms": token_ms * (each.tokens - 1)}) for each in record.samples)
        return record.model_copy(update={"samples": samples}), log

    def search():
        return Search(box.launcher(), Wishes(contexts=[512], kv_types=[("f16", "f16")]))

    monkeypatch.setattr(probe_run, "measure", baseline_wins_until_its_full_probe)
    assert not run.tune(first := search(), Options(quick=True, tokens=8, rounds=1), 600).left
    assert first_run.tested_winner(first, Options(tokens=8, rounds=5), SILENT).is_baseline
    assert not Results(search()).winners["fastest"].is_baseline
    assert not search().pending()


@pytest.mark.parametrize(
    ("goal", "spec", "asked"),
    [("agent", "none", (1024, 48, 271)), ("chat", "none", (1024, 144, 271)), ("agent", "mtp", (2048, 0, 271))],
)
def test_a_load_asks_only_for_what_ranks_it(box, old_server, tiny_glm, goal, spec, asked):
    box.profile(old_server, tiny_glm)
    launcher = box.launcher()
    prepared = launcher.prepare(parse_target(launcher.profile, f"8192/0/f16+{spec}"))
    schedule = Options(quick=True, tokens=run.TOKENS, tuning=Tuning(goal=goal)).schedule(prepared)
    assert (schedule.batch, schedule.fresh_tokens, schedule.copied_tokens) == asked


def test_a_draft_model_of_the_profile_is_tried(box, new_server, tiny_glm):
    write_tiny(draft := box.path / "draft.gguf", "glm4moe", mtp=False)
    write_tiny(model := box.path / "model.gguf", "glm4moe", mtp=False)
    box.profile(new_server, model, args=f'--model-draft = "{draft}"')
    assert "+draft-simple" in " ".join(box.run("tune", "--ctx", "512", *SHORT, "--dry-run", "--json").json["left"])


@pytest.mark.slow
def test_the_whole_search_on_an_emulated_card(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, tables=emulated("G:Card:100"))
    result = box.run(*ON_A_CARD, "--use", "--json").json
    assert 3 <= result["loads"] <= 9
    # The build's projection cuts each of its three columns down to whole MiB.
    assert all(row["vram_mib"] <= 100 - 8 + 3 for row in result["rungs"])
    assert "--override-tensor" in result["baseline"]["args"]
    assert result["speedup"]["low"] <= result["speedup"]["value"] <= result["speedup"]["high"]

    records = [
        record for rung in box.launcher().records.rungs() for record in box.launcher().records.history(rung).records
    ]
    assert all(record.passed for record in records)
    assert any(record.cache_hit_rate for record in records)
    assert box.run(*ON_A_CARD, "--json").json["loads"] == 0
    with box.serving() as (_, client):
        assert client.complete("hello", 4).tokens


@pytest.mark.slow
@pytest.mark.parametrize(("learned_mib", "is_refilled"), [(10, True), (38, False)])
def test_a_winner_takes_the_room_that_a_cautious_first_guess_left(
    box, new_server, medium_glm, emulated, monkeypatch, learned_mib, is_refilled
):
    """The planner learns a card's overhead only from NVML, so on an emulated card the test sets it."""
    monkeypatch.setattr(arithmetic, "CAUTIOUS_VRAM_MIB", 40)
    box.profile(new_server, medium_glm, tables=emulated("G:Card:200"))
    wishes = Wishes(contexts=[512], kv_types=[("f16", "f16")], headroom_mib=8, vram_mib=[120])
    search = Search(box.launcher(), wishes)

    def load(step):
        options = Options(quick=True, tokens=8, tuning=search.tuning(step), converse=False)
        return probe_run.probe(search.launcher, step.forecast.target, options).memory.vram_mib

    first = search.placed(next(step for step in search.pending() if step.proposal))
    first_mib = load(first)
    monkeypatch.setattr(arithmetic, "CAUTIOUS_VRAM_MIB", learned_mib)
    trial = Trial(first.proposal.point, *search.contenders(first.cell))
    again = replace(first, proposal=replace(first.proposal, again=trial))
    second = search.placed(again)
    assert (second.forecast.target != first.forecast.target) == is_refilled
    assert (load(second) > first_mib + 8) == is_refilled
    assert search.placed(again).forecast.target == first.forecast.target


def planned(box, *words):
    return " ".join(box.run(*ON_A_CARD, "--dry-run", "--json", *words).json["left"])


def test_a_setting_of_the_profile_is_searched_only_with_vary(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, args='--load-mode = "mmap"', tables=emulated("G:Card:100"))
    assert "lm none" not in planned(box)
    assert "lm none" in planned(box, "--vary", "load-mode")
    assert "lm none" in planned(box, "--vary=-lm")


def test_nothing_is_locked_where_ram_is_short(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, args="--cache-ram = 99999999", tables=emulated("G:Card:100"))
    assert "lm none" not in planned(box)


def test_an_axis_that_the_build_lacks_is_skipped(box, old_server, medium_glm, vulkan):
    box.profile(old_server, medium_glm, tables=vulkan())
    left = planned(box, "--vram", "1120")
    assert "no-mmap" in left
    assert "cache" not in left


@pytest.mark.parametrize(
    "words", [("--budget", "soon"), ("--ctx", "big"), ("--ubatch", "0"), ("--kv", "q9"), ("--vary", "treads")]
)
def test_bad_options_exit_2(box, new_server, tiny_glm, words):
    box.profile(new_server, tiny_glm)
    assert words[1] in box.run("tune", *words, code=2).err
