"""The page's plots: a session's time, speed by context and by depth, memory against its limit, and the audits' gaps."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice

from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from glmlaunch.launch.ladder import Row
from glmlaunch.report import canvas
from glmlaunch.report.canvas import COLOURS, LEGEND_ROW_INCHES, RED, Plot, drawn, folded_label, labels_inches
from glmlaunch.report.facts import Facts
from glmlaunch.report.outline import divergence, label
from glmlaunch.report.trade_offs import fidelity_plots, session_plots
from glmlaunch.text import mib

# A rung with its peak on one card in MiB, or None if its probe failed, and that in words.
_Use = tuple[Row, int | None, str]
_MOST_BARS = 30
_MOST_LINES = len(COLOURS)
_MOST_HISTOGRAMS = 4
_MOST_CARDS = 8


def plots(facts: Facts) -> list[Plot]:
    return [
        *session_plots(facts),
        _speed_plot(facts),
        *_memory_plots(facts),
        *fidelity_plots(facts),
        _depth_plot(facts),
        *_audit_plots(facts),
    ]


def _speed_plot(facts: Facts) -> Plot:
    title = "Decode speed on a short prompt"
    timed, markers = [row for row in facts.standing_rows if row.speed.decode_tps], canvas.kv_markers(facts.rows)
    if not timed:
        return Plot(title, "No rung has a speed yet.")
    by_speculation = len({row.target.label.partition("/")[2] for row in timed}) > _MOST_LINES
    groups: dict[str, list[Row]] = {}
    for row in timed:
        name = f"{row.rung.kv}+{row.rung.speculation}" if by_speculation else row.target.label.partition("/")[2]
        groups.setdefault(name, []).append(row)

    def draw(axes: Axes) -> None:
        for (name, group), colour in zip(groups.items(), cycle(COLOURS)):
            sizes, speeds = [row.rung.ctx for row in group], [row.speed.decode_tps or 0 for row in group]
            ranges = [row.speed.decode_range or (speed, speed) for row, speed in zip(group, speeds, strict=True)]
            axes.vlines(sizes, [low for low, _ in ranges], [high for _, high in ranges], color=colour, linewidth=1)
            # A line says that only the context differs.
            if not by_speculation and len(set(map(facts.setup_number, group))) == 1:
                axes.plot(sizes, speeds, color=colour, linewidth=1)
            fill = [colour if row.status == "ok" else "white" for row in group]
            marker = markers[group[0].rung.kv]
            axes.scatter(sizes, speeds, 36, marker=marker, facecolors=fill, edgecolors=colour, zorder=3, label=name)
        canvas.token_axis(axes, (row.rung.ctx for row in timed), "context, tokens")
        _speed_axis(axes)
        canvas.legend_below(axes)

    caption = "The window is nearly empty in these runs, so they can rank launches otherwise than a session does."
    caption += " A bar spans the slowest and the fastest run." if any(row.speed.decode_range for row in timed) else ""
    caption += " Hollow marks are reported, stale or vetoed." if any(row.status != "ok" for row in timed) else ""
    return drawn(title, caption, draw, 3 + LEGEND_ROW_INCHES * len(groups))


def _speed_axis(axes: Axes) -> None:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set_ylabel("decode, tok/s")


def _memory_plots(facts: Facts) -> Iterator[Plot]:
    cards: dict[tuple[str, int], list[_Use]] = {}
    for row in facts.standing_rows:
        if not (record := row.record):
            continue
        peaks = {device.name: device.vram_mib for device in record.memory.devices}
        places = {
            (f"VRAM on {gpu.device}" + (f", {gpu.name}" if gpu.name else ""), gpu.total_mib): peaks.get(gpu.device)
            for gpu in record.setup.gpus
        }
        if not places and (gib := record.setup.system.get("RAM", "").removesuffix(" GiB")).isdecimal():
            places["RAM, with no GPU in use", int(gib) * 1024] = record.memory.ram_mib
        for place, peak in places.items():
            if record.failure:
                cards.setdefault(place, []).append((row, None, facts.redact(f"failed: {record.failure.cause}")))
            elif peak is not None:
                cards.setdefault(place, []).append((row, peak, mib(peak)))
    if not cards:
        yield Plot("VRAM against the card's limit", "No rung has a figure for its memory yet.")
    for (title, limit), uses in islice(cards.items(), _MOST_CARDS):
        caption = f"Each peak is that of a probe up to its deepest prompt. The dashed line is the limit, {mib(limit)}."
        caption += " A cross is a failed probe." if any(peak is None for _, peak, _ in uses) else ""
        if any(peak and row.status != "ok" for row, peak, _ in uses):
            caption += " Pale bars are reported, stale or vetoed."
        caption += f" {_MOST_BARS} of {len(uses):,} are drawn; the table has all." if len(uses) > _MOST_BARS else ""
        height = 0.9 + 2.8 * labels_inches(row for row, _, _ in uses[:_MOST_BARS])
        yield drawn(facts.redact(title), caption, partial(_draw_bars, uses[:_MOST_BARS], limit), height)


def _draw_bars(uses: Sequence[_Use], limit: int, axes: Axes) -> None:
    rows, peaks, notes = zip(*uses, strict=True)
    for at, (row, peak) in enumerate(zip(rows, peaks, strict=True)):
        if peak is None:
            axes.scatter([limit], [at], 50, marker="X", color=RED, zorder=3)
        else:
            axes.barh(at, peak, 0.3, color="#555555" if row.status == "ok" else "#cccccc")
    axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    canvas.name_bars(axes, rows, notes)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel("peak, MiB")


def _depth_plot(facts: Facts) -> Plot:
    title, deep = "Decode speed by depth", [row for row in facts.standing_rows if row.speed.by_depth]
    if not deep:
        return Plot(title, "No record has speeds at depth. A full probe takes them.")
    shown = sorted(deep, key=lambda row: (not row.selected, not row.admitted))[:_MOST_LINES]

    def draw(axes: Axes) -> None:
        markers = canvas.kv_markers(facts.rows)
        for row, colour in zip(shown, COLOURS, strict=False):
            depths, speeds = zip(*row.speed.depth_medians.items(), strict=True)
            axes.plot(depths, speeds, color=colour, marker=markers[row.rung.kv], linewidth=1, label=folded_label(row))
        canvas.token_axis(axes, (depth for row in shown for depth in row.speed.by_depth), "depth, tokens in the window")
        _speed_axis(axes)
        canvas.legend_below(axes)

    caption = "The median of the runs at each depth. They write prose, on which speculation gains least."
    caption += f" {len(shown)} of {len(deep):,} rungs are drawn; the table has all." if len(shown) < len(deep) else ""
    return drawn(title, caption, draw, 3 + labels_inches(shown))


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
    return histograms or [Plot("Audit", "No audit has compared tokens yet. Run glmlaunch audit on a rung that drafts.")]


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
