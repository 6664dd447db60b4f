"""Progress on stderr: a bar with an ETA on a terminal, plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, ProgressColumn, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
from rich.progress import Progress as RichProgress
from rich.table import Column
from rich.text import Text

from glmlaunch.cli import output
from glmlaunch.progress import Progress
from glmlaunch.text import duration

_REPEAT_AFTER_S = 20
_WIDEST_BAR = 110


def _eta(seconds: float | None) -> str:
    return "" if seconds is None else f"ETA {duration(seconds)}"


class _Lines(output.Notes):
    def __init__(self) -> None:
        self._label, self._printed_at = "", 0.0

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        if label != self._label or time.monotonic() - self._printed_at > _REPEAT_AFTER_S:
            self._label, self._printed_at = label, time.monotonic()
            figures = ", ".join(filter(None, ["" if fraction is None else f"{fraction:.0%}", _eta(eta_s)]))
            output.note(f"{label} ({figures})" if figures else label)


class _Countdown(ProgressColumn):
    """The ETA runs down between updates, which in a long prefill are a batch apart."""

    def render(self, task: Task) -> Text:
        due = task.fields["due"]
        return Text(_eta(None if due is None else max(due - time.monotonic(), 0)))


class _Bar(Progress):
    def __init__(self) -> None:
        self.display = RichProgress(
            SpinnerColumn(),
            # In a narrow terminal the label gives way, and the figures stay whole.
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            BarColumn(bar_width=10),
            TimeElapsedColumn(),
            _Countdown(),
            # An echoed ^C that wrapped would leave the bar on the screen.
            console=Console(stderr=True, width=min(Console(stderr=True).width - len("^C "), _WIDEST_BAR)),
            expand=True,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self.display.add_task("", total=1, due=None, visible=False)

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        # A full bar would stop rich's clock.
        done = min(fraction or 0, 0.999)
        due = None if eta_s is None else time.monotonic() + eta_s
        self.display.update(self._task, description=output.printable(label), completed=done, due=due, visible=True)

    def note(self, text: str) -> None:
        self.display.console.print(Text(output.fitted(text, sys.stderr)), soft_wrap=True)

    def warn(self, text: str) -> None:
        line = Text(output.fitted(f"warning: {text}", sys.stderr))
        line.stylize("yellow", 0, len("warning"))
        self.display.console.print(line, soft_wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty() or Console(stderr=True).is_dumb_terminal:
        yield _Lines()
        return
    bar = _Bar()
    with bar.display:
        yield bar
