"""Pick a rung from the ladder with the arrow keys."""

import contextlib
import os
import re
import select
import sys
import termios
import tty
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from glmlaunch.cli import render
from glmlaunch.core.selection import Target
from glmlaunch.launch.ladder import Row

_KEY = re.compile(rb"\x1b[\[O][0-9;]*[@-~]|.", re.DOTALL)
_UNFINISHED = re.compile(rb"\x1b(?:[\[O][0-9;]*)?\Z")
# Esc alone and the start of an arrow key are the same byte, and over SSH the rest can come later.
_ESCAPE_S = 0.15
_FAR = 10**6
_STEPS = {
    b"\x1b[A": -1, b"k": -1, b"\x1b[5~": -10, b"\x1b[H": -_FAR, b"\x1b[1~": -_FAR,
    b"\x1b[B": 1, b"j": 1, b"\x1b[6~": 10, b"\x1b[F": _FAR, b"\x1b[4~": _FAR,
}  # fmt: skip
_CHOOSE, _LEAVE = (b"\r", b"\n"), (b"q", b"\x1b", b"\x04")


def pick(profile: str, rows: Sequence[Row]) -> Target:
    """The cursor skips what the gate refuses. Ctrl-C, Esc and q raise KeyboardInterrupt."""
    console = Console(highlight=False)
    table = Console(width=10_000).render_lines(render.ladder_table(rows), pad=False)
    lines = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in table]
    title = Text.assemble((f"Rung for {profile}", "bold"), ("  arrows move, Enter chooses, q leaves", "dim"))
    header, body = [title, *(Text("  ") + line for line in lines[: -len(rows)])], lines[-len(rows) :]
    stops = [index for index, row in enumerate(rows) if row.admitted]
    at = next((place for place, index in enumerate(stops) if rows[index].selected), 0)

    def screen() -> Group:
        room = max(console.height - len(header) - 2, 1)
        first = max(min(stops[at] - room // 2, len(rows) - room), 0)
        shown = [*header]
        for index in range(first, min(first + room, len(rows))):
            style = "bold reverse" if index == stops[at] else "" if rows[index].admitted else "dim"
            shown.append(Text.assemble("> " if index == stops[at] else "  ", body[index], style=style))
        if len(rows) > room:
            shown.append(Text(f"  {stops[at] + 1} of {len(rows)}", "dim"))
        for line in shown:
            line.no_wrap, line.overflow = True, "crop"
        return Group(*shown)

    with _unbuffered() as terminal, Live(screen(), console=console, auto_refresh=False, transient=True) as live:
        for key in _keys(terminal):
            if key in _CHOOSE:
                return rows[stops[at]].target
            if key in _LEAVE:
                break
            at = min(max(at + _STEPS.get(key, 0), 0), len(stops) - 1)
            live.update(screen(), refresh=True)
    raise KeyboardInterrupt


@contextlib.contextmanager
def _unbuffered() -> Iterator[int]:
    terminal = sys.stdin.fileno()
    before = termios.tcgetattr(terminal)
    try:
        tty.setcbreak(terminal, termios.TCSANOW)
        yield terminal
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSANOW, before)


def _keys(terminal: int) -> Iterator[bytes]:
    while typed := os.read(terminal, 1024):
        while _UNFINISHED.search(typed) and select.select([terminal], [], [], _ESCAPE_S)[0]:
            if not (rest := os.read(terminal, 1024)):
                return
            typed += rest
        # In application mode a terminal sends O for [.
        yield from _KEY.findall(typed.replace(b"\x1bO", b"\x1b["))
