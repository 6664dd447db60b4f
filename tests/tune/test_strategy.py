"""The search's choices on simulated machines. benchmarks/search.py has its targets, over many more."""

import random
from dataclasses import replace

import pytest

from glmlaunch.core.flags import Flag, Lever
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.gate.speed import Contender, Goal, gain
from glmlaunch.tune.axes import AXES
from glmlaunch.tune.point import Point, Rig, Trial
from glmlaunch.tune.strategy import proposals
from tests.tune.machines import WINDOW, Machine, search

MACHINES = {
    "fast link": Machine(),
    "slow link": Machine(mapped_link=2.5, locked_link=3.5, cpu=60),
    "slow CPU, short of RAM": Machine(can_lock=False, mapped_link=20, cpu=8),
    "idle cores": Machine(default_threads=4, can_lock=False),
}


@pytest.mark.parametrize("name", MACHINES)
def test_it_comes_near_the_best_of_all_combinations_in_six_loads(name):
    machine = MACHINES[name]
    loaded, winner, _ = search(machine, Goal.AGENT)
    assert len(loaded) <= 6
    assert machine.best_seconds(Goal.AGENT) >= 0.95 * machine.seconds(winner.point, Goal.AGENT)
    assert loaded.count(winner.point) == 2


@pytest.mark.parametrize(("survival", "drafts"), [(0.95, True), (0.1, False)])
def test_a_draft_is_tried_and_kept_only_if_it_pays(survival, drafts):
    loaded, winner, _ = search(Machine(draft_survival=survival), Goal.CHAT)
    assert any(point.draft for point in loaded)
    assert 6 < len(loaded) <= 8
    assert bool(winner.point.draft) == drafts


@pytest.mark.parametrize("machine", [Machine(can_lock=False), Machine(closed=frozenset({"load-mode"}))])
def test_nothing_is_locked_without_the_ram_or_against_the_profile(machine):
    assert not any(point.load_mode for point in search(machine, Goal.AGENT)[0])


@pytest.mark.parametrize("name", ["fast link", "slow link"])
def test_locking_that_fails_is_given_up_and_leaves_loads_for_the_rest(name):
    machine = replace(MACHINES[name], locking_fails=True)
    loaded, winner, baseline = search(machine, Goal.AGENT)
    assert sum(bool(point.load_mode) for point in loaded) <= 4
    assert winner is not baseline
    assert len(loaded) <= 10
    assert machine.seconds(baseline.point, Goal.AGENT) > 1.3 * machine.seconds(winner.point, Goal.AGENT)


def contender(machine, point, rng, loads=1, noise=0.0):
    records = tuple(machine.load(point, Goal.AGENT, rng, number, noise) for number in range(loads))
    return Contender(Target(Rung.parse(f"{WINDOW}/0/q8_0+none")), records[-1], WINDOW, records)


def test_micro_batches_that_the_user_names_take_no_load_from_the_search():
    rig, sizes = Machine().rig(Goal.AGENT), (256, 768, 1024, 1536, 3072)
    found = proposals(replace(rig, asked_ubatches=sizes), [], 1)
    assert found[: -len(sizes)] == proposals(rig, [], 1)
    assert tuple(each.point.ubatch for each in found[-len(sizes) :]) == sizes


@pytest.mark.parametrize(("fuller_room", "is_loaded_again"), [(6, False), (2, True)])
def test_a_winner_that_its_fuller_placement_did_not_match_is_loaded_again(fuller_room, is_loaded_again):
    point, rng = Point(cache=1.0, load_mode="none", ngram=True), random.Random(0)

    def trial(number, point, room=4):
        record = Machine(room=room).load(point, Goal.AGENT, rng, number, 0)
        return Trial(point, Contender(Target(Rung.parse(f"{WINDOW}/{number}/q8_0+none")), record, WINDOW, (record,)))

    trials = [trial(1, point), trial(2, Point(fitted=True)), trial(6, point, fuller_room)]
    found = proposals(Machine().rig(Goal.AGENT), trials, 6)
    assert [each.again for each in found] == [trials[0]] * is_loaded_again
    assert not proposals(Machine().rig(Goal.AGENT), trials, 7)


@pytest.mark.parametrize(("loads", "is_loaded_again"), [(5, True), (6, False)])
def test_a_runner_up_that_takes_the_lead_is_confirmed_while_loads_are_left(loads, is_loaded_again):
    machine, rng = Machine(), random.Random(0)
    fallen = Trial(Point(), contender(machine, Point(), rng, loads=2))
    leader = Trial(Point(load_mode="none"), contender(machine, Point(load_mode="none"), rng))
    found = proposals(replace(machine.rig(Goal.AGENT), open_axes=frozenset()), [fallen, leader], loads)
    assert [each.again for each in found] == [leader] * is_loaded_again


def test_a_guess_rules_out_no_setting():
    """On this machine the cost model expects nothing of a cache, and knows nothing of the engine's lever."""
    machine, open_axes = Machine(mapped_link=0.5, cpu=500, can_lock=False), frozenset({"cache", "engine"})
    rig = replace(machine.rig(Goal.AGENT), open_axes=open_axes, levers=[Lever("repack", Flag("-rtr"))])
    found = proposals(rig, [Trial(Point(), contender(machine, Point(), random.Random(0)))], 1)
    assert any(each.point.cache for each in found)
    assert any(each.point.levers == "repack" for each in found)


def test_a_launch_that_did_not_fit_counts_as_no_try_of_its_settings():
    machine = Machine(mapped_link=0.5, cpu=500, can_lock=False)
    rig = replace(machine.rig(Goal.AGENT), open_axes=frozenset({"cache"}))
    loaded = [Trial(Point(), contender(machine, Point(), random.Random(0)))]
    found = proposals(rig, [*loaded, Trial(Point(cache=1.0, ubatch=4096))], 1)
    assert found == proposals(rig, loaded, 1) != []


def test_the_micro_batch_is_tried_on_unified_memory_too():
    rig = Rig(Goal.AGENT, frozenset(axis.name for axis in AXES), has_gpu=True, host_share=0, largest_ubatch=4096)
    assert any(each.point.ubatch for each in proposals(rig, [], 1))


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.1])
@pytest.mark.parametrize("loads", [(1, 1), (2, 1), (3, 3)])
def test_equal_launches_are_seldom_called_different(noise, loads):
    rng, machine = random.Random(1), Machine()
    pairs = ([contender(machine, Point(), rng, count, noise) for count in loads] for _ in range(150))
    assert sum(gain(*pair, Goal.AGENT).significant for pair in pairs) <= 15
