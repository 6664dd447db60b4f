"""A report as one HTML page that loads nothing and runs nothing."""

from html import escape
from importlib.resources import files
from importlib.util import find_spec

from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.report.facts import Facts
from glmlaunch.report.outline import Block, Part, lead, sections

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLOURED = ("status", "audit", "verdict")
_KINDS = {
    **dict.fromkeys(("why", "answer", "measured", "as recorded", "settings"), "prose"),
    **dict.fromkeys(("against", "baseline rung"), "word rung"),
}
# With more columns than a phone has room for, each row becomes a block there.
_MOST_NARROW_COLUMNS = 3


def as_html(facts: Facts) -> str:
    if find_spec("matplotlib") is None:
        raise BadInput(
            "An HTML report needs matplotlib for its plots, and it is not installed.",
            "Install the extra glmlaunch[report] or run pip install matplotlib. --format md and csv need neither.",
            kind=ErrorKind.MISSING_EXTRA,
        )
    from glmlaunch.report.plots import plots

    title = escape(f"Measured rungs of {facts.profile}")
    figures = [
        f"<figure><h3>{escape(plot.title)}</h3>{plot.svg}<figcaption>{escape(plot.caption)}</figcaption></figure>"
        for plot in plots(facts)
    ]
    answer, *rest = (_section(name, parts) for name, parts in sections(facts).items())
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<main>",
        f'<h1>{title}</h1>\n<p class="lead">{escape(lead(facts))}</p>',
        answer,
        *(['<section><h2>Plots</h2><div class="plots">', *figures, "</div></section>"] if facts.rows else []),
        *rest,
        "</main>\n</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _section(title: str, parts: list[Part]) -> str:
    return "\n".join([f"<section><h2>{escape(title)}</h2>", *map(_part, parts), "</section>"])


def _part(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape(part)}</p>"
    if isinstance(part, Block):
        return f"<p>{escape(part.caption)}:</p>\n<pre>{escape(part.text)}</pre>"
    kinds = ["number" if name in part.numeric else _KINDS.get(name, "word") for name in part.headers]
    head = "".join(f'<th class="{kind}">{escape(name)}</th>' for name, kind in zip(part.headers, kinds, strict=True))
    rows = ["".join(map(_cell, row, part.headers, kinds)) for row in part.rows]
    body = "\n".join(f"<tr>{cells}</tr>" for cells in rows)
    kind = "table wide" if len(part.headers) > _MOST_NARROW_COLUMNS or "why" in part.headers else "table"
    table = f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>"
    return f'<div class="{kind}">{table}</div>'


def _cell(text: str, header: str, kind: str) -> str:
    state = f" status {text.partition(' ')[0].rstrip(',')}" if header in _COLOURED and text else ""
    return f'<td class="{escape(kind + state)}" data-label="{escape(header)}">{escape(text)}</td>'
