"""Old and new figures side by side, after `probe --binary` and `probe --stale`."""

from collections.abc import Callable, Sequence

from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.core.stats import Ratio
from glmlaunch.gate.speed import is_clear
from glmlaunch.launch.ladder import Row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.probe.two_builds import Pair

_HEADERS = ("rung", " ", "status", "VRAM\nMiB", "RAM\nMiB", "decode\ntok/s", "prefill\ntok/s", "drafts\nkept", "KL")
_FIGURES: tuple[Callable[[Row], str | Text], ...] = (
    lambda row: render.number(row.memory.vram_mib if row.memory and row.memory.devices else None),
    lambda row: render.number(row.memory.ram_mib if row.memory else None),
    lambda row: render.speed(row.speed.decode_tps),
    lambda row: render.speed(row.speed.prefill_tps),
    lambda row: render.percent(row.speed.acceptance),
    render.fidelity,
)


def show_pairs(pairs: Sequence[Pair]) -> None:
    cells = [
        line for pair in pairs for line in (_cells(pair.new.target.typed, "old", pair.old), _cells("", "new", pair.new))
    ]
    render.show(render.table(_HEADERS, cells, numeric=_HEADERS[3:]), "")
    for pair in pairs:
        label = pair.new.target.label
        if pair.new.reason:
            output.say(f"{label}: {pair.new.reason}")
        elif pair.changes:
            said = "; ".join(f"{one.phase} {_change(one.ratio)}" for one in pair.changes)
            output.say(f"{label}: {said}. These compare equal requests, so they can differ from the medians above.")
        elif pair.old.memory:
            output.say(f"{label}: the old probe asked other things, so the speeds are not compared")


def show_builds(launcher: Launcher, pairs: Sequence[Pair]) -> None:
    """`launcher` has the new binary."""
    old = Launcher(launcher.home, launcher.profile)
    render.show(f"old: {old.binary}", f"new: {launcher.binary}", "")
    show_pairs(pairs)


def say_how_to_move(launcher: Launcher, pairs: Sequence[Pair]) -> None:
    old = Launcher(launcher.home, launcher.profile)
    if any(pair.new.admitted for pair in pairs) and launcher.binary != old.binary:
        steps = [] if launcher.binary == str(old.profile.binary) else [f"set `binary` in {old.profile.path}"]
        steps += [launcher.home.command_line("pin", old.profile.name, "--update")] if old.pinned else []
        output.say(f"To move to the new build: {', then '.join(steps)}")
        output.say("The old build's measurements stay, so going back needs no probe.")


def warn_of_losses(pairs: Sequence[Pair]) -> None:
    for pair in pairs:
        if pair.losses:
            doubt = "" if any(loss.is_certain for loss in pair.losses) else " One load each can't rule out noise."
            output.warn(f"{pair.new.target.label}: {' and '.join(map(str, pair.losses))} than before.{doubt}")


def _cells(rung: str, which: str, row: Row) -> list[str | Text]:
    return [rung, which, render.status(row.status), *(figure(row) for figure in _FIGURES)]


def _change(ratio: Ratio) -> str:
    if ratio.low is None or ratio.high is None:
        return f"{ratio.value - 1:+.1%}, from one run each"
    interval = f"{ratio.value - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})"
    return interval if is_clear(ratio) else f"{interval}, not significant"
