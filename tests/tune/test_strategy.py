"""The search's choices on simulated machines."""

import itertools

import pytest

from glmlaunch.gate.speed import Goal
from glmlaunch.tune.drafts import promising_length
from glmlaunch.tune.point import Point
from glmlaunch.tune.rig import has_ram_to_lock
from tests.tune.machines import Machine, search

BASELINE = Point(fitted=True)
MACHINES = {
    "fast link": Machine(),
    "fast CPU": Machine(cpu=48, gpu_ms=8, handover_ms=2),
    "fast CPU, slow handover": Machine(cpu=70),
    "fast CPU, short of RAM": Machine(cpu=48, gpu_ms=8, handover_ms=2, can_lock=False),
    "slow link": Machine(mapped_link=2.5, locked_link=3.5, cpu=60),
    "slow CPU": Machine(mapped_link=20, locked_link=25, cpu=8),
    "short of RAM": Machine(can_lock=False),
    "short of RAM, slow CPU": Machine(can_lock=False, mapped_link=20, cpu=8),
    "short of VRAM": Machine(largest_ubatch=1024),
    "mmap in the profile": Machine(closed=frozenset({"load-mode"})),
    "idle cores": Machine(default_threads=4, can_lock=False),
    "a good draft": Machine(draft_survival=0.9),
    "a poor draft": Machine(draft_survival=0.2),
}
every_case = pytest.mark.parametrize(("name", "goal"), list(itertools.product(MACHINES, Goal)))


def best_possible(machine, goal):
    can_lock = machine.can_lock and "load-mode" not in machine.closed
    grid = itertools.product(
        (None, 1.0),
        (None, 0.2, 0.25, 0.35, 0.5, 0.65, 0.75, 0.8, 0.9, 0.95, 0.99),
        (None, True) if can_lock else (None,),
        (size for size in (512, 1024, 2048, 4096) if size <= machine.largest_ubatch),
        (None, *range(1, 7)) if machine.draft_survival else (None,),
    )
    points = (
        Point(cache=cache, cpu_share=share, locked=locked, ubatch=ubatch, draft=draft, threads=machine.cores)
        for cache, share, locked, ubatch, draft in grid
    )
    return max(machine.score(point, goal) for point in points)


@every_case
def test_it_comes_within_a_tenth_of_the_best_of_a_grid_in_ten_loads(name, goal):
    machine = MACHINES[name]
    loaded, winner = search(machine, goal)
    assert len(loaded) <= 10
    assert machine.score(winner, goal) >= 0.9 * best_possible(machine, goal)


@pytest.mark.parametrize("goal", Goal)
@pytest.mark.parametrize("name", ["fast link", "slow CPU", "short of RAM, slow CPU"])
def test_four_loads_get_most_of_the_gain(name, goal):
    machine = MACHINES[name]
    loaded, winner = search(machine, goal)
    base, early = machine.score(BASELINE, goal), max(machine.score(point, goal) for point in loaded[:4])
    assert early - base >= 0.8 * (machine.score(winner, goal) - base) > 0


@every_case
def test_noisy_loads_leave_no_winner_much_slower_than_the_baseline(name, goal):
    machine = MACHINES[name]
    winners = [search(machine, goal, seed, load_noise=0.1)[1] for seed in range(10)]
    assert min(machine.score(winner, goal) for winner in winners) >= 0.9 * machine.score(BASELINE, goal)


def test_a_fast_link_gets_a_locked_cache_and_an_agent_a_large_micro_batch_too():
    for_chat, for_agent = (search(Machine(), goal)[1] for goal in Goal)
    assert (for_chat.cache, for_chat.locked, for_chat.ubatch) == (1.0, True, None)
    assert (for_agent.cache, for_agent.locked) == (1.0, True)
    assert for_agent.ubatch >= 2048


def test_a_fast_cpu_takes_a_share_of_the_misses_even_beside_a_fast_link():
    assert search(Machine(cpu=70, handover_ms=2), Goal.CHAT)[1].cpu_share


@pytest.mark.parametrize("goal", Goal)
def test_a_cpu_as_fast_as_the_link_takes_nearly_half_of_the_misses(goal):
    assert 0.35 <= search(MACHINES["fast CPU"], goal)[1].cpu_share <= 0.5


def test_a_cache_over_mapped_experts_uploads_next_to_nothing():
    loaded, _ = search(MACHINES["fast CPU, short of RAM"], Goal.CHAT)
    assert {point.cpu_share for point in loaded if point.cache} == {0.99}


def test_a_slow_link_gets_no_cache_that_uploads_every_miss():
    winner = search(MACHINES["slow link"], Goal.CHAT)[1]
    assert not winner.cache or winner.cpu_share


@pytest.mark.parametrize("name", ["short of RAM", "mmap in the profile"])
@pytest.mark.parametrize("goal", Goal)
def test_nothing_is_locked_without_the_ram_or_against_the_profile(name, goal):
    assert not any(point.locked for point in search(MACHINES[name], goal)[0])


def test_locking_that_fails_is_given_up():
    loaded, winner = search(Machine(locking_fails=True), Goal.AGENT)
    assert sum(bool(point.locked) for point in loaded) <= 2
    assert winner.ubatch


def test_short_turns_stay_on_the_cpu_where_an_upload_is_slow():
    assert search(MACHINES["slow link"], Goal.AGENT)[1].offload >= 128
    assert not any(point.offload for point in search(MACHINES["slow link"], Goal.CHAT)[0])


def test_only_a_close_winner_is_loaded_again():
    loaded, winner = search(Machine(draft_survival=0.5, closed=frozenset({"cache", "cpu-share", "p-min"})), Goal.CHAT)
    assert winner.draft
    assert loaded.count(winner) == 2
    loaded, winner = search(Machine(cpu=8), Goal.CHAT)
    assert loaded.count(winner) == 1


@pytest.mark.parametrize(
    ("acceptance", "gain", "tried", "length"),
    [(0.95, 2.2, {2}, 6), (0.95, 2.2, {1, 2, 3}, None), (0.4, 1.0, {2}, 1), (0.12, 0.57, {2}, None)],
)
def test_a_draft_length_is_loaded_only_where_it_should_pay(acceptance, gain, tried, length):
    found = promising_length(2, acceptance, gain, tried)
    assert (found and found[0]) == length


@pytest.mark.parametrize(("available_mib", "locks"), [(162_192, True), (162_191, False), (140_000, False)])
def test_locking_leaves_room_for_the_prompt_cache_and_a_tenth_more(available_mib, locks):
    assert has_ram_to_lock(140_000, 8192, available_mib) == locks
