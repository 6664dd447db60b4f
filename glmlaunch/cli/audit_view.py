"""An audit's report on the terminal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from glmlaunch.audit.result import NO_SPECULATION, NOT_ASKED, Report
from glmlaunch.cli import render
from glmlaunch.cli.output import printable
from glmlaunch.core.measurement import kld_text

_BAR_WIDTH = 30
_FIDELITY_HEADERS = ("KL\nmean", "KL\n99%", "same top\ntoken", "positions")
_SPEED_HEADERS = ("tok/s", "plain\ntok/s", "ratio", "95%\ninterval")
_GAIN_HEADERS = (*_SPEED_HEADERS, "drafts\nkept", "break\neven", "tokens\na pass", "cycle\ncost")

Figures = Mapping[str, Any]


def show_report(report: Report, closing: Sequence[str]) -> None:
    shown = {name: check for name, check in report.checks.items() if check.detail not in (NO_SPECULATION, NOT_ASKED)}
    rows = [(name, render.status(check.status), check.detail) for name, check in shown.items()]
    payoff = report.checks["payoff"].figures
    render.show(
        render.table(("", "", ""), rows),
        *_fidelity(report.checks["fidelity"].figures),
        *_divergence(report.checks["divergence"].figures),
        *_payoff(payoff),
        *_draft_lengths(payoff),
        "",
        Text.assemble((printable(f"{report.subject}: "), "bold"), render.status(report.verdict)),
        *report.standing,
        *closing,
    )


def _heading(text: str) -> tuple[RenderableType, ...]:
    return "", Text(printable(text), "bold")


def _fidelity(figures: Figures) -> Iterator[RenderableType]:
    if figures.get("kld_mean") is None:
        return
    rows = []
    for name, row in (("this rung", figures), ("noise floor", figures["noise"])):
        if row and row["kld_mean"] is not None:
            mean, p99 = kld_text(row["kld_mean"]), kld_text(row["kld_p99"])
            rows.append((name, mean, p99, f"{row['top1_agreement']:.1%}", str(row["positions"])))
    yield from _heading(f"Against {figures['against']} (KL divergence is in nats, and 0 means the same predictions)")
    yield render.table((" ", *_FIDELITY_HEADERS), rows, numeric=_FIDELITY_HEADERS)


def _divergence(figures: Figures) -> Iterator[RenderableType]:
    if "histogram" not in figures:
        return
    counts, copy = figures["histogram"], figures["copy"]["histogram"]
    most = max(*counts.values(), 1)
    rows = []
    for name, count in counts.items():
        bar = "#" * math.ceil(count * _BAR_WIDTH / most)
        rows.append((name.replace("<=", "<= ").replace(">", ">  "), str(copy[name]), str(count), bar))
    yield from _heading("Tokens that plain decode would not pick, by how much less likely they are (gap in nats)")
    yield render.table(("gap", "copy", "open-ended", " "), rows, numeric=("copy", "open-ended"))
    if worst := figures["worst"]:
        yield from _heading(f"The worst: {worst['prompt']}, token {worst['position']}, gap {worst['gap']:.2f}")
        text = Text.assemble(
            f"...{_visible(worst['before'])}",
            (f"[{_visible(worst['speculative'])}]", "bold red"),
            f"{_visible(worst['after'])}...\nplain decode has ",
            (f"[{_visible(worst['plain'])}]", "bold green"),
        )
        yield Padding(text, (0, 0, 0, 2), expand=False)


def _visible(text: str) -> str:
    return printable(text.replace("\n", "\\n").replace("\t", "\\t"))


def _payoff(figures: Figures) -> Iterator[RenderableType]:
    if "depths" not in figures:
        return
    short, *deep = figures["depths"]
    rows = [("short", *_gain_cells(short))]
    rows += [(f" {kind}", *_gain_cells(row, interval=False)) for kind, row in figures["by_kind"].items()]
    rows += [(f"{row['depth']:,}", *_gain_cells(row)) for row in deep]
    yield from _heading(
        "Decode speed with and without speculation (cycle cost: one draft and its check, in plain steps)"
    )
    yield render.table(("prompt", *_GAIN_HEADERS), rows, numeric=_GAIN_HEADERS)


def _draft_lengths(figures: Figures) -> Iterator[RenderableType]:
    if not (lengths := figures.get("draft_lengths")):
        return
    timed = [row for row in lengths if "error" not in row]
    yield from _heading("Draft lengths, on the short prompts")
    if timed:
        rows = [(str(row["draft"]), *_gain_cells(row)) for row in timed]
        yield render.table(("draft", *_GAIN_HEADERS), rows, numeric=_GAIN_HEADERS)
    yield from (f"{row['rung']} did not run: {row['error']}" for row in lengths if "error" in row)
    if changed := [str(row["draft"]) for row in timed if not row["identical"]]:
        yield f"The text differs from plain decode at draft length {', '.join(changed)}."
    if best := next((row for row in timed if row["draft"] == figures["best_draft"]), None):
        close = "; its lead is not significant" if len(timed) > 1 and not figures["best_draft_significant"] else ""
        loss = " Plain decode is faster still." if best["ratio"] < 1 else ""
        yield f"The fastest draft length is {best['draft']}, which is {best['rung']}{close}.{loss}"


def _gain_cells(row: Figures, *, interval: bool = True) -> list[str]:
    even = row["break_even_acceptance"]
    return [
        render.speed(row["speculative_tps"]),
        render.speed(row["plain_tps"]),
        f"{row['ratio']:.2f}",
        "{:.2f}-{:.2f}".format(*row["interval"]) if interval and row["interval"] else "",
        render.percent(row["acceptance"]),
        "never" if even is not None and even > 1 else render.percent(even),
        render.number(row["tokens_per_pass"], 2),
        render.number(row["cycle_cost"], 2),
    ]
