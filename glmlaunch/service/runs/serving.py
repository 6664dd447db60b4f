"""`serve`: wait for a launch that can start now, note the run, and become the server."""

import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

from glmlaunch.core.flags import Setting
from glmlaunch.core.target import Target
from glmlaunch.errors import NotNow
from glmlaunch.home import Home
from glmlaunch.launch.admission import Launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.refusals import figures
from glmlaunch.launch.standing import assess
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.runs import fallback
from glmlaunch.service.runs.ledger import Ledger, Run
from glmlaunch.service.runs.stops import NOTE_VARIABLE

_RETRY_S = 1.0
# A driver frees the memory of a process that has ended some seconds later.
GRACE_S = 5.0


@dataclass(frozen=True, kw_only=True)
class _KeepingLaunch(Launch):
    """Of a profile with `keep_conversations`. It has no `cache_identity` if this launch can't keep them."""

    cache_identity: dict[str, str] | None = None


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
        launch = replace(launch, warnings=(*launch.warnings, *_warnings(launcher, launch)))
        return _keeping(launcher, launch) if launcher.profile.keep_conversations else launch


def _keeping(launcher: Launcher, launch: Launch) -> Launch:
    """With a folder for its slots. Whatever stands in the way of that is no reason not to start."""
    from glmlaunch.service.runs.conversations import cache_identity

    standing, folder = assess(launcher, launch.target), Ledger.of(launcher.home, launch.profile).conversations
    problem = None
    if not launch.command.table.get(Setting.SLOT_FOLDER):
        problem = "this build can't save a slot"
    elif standing.conversation and "after_restart" in standing.conversation.reuse.poor:
        problem = "the probe found that this build does not reuse a restored conversation with this model"
    else:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            problem = f"{folder} can't be made: {error.strerror}"
    if problem:
        launch = replace(launch, warnings=(*launch.warnings, f"Conversations are not kept, because {problem}."))
        return _KeepingLaunch(**vars(launch))
    if launch.command.number(Setting.IDLE_SLEEP, -1) > 0:
        warning = "The server forgets its conversations when it sleeps. To keep them, remove --sleep-idle-seconds."
        launch = replace(launch, warnings=(*launch.warnings, warning))
    if launch.command.value(Setting.SLOT_FOLDER) is None:
        launch = replace(launch, command=launch.command.with_values({Setting.SLOT_FOLDER: str(folder)}))
    return _KeepingLaunch(**vars(launch), cache_identity=cache_identity(standing.prepared))


def _warnings(launcher: Launcher, launch: Launch) -> Iterator[str]:
    in_unit = NOTE_VARIABLE in launcher.home.environ
    if launch.fallback:
        yield fallback.explanation(launcher.home, launch.profile, _run(launch), in_unit=in_unit)
    raised = [each for each in (Setting.PRIORITY, Setting.BATCH_PRIORITY) if launch.command.number(each, 0) > 0]
    if in_unit and raised and not resource.getrlimit(resource.RLIMIT_RTPRIO)[0]:
        install = launcher.home.command_line("unit", launch.profile, "--install")
        yield (
            f"This unit forbids {launch.command.table.spelling(raised[0])}, so the server runs at the usual "
            f"priority. To allow it, install a system unit for this profile: {install}"
        )


def announce(launch: Launch, progress: Progress, verb: str = "Serving") -> None:
    for warning in launch.warnings:
        progress.warn(warning)
    why = f"; {launch.target.why}" if launch.target.why else ""
    progress.note(f"{verb} {launch.profile} {launch.target}: {figures(launch.measurement)}{why}")
    if isinstance(launch, _KeepingLaunch) and launch.cache_identity and NOTE_VARIABLE not in os.environ:
        progress.note("Without a unit, `glmlaunch wait` restores the conversation, and `glmlaunch stop` saves it.")
    if launch.quick_tokens is not None:
        progress.note(
            f"It has had only a quick probe, which tested {launch.quick_tokens:,} of the window's "
            f"{launch.command.window:,} tokens."
        )


def become(home: Home, launch: Launch) -> NoReturn:
    ledger = Ledger.of(home, launch.profile)
    ledger.runs.append(_run(launch))
    ledger.save()
    if os.path.isdir(ledger.conversations) and not isinstance(launch, _KeepingLaunch):
        from glmlaunch.service.runs.conversations import Store

        with contextlib.suppress(OSError):
            Store(ledger.conversations).discard()
    launch.exec()


def _run(launch: Launch) -> Run:
    target = launch.target
    run = Run(os.getpid(), time.time(), target.label, launch.command.window, target.name, target.overlay.stored)
    run.record, run.cache_tokens = launch.measurement.id, launch.cache_tokens
    if isinstance(launch, _KeepingLaunch):
        run.cache_identity = launch.cache_identity
    if launch.fallback:
        run.instead_of, run.why = launch.fallback.instead_of.typed, launch.fallback.why
    return run
