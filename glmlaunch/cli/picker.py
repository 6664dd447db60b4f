"""Pick a rung from the ladder with the arrow keys."""

from collections.abc import Sequence

import questionary
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console

from glmlaunch.cli import output, render
from glmlaunch.core.target import Target
from glmlaunch.engine.overlays import short
from glmlaunch.launch.ladder import Row


def pick(profile: str, rows: Sequence[Row]) -> Target:
    """The cursor skips what the gate refuses. Ctrl-C, Esc and q raise KeyboardInterrupt."""
    ladder = render.ladder_table(rows)
    ladder.caption = None
    table = Console(width=10_000).render_lines(ladder, pad=False)
    lines = [output.printable("".join(part.text for part in line)).rstrip() for line in table]
    header = lines[: -len(rows)]
    body = [f"{line}  {short(row.target.overlay)}" for line, row in zip(lines[-len(rows) :], rows, strict=True)]
    # A separator is a line that can't be chosen.
    choices = [
        questionary.Choice(line, row) if row.admitted else questionary.Separator(line)
        for line, row in zip(body, rows, strict=True)
    ]
    selected = (choice for choice, row in zip(choices, rows, strict=True) if row.selected and row.admitted)
    question = questionary.select(
        f"Rung for {profile}",
        [*map(questionary.Separator, header), *choices],
        default=next(selected, None),
        instruction="arrows move, Enter chooses, q leaves",
        erase_when_done=True,
    )
    if isinstance(keys := question.application.key_bindings, KeyBindings):
        for key in ("q", "escape"):
            keys.add(key, eager=True)(lambda event: event.app.exit(exception=KeyboardInterrupt))
    chosen: Row = question.unsafe_ask()
    return chosen.target
