"""`serve`: wait for a launch that can start now, note the run, and become the server."""

import os
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from glmlaunch.core.flags import Setting
from glmlaunch.core.target import Target
from glmlaunch.errors import NotNow
from glmlaunch.home import Home
from glmlaunch.launch.admission import Launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.refusals import figures
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.runs import fallback
from glmlaunch.service.runs.ledger import Ledger, Run
from glmlaunch.service.runs.stops import NOTE_VARIABLE

_RETRY_S = 1.0
# A driver frees the memory of a process that has ended some seconds later.
GRACE_S = 5.0


def await_launch(
    look: Callable[[], tuple[Launcher, str | Target | None]],
    *,
    wait_s: float = 0,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> Launch:
    """`look` gives a new launcher and what was typed. It is asked again for `wait_s` while something is absent."""
    deadline, grace_ends, waiting_for = time.monotonic() + wait_s, None, None
    while True:
        try:
            launcher, typed = look()
            if not dry_run and waiting_for is None and NOTE_VARIABLE in launcher.home.environ:
                # If this start ends at the gate, its note replaces the one that says how the last run ended.
                Ledger.of(launcher.home, launcher.profile.name).save()
            launch = fallback.next_launch(launcher, typed, strict=not dry_run)
        except NotNow as error:
            if time.monotonic() >= deadline:
                raise
            if error.kind != waiting_for:
                waiting_for = error.kind
                progress.note(f"Waiting: {error.message}")
            time.sleep(min(_RETRY_S, max(deadline - time.monotonic(), 0)))
            continue
        if not dry_run and launch.fallback and launch.fallback.for_memory:
            if grace_ends is None:
                grace_ends = time.monotonic() + GRACE_S
                progress.note(f"Waiting {GRACE_S:.0f} s before a fallback: {launch.fallback.why}")
            if time.monotonic() < grace_ends:
                time.sleep(_RETRY_S)
                continue
        return replace(launch, warnings=(*launch.warnings, *_warnings(launcher, launch)))


def _warnings(launcher: Launcher, launch: Launch) -> Iterator[str]:
    in_unit = NOTE_VARIABLE in launcher.home.environ
    if launch.fallback:
        yield fallback.explanation(launcher.home, launch.profile, _run(launch), in_unit=in_unit)
    raised = [each for each in (Setting.PRIORITY, Setting.BATCH_PRIORITY) if launch.command.number(each, 0) > 0]
    if in_unit and raised and not resource.getrlimit(resource.RLIMIT_RTPRIO)[0]:
        install = launcher.home.command_line("unit", launch.profile, "--install")
        yield (
            f"This unit forbids {launch.command.table.spelling(raised[0])}, so the server runs at the usual "
            f"priority. A system unit that is written for this profile allows it: {install}"
        )


def announce(launch: Launch, progress: Progress, verb: str = "Serving") -> None:
    for warning in launch.warnings:
        progress.warn(warning)
    why = f"; {launch.target.why}" if launch.target.why else ""
    progress.note(f"{verb} {launch.profile} {launch.target}: {figures(launch.measurement)}{why}")
    if launch.quick_tokens is not None:
        progress.note(
            f"It has had only a quick probe, which tested {launch.quick_tokens:,} of the window's "
            f"{launch.command.window:,} tokens."
        )


def become(home: Home, launch: Launch) -> NoReturn:
    ledger = Ledger.of(home, launch.profile)
    ledger.runs.append(_run(launch))
    ledger.save()
    launch.exec()


def _run(launch: Launch) -> Run:
    target = launch.target
    run = Run(os.getpid(), time.time(), target.label, launch.command.window, target.name, target.overlay.stored)
    run.record = launch.measurement.id
    if launch.fallback:
        run.instead_of, run.why = launch.fallback.instead_of.typed, launch.fallback.why
    return run
