"""`identity` and `divergence`: is the text plain decode's, and if not, how far off is it?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from glmlaunch.audit.agenda import Text
from glmlaunch.audit.checks.texts import Miss, Texts
from glmlaunch.audit.prompts import COPY
from glmlaunch.audit.reply import Reply, made_no_draft
from glmlaunch.audit.result import Check, no_draft
from glmlaunch.audit.shares import Share, chance_of_excess

BINS = {"<=0.1": 0.1, "<=0.5": 0.5, "<=2.0": 2.0, ">2.0": float("inf")}
# The worst of a few noisy gaps varies about this much from one sample to the next.
_NOISE_GAP_FACTOR = 2
_LISTED = 100


def identity(texts: Texts) -> Check:
    unit = "word" if any(reply.tokens is None for reply in texts.replies.values()) else "token"
    compared = sum(len(reply.units) for reply in texts.replies.values())
    figures: dict[str, Any] = {"unit": unit, "compared": compared, "position": None, "differing": len(texts.partings)}
    if not texts.partings:
        if made_no_draft(texts.replies.values()):
            return no_draft(figures)
        return Check("pass", f"{compared:,} {unit}s of {len(texts.replies)} texts match plain decode", figures)
    text, (at, excerpt) = next(iter(texts.partings.items()))
    sides = {"speculative": texts.replies[text].tokens, "plain": texts.references[text].tokens}
    figures |= {"prompt": text.name, "position": at, "before": excerpt.before}
    for side, tokens in sides.items():
        figures[side] = {"id": tokens[at] if tokens and at < len(tokens) else None, "text": getattr(excerpt, side)}
    if texts.wavers:
        return Check("skipped", "the texts differ, but plain decode does not repeat itself either", figures, tried=True)
    mine, theirs = (repr(piece) if piece else "nothing" for piece in (excerpt.speculative, excerpt.plain))
    where = f"at {unit} {at}, {text.name} has {mine} where plain decode has {theirs}"
    return Check("warn", f"{len(texts.partings)} of {len(texts.replies)} texts differ; {where}", figures)


def divergence(texts: Texts) -> Check:
    if texts.misses is None:
        return Check("skipped", "both servers must have llama-server's own routes, such as /completion")
    misses, options = texts.misses, texts.agenda.options
    figures = _tally([text for text in misses if text.kind != COPY], texts.replies, misses)
    figures["copy"] = _tally([text for text in misses if text.kind == COPY], texts.replies, misses)
    figures |= {"fail_gap": options.fail_gap, "fail_rate": options.fail_rate, "noise": None, "worst": None}
    if texts.noise:
        figures["noise"] = _tally(list(texts.noise), texts.references, texts.noise)
    found = [(text, miss) for text in misses for miss in misses[text]]
    figures["divergences"] = [{"prompt": text.name, **asdict(miss)} for text, miss in found[:_LISTED]]
    if not found:
        if made_no_draft(texts.replies.values()):
            return no_draft(figures)
        if figures["positions"] < options.positions:
            return Check("skipped", f"the answers ended after only {figures['positions']:,} tokens", figures)
        return Check("pass", f"all {figures['positions']:,} tokens and the copied text match plain decode", figures)
    text, worst = max(found, key=lambda pair: pair[1].gap)
    figures["worst"] = {"prompt": text.name, "position": worst.position, "gap": worst.gap, **asdict(texts.worst[text])}
    return _judged(figures, worst.gap)


def _judged(figures: dict[str, Any], worst_gap: float) -> Check:
    copy, noise = figures["copy"], figures["noise"] or {"diverged": 0, "positions": 0, "rate": 0, "worst_gap": 0}
    detail = (
        f"{figures['diverged']} of {figures['positions']:,} tokens ({figures['rate']:.2%}) differ from plain decode, "
        f"and {copy['diverged']} in the copied text; the worst gap is {worst_gap:.2f} nats"
    )
    wide = frequent = True
    if noise["diverged"]:
        own = Share(figures["diverged"] + copy["diverged"], figures["positions"] + copy["positions"])
        frequent = chance_of_excess(own, Share(noise["diverged"], noise["positions"])) < 0.01
        wide = worst_gap > max(noise["worst_gap"] * _NOISE_GAP_FACTOR, min(BINS.values()))
        detail += f"; plain decode differs from itself in {noise['rate']:.2%}, by up to {noise['worst_gap']:.2f}"
    if wide and worst_gap > figures["fail_gap"]:
        return Check("fail", f"{detail}; the limit is a gap of {figures['fail_gap']:g}", figures)
    if frequent and figures["fail_rate"] is not None and figures["rate"] - noise["rate"] > figures["fail_rate"]:
        return Check("fail", f"{detail}; the limit is a rate of {figures['fail_rate'] * 100:g}%", figures)
    return Check("warn", detail, figures) if wide or frequent else Check("pass", f"{detail}: within noise", figures)


def _tally(texts: Sequence[Text], replies: Mapping[Text, Reply], misses: Mapping[Text, list[Miss]]) -> dict[str, Any]:
    """`worst_at` counts positions through the texts, one after another."""
    gaps: dict[int, float] = {}
    positions = 0
    for text in texts:
        gaps |= {positions + miss.position: miss.gap for miss in misses[text]}
        positions += replies[text].count
    bins = [next(name for name, edge in BINS.items() if gap <= edge) for gap in gaps.values()]
    return {
        "positions": positions,
        "diverged": len(gaps),
        "rate": len(gaps) / positions if positions else 0.0,
        "mean_gap": sum(gaps.values()) / len(gaps) if gaps else 0.0,
        "worst_gap": max(gaps.values(), default=0.0),
        "worst_at": max(gaps, key=gaps.__getitem__, default=None),
        "histogram": {name: bins.count(name) for name in BINS},
    }
