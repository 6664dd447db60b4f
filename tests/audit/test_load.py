"""long_prompt, concurrency, acceptance and payoff."""

import pytest

from glmlaunch.audit.checks.depths import depths_for, drill
from glmlaunch.audit.endpoint import Native
from glmlaunch.engine.client import Client
from tests.audit.proxy import Refuse


def is_long(call):
    return call.completes and len(call.body["prompt"]) > 2048


@pytest.mark.parametrize("window", [4096, 16384, 32768, 131072])
def test_the_depths_pass_each_mark_that_the_window_holds(window):
    depths = depths_for(window)
    assert 2048 < depths[0] < 2560
    assert any(12000 < depth < 13000 for depth in depths) == (window > 13000)
    assert window - 512 < depths[-1] < window


def test_drafts_that_stop_past_2048_tokens_fail(check, proxy, mtp, plain):
    def to_plain_decode(call):
        front.upstream = plain if is_long(call) else mtp

    front = proxy(mtp, to_plain_decode)
    found = check(front, plain, "long_prompt")
    assert (found["status"], found["depths"][0]["drafted"]) == ("fail", 0)


@pytest.mark.parametrize("kind", ["none", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])
def test_the_drill_gets_a_draft_from_every_kind_of_speculation(start, kind):
    with Client(start("--spec-type", kind)) as client:
        server = Native.connect(client)
        assert bool(server.ask(drill(server, server.raw("Hello"))).drafted) == (kind != "none")


def refuse_large_limits(call):
    if is_long(call) and call.body["n_predict"] > 200:
        raise Refuse(400, "max_tokens is too large")


@pytest.mark.slow
def test_a_refused_large_max_tokens_fails_unless_plain_decode_refuses_too(check, proxy, mtp, plain):
    found = check(proxy(mtp, refuse_large_limits), plain, "long_prompt")
    assert found["status"] == "fail"
    assert "max_tokens is too large" in found["detail"]
    both = check(proxy(mtp, refuse_large_limits), proxy(plain, refuse_large_limits), "long_prompt")
    assert both["status"] == "skipped"


def test_a_small_window_has_no_long_prompt(check, mtp):
    assert "no room" in check(mtp, None, "long_prompt", window=512)["reason"]


def test_requests_that_share_slots_get_their_own_text(check, proxy, slotted):
    watched = proxy(slotted[0])
    found = check(watched, slotted[1], "concurrency")
    assert (found["status"], found["requests"], found["slots"]) == ("pass", 5, 3)
    assert sorted(call.body["id_slot"] for call in watched.calls[-5:]) == [0, 1, 1, 2, 2]


def test_a_reused_slot_that_answers_the_request_before_fails(check, proxy, slotted):
    held = {}

    def before(call):
        if call.completes and call.body["id_slot"]:
            call.body["prompt"] = held.setdefault(call.body["id_slot"], call.body["prompt"])

    found = check(proxy(slotted[0], before), None, "concurrency")
    assert found["status"] == "fail"
    assert "got the text of request" in found["detail"]


@pytest.mark.slow
def test_a_stray_token_in_company_fails_by_its_gap(check, proxy, slotted):
    def after(call, answer):
        if call.completes and call.body["id_slot"] == 2:
            answer["tokens"][-1] = 3 + ord("A")
            answer["content"] = answer["content"].rpartition(" ")[0] + "A"

    assert "strays" in check(proxy(slotted[0], after=after), slotted[1], "concurrency")["detail"]
    assert check(proxy(slotted[0], after=after), None, "concurrency")["status"] == "warn"


def test_acceptance_is_the_servers_own_count(check, proxy, mtp):
    watched = proxy(mtp)
    found = check(watched, None, "acceptance", positions=1024)
    timings = [call.answers[0]["timings"] for call in watched.calls if call.body.get("n_predict") == 256]
    accepted, drafted = (sum(each[key] for each in timings) for key in ("draft_n_accepted", "draft_n"))
    assert (found["status"], found["rate"]) == ("pass", accepted / drafted)
    assert found["tokens_per_pass"] == pytest.approx(5 * 255 / (drafted / 2), rel=0.02)
    assert found["by_kind"]["copy"]["accepted"] == timings[-1]["draft_n_accepted"]


def test_low_acceptance_warns(check, start):
    server = start("--spec-type", "draft-mtp", "--spec-draft-n-max", "2", "--spec-synth-rates", "0.1,0")
    found = check(server, None, "acceptance")
    assert found["status"] == "warn"
    assert 0 < found["rate"] < 0.1


def clock(ms_a_token):
    """Replace the server's times, so that no test depends on this machine's."""

    def after(call, answer):
        if call.completes and "timings" in answer:
            timings = answer["timings"]
            drift = 1 + len(call.body["prompt"]) % 3 / 100
            timings["predicted_ms"] = (timings["predicted_n"] - 1) * ms_a_token(call) * drift

    return after


@pytest.mark.parametrize(
    ("shallow_ms", "deep_ms", "status", "words"),
    [
        (5, 5, "pass", "2.00x"),
        (20, 20, "warn", "a net loss"),
        (5, 20, "warn", "a net loss at"),
        (10, 10, "pass", "not significant"),
    ],
)
def test_payoff(check, proxy, mtp, plain, shallow_ms, deep_ms, status, words):
    timed = proxy(mtp, after=clock(lambda call: deep_ms if call.body["cache_prompt"] else shallow_ms))
    found = check(timed, proxy(plain, after=clock(lambda call: 10)), "payoff", window=1024)
    assert found["status"] == status
    assert words in found["detail"]
    assert [row["ratio"] for row in found["depths"]] == pytest.approx([10 / shallow_ms, 10 / deep_ms], rel=0.02)
    assert (found["speculative_tps"], found["plain_tps"]) == pytest.approx((1000 / shallow_ms, 100), rel=0.03)
    assert found["interval"][0] <= found["ratio"] <= found["interval"][1]
    assert found["cycle_cost"] == pytest.approx(found["tokens_per_pass"] * shallow_ms / 10)
    # With two drafts a cycle, acceptance a gives 1 + 2a tokens for it.
    assert found["break_even_acceptance"] == pytest.approx(max(found["cycle_cost"] - 1, 0) / 2, rel=0.02)
