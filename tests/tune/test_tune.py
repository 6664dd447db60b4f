import signal

import pytest

from glmlaunch.core.measurement import DeviceMemory, Memory, Speed, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.target import Target
from glmlaunch.gate.speed import Contender, Goal, fastest
from glmlaunch.tune.drafts import lengths_worth_a_load
from glmlaunch.tune.results import beats, longest

SHORT = ("--kv", "f16", "--tokens", "8", "--runs", "1")


def measured_rungs(box):
    return [path.parent.name for path in box.records()]


def test_an_interrupted_tune_resumes_and_measures_nothing_twice(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    words = ("tune", "--ctx", "512,1024", *SHORT)
    process = box.start(*words)
    assert any("4 loads, expected to take" in line for line in process.stderr)
    assert any(line.startswith("load 2") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and measured_rungs(box) == ["1024-0-f16+none"] and not box.servers()
    result = box.run(*words, "--json").json
    assert len(set(measured_rungs(box))) == len(measured_rungs(box)) == result["loads"] + 1
    assert {"512-0-f16+none", "512-0-f16+mtp"} & set(measured_rungs(box))
    assert result["longest"]["rung"].startswith("1024/") and result["left"] == []
    box.run(*result["fastest"]["use"].split()[1:])
    assert box.run("serve", "--dry-run", "--json").json["rung"] == result["fastest"]["rung"]
    assert "Nothing is left" in box.run(*words).err


def test_the_budget_ends_it_after_the_most_useful_rung(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    words = ("tune", "--ctx", "512,1024", *SHORT)
    assert "past the budget" in box.run(*words, "--budget", "1s", "--dry-run").err and not box.records()
    assert "3 more loads to go" in box.run(*words, "--budget", "1s").out
    assert measured_rungs(box) == ["1024-0-f16+none"]


def test_no_load_is_spent_on_a_context_that_the_server_would_cap(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    result = box.run("tune", "--ctx", "512,64k", *SHORT, "--dry-run", "--json")
    assert result.json["left"] == ["512/0/f16+none", "512/0/f16+mtp"] and "context of 65,536" in result.err
    box.run("tune", "--ctx", "64k", *SHORT, code=2)


def test_the_rung_to_paste_is_admitted_once_pasted(box, old_server, tiny_glm):
    profile = box.profile(old_server, tiny_glm)
    words = ("tune", "--ctx", "16k", "--ubatch", "128", "--for", "agent", *SHORT, "--json")
    result = box.run(*words).json
    (row,), best = result["rungs"], result["fastest"]
    assert row["agent_turn_s"] == pytest.approx(12000 / row["prefill_tps"] + 500 / row["decode_tps"])
    box.run("serve", best["rung"], code=2)
    profile.write_text(profile.read_text() + best["paste"])
    box.run(*best["use"].split()[1:])
    assert "--ubatch-size 128" in box.run("serve", "--dry-run").out
    assert box.run(*words).json["loads"] == 0


def test_tune_warns_where_its_answer_could_mislead(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm, top='default = "512/0/f16+none"')
    warned = box.run("tune", "--ctx", "512", "--ubatch", "128", "--for", "agent", *SHORT).err
    assert "No window holds an agent's turn" in warned
    assert "choose by name: glmlaunch use p 512-f16-none-ub128" in warned


@pytest.mark.parametrize("words", [("--budget", "soon"), ("--ctx", "big"), ("--ubatch", "0"), ("--kv", "q9")])
def test_bad_options_exit_2(box, new_server, tiny_glm, words):
    box.profile(new_server, tiny_glm)
    assert words[1] in box.run("tune", *words, code=2).err


def tuned(rung, decode, prefill=100, vram=1000):
    memory, speed = (
        Memory(devices=(DeviceMemory(name="CUDA0", vram_mib=vram),)),
        Speed(decode_tps=decode, prefill_tps=prefill),
    )
    record = Summary(id="1", kind="probe", rung=rung, outcome="pass", setup=Setup(), memory=memory, speed=speed)
    return Contender(Target(Rung.parse(rung)), record, Rung.parse(rung).ctx)


def test_the_goal_decides_what_is_fastest():
    decodes, prefills, short = (
        tuned("32k/1/f16+none", 9),
        tuned("32k/2/f16+none", 8, 400),
        tuned("8k/0/f16+none", 10, 900),
    )
    assert fastest([decodes, prefills, short], Goal.CHAT) is short
    assert fastest([decodes, prefills, short], Goal.AGENT) is prefills
    assert longest([decodes, prefills, short], Goal.CHAT) is decodes


def test_a_rung_is_beaten_only_in_every_respect():
    good = tuned("64k/1/q8_0+none", 9)
    assert beats(good, tuned("32k/1/q8_0+none", 8), Goal.CHAT)
    rivals = [good, tuned("32k/1/f16+none", 8), tuned("32k/1/q8_0+none", 10), tuned("32k/1/q8_0+none", 8, vram=900)]
    assert not any(beats(good, rival, Goal.CHAT) for rival in rivals)


def test_the_fastest_is_not_beaten_by_speculation_in_a_near_tie():
    plain, mtp = tuned("32k/1/f16+none", 100), tuned("32k/1/f16+mtp", 101)
    assert fastest([plain, mtp], Goal.CHAT) is plain and not beats(mtp, plain, Goal.CHAT)


def test_in_a_near_tie_the_rung_with_more_experts_on_the_gpu_wins():
    """The speeds are those of two loads on an H100."""
    lighter, fuller = tuned("32k/25/q8_0+none", 35.95, vram=4596), tuned("32k/24/q8_0+none", 35.88, vram=4798)
    assert fastest([lighter, fuller], Goal.CHAT) is fuller and not beats(lighter, fuller, Goal.CHAT)
    assert fastest([lighter, tuned("32k/24/q8_0+none", 30)], Goal.CHAT) is lighter


@pytest.mark.parametrize(
    ("acceptance", "gain", "tried", "lengths"),
    [(0.95, 2.2, {2}, [2, 6]), (0.95, 2.2, {1, 2, 3}, [2]), (0.4, 1.0, {2}, [2, 1]), (0.12, 0.57, {2}, [])],
)
def test_a_draft_length_is_loaded_only_where_it_should_pay(acceptance, gain, tried, lengths):
    assert lengths_worth_a_load(2, acceptance, gain, tried) == lengths
