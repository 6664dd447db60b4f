"""The page's plots: speed against context, memory against its limit, speed by depth, and the audits' gaps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from glmlaunch.launch.ladder import Row
from glmlaunch.report.canvas import COLOURS, LEGEND_ROW_INCHES, MARKERS, RED, Plot, drawn, legend_below, token_axis
from glmlaunch.report.facts import Facts
from glmlaunch.report.outline import LONGEST_LABEL, divergence, label, short_label
from glmlaunch.report.trade_offs import fidelity_plots, speedup_plots
from glmlaunch.text import mib

_MOST_BARS = 30
_MOST_LINES = len(COLOURS)
_MOST_HISTOGRAMS = 4
_MOST_CARDS = 8


def plots(facts: Facts) -> list[Plot]:
    return [
        *speedup_plots(facts),
        _speed_plot(facts),
        *_memory_plots(facts),
        *fidelity_plots(facts),
        _depth_plot(facts.standing_rows),
        *_audit_plots(facts),
    ]


def _speed_plot(facts: Facts) -> Plot:
    title, timed = "Decode speed against context", [row for row in facts.standing_rows if row.speed.decode_tps]
    if not timed:
        return Plot(title, "No rung has a speed yet.")
    groups: dict[str, list[Row]] = {}
    for row in timed:
        groups.setdefault(row.target.label.partition("/")[2], []).append(row)
    by_speculation = len(groups) > _MOST_LINES
    if by_speculation:
        groups = {}
        for row in timed:
            groups.setdefault(f"+{row.rung.speculation}", []).append(row)

    def draw(axes: Axes) -> None:
        for (name, group), colour, marker in zip(groups.items(), cycle(COLOURS), cycle(MARKERS)):
            sizes, speeds = [row.rung.ctx for row in group], [row.speed.decode_tps or 0 for row in group]
            ranges = [row.speed.decode_range or (speed, speed) for row, speed in zip(group, speeds, strict=True)]
            axes.vlines(sizes, [low for low, _ in ranges], [high for _, high in ranges], color=colour, linewidth=1)
            # A line says that only the context differs.
            if not by_speculation and len(set(map(facts.setup_number, group))) == 1:
                axes.plot(sizes, speeds, color=colour, linewidth=1)
            fill = [colour if row.status == "ok" else "white" for row in group]
            axes.scatter(sizes, speeds, 36, marker=marker, facecolors=fill, edgecolors=colour, zorder=3, label=name)
        token_axis(axes, (row.rung.ctx for row in timed), "context, tokens")
        _speed_axis(axes)
        legend_below(axes, 2)

    caption = "A bar spans the slowest and the fastest run. " if any(row.speed.decode_range for row in timed) else ""
    caption += "Hollow marks are reported, stale or vetoed. " if any(row.status != "ok" for row in timed) else ""
    caption += "Colours tell the speculation." if by_speculation else "Colours tell the rest of the rung."
    return drawn(title, caption, draw, 3 + LEGEND_ROW_INCHES * math.ceil(len(groups) / 2))


def _speed_axis(axes: Axes) -> None:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set_ylabel("decode, tok/s")


class _Use(NamedTuple):
    """A rung's peak on one card; a failed one has a cause instead."""

    row: Row
    peak_mib: int | None
    cause: str | None


def _memory_plots(facts: Facts) -> Iterator[Plot]:
    cards: dict[tuple[str, int], list[_Use]] = {}
    for row in facts.standing_rows:
        if not (record := row.record):
            continue
        cause = record.failure.cause if record.failure else None
        peaks = {device.name: device.vram_mib for device in record.memory.devices}
        places = {
            (f"VRAM on {gpu.device}" + (f", {gpu.name}" if gpu.name else ""), gpu.total_mib): peaks.get(gpu.device)
            for gpu in record.setup.gpus
        }
        if not places and (gib := record.setup.system.get("RAM", "").removesuffix(" GiB")).isdecimal():
            places["RAM, with no GPU in use", int(gib) * 1024] = record.memory.ram_mib
        for place, peak in places.items():
            if cause or peak is not None:
                cards.setdefault(place, []).append(_Use(row, None if cause else peak, cause and facts.redact(cause)))
    if not cards:
        yield Plot("VRAM against the card's limit", "No rung has a figure for its memory yet.")
    for (title, limit), uses in islice(cards.items(), _MOST_CARDS):
        caption = f"The dashed line is the limit, {mib(limit)}."
        caption += " A cross is a failed probe, which has no peak of its own." if any(use.cause for use in uses) else ""
        if len(uses) > _MOST_BARS:
            yield drawn(facts.redact(title), caption, partial(_draw_scatter, uses, limit))
        else:
            caption += (
                " Pale bars are reported, stale or vetoed."
                if any(u.peak_mib and u.row.status != "ok" for u in uses)
                else ""
            )
            yield drawn(facts.redact(title), caption, partial(_draw_bars, uses, limit), 0.9 + 0.25 * len(uses))


