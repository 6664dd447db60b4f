"""The plots that set a rung against another launch: its speed-up, and its fidelity for the memory that it takes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, StrMethodFormatter

from glmlaunch.core.measurement import Fidelity
from glmlaunch.gate.speed import Goal
from glmlaunch.launch.ladder import Row
from glmlaunch.report.canvas import COLOURS, LEGEND_ROW_INCHES, MARKERS, Plot, drawn, legend_below, short_count
from glmlaunch.report.facts import Facts, Gain
from glmlaunch.report.outline import gains, short_label

_MOST_BARS = 20
_MOST_LABELS = 16
_TITLES = {Goal.CHAT: "Decode speed over the baseline's", Goal.AGENT: "Speed of an agent turn over the baseline's"}
# The axis is linear below this, so that the reference has its place at 0.
_SMALLEST_KLD = 1e-5


def speedup_plots(facts: Facts) -> Iterator[Plot]:
    for goal, title in _TITLES.items():
        found = sorted((gain for gain in gains(facts) if gain.goal is goal), key=lambda gain: -gain.ratio.value)
        if shown := found[:_MOST_BARS]:
            caption = "The dashed line is the baseline."
            if any(gain.ratio.low for gain in shown):
                caption += " A whisker spans the 95% interval."
            if len(shown) < len(found):
                caption += f" The best {len(shown)} of {len(found):,} are drawn; the table has all."
            yield drawn(title, caption, partial(_draw_speedups, shown), 0.9 + 0.3 * len(shown))


def _draw_speedups(shown: Sequence[Gain], axes: Axes) -> None:
    ends = [gain.ratio.high or gain.ratio.value for gain in shown]
    for at, (gain, end) in enumerate(zip(shown, ends, strict=True)):
        axes.barh(at, gain.ratio.value, 0.66, color=COLOURS[4])
        axes.hlines(at, gain.ratio.low or end, end, color="black", linewidth=1)
        # Beyond the dashed line, which would strike it through.
        axes.annotate(f"{gain.ratio.value:.2f}", (max(end, 1), at), (5, -0.5), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(shown)), [short_label(gain.row) for gain in shown])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, max(1, *ends) * 1.25)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set_xlabel("times as fast")


class _Point(NamedTuple):
    row: Row
    fidelity: Fidelity
    mib: int


def fidelity_plots(facts: Facts) -> Iterator[Plot]:
    """Memory is VRAM if any of the rungs takes some, and else RAM."""
    known = [
        (row, row.fidelity, row.memory)
        for row in facts.standing_rows
        if row.fidelity and row.memory and (row.fidelity.kld_mean is not None or not row.fidelity.against)
    ]
    on_gpu = any(memory.vram_mib for _, _, memory in known)
    sizes = [memory.vram_mib if on_gpu else memory.ram_mib for _, _, memory in known]
    points = [_Point(row, found, mib) for (row, found, _), mib in zip(known, sizes, strict=True) if mib]
    if not any(point.fidelity.against for point in points):
        return
    caption = "Lower is closer to the reference, and further left takes less memory."
    if len(points) <= _MOST_LABELS:
        caption += " Labels give the context."
    if not all(point.fidelity.against for point in points):
        caption += " A hollow mark was the reference when it was measured."
    if len({point.fidelity.depth for point in points if point.fidelity.against}) > 1:
        caption += " Depths differ, and divergence grows with depth: see the table."
    draw = partial(_draw_fidelity, points, "VRAM" if on_gpu else "RAM")
    yield drawn("Fidelity against memory", caption, draw, 3 + LEGEND_ROW_INCHES)


def _draw_fidelity(points: Sequence[_Point], memory: str, axes: Axes) -> None:
    by_kv: dict[str, list[_Point]] = {}
    for point in sorted(points, key=lambda point: -point.row.rung.kv_bits):
        by_kv.setdefault(point.row.rung.kv, []).append(point)
    for at, (kv, group) in enumerate(by_kv.items()):
        colour, marker = COLOURS[at % len(COLOURS)], MARKERS[at % len(MARKERS)]
        fill = [colour if point.fidelity.against else "white" for point in group]
        sizes, divergences = [point.mib for point in group], [point.fidelity.kld_mean or 0 for point in group]
        axes.scatter(sizes, divergences, 36, marker=marker, facecolors=fill, edgecolors=colour, label=kv, zorder=3)
    if len(points) <= _MOST_LABELS:
        for point in {(point.row.rung.ctx, point.row.rung.kv): point for point in points}.values():
            place = point.mib, point.fidelity.kld_mean or 0
            axes.annotate(short_count(point.row.rung.ctx), place, (0, 6), textcoords="offset points", ha="center")
    highest = max(_SMALLEST_KLD, *(point.fidelity.kld_mean or 0 for point in points))
    axes.set_yscale("symlog", linthresh=_SMALLEST_KLD)
    axes.set_ylim(-_SMALLEST_KLD / 4, highest * 3)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5f}".rstrip("0").rstrip(".")))
    axes.set_ylabel("mean KL divergence, nats")
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel(f"peak {memory}, MiB")
    axes.grid(axis="y")
    legend_below(axes, 4)
