"""matplotlib figures as inline SVG."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glmlaunch.launch.ladder import Row
from glmlaunch.report.outline import label

# Okabe and Ito's colours, which most colour-blind readers can tell apart. Red is kept for failures.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000", "#8c6d31", "#777777")
RED = "#b3261e"
_MARKERS = "osD^vP<>"
LEGEND_ROW_INCHES = 0.19
# Narrow, so that its text is still legible on a phone.
_WIDTH_INCHES = 4.4
_MOST_TICKS = 7
_LABEL_WIDTH = 48


@dataclass(frozen=True)
class Plot:
    """Without an `svg`, the caption says what is missing."""

    title: str
    caption: str
    svg: str = ""


def drawn(title: str, caption: str, draw: Callable[[Axes], None], height: float = 3.2) -> Plot:
    style: Any = {
        # Labels stay text: searchable, and never read as TeX.
        "svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": title,
        "font.size": 9.5, "legend.fontsize": 9, "legend.frameon": False,
        "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "grid.color": "#e4e8ec",
    }  # fmt: skip
    text = io.StringIO()
    # The browser draws the letters, so one that matplotlib's font lacks is no loss.
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(style)
        figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    body = text.getvalue()[text.getvalue().index("<svg") :]
    # Each figure numbers its groups from 1, and one page must not have an id twice.
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r"<svg[^>]*?(viewBox=\"[^\"]*\")[^>]*>", r"<svg \1>", body, count=1)
    return Plot(title, caption, body.replace("<svg", f'<svg role="img" aria-label="{escape(title)}"', 1))


def token_axis(axes: Axes, tokens: Iterable[int], name: str) -> None:
    """A log scale, ticked at the values themselves where they stand far enough apart."""
    values = sorted(set(tokens))
    room = math.log2(values[-1] / values[0]) / _MOST_TICKS
    ticks = [values[-1]]
    for value in reversed(values[:-1]):
        if math.log2(ticks[-1] / value) >= room:
            ticks.append(value)
    axes.set_xscale("log", base=2)
    margin = 2 ** max(room * 0.9, 0.2)
    axes.set_xlim(values[0] / margin, values[-1] * margin)
    axes.set_xticks(ticks, [f"{tick:,}" if tick % 1024 else f"{tick // 1024}k" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel(name)
    axes.grid(axis="y")


def kv_markers(rows: Iterable[Row]) -> dict[str, str]:
    """In every plot, the shape of a mark tells the KV type."""
    return dict(zip(sorted({row.rung.kv for row in rows}), cycle(_MARKERS)))


def folded_label(row: Row) -> str:
    return textwrap.fill(label(row), _LABEL_WIDTH)


def labels_inches(rows: Iterable[Row]) -> float:
    """The height that their labels take, one below the other."""
    return LEGEND_ROW_INCHES * sum(len(folded_label(row).splitlines()) for row in rows)


def name_bars(axes: Axes, rows: Sequence[Row], notes: Iterable[str]) -> None:
    """Above each bar, where a long label has the whole width."""
    for at, (row, note) in enumerate(zip(rows, notes, strict=True)):
        axes.text(0, at - 0.18, f"{folded_label(row)}\n{note}", va="bottom", size=8.5)
    axes.set_ylim(len(rows) - 0.7, -0.8)
    axes.set_xlim(left=0)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)


def legend_below(axes: Axes, columns: int = 1) -> None:
    axes.figure.legend(loc="outside lower center", ncols=columns)
