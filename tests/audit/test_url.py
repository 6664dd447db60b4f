"""`audit --url`, from the command line."""

import base64
import signal
import threading

import pytest

from glmlaunch.audit.remote import Address
from glmlaunch.errors import BadInput
from glmlaunch.host.ports import free_port
from tests.audit.proxy import HangUp, Refuse, openai_only, without_timings

SMALL = ("--window", "512")


def statuses(report):
    return {name: check["status"] for name, check in report["checks"].items()}


def test_without_a_reference_it_runs_what_it_can_and_stores_nothing(box, mtp):
    report = box.run("audit", "--url", f"{mtp}/v1/", "--window", "1024", "--json").json
    skipped = {name: check["reason"] for name, check in report["checks"].items() if check["status"] == "skipped"}
    assert set(skipped) == {"identity", "divergence", "payoff", "concurrency", "fidelity"}
    assert "--reference-url" in skipped["divergence"]
    assert (report["verdict"], report["measurement"]) == ("pass", None)
    assert not box.home.exists()


@pytest.mark.slow
def test_the_terminal_shows_the_histogram_and_the_worst_place(box, synthetic, plain):
    limits = ("--only", "divergence", "--fail-rate", "1%", "--fail-gap", "50", *SMALL)
    result = box.run("audit", "--url", synthetic, "--reference-url", plain, *limits, code=4)
    for part in ("the limit is a rate of 1%", "<= 0.5", "####", "The worst: ", "plain decode has [", ": fail"):
        assert part in result.out
    assert "teacher forcing" in result.err and "ETA" in result.err


@pytest.mark.slow
def test_openai_routes_alone(audit, proxy, mtp, plain):
    report = audit(proxy(mtp, openai_only), plain)
    found = statuses(report)
    assert found.pop("payoff") in ("pass", "warn")
    assert [name for name, status in found.items() if status != "pass"] == ["divergence", "concurrency", "fidelity"]
    assert "llama-server's own routes" in report["checks"]["divergence"]["reason"]
    assert report["checks"]["long_prompt"]["depths"][0]["depth"] > 2048


def test_openai_routes_show_a_difference_by_its_word(check, proxy, synthetic, plain):
    found = check(proxy(synthetic, openai_only), plain, "identity", window=512)
    assert (found["status"], found["unit"]) == ("warn", "word")
    assert found["speculative"]["text"] != found["plain"]["text"]


@pytest.mark.slow
def test_a_server_that_counts_no_drafts_passes_nothing_that_needs_them(audit, proxy, slotted):
    other_engine = proxy(slotted[0], openai_only, without_timings)
    report = audit(other_engine, slotted[1], slots=3)
    found = statuses(report)
    assert [found[name] for name in ("identity", "replay", "ignore_eos", "concurrency", "tool_call")] == ["pass"] * 5
    assert [found[name] for name in ("divergence", "stop", "long_prompt", "acceptance")] == ["skipped"] * 4
    assert report["checks"]["payoff"]["ratio"] > 0
    assert not any("cache_prompt" in call.body for call in other_engine.calls)


@pytest.mark.slow
def test_faults_show_through_the_chat_route_alone(audit, proxy, mtp):
    def before(call):
        if call.path not in ("/v1/chat/completions", "/v1/models"):
            raise Refuse(404)
        call.body.pop("ignore_eos", None)
        call.body.pop("stop", None)

    found = statuses(audit(proxy(mtp, before, without_timings), None, "ignore_eos,stop", window=1024))
    assert (found["ignore_eos"], found["stop"]) == ("fail", "fail")


def test_a_reference_that_speculates_is_left_out(audit, mtp):
    report = audit(mtp, mtp, "identity", window=512)
    assert "reference drafts too" in report["checks"]["identity"]["reason"]
    assert report["verdict"] == "warn"


def test_keys_and_passwords_are_sent_and_never_shown(box, proxy, mtp):
    secret = "s3cret-of-ours"
    basic = "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()

    def before(call):
        if call.headers.get("Authorization") not in (f"Bearer {secret}", basic):
            raise Refuse(401, f"bad key {call.headers.get('Authorization')}")
        if call.body.get("n_predict") == 256:
            raise Refuse(500, f"the quota of {secret} is spent")

    url = proxy(mtp, before).url
    (box.path / "key").write_bytes(f"\ufeff{secret}\r\n".encode())
    ask = ("audit", "--only", "acceptance", "--json", *SMALL, "--url")
    for result in (
        box.run(*ask, url, env={"LLAMA_API_KEY": secret}, code=4),
        box.run(*ask, url, "--api-key-file", "key", code=4),
        box.run(*ask, url.replace("://", f"://me:{secret}@"), code=4),
    ):
        assert "the quota of *** is spent" in result.out
        assert secret not in result.text
    wrong = box.run(*ask, url, env={"LLAMA_API_KEY": "another-key"}, code=2)
    assert "refuses the key" in wrong.err and "another-key" not in wrong.text


def test_ctrl_c_does_not_wait_for_requests_that_share_slots(box, proxy, slotted):
    stalled, released = threading.Event(), threading.Event()

    def before(call):
        if call.completes and call.body["id_slot"] == 2:
            stalled.set()
            released.wait()
            raise HangUp

    process = box.start("audit", "--url", proxy(slotted[0], before).url, "--only", "concurrency")
    try:
        assert stalled.wait(120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    finally:
        released.set()


def test_a_server_that_is_not_there_or_is_something_else(box, proxy, plain):
    assert "did not answer" in box.run("audit", "--url", f"127.0.0.1:{free_port()}", code=75).err
    nonsense = proxy(plain, after=lambda call, answer: answer.clear())
    assert "completes no text" in box.run("audit", "--url", nonsense.url, code=2).err


@pytest.mark.parametrize(
    "typed", ["ftp://h", "http://", "http://h:port", "http://h/?key=hush", "http://u:hu/sh@h", "a b"]
)
def test_a_bad_address_is_refused_without_quoting_it(typed):
    with pytest.raises(BadInput) as caught:
        Address.parse(typed, "--url")
    assert "hush" not in caught.value.message + caught.value.hint


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--reference-url", "U"], "goes with --url"),
        (["--url", "U", "--draft", "1,2"], "--draft needs a server that glmlaunch loads"),
        (["--url", "U", "--only", "replays"], "Did you mean replay?"),
        (["--url", "U", "--fail-rate", "5"], "0.01 or as 1%"),
        (["--url", "U", "--fail-gap", "inf"], "not a finite number"),
        (["--draft", "0,x"], "not a list of draft lengths"),
        (["--url", "U", "--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_call_says_what_to_change(box, plain, words, says):
    assert says in box.run("audit", *[plain if word == "U" else word for word in words], code=2).err
