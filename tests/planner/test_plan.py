"""`plan` on real builds."""

import re
import shlex

import pytest

from tests.support.box import QUICK

TWIN_RUNG = "131072/92/q8_0+none"


def test_a_prediction_is_cautious_until_a_probe_calibrates_it(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    plain, mtp = box.run("plan", "16k/0/f16", "--json").json
    assert not plain["calibrated"] and plain["fits"] and plain["parts"]["overhead"] in range(510, 515)
    # Two of the four blocks have a cache: 2 x 16,384 x 2 x 64 x 2 bytes. Older builds leave MTP out.
    assert plain["parts"]["kv"] == 8 and plain["parts"]["mtp"] == 0 and mtp["parts"]["mtp"] >= 4
    box.run("serve", plain["rung"], code=2)
    (row,) = box.probe("4096/0/f16+none")
    plain, mtp = box.run("plan", "4096/0/f16", "--json").json
    assert plain["calibrated"] and not mtp["calibrated"]
    assert plain["ram_mib"] == pytest.approx(row["ram_mib"], abs=1)
    assert plain["measured"][0]["measurement"] == row["measurement"] and not box.servers()


@pytest.mark.slow
def test_planning_the_twin_for_a_card_that_is_not_here(box, new_server, twin):
    box.profile(new_server, twin, args="-ngl = 99")
    large, long = box.run("plan", TWIN_RUNG, "131072/93/q5_1+mtp", "--vram", "32,100", "--json").json
    assert large["parts"]["kv"] == pytest.approx(25024, abs=8) and not large["fits"] and not large["calibrated"]
    # 30,304 MiB is this rung's peak on an H100 and on an H200.
    assert 30304 <= long["vram_mib"] <= 30304 + 512 and long["fits"]
    assert sum(long["parts"].values()) == long["vram_mib"]


@pytest.mark.slow
def test_the_frontier_has_the_smallest_n_cpu_moe_that_fits(box, new_server, twin):
    box.profile(new_server, twin, args="-ngl = 99")
    room = ("--vram", "32100", "--headroom", "500", "--json")
    frontier = box.run("plan", "--ctx", "32k,64k,128k", "--kv", "q8_0", *room).json
    assert [row["fits"] for row in frontier] == [False] * 2 + [True] * 4
    ctx, n_cpu_moe, rest = frontier[2]["rung"].split("/")
    found, one_less = box.run("plan", *(f"{ctx}/{int(n_cpu_moe) - less}/{rest}" for less in (0, 1)), *room).json
    assert (
        found["fits"] and not one_less["fits"] and found["vram_mib"] == pytest.approx(frontier[2]["vram_mib"], abs=64)
    )


def test_warnings_about_ram_and_the_models_context(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--cache-ram = 0")
    assert box.run("plan", "512/0/f16+none", "--json").json[0]["warnings"] == []
    warned = box.run("plan", "64k/0/f16+none", "--", "--cache-ram", "99999999").err
    assert "exceeds the model's 32,768" in warned and "--cache-ram 99999999" in warned


def test_a_kv_type_that_the_build_cannot_run_is_left_out(box, any_server, tiny_glm):
    box.profile(any_server, tiny_glm, args='--flash-attn = "off"')
    result = box.run("plan", "--ctx", "512", "--kv", "q8_0,f16", "--json")
    assert {row["rung"].partition("+")[0] for row in result.json} == {"512/0/f16"}
    pasted = shlex.split(re.search(r"q8_0 fails here, so it is left out. To see why: glmlaunch (.*)", result.err)[1])
    assert "flash_attn" in box.run(*pasted, code=4).err


def test_plan_works_beside_the_running_server(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe("512/0/f16+none")
    with box.serving("512/0/f16+none") as (_, client):
        assert "32768/0/q8_0+mtp" in box.run("plan").out and client.is_healthy()


def test_probe_declines_what_clearly_cannot_fit(box, new_server, twin):
    box.profile(new_server, twin)
    error = box.run("probe", "8192k/92/f32+none", "--json", *QUICK, code=2).json["error"]
    assert error["kind"] == "too-large" and "--anyway" in error["hint"] and not box.records()


@pytest.mark.slow
def test_the_frontier_counts_the_args_of_a_named_rung(box, new_server, twin):
    box.profile(new_server, twin, args="-ngl = 99")
    words = ("plan", "--ctx", "32k", "--kv", "q8_0", "--vram", "32100", "--json")
    usual = box.run(*words).json[0]["rung"]
    named = f'[rungs.wide]\nrung = "{usual}"\nargs = {{ -ub = 8192, -b = 8192 }}'
    box.profile(new_server, twin, args="-ngl = 99", tables=named)
    assert not box.run("plan", "wide", "--vram", "32100", "--json").json[0]["fits"]
    row = box.run(*words).json[0]
    assert row["fits"] and int(row["rung"].split("/")[1]) == int(usual.split("/")[1]) + 1


@pytest.mark.parametrize(("silent", "reason", "runs"), [(0, "flash_attn", 1), (2, "flash_attn", 3), (9, "SIGSEGV", 5)])
def test_a_crash_that_loses_its_reason_is_projected_again(box, new_server, tiny_glm, silent, reason, runs):
    script = f'echo >>~/runs; [ $(wc -l <~/runs) -gt {silent} ] && exec "$@"; kill -s SEGV $$'
    box.profile(new_server, tiny_glm, top=f"""wrapper = ["sh", "-c", '{script}', "sh"]""", args='--flash-attn = "off"')
    assert reason in box.run("plan", "512/0/q8_0+none", code=4).err
    assert len((box.path / "runs").read_text()) == runs


def test_plan_ends_with_one_recommendation(box, new_server, twin):
    box.profile(new_server, twin, args="-ngl = 99")
    lines = box.run("plan", "--vram", "32100", "--ctx", "32k,128k", "--kv", "q8_0,f16").out.splitlines()
    assert lines[-1].endswith("glmlaunch tune p --ctx 32768 --kv q8_0 --use")
    assert not any(line.startswith("131072/") for line in lines)


def test_a_server_that_hangs_in_its_projection_is_ended_by_the_timeout(box, new_server, tiny_glm):
    script = 'case "$*" in *"--fit on"*) exec sleep 600;; esac; exec "$@"'
    box.profile(new_server, tiny_glm, top=f"""wrapper = ["sh", "-c", '{script}', "sh"]""")
    assert "no answer in 1s" in box.run("tune", "--ctx", "512", "--kv", "f16", "--timeout", "1", code=4).err
    assert not box.processes()
