import os
import time
from datetime import UTC, datetime

import pytest

from glmlaunch.service.runs.ledger import Ledger, Run
from tests.service.conftest import LARGE, SMALL
from tests.support import card as shared


def crash(box, target, times=3, *, ago_s=0, cause="crash"):
    """As `watch` notes it."""
    ledger = Ledger.of(box.launcher().home, "p")
    for pid in range(times):
        ledger.runs.append(Run(pid, time.time() - ago_s, target, ended=time.time() - ago_s, cause=cause))
    ledger.save()


def would_serve(box, *words, code=0):
    return box.run("serve", *words, "--dry-run", "--json", code=code).json


@pytest.fixture
def chosen(small):
    small.run("use", LARGE)
    home = small.launcher().home
    home.save_selection("p", home.selection("p").made_at(datetime(2020, 1, 1, tzinfo=UTC)))
    return small


@pytest.mark.parametrize(
    ("history", "rung"),
    [
        pytest.param({"times": 2}, LARGE, id="two crashes"),
        pytest.param({}, SMALL, id="three crashes"),
        pytest.param({"cause": "hung"}, SMALL, id="three hangs"),
        pytest.param({"cause": "stopped"}, LARGE, id="three orderly stops"),
        pytest.param({"ago_s": 3700}, LARGE, id="over an hour ago"),
    ],
)
def test_which_history_makes_a_rung_give_way(chosen, history, rung):
    crash(chosen, LARGE, **history)
    assert would_serve(chosen)["rung"] == rung


def test_a_typed_rung_never_falls_back(chosen):
    crash(chosen, LARGE)
    assert would_serve(chosen, LARGE)["rung"] == LARGE


def test_use_clears_the_count_and_a_checkout_of_the_choice_does_not(chosen):
    crash(chosen, LARGE, ago_s=1)
    os.utime(chosen.home / "selected/p.toml")
    assert f"{LARGE}: crashed or hung 3 times" in chosen.run("rungs").out
    chosen.run("use", LARGE)
    assert would_serve(chosen)["rung"] == LARGE


def test_a_pin_that_stays_keeps_the_count(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(SMALL)
    box.run("pin")
    crash(box, SMALL)
    box.run("pin")
    assert "crashed or hung 3 times" in box.run("rungs").out


def test_the_selected_rung_is_tried_when_its_fallback_crashes_too(chosen):
    crash(chosen, LARGE)
    crash(chosen, SMALL)
    found = would_serve(chosen)
    assert found["rung"] == LARGE
    assert "so it is tried again" in found["warnings"][-1]


def test_an_unmeasured_fallback_never_starts_and_status_says_so(chosen):
    profile = chosen.home / "profiles/p.toml"
    profile.write_text(profile.read_text().replace(SMALL, "1024/0/f16+none"))
    crash(chosen, LARGE)
    assert would_serve(chosen)["rung"] == LARGE
    assert "The fallback 1024/0/f16+none is not admitted" in chosen.run("status").out


def test_a_refusal_by_the_gate_leads_to_no_fallback(small):
    (small.home / "selected").mkdir()
    (small.home / "selected/p.toml").write_text('format = 1\nrung = "1024/0/f16+none"\n')
    assert would_serve(small, code=2)["error"]["kind"] == "unmeasured"


def test_the_log_and_status_say_which_rung_runs_why_and_how_to_go_back(chosen):
    crash(chosen, LARGE)
    before = {path: path.stat().st_mtime_ns for path in chosen.home.rglob("*")}
    with chosen.serving():
        texts = chosen.run("status").out, (chosen.path / "serve.log").read_text()
    for text in texts:
        assert f"The fallback {SMALL} runs instead of {LARGE}. {LARGE} crashed or hung 3 times" in text
        assert f"glmlaunch use p {LARGE}" in text
    assert {path: path.stat().st_mtime_ns for path in chosen.home.rglob("*")} == before


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"runs": [1], "totals": {}}', '{"runs": [], "totals": {"crash": "x"}}',
     '{"runs": [{"pid": 1, "started": 1, "target": "x", "cause": "crash", "ended": "x"}], "totals": {}}'],
    ids=["empty", "a list", "no run", "a word for a count", "a word for a time"],
)  # fmt: skip
def test_a_damaged_count_costs_no_start(chosen, content):
    crash(chosen, LARGE)
    Ledger.of(chosen.launcher().home, "p").path.write_text(content)
    assert chosen.run("status", "--json").json["restart"]["rung"] == LARGE


@pytest.fixture
def card(box, new_server, tiny_glm):
    return shared.SharedCard(box, tiny_glm)


def window(client):
    return client.get("/props")["default_generation_settings"]["n_ctx"]


@pytest.mark.slow
def test_a_taken_card_starts_the_fallback_even_one_that_has_crashed(box, card):
    card.leave(card.large_mib - 1)
    crash(box, shared.SMALL)
    assert box.run("serve", shared.LARGE, "--json", code=75).json["error"]["kind"] == "vram"
    with box.serving() as (_, client):
        assert window(client) == 256
    card.leave(card.small_mib - 1)
    assert f"{shared.LARGE} needs" in box.run("serve", code=75).err


def test_memory_that_is_released_within_the_grace_goes_to_the_selected_rung(box, card):
    card.leave(card.large_mib - 1)
    server = box.start("serve")
    assert "before a fallback" in server.stderr.readline()
    card.leave(shared.CARD_MIB)
    assert f"Serving p {shared.LARGE}" in server.stderr.readline()


def test_the_only_measured_rung_is_served_and_its_quick_probe_is_named(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args="-b = 64")
    box.probe("4096/0/f16+none")
    result = box.run("serve", "--dry-run", "--json")
    assert result.json["rung"] == "4096/0/f16+none"
    assert f"tested {result.json['quick_tokens']:,} of the window's 4,096 tokens" in result.err
    assert result.json["quick_tokens"] < 4000