def _draw_bars(uses: Sequence[_Use], limit: int, axes: Axes) -> None:
    for at, (row, peak, cause) in enumerate(uses):
        if peak is None:
            axes.scatter([limit], [at], 50, marker="X", color=RED, zorder=3)
            _note(axes, f"failed: {cause}"[:LONGEST_LABEL], limit, at, -8, RED)
            continue
        solid, inside = row.status == "ok", peak > limit * 0.3
        axes.barh(at, peak, 0.72, color=COLOURS[0] if solid else "#b9d9ee")
        _note(axes, f"{peak:,}", peak, at, -4 if inside else 4, "white" if solid and inside else "black")
    axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(uses)), [short_label(use.row) for use in uses])
    axes.set_ylim(len(uses) - 0.4, -0.6)
    axes.set_xlim(0, max(limit, *(use.peak_mib or 0 for use in uses)) * 1.05)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel("peak, MiB")


def _note(axes: Axes, text: str, x: float, y: float, offset: int, colour: str) -> None:
    side = "left" if offset > 0 else "right"
    axes.annotate(
        text, (x, y), (offset, -0.5), textcoords="offset points", ha=side, va="center", color=colour, size=8.5
    )


def _draw_scatter(uses: Sequence[_Use], limit: int, axes: Axes) -> None:
    passed, failed = [use for use in uses if not use.cause], [use for use in uses if use.cause]
    axes.scatter([use.row.rung.ctx for use in passed], [use.peak_mib or 0 for use in passed], 14, color=COLOURS[0])
    axes.scatter([use.row.rung.ctx for use in failed], [limit] * len(failed), 40, marker="X", color=RED, zorder=3)
    axes.axhline(limit, color="black", linestyle="--", linewidth=1)
    token_axis(axes, (use.row.rung.ctx for use in uses), "context, tokens")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_ylabel("peak, MiB")


def _depth_plot(rows: Sequence[Row]) -> Plot:
    title, deep = "Decode speed by depth", [row for row in rows if row.speed.by_depth]
    if not deep:
        return Plot(title, "No record has speeds at depth. A full probe takes them.")
    shown = sorted(deep, key=lambda row: (not row.selected, not row.admitted))[:_MOST_LINES]

    def draw(axes: Axes) -> None:
        for row, colour, marker in zip(shown, COLOURS, MARKERS, strict=False):
            depths, speeds = zip(*row.speed.depth_medians.items(), strict=True)
            axes.plot(depths, speeds, color=colour, marker=marker, linewidth=1, label=short_label(row))
        token_axis(axes, (depth for row in shown for depth in row.speed.by_depth), "tokens in the window")
        _speed_axis(axes)
        legend_below(axes, 2 if max(len(short_label(row)) for row in shown) < 24 else 1)

    caption = "The median of the runs at each depth."
    caption += f" {len(shown)} of {len(deep):,} rungs are drawn; the table has all." if len(shown) < len(deep) else ""
    return drawn(title, caption, draw, 3 + LEGEND_ROW_INCHES * math.ceil(len(shown) / 2))


def _audit_plots(facts: Facts) -> list[Plot]:
    audited = sorted((row for row in facts.rows if row.audit), key=lambda row: (not row.selected, row.admitted))
    checks = ((row, found) for row in audited if (found := divergence(facts, row)).get("histogram"))
    histograms = [
        drawn(
            f"Audit of {label(row)}",
            f"{check['diverged']:,} of {check['positions']:,} tokens differ from plain decode's choice. "
            "Small gaps are rounding; large ones are wrong tokens.",
            partial(_draw_histogram, check["positions"] - check["diverged"], check["histogram"]),
            2.8,
        )
        for row, check in islice(checks, _MOST_HISTOGRAMS)
    ]
    if audited:
        return histograms
    return [Plot("Audit", "No audit has compared tokens yet. glmlaunch audit does, on a rung that speculates.")]


def _draw_histogram(agreeing: int, histogram: Mapping[str, int], axes: Axes) -> None:
    """Its keys are the bins' upper edges, such as `<=0.5`, and `>2.0` for the last."""
    edges = [name.lstrip("<=>") for name in histogram]
    names = [
        f"over {edge}" if name.startswith(">") else f"{below} to {edge}"
        for name, below, edge in zip(histogram, ["0", *edges], edges, strict=False)
    ]
    counts, colours = [agreeing, *histogram.values()], [COLOURS[0], *[COLOURS[1]] * len(names)]
    names = ["same\ntoken", *(name.replace(" to ", " to\n") for name in names)]
    bars = axes.bar(range(len(counts)), counts, 0.9, color=colours, tick_label=names)
    axes.bar_label(bars, [f"{count:,}" for count in counts], padding=2)
    # One wrong token must show beside a thousand right ones.
    axes.set_yscale("symlog", linthresh=1, linscale=0.5)
    axes.set_ylim(0, max(1, *counts) * 3)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel("gap to plain decode's choice, nats")
    axes.set_ylabel("tokens, log scale")
    axes.grid(axis="y")
