"""Placement on emulated GPUs, with the real build."""

import random
import re
from dataclasses import replace

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.planner import filling
from glmlaunch.planner.placer import Placer
from glmlaunch.planner.predict import Planner
from glmlaunch.probe.session import Session
from tests.support.models import MEDIUM_LAYER_MIB

ROOM = ("--headroom", "4", "--json")


@pytest.mark.parametrize("seed", range(20))
def test_cards_are_filled_to_within_one_tensor_and_never_beyond(seed):
    rng = random.Random(seed)
    experts = {block: {f"{block}.{kind}": rng.uniform(5, 9) for kind in "abc"} for block in range(30)}
    room = [rng.uniform(0, 150) for _ in range(3)]
    homes = dict(zip(experts, sorted(rng.choices(range(3), k=30)), strict=True))
    used = filling.used_mib(experts, filling.every_card(experts, homes, room), 3)
    assert all(0 <= size - took < 9 for size, took in zip(room, used, strict=True))


def test_no_tensor_crosses_to_or_from_a_worker():
    experts = {block: {f"{block}": 10} for block in range(4)}
    assert filling.every_card(experts, {0: 0, 1: 1, 2: 1, 3: 1}, [99, 10], remote=[0]) == {"0": 0, "3": 1}


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["G:Small:30,G:Large:80", "G:A:25,G:B:60,G:C:40"])
def test_unequal_cards_hold_what_fit_would_put_there(box, new_server, medium_glm, emulated, gpus):
    box.profile(new_server, medium_glm, tables=emulated(gpus))
    (planned,) = box.run("plan", "1024/auto/f16+none", *ROOM).json
    planner, rung = Planner(box.launcher(), headroom_mib=4), Rung.parse("1024/0/f16+none")
    fitted = planner.predict(Placer(planner, rung).as_fit_would(rung))
    assert planned["parts"]["weights"] >= fitted.split["weights"] - MEDIUM_LAYER_MIB
    (row,) = box.probe(planned["rung"], "--", *planned["args"])
    assert row["target"] == planned["target"]
    # The build's projection drops the fractions of a MiB.
    for device, plan in zip(row["devices"], planned["devices"], strict=True):
        assert device["vram_mib"] == pytest.approx(plan["vram_mib"], abs=3)


@pytest.mark.parametrize("gpus", ["G:Card:70", "G:Card:14", "G:A:25,G:B:60"])
def test_the_baseline_puts_on_each_card_what_fit_does(box, new_server, medium_glm, emulated, gpus):
    box.profile(new_server, medium_glm, args="-ngl = 99", tables=emulated(gpus))
    planner, rung = Planner(box.launcher(), headroom_mib=4), Rung.parse("1024/0/f16+none")
    fixed = planner.launcher.prepare(Placer(planner, rung).as_fit_would(rung))
    command = fixed.command.without(["-ncmoe", "-ngl", "-ot", "-ts"]).with_values({"--fit": "on", "--fit-target": "4"})
    assert model_buffers(planner.launcher, fixed) == model_buffers(planner.launcher, replace(fixed, command=command))


def model_buffers(launcher, prepared):
    session = Session(launcher, prepared)
    with session.running():
        found = re.findall(r"(Emu\d) model buffer size = *([\d.]+)", session.server.log)
    assert found
    return found


@pytest.mark.slow
def test_probe_lets_the_planner_pick_the_placement(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, tables=emulated("G:Card:1100"))
    (row,) = box.probe("1k/AUTO/f16+none")
    assert row["rung"] == box.run("plan", "--ctx", "1k", "--kv", "f16", "--json").json[0]["rung"]
    assert 1100 - 1024 - MEDIUM_LAYER_MIB <= row["vram_mib"] <= 1100 - 1024
    box.profile(new_server, medium_glm, tables=emulated("G:Card:1025"))
    assert "does not fit" in box.run("probe", "1k/auto/f16", code=2).err


def test_the_expert_cache_is_shown_apart_from_the_kv_cache(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, tables=emulated("G:Card:100"))
    (bare,), (cached,) = (
        box.run("plan", "4k/all/f16+none", *ROOM, "--", *flags).json for flags in ((), ("--moe-cache-mib", "40"))
    )
    assert cached["parts"]["kv"] == bare["parts"]["kv"]
    assert cached["parts"]["cache"] == pytest.approx(40, abs=2)


def test_a_card_that_split_mode_none_leaves_unused_needs_nothing(box, new_server, tiny_glm, emulated):
    box.profile(new_server, tiny_glm, args='-sm = "none"', tables=emulated("G:Large:2000,G:Small:16"))
    assert box.run("plan", "512/0/f16+none", "--json").json[0]["fits"]


def test_tensors_split_across_cards_are_estimated(box, new_server, medium_glm, emulated):
    box.profile(new_server, medium_glm, args='-sm = "tensor"', tables=emulated("G:A:2000,G:B:2000"))
    (planned,) = box.run("plan", "512/0/f16+none", "--json").json
    assert [round(device["parts"]["weights"] / 10) for device in planned["devices"]] == [7, 7]
    assert "estimates" in planned["warnings"][0]
