"""The size of the prompt cache."""

from dataclasses import replace

import pytest

from glmlaunch.core.measurement import Memory
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.demo.model import write_twin
from glmlaunch.engine.state import estimated_state_mib
from glmlaunch.host import memory
from glmlaunch.host.memory import RamRoom
from glmlaunch.launch.admission import admit
from glmlaunch.launch.prompt_cache import size_prompt_cache
from glmlaunch.launch.ram import RamNeed

TOTAL_MIB, WEIGHTS_MIB, HELD_MIB = 200_000, 130_000, 3000
# 65,536 tokens of GLM-4.7 at f16, and with a side request.
WINDOW_MIB, WANTED_MIB = 23_552, 25_088


@pytest.fixture
def sized(box, tmp_path, monkeypatch):
    write_twin(twin := tmp_path / "twin.gguf")
    monkeypatch.setattr(memory, "ram_capacity", lambda *_: RamRoom(TOTAL_MIB, TOTAL_MIB))

    def size(server, room, args=""):
        box.profile(server, twin, args=args)
        monkeypatch.setattr(memory, "ram_room", lambda *_: room)
        need, launcher = RamNeed([], (), Memory(ram_mib=WEIGHTS_MIB, ram_held_mib=HELD_MIB)), box.launcher()
        return size_prompt_cache(launcher, launcher.prepare(Target(Rung.parse("64k/92/f16+none"))), need)

    return size


@pytest.mark.parametrize(
    ("room", "limit", "warns"),
    [
        (RamRoom(190_000, 190_000), WANTED_MIB, False),
        (RamRoom(162_300, 262_300), 12_288, True),
        (RamRoom(100_000, 100_000), 8192, True),
        (RamRoom(7400, 7400, "a cgroup"), 4096, True),
    ],
    ids=["plenty", "a-tenth-stays-free", "never-below-the-default", "a-hard-limit"],
)
def test_it_holds_a_window_as_far_as_the_ram_allows(sized, new_server, room, limit, warns):
    cache = sized(new_server, room)
    assert (cache.window_mib, cache.sized_command.prompt_cache_mib) == (WINDOW_MIB, limit)
    assert bool(cache.warning(250)) == warns


def test_the_warning_says_from_what_length_and_how_long_and_what_helps(sized, new_server):
    warning = sized(new_server, RamRoom(100_000, 100_000)).warning(250)
    assert all(part in warning for part in ("22,795 tokens", "1m 31s", "4m 22s", "more free RAM"))


def test_the_profiles_own_size_stays(sized, new_server):
    cache = sized(new_server, RamRoom(190_000, 190_000), "--cache-ram = 1000")
    assert cache.sized_command.values("--cache-ram") == ["1000"]
    assert "Remove --cache-ram" in cache.warning(None)


def test_an_older_build_is_budgeted_a_whole_window(sized, old_server):
    cache = sized(old_server, RamRoom(100_000, 100_000))
    assert cache.largest_mib == WINDOW_MIB
    assert "copies the whole conversation" in cache.warning(250)


def test_serve_passes_the_size_without_a_new_probe(box, new_server, tiny_glm, monkeypatch):
    box.profile(new_server, tiny_glm)
    box.probe("2048/0/f16+none")
    launcher = box.launcher()
    record = admit(launcher, "2048/0/f16+none").measurement
    assert record.memory.state_mib == estimated_state_mib(launcher.model, Rung.parse(record.rung))
    assert "--cache-ram" not in admit(launcher, "2048/0/f16+none").argv
    monkeypatch.setattr(
        memory, "ram_room", lambda *_: replace(memory.ram_capacity(), with_swap_mib=1000, limit="a cap")
    )
    assert admit(box.launcher(), "2048/0/f16+none").command.prompt_cache_mib == 512


def test_slots_that_share_a_pool_are_warned_of(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--parallel = 4\n--kv-unified = true")
    box.probe("1024/0/f16+none")
    assert "256 at any time" in box.run("verify", "1024/0/f16+none").text
