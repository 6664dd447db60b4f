"""Which launch a start without a named rung gets: the selected one, or one of the profile's fallbacks."""

from collections.abc import Collection
from dataclasses import replace

from glmlaunch.core.target import Target
from glmlaunch.errors import ErrorKind, GlmlaunchError, NotNow
from glmlaunch.home import Home
from glmlaunch.launch.admission import Fallback, Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve
from glmlaunch.service.ledger import Run, crashes

MOST_CRASHES = 3
CRASHES_WITHIN_S = 3600
_MEMORY_TAKEN = (ErrorKind.VRAM, ErrorKind.RAM)


def next_launch(
    launcher: Launcher, typed: str | Target | None = None, *, strict: bool = True, leaving: Collection[int] = ()
) -> Launch:
    """As `admit`, with the fallbacks. A rung that was typed has none, and no refusal by the gate leads to one."""
    if typed is not None or not launcher.profile.fallback:
        return admit(launcher, typed, strict=strict, leaving=leaving)
    standing = assess(launcher, resolve(launcher, None))
    if standing.refusal:
        raise standing.refusal
    selected = launcher.variant(standing.target)
    recent = crashes(launcher.home, launcher.profile.name, CRASHES_WITHIN_S)
    unsound = {label for label, count in recent.items() if count >= MOST_CRASHES}
    fallback = None
    if selected.label in unsound:
        why = f"{selected.label} crashed or hung {recent[selected.label]} times within an hour."
        fallback = Fallback(selected, why, for_memory=False)
    else:
        try:
            return admit(launcher, leaving=leaving)
        except GlmlaunchError as error:
            if error.kind in _MEMORY_TAKEN:
                fallback = Fallback(selected, error.message, for_memory=True)
    if fallback and (launch := _first_that_fits(launcher, unsound | {selected.label}, leaving)):
        return replace(launch, target=launch.target.because("a fallback"), fallback=fallback)
    launch = admit(launcher, strict=strict, leaving=leaving)
    if fallback and not fallback.for_memory:
        warning = f"{fallback.why} No fallback can start, so it is tried again."
        return replace(launch, warnings=(*launch.warnings, warning))
    return launch


def _first_that_fits(launcher: Launcher, left_out: set[str], leaving: Collection[int]) -> Launch | None:
    for typed in launcher.profile.fallback:
        try:
            launch = admit(launcher, typed, leaving=leaving)
        except GlmlaunchError:
            continue
        if launch.target.label not in left_out:
            return launch
    return None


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
            lines.append(f"The fallback {typed} is not admitted, so it can't stand in. Measure it: {probe}")
    return lines


def explanation(home: Home, profile: str, run: Run, *, in_unit: bool) -> str:
    """Which fallback runs, why, and how to go back."""
    use = home.command_line("use", profile, run.instead_of, *(["--restart"] if in_unit else []))
    back = "To go back" if in_unit else "To go back, run this and start the server again"
    return f"The fallback {run.target} runs instead of {run.instead_of}. {run.why}\n{back}: {use}"
