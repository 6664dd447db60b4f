"""`tune` on real builds, with and without an emulated GPU."""

import signal

import pytest

SHORT = ("--kv", "f16", "--tokens", "8")
ON_A_CARD = ("tune", "--ctx", "512", "--headroom", "8", *SHORT)


def measured_rungs(box):
    return [path.parent.name for path in box.records()]


@pytest.mark.slow
def test_an_interrupted_tune_resumes_and_measures_nothing_twice(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    words = ("tune", "--ctx", "512,1024", *SHORT)
    process = box.start(*words)
    assert any("4 loads, expected to take" in line for line in process.stderr)
    assert any(line.startswith("load 2") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert measured_rungs(box) == ["1024-0-f16+none"]
    assert not box.servers()

    resumed = box.run(*words, "--json")
    second_loads = resumed.err.count("again): loading") and len(measured_rungs(box)) - len(set(measured_rungs(box)))
    assert len(set(measured_rungs(box))) + second_loads == resumed.json["loads"] + 1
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
    assert "3 more loads to go" in box.run(*words, "--budget", "1s").out
    assert measured_rungs(box) == ["1024-0-f16+none"]


def test_no_load_is_spent_on_a_context_that_the_server_would_cap(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    result = box.run("tune", "--ctx", "512,64k", *SHORT, "--dry-run", "--json")
    assert result.json["left"] == ["512/0/f16+none", "512/0/f16+mtp"]
    assert "context of 65,536" in result.err
    box.run("tune", "--ctx", "64k", *SHORT, code=2)


def test_a_named_micro_batch_is_tried_beside_the_profiles_own(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm)
    result = box.run("tune", "--ctx", "512", "--ubatch", "32", *SHORT, "--json").json
    assert sorted(row["args"] for row in result["rungs"]) == [[], ["--ubatch-size", "32"]]
    (variant,) = (row for row in result["rungs"] if row["args"])
    assert "--ubatch-size 32" in box.run("serve", variant["target"], "--dry-run").out


def test_a_window_too_small_for_an_agent_is_said_before_any_load(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm)
    assert "No window holds an agent's turn" in box.run("tune", "--ctx", "512", "--for", "agent", "--dry-run").err


@pytest.mark.slow
def test_the_whole_search_on_an_emulated_card(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, tables=emulated("G:Card:100"))
    result = box.run(*ON_A_CARD, "--use", "--json").json
    assert 3 <= result["loads"] <= 10
    # The build's projection cuts each of its three columns down to whole MiB.
    assert all(row["vram_mib"] <= 100 - 8 + 3 for row in result["rungs"])
    assert "--override-tensor" in result["baseline"]["args"]
    assert result["speedup"]["low"] <= result["speedup"]["value"] <= result["speedup"]["high"]

    records = [
        record for rung in box.launcher().records.rungs() for record in box.launcher().records.history(rung).records
    ]
    assert all(record.passed and record.speed.by_depth for record in records)
    assert any(record.cache_hit_rate for record in records)
    assert box.run(*ON_A_CARD, "--json").json["loads"] == 0
    with box.serving() as (_, client):
        assert client.complete("hello", 4).tokens


def planned(box, *words):
    return " ".join(box.run(*ON_A_CARD, "--dry-run", "--json", *words).json["left"])


def test_a_setting_of_the_profile_is_searched_only_with_vary(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, args='--load-mode = "mmap"', tables=emulated("G:Card:100"))
    assert "lm none" not in planned(box)
    assert "lm none" in planned(box, "--vary", "load-mode")
    assert "lm none" in planned(box, "--vary=-lm")


def test_nothing_is_pinned_where_ram_is_short(box, new_server, medium_glm, emulated):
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
