"""Which launch a start without a named rung gets: the selected one, or one of the profile's fallbacks."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

from glmlaunch.core.target import Target
from glmlaunch.errors import ErrorKind, GlmlaunchError, NotNow
from glmlaunch.home import Home
from glmlaunch.launch.admission import Fallback, Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve
from glmlaunch.service.runs.ledger import Run, crashes

MOST_CRASHES = 3
CRASHES_WITHIN_S = 3600
_MEMORY_TAKEN = (ErrorKind.VRAM, ErrorKind.RAM)


def next_launch(
    launcher: Launcher, typed: str | Target | None = None, *, strict: bool = True, leaving: Collection[int] = ()
) -> Launch:
    """As `admit`, with the fallbacks. A rung that was typed has none, and no refusal by the gate leads to one."""
    if typed is not None or not launcher.profile.fallback:
        return admit(launcher, typed, strict=strict, leaving=leaving)
    recent = crashes(launcher.home, launcher.profile.name, CRASHES_WITHIN_S)
    unsound = {label for label, count in recent.items() if count >= MOST_CRASHES}
    try:
        launch = admit(launcher, leaving=leaving)
    except GlmlaunchError as error:
        if error.kind in _MEMORY_TAKEN:
            selected = launcher.variant(assess(launcher, resolve(launcher, None)).target)
            # One that keeps crashing is still better than none.
            fitting = sorted(_fitting(launcher, leaving), key=lambda each: each.target.label in unsound)
            if fitting:
                return _instead(fitting[0], Fallback(selected, error.message, for_memory=True))
        if strict:
            raise
        return admit(launcher, strict=False, leaving=leaving)
    if launch.target.label not in unsound:
        return launch
    why = f"{launch.target.label} crashed or hung {recent[launch.target.label]} times within an hour."
    for other in _fitting(launcher, leaving):
        if other.target.label not in unsound:
            return _instead(other, Fallback(launch.target, why, for_memory=False))
    return replace(launch, warnings=(*launch.warnings, f"{why} No usable fallback is left, so it is tried again."))


def _fitting(launcher: Launcher, leaving: Collection[int]) -> Iterator[Launch]:
    for typed in launcher.profile.fallback:
        with contextlib.suppress(GlmlaunchError):
            yield admit(launcher, typed, leaving=leaving)


def _instead(launch: Launch, fallback: Fallback) -> Launch:
    return replace(launch, target=launch.target.because("a fallback"), fallback=fallback)


def refused_fallbacks(launcher: Launcher) -> list[str]:
    """A line for each fallback that could not stand in even on an idle machine."""
    lines = []
    for typed in launcher.profile.fallback:
        try:
            refusal = assess(launcher, resolve(launcher, typed)).refusal
        except GlmlaunchError as error:
            refusal = error
        if refusal and not isinstance(refusal, NotNow):
            probe = launcher.home.command_line("probe", launcher.profile.name, typed)
            lines.append(f"The fallback {typed} is not admitted, so it can't be used. Probe it: {probe}")
    return lines


def explanation(home: Home, profile: str, run: Run, *, in_unit: bool) -> str:
    """Which fallback runs, why, and how to go back."""
    use = home.command_line("use", profile, run.instead_of, *(["--restart"] if in_unit else []))
    back = "To go back" if in_unit else "To go back, run this and start the server again"
    return f"The fallback {run.target} runs instead of {run.instead_of}. {run.why}\n{back}: {use}"
