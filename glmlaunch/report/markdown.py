"""A report to paste into a bug report."""

import re

from glmlaunch.report.facts import Facts
from glmlaunch.report.outline import Block, Table, lead, sections

# What no flavour of Markdown takes for markup, a link, a mention or an emoji.
_INERT = re.compile(r"(?:[A-Za-z0-9 ,;%()/+=?'\u2265-]|\.(?![A-Za-z])|:(?= )|(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))*")


def as_markdown(facts: Facts) -> str:
    blocks = [f"# Measured rungs of {_text(facts.profile)}", lead(facts)]
    for title, parts in sections(facts).items():
        blocks.append(f"## {title}")
        for part in parts:
            blocks.append(_table(part) if isinstance(part, Table) else _code(part) if isinstance(part, Block) else part)
    return "\n\n".join(blocks) + "\n"


def _ticks(text: str, least: int) -> str:
    """A run of backticks that nothing in `text` can close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _text(line: str) -> str:
    """Anything doubtful goes into a code span, where it stays text and is still easy to read unrendered."""
    if _INERT.fullmatch(line) and "--" not in line:
        return line
    ticks, pad = _ticks(line, 1), (" " if "`" in line else "")
    return f"{ticks}{pad}{line}{pad}{ticks}"


def _cell(text: str) -> str:
    return "<br>".join(_text(line.strip()).replace("|", "\\|") for line in text.split("\n"))


def _table(table: Table) -> str:
    rule = ["---:" if header in table.numeric else "---" for header in table.headers]
    lines = [table.headers, rule, *(map(_cell, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(block: Block) -> str:
    fence = _ticks(block.text, 3)
    return f"{_text(block.caption)}:\n\n{fence}text\n{block.text}\n{fence}"
