"""The plots that set launches against each other: the time of a session, and fidelity for the memory it takes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, StrMethodFormatter

from glmlaunch.core.work import Times
from glmlaunch.launch.ladder import Row
from glmlaunch.report import canvas
from glmlaunch.report.canvas import COLOURS, Plot, drawn, folded_label, labels_inches, legend_below
from glmlaunch.report.facts import Facts

# A launch with its memory in MiB and its mean divergence.
_Point = tuple[Row, int, float]
_MOST_BARS = 20
_PARTS = {"first prompt": "#9ecae1", "appends": "#4292c6", "answers": "#08306b"}
# The last digit that the table shows. The axis is linear below it, so that the reference has its place at 0.
_SMALLEST_KLD = 1e-4


def session_plots(facts: Facts) -> Iterator[Plot]:
    """Only admitted launches are drawn: the figures of others may be of another build."""
    timed = [(row, row.session) for row in facts.rows if row.session and row.admitted]
    kept = sorted(timed, key=lambda pair: bool(pair[0].beaten_by) and not facts.is_baseline(pair[0]))[:_MOST_BARS]
    if shown := sorted(kept, key=lambda pair: pair[1].total_s):
        caption = "Shorter is faster. A session takes longer at a greater depth, so compare bars of one depth."
        caption += f" {len(shown)} of {len(timed):,} are drawn; the tables have all." if len(shown) < len(timed) else ""
        height = 1 + 3.2 * labels_inches(row for row, _ in shown)
        yield drawn("Where a session's time goes", caption, partial(_draw_sessions, facts, shown), height)


def _draw_sessions(facts: Facts, shown: Sequence[tuple[Row, Times]], axes: Axes) -> None:
    notes = []
    for at, (row, times) in enumerate(shown):
        parts = (times.first_prompt_s, times.appends_s, times.answers_s)
        starts, names = (0, parts[0], parts[0] + parts[1]), None if at else list(_PARTS)
        axes.barh(at, parts, 0.3, left=starts, color=list(_PARTS.values()), label=names)
        role = ", recommended" if facts.pick and facts.pick.row is row else ", baseline" * facts.is_baseline(row)
        notes.append(f"{times.total_s:,.1f} s at depth {times.depth:,}{role}")
    canvas.name_bars(axes, [row for row, _ in shown], notes)
    axes.set_xlabel("seconds")
    legend_below(axes, len(_PARTS))


def fidelity_plots(facts: Facts) -> Iterator[Plot]:
    """Memory is VRAM if any of the rungs takes some, and else RAM."""
    known = [
        (row, row.fidelity, row.memory)
        for row in facts.standing_rows
        if row.fidelity and row.memory and (row.fidelity.kld_mean is not None or not row.fidelity.against)
    ]
    on_gpu = any(memory.vram_mib for _, _, memory in known)
    points = [
        (row, mib, found.kld_mean or 0)
        for row, found, memory in known
        if (mib := memory.vram_mib if on_gpu else memory.ram_mib)
    ]
    depths = ", ".join(f"{depth:,}" for depth in sorted({found.depth for _, found, _ in known if found.against}))
    if points and depths:
        caption = f"At depth {depths}. Lower is closer to the reference, at 0, and further left takes less memory."
        draw = partial(_draw_fidelity, points, canvas.kv_markers(facts.rows), "VRAM" if on_gpu else "RAM")
        yield drawn(
            "Fidelity against memory", caption, draw, 3 + labels_inches(row for row, _, _ in points[: len(COLOURS)])
        )


def _draw_fidelity(points: Sequence[_Point], markers: Mapping[str, str], memory: str, axes: Axes) -> None:
    """The legend names each launch while there are colours enough, and else each KV type."""
    groups: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for row, mib, divergence in points:
        name = folded_label(row) if len(points) <= len(COLOURS) else row.rung.kv
        groups.setdefault((name, markers[row.rung.kv]), []).append((mib, divergence))
    for ((name, marker), places), colour in zip(groups.items(), cycle(COLOURS)):
        axes.scatter(*zip(*places, strict=True), color=colour, marker=marker, label=name, zorder=3)
    highest = max(_SMALLEST_KLD, *(divergence for _, _, divergence in points))
    axes.set_yscale("symlog", linthresh=_SMALLEST_KLD)
    axes.set_ylim(-_SMALLEST_KLD / 4, highest * 3)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5f}".rstrip("0").rstrip(".")))
    axes.set_ylabel("mean KL divergence, nats")
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel(f"peak {memory}, MiB")
    axes.grid(axis="y")
    legend_below(axes)
