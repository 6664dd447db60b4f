"""identity, divergence and replay."""

import itertools

import httpx
import pytest

from glmlaunch.audit.options import CHECKS

OTHER_TOKEN = 500


def is_text(call):
    return call.completes and call.body["n_predict"] == 256


def test_a_sound_server_passes_every_check_that_one_slot_allows(audit, mtp, plain):
    checks = audit(mtp, plain, positions=1024)["checks"]
    assert tuple(checks) == CHECKS
    assert checks.pop("payoff")["ratio"] > 0
    assert checks.pop("concurrency")["reason"] == "the server has one slot"
    assert checks.pop("fidelity")["status"] == "skipped"
    assert {name: each["status"] for name, each in checks.items()} == dict.fromkeys(checks, "pass")
    divergence = checks["divergence"]
    assert (divergence["positions"], divergence["diverged"], divergence["copy"]["positions"]) == (1024, 0, 256)
    assert [checks["stop"][kind] for kind in ("stop_string", "end_token", "max_tokens")] == ["pass"] * 3
    assert checks["tool_call"]["calls"] == [{"name": "send_message", "arguments": '{"text": "Fog ahead"}'}]


def test_nothing_passes_where_no_draft_is_made(audit, plain):
    report = audit(plain, plain, window=1024)
    assert {each["status"] for each in report["checks"].values()} == {"skipped"}
    assert report["verdict"] == "warn"
    assert "made no draft" in report["warnings"][0]


@pytest.mark.slow
def test_divergence_figures_match_an_independent_count(audit, proxy, synthetic, plain):
    watched = proxy(synthetic)
    checks = audit(watched, plain, "identity,divergence", fail_gap=50, positions=1024)["checks"]
    texts = [(call.body["prompt"], call.answers[0]["tokens"]) for call in watched.calls if is_text(call)]

    # Another way to the same figures: let plain decode run on, and restart it after each token that it disowns.
    gaps, offset, first = {}, 0, None
    with httpx.Client(trust_env=False) as http:
        for prompt, committed in texts[:4]:
            at = 0
            while at < len(committed):
                body = {"prompt": prompt + committed[:at], "n_predict": min(8, len(committed) - at), "n_probs": 100}
                body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": at > 0}
                for step in http.post(f"{plain}/completion", json=body).json()["completion_probabilities"]:
                    at += 1
                    if step["id"] != committed[at - 1]:
                        logprobs = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
                        gaps[offset + at - 1] = step["logprob"] - logprobs[committed[at - 1]]
                        first = first or (at - 1, committed[at - 1], step["id"])
                        break
            offset += len(committed)

    found, values = checks["divergence"], list(gaps.values())
    assert (found["status"], found["positions"], found["diverged"]) == ("warn", 1024, len(gaps))
    assert found["rate"] == len(gaps) / 1024 > 0.02
    assert found["mean_gap"] == pytest.approx(sum(values) / len(values), abs=1e-3)
    assert found["worst_gap"] == pytest.approx(max(values), abs=1e-3)
    assert gaps[found["worst_at"]] == pytest.approx(max(values), abs=1e-3)
    edges = itertools.pairwise([-1, 0.1, 0.5, 2, 99])
    assert list(found["histogram"].values()) == [sum(low < gap <= high for gap in values) for low, high in edges]
    identity = checks["identity"]
    assert identity["status"] == "warn"
    assert (identity["position"], identity["speculative"]["id"], identity["plain"]["id"]) == first


def spoil_the_first_text(token):
    seen = itertools.count()

    def after(call, answer):
        if is_text(call) and next(seen) == 0:
            answer["tokens"][-1] = token

    return after


def test_a_token_far_from_the_argmax_fails_with_its_true_gap(check, proxy, mtp, plain):
    byte_token = 3 + ord("A")
    found = check(proxy(mtp, after=spoil_the_first_text(byte_token)), plain, "divergence")
    assert (found["status"], found["diverged"], found["worst_at"]) == ("fail", 1, 255)
    assert found["worst_gap"] > 5
    assert found["histogram"] == {"<=0.1": 0, "<=0.5": 0, "<=2.0": 0, ">2.0": 1}
    assert found["worst"]["speculative"] == "A"


@pytest.mark.parametrize(("limit", "status"), [(1 / 257, "fail"), (1 / 255, "warn")])
def test_the_rate_limit(check, proxy, mtp, plain, limit, status):
    spoiled = proxy(mtp, after=spoil_the_first_text(OTHER_TOKEN))
    assert check(spoiled, plain, "divergence", fail_gap=50, fail_rate=limit)["status"] == status


def jitter(seed):
    """Each long answer favours other tokens a little, as a GPU whose sums come out in any order does."""
    runs = itertools.count(seed)

    def before(call):
        if call.completes and call.body["n_predict"] > 16:
            run = next(runs)
            call.body["logit_bias"] = [[token, 0.25] for token in range(259, 1000) if hash((token, run)) % 2]

    return before


def test_noise_that_plain_decode_shows_too_is_not_blamed(audit, proxy, mtp, plain):
    limits = {"fail_gap": 0.05, "fail_rate": 0.001, "window": 256, "positions": 128}
    noisy = audit(proxy(mtp, jitter(0)), proxy(plain, jitter(1000)), "identity,divergence,replay", **limits)
    identity, divergence, replay = (noisy["checks"][name] for name in ("identity", "divergence", "replay"))
    assert divergence["diverged"] > 0 and divergence["noise"]["diverged"] > 0
    assert (identity["status"], divergence["status"], replay["status"]) == ("skipped", "pass", "skipped")
    assert "plain decode" in replay["reason"]


def test_two_answers_to_one_request_fail_where_plain_decode_gives_one(check, proxy, mtp, plain):
    found = check(proxy(mtp, jitter(0)), plain, "replay", window=512)
    assert found["status"] == "fail"
    assert "sent twice" in {difference["way"] for difference in found["differences"]}


def test_without_a_reference_two_answers_only_warn(check, proxy, mtp):
    assert check(proxy(mtp, jitter(0)), None, "replay", window=512)["status"] == "warn"


def test_another_answer_from_the_cache_fails(check, proxy, mtp, plain):
    def after(call, answer):
        if call.completes and call.body["cache_prompt"] and len(answer["tokens"]) > 20:
            answer["tokens"][20] = OTHER_TOKEN

    found = check(proxy(mtp, after=after), plain, "replay", window=512)
    assert found["status"] == "fail"
    assert {(each["way"], each["position"]) for each in found["differences"]} == {("from the prompt cache", 20)}


@pytest.mark.slow
def test_a_tie_that_the_cache_moves_in_plain_decode_too_is_noise(check, proxy, mtp, plain):
    def favour(call):
        if call.completes and call.body["cache_prompt"]:
            call.body["logit_bias"] = [[token, 0.25] for token in range(259, 1000, 2)]

    def wobble(call, answer):
        if call.completes and call.body["cache_prompt"]:
            for position in answer.get("completion_probabilities", []):
                position["top_logprobs"][0]["logprob"] -= 0.25

    assert check(proxy(mtp, favour), plain, "replay", window=512)["status"] == "fail"
    found = check(proxy(mtp, favour), proxy(plain, after=wobble), "replay", window=512)
    assert found["differences"] and found["status"] == "pass"
