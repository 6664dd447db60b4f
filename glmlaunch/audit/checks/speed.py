"""`acceptance` and `payoff`: how many drafts are kept, and whether that is worth their cost."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from glmlaunch.audit.agenda import Text
from glmlaunch.audit.checks.depths import Depths
from glmlaunch.audit.checks.texts import Texts
from glmlaunch.audit.reply import Reply, made_no_draft
from glmlaunch.audit.result import Check, no_draft
from glmlaunch.audit.shares import Share, chance_of_excess
from glmlaunch.core.measurement import Audit
from glmlaunch.core.stats import speed_ratio
from glmlaunch.gate.speed import is_clear

LOW_ACCEPTANCE = 0.10
# One kind of prompt is judged by itself from this many drafted tokens.
_ENOUGH_DRAFTS = 100
# Kept tokens come in runs, so chance alone is no test: a clear drop is also this large.
_CLEAR_DROP = 0.8
_LARGE_LOSS = 0.85
_NOTABLE_DRIFT = 0.1

Runs = Mapping[str, Sequence[Reply]]


def draft_figures(replies: Iterable[Reply]) -> dict[str, Any]:
    """The first token comes from the prompt's pass; every later pass gives one token and the drafts it kept."""
    runs = [reply for reply in replies if reply.count > 1]
    drafted, accepted = sum(reply.drafted or 0 for reply in runs), sum(reply.accepted for reply in runs)
    decoded = sum(reply.count - 1 for reply in runs)
    passes = max(decoded - accepted, 1)
    return {
        "drafted": drafted,
        "accepted": accepted,
        "rate": accepted / drafted if drafted else None,
        "tokens_per_pass": decoded / passes,
        "drafted_per_pass": drafted / passes,
    }


def acceptance(texts: Texts, history: Iterable[tuple[str, Audit]]) -> Check:
    """`history` has the rung's earlier audits with their ids, newest first."""
    replies = texts.replies
    if all(reply.drafted is None for reply in replies.values()):
        return Check("skipped", "the server does not count its drafts")
    kinds = {kind: draft_figures(replies[text] for text in group) for kind, group in _by_kind(replies).items()}
    figures = draft_figures(replies.values())
    figures.update(by_kind=kinds, prompts=texts.agenda.digest)
    if not figures["drafted"]:
        return no_draft(figures)
    each = ", ".join(f"{kind} {one['rate']:.0%}" for kind, one in kinds.items() if one["drafted"])
    detail = (
        f"{figures['rate']:.0%} of drafts kept ({each}); {figures['tokens_per_pass']:.2f} tokens for each forward pass"
    )
    concerns = []
    low = [kind for kind, one in kinds.items() if one["drafted"] >= _ENOUGH_DRAFTS and one["rate"] < LOW_ACCEPTANCE]
    if figures["rate"] < LOW_ACCEPTANCE or low:
        where = "" if figures["rate"] < LOW_ACCEPTANCE else f" on {', '.join(low)}"
        concerns.append(f"that is under {LOW_ACCEPTANCE:.0%}{where}")
    for record_id, audit in history:
        last = audit.checks.get("acceptance", {})
        if last.get("prompts") == figures["prompts"] and last.get("rate"):
            figures["previous"] = {"measurement": record_id, "rate": last["rate"]}
            then, now = (Share(one["accepted"], one["drafted"]) for one in (last, figures))
            if figures["rate"] < last["rate"] * _CLEAR_DROP and chance_of_excess(then, now) < 0.01:
                concerns.append(f"down from {last['rate']:.0%} in {record_id}")
            break
    return Check("warn" if concerns else "pass", "; ".join([detail, *concerns]), figures)


