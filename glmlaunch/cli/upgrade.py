"""Two builds side by side, after `probe --binary`."""

from collections.abc import Callable, Sequence

from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.core.stats import Ratio
from glmlaunch.gate.speed import is_clear
from glmlaunch.launch.ladder import Row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.probe.two_builds import Pair

_HEADERS = ("rung", "build", "status", "VRAM\nMiB", "RAM\nMiB", "decode\ntok/s", "prefill\ntok/s", "drafts\nkept")
_FIGURES: tuple[Callable[[Row], str], ...] = (
    lambda row: render.number(row.memory.vram_mib if row.memory and row.memory.devices else None),
    lambda row: render.number(row.memory.ram_mib if row.memory else None),
    lambda row: render.speed(row.speed.decode_tps),
    lambda row: render.speed(row.speed.prefill_tps),
    lambda row: render.percent(row.speed.acceptance),
)


def show_pairs(launcher: Launcher, pairs: Sequence[Pair]) -> None:
    old = Launcher(launcher.home, launcher.profile)
    cells = [
        line for pair in pairs for line in (_cells(pair.new.target.typed, "old", pair.old), _cells("", "new", pair.new))
    ]
    render.show(f"old: {old.binary}", f"new: {launcher.binary}", "")
    render.show(render.table(_HEADERS, cells, numeric=_HEADERS[3:]), "")
    for pair in pairs:
        if pair.new.reason:
            output.say(f"{pair.new.target.label}: {pair.new.reason}")
        elif ratio := pair.decode_ratio:
            output.say(f"{pair.new.target.label}: decode {_change(ratio)}")
    if any(pair.new.admitted for pair in pairs) and launcher.binary != old.binary:
        steps = [] if launcher.binary == str(old.profile.binary) else [f"set `binary` in {old.profile.path}"]
        steps += [launcher.home.command_line("pin", old.profile.name, "--update")] if old.pinned else []
        output.say(f"To move to the new build: {', then '.join(steps)}")
        output.say("The old build's measurements stay, so going back needs no probe.")


def _cells(rung: str, build: str, row: Row) -> list[str | Text]:
    # A stale row's figures are another setup's.
    figures = [figure(row) if row.status != "stale" else render.UNKNOWN for figure in _FIGURES]
    return [rung, build, render.status(row.status), *figures]


def _change(ratio: Ratio) -> str:
    if ratio.low is None or ratio.high is None:
        return f"{ratio.value - 1:+.1%}, from too few runs to judge"
    interval = f"{ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"
    return interval if is_clear(ratio) else f"{interval}, not significant"
