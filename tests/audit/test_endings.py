"""ignore_eos, stop and tool_call."""

import pytest

from tests.audit.proxy import HangUp, Refuse
from tests.audit.scripted import ANSWER, END


def set_option(**options):
    def before(call):
        if call.completes:
            call.body |= options

    return before


def test_an_early_stop_fails_ignore_eos(check, proxy, mtp, plain):
    found = check(proxy(mtp, set_option(ignore_eos=False)), plain, "ignore_eos")
    assert (found["status"], found["tokens"]) == ("fail", len(ANSWER) + 1)
    assert found["max_tokens"] > found["tokens"]


def test_an_early_stop_that_plain_decode_makes_too_is_not_blamed(check, proxy, mtp, plain):
    found = check(*(proxy(each, set_option(ignore_eos=False)) for each in (mtp, plain)), "ignore_eos")
    assert (found["status"], found["tried"]) == ("skipped", True)


@pytest.fixture
def endless(start, tiny_glm):
    return start("-m", tiny_glm, "--spec-type", "draft-mtp", "--spec-draft-n-max", "2")


@pytest.mark.slow
def test_a_model_that_never_ends_or_calls_passes_neither(audit, endless, start, tiny_glm):
    checks = audit(endless, start("-m", tiny_glm), "ignore_eos,stop,tool_call")["checks"]
    assert checks["ignore_eos"]["reason"].startswith("the model never tried to end")
    assert (checks["stop"]["status"], checks["stop"]["end_token"]) == ("pass", "skipped")
    assert checks["tool_call"]["reason"].startswith("plain decode makes no call")


def test_even_a_model_that_never_ends_shows_an_ignored_ignore_eos(check, proxy, endless):
    assert check(proxy(endless, set_option(ignore_eos=False)), None, "ignore_eos")["status"] == "fail"


def late_limit(call):
    if call.completes and call.body["n_predict"] < 16:
        call.body["n_predict"] += 1


def text_after_the_stop_string(call, answer):
    if call.completes and answer.get("stop_type") == "word":
        answer["content"] += answer["stopping_word"] + " more"


def text_cut_before_the_stop_string(call, answer):
    if call.completes and answer.get("stop_type") == "word":
        answer["content"] = answer["content"][:-2]


def token_after_the_end(call, answer):
    if call.completes and not call.body["logit_bias"] and answer["tokens"][-1:] == [END]:
        answer["tokens"].append(500)


def swallowed_end(call):
    if call.completes and not call.body["logit_bias"]:
        call.body["ignore_eos"] = True


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"before": set_option(stop=[])}, "stop_string"),
        ({"after": text_after_the_stop_string}, "stop_string"),
        ({"after": text_cut_before_the_stop_string}, "stop_string"),
        ({"before": late_limit}, "max_tokens"),
        ({"after": token_after_the_end}, "end_token"),
        ({"before": swallowed_end}, "end_token"),
        ({"before": set_option(ignore_eos=True)}, "end_token"),
    ],
)
def test_a_wrong_end_fails_stop(check, proxy, mtp, plain, fault, kind):
    found = check(proxy(mtp, **fault), plain, "stop", window=1024)
    assert found["status"] == "fail"
    assert [name for name in ("stop_string", "end_token", "max_tokens") if found[name] == "fail"] == [kind]


def test_an_overrun_that_plain_decode_makes_too_is_not_blamed(check, proxy, mtp, plain):
    found = check(proxy(mtp, late_limit), proxy(plain, late_limit), "stop", window=1024)
    assert found["status"] == "skipped"


def test_n_gram_drafts_are_led_through_the_end_token(audit, start, plain):
    server = start("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "8")
    checks = audit(server, plain, "ignore_eos,stop,long_prompt")["checks"]
    assert [checks[name]["status"] for name in ("ignore_eos", "stop", "long_prompt")] == ["pass"] * 3
    assert checks["stop"]["end_token"] == "pass"


def change_calls(change):
    def after(call, answer):
        for choice in answer.get("choices", []) if "tools" in call.body else []:
            change(choice["delta"])

    return after


def drop_a_brace(delta):
    for call in delta.get("tool_calls", []):
        call["function"]["arguments"] = call["function"].get("arguments", "").replace("}", "")


@pytest.mark.parametrize(
    ("change", "words"), [(drop_a_brace, "not JSON"), (lambda delta: delta.pop("tool_calls", 0), "makes no call")]
)
def test_a_broken_tool_call_fails(check, proxy, mtp, plain, change, words):
    found = check(proxy(mtp, after=change_calls(change)), plain, "tool_call")
    assert found["status"] == "fail"
    assert words in found["detail"]


@pytest.mark.parametrize("error", [Refuse(500, "kernel fault"), HangUp()])
def test_a_request_that_only_speculation_cannot_answer_fails_its_check(audit, proxy, mtp, plain, error):
    def before(call):
        if call.completes and call.body.get("stop"):
            raise error

    report = audit(proxy(mtp, before), plain, "ignore_eos,stop")
    assert [report["checks"][name]["status"] for name in ("ignore_eos", "stop")] == ["pass", "fail"]
    both = audit(proxy(mtp, before), proxy(plain, before), "ignore_eos,stop")
    assert (both["verdict"], both["checks"]["stop"]["status"]) == ("warn", "skipped")
