from dataclasses import replace

from glmlaunch.core.flags import Flag
from glmlaunch.core.measurement import DeviceMemory, Memory, Summary, Tuning
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.core.speed import Speed
from glmlaunch.core.target import Target
from glmlaunch.core.work import StepSpeed
from glmlaunch.gate.speed import Contender, Goal, fastest, speedup
from glmlaunch.tune.results import beats, longest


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


def with_steps(rung, deep_tps, shallow_tps):
    one = tuned(rung, shallow_tps)
    seconds = {"fresh_s": 1 / deep_tps, "copied_s": 1 / deep_tps, "shallow_fresh_s": 1 / shallow_tps}
    steps = StepSpeed(depth=Goal.AGENT.work.depth_in(one.window), append_s={1000: 1}, shallow_prompt_s=0.001, **seconds)
    speed = one.record.speed.model_copy(update={"steps": steps})
    return replace(one, record=one.record.model_copy(update={"speed": speed}))


def test_a_small_window_gains_nothing_by_being_small():
    """At the depth that both reach, the larger one writes 12.9 tokens a second."""
    small, large = with_steps("24k/1/f16+none", 12, 30), with_steps("64k/1/f16+none", 10, 30)
    assert small.times(Goal.AGENT).total_s < large.times(Goal.AGENT).total_s
    assert fastest([small, large], Goal.AGENT) is large


def test_for_an_agent_a_measured_session_goes_before_an_estimate():
    measured = with_steps("64k/1/f16+none", 10, 30)
    assert fastest([measured, tuned("64k/2/f16+none", 31, 2000)], Goal.AGENT) is measured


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


def loaded(settings, *loads, shallow=50, baseline=False):
    """A variant with that many settings. Each load is a decode speed at depth."""
    one = tuned("32k/0/f16+none", shallow)
    records = [
        one.record.model_copy(
            update={
                "id": str(number),
                "tuning": Tuning(goal="chat", baseline=baseline),
                "speed": Speed(decode_tps=shallow, by_depth={4096: [tps * 0.99, tps, tps * 1.01]}),
            }
        )
        for number, tps in enumerate(loads)
    ]
    overlay = Overlay.of(Flag(f"--{number}") for number in range(settings))
    return replace(one, target=one.target.with_overlay(overlay), record=records[-1], passes=tuple(records))


def test_launches_are_ranked_at_depth():
    quick_start, steady = loaded(1, 20, shallow=60), loaded(2, 30, shallow=40)
    assert fastest([quick_start, steady]) is steady


def test_a_lead_that_a_second_load_does_not_repeat_is_a_tie():
    simple = loaded(1, 30)
    assert fastest([simple, loaded(2, 34)]) is not simple
    assert fastest([simple, loaded(2, 34, 28)]) is simple


def test_a_tie_never_goes_to_a_launch_that_measured_slower_than_the_baseline_or_the_selected_one():
    simple, baseline, selected = loaded(0, 29.8), loaded(1, 30, baseline=True), loaded(2, 30.2)
    assert fastest([simple, selected]) is simple
    assert fastest([simple, baseline, selected]) is baseline
    assert fastest([simple, baseline, selected], selected=selected.target) is selected


def test_the_speedup_is_over_the_baseline_of_the_same_context():
    winner, baseline = loaded(2, 45), loaded(1, 30, baseline=True)
    found, ratio = speedup(winner, [winner, baseline])
    assert found is baseline
    assert ratio.low < ratio.value < ratio.high
    assert round(ratio.value, 6) == 1.5
    assert speedup(tuned("64k/0/f16+none", 45), [baseline]) is None