def gain(speculative: Runs, plain: Runs) -> dict[str, Any] | None:
    """A cycle is one forward pass with its drafting; speculation pays when a cycle gives more tokens than it costs."""
    sides = [speeds(runs) for runs in (speculative, plain)]
    if (ratio := speed_ratio(*sides)) is None:
        return None
    # The mean that the ratio is built on, so that the two speeds divide to it.
    plain_tps = geometric_mean(speed for key, runs in sides[1].items() if sides[0].get(key) for speed in runs)
    drafts = draft_figures(reply for runs in speculative.values() for reply in runs)
    cost = drafts["tokens_per_pass"] / ratio.value if drafts["drafted"] else None
    return {
        "ratio": ratio.value,
        "interval": None if ratio.low is None else [ratio.low, ratio.high],
        "significant": ratio.significant and is_clear(ratio),
        "speculative_tps": plain_tps * ratio.value,
        "plain_tps": plain_tps,
        "acceptance": drafts["rate"],
        "tokens_per_pass": drafts["tokens_per_pass"] if cost else None,
        "cycle_cost": cost,
        "break_even_acceptance": max(cost - 1, 0) / drafts["drafted_per_pass"] if cost else None,
    }


def speeds(runs: Runs) -> dict[str, list[float]]:
    return {key: [tps for reply in replies if (tps := reply.sample("").decode_tps)] for key, replies in runs.items()}


def by_name(replies: Mapping[Text, Reply], texts: Iterable[Text] | None = None) -> Runs:
    return {text.name: [replies[text]] for text in texts or replies}


def payoff(texts: Texts, depths: Depths, *, idle_is_free: bool = False) -> Check:
    """Where speculation costs nothing until it drafts, answers without a draft show how the machine's speed moved."""
    mine, theirs = texts.replies, texts.references
    if made_no_draft(mine.values()) and not any(run.drafted for level in depths.levels for run in level.runs):
        return no_draft()
    if (overall := gain(by_name(mine), by_name(theirs))) is None:
        return Check("skipped", "the answers were too short to time")
    rows = [{"depth": 0, **overall}]
    for level in depths.levels:
        reference = depths.references.get(level.depth)
        if reference and (row := gain({"": level.runs}, {"": reference.runs})):
            rows.append({"depth": level.depth, **row})
    kinds = {kind: gain(by_name(mine, group), by_name(theirs, group)) for kind, group in _by_kind(mine).items()}
    idle = gain(by_name({text: reply for text, reply in mine.items() if reply.drafted == 0}), by_name(theirs))
    figures = overall | {"depths": rows, "by_kind": {kind: row for kind, row in kinds.items() if row}}
    figures["undrafted_ratio"] = idle["ratio"] if idle else None
    detail = f"{describe_gain(overall)} on short prompts"
    if idle and abs(idle["ratio"] - 1) > _NOTABLE_DRIFT:
        detail += f"; answers without a draft ran at {idle['ratio']:.2f}x, so the machine's load may have changed"
    drift = idle["ratio"] if idle and idle_is_free else 1
    # Short prompts differ in what they gain, which widens the interval; that must not hide a large loss.
    loses = overall["ratio"] < (1 if overall["significant"] else _LARGE_LOSS)
    if (loses or overall["significant"]) and loses != (overall["ratio"] < drift):
        return Check("skipped", f"the machine's speed changed too much between the two runs: {detail}", figures)
    if loses:
        return Check("warn", f"{'likely ' if not overall['significant'] else ''}a net loss: {detail}", figures)
    deep = [row for row in rows[1:] if row["acceptance"] is not None or not idle_is_free]
    for row in deep:
        if row["significant"] and row["ratio"] < min(drift, 1):
            return Check("warn", f"a net loss at {row['depth']:,} tokens: {describe_gain(row)}; {detail}", figures)
    return Check("pass", detail, figures)


def describe_gain(row: Mapping[str, Any]) -> str:
    notes = [f"{row['interval'][0]:.2f} to {row['interval'][1]:.2f}"] if row["interval"] else []
    notes += [] if row["significant"] else ["not significant"]
    return f"{row['ratio']:.2f}x ({', '.join(notes)})"


def _by_kind(texts: Iterable[Text]) -> dict[str, list[Text]]:
    groups: dict[str, list[Text]] = {}
    for text in texts:
        groups.setdefault(text.kind, []).append(text)
    return groups
