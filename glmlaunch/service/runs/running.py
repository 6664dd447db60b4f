"""What a running server is to its profile, and which of its files changed under it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core import variables
from glmlaunch.core.command import is_same_window
from glmlaunch.core.flags import Setting
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target, target_for, targets_for
from glmlaunch.engine.build import is_own_library
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.engine.process import Server
from glmlaunch.errors import GlmlaunchError
from glmlaunch.host.processes import began_before, family, mapped_files
from glmlaunch.launch.launcher import Launcher
from glmlaunch.service.runs.ledger import Ledger, Run

_DELETED = " (deleted)"


@dataclass(frozen=True)
class Change:
    """A file of a running server that is replaced, removed, modified, or `not loaded` until the next start."""

    path: str
    how: str


def running_target(launcher: Launcher, server: Server, run: Run | None) -> Target | None:
    """As `serve` noted it. Of a server that it did not start, the flags and variables tell."""
    if run and run.record:
        name, rung = launcher.profile.rung_name(run.name or ""), Rung.parse(run.target.partition("@")[0])
        named = target_for(launcher.profile, rung, name) if name else Target(rung)
        return named.with_overlay(Overlay.from_stored(run.overlay))
    return _guessed_target(launcher, server, server.rung) if server.rung else None


def _guessed_target(launcher: Launcher, server: Server, rung: Rung) -> Target:
    named = targets_for(launcher.profile, rung)
    selected = Overlay.from_stored(launcher.selection.overlay or ())
    overlays = [Overlay(), *launcher.records.history(rung).overlays, selected]
    targets = [target.with_overlay(overlay) for overlay in dict.fromkeys(overlays) for target in named]
    if len(targets) == 1:
        return targets[0]
    matching = [target for target in targets if _runs(launcher, target, server)]
    # An overlay that only repeats the profile is the same launch as the rung.
    chosen = [target for target in matching if target.overlay.tag == (launcher.selection.tag or "")]
    return next(iter(chosen or matching), named[0] if len(named) == 1 else Target(rung))


def run_of(ledger: Ledger, server: Server) -> Run | None:
    """What `serve` noted as it became this server, or its wrapper."""
    return next((run for run in _running(ledger) if server.pid in family(run.pid)), None)


def noted_server(ledger: Ledger) -> Server | None:
    """The newest that `serve` became and that still runs, on whatever address it was given."""
    return next(filter(None, (Server.under(run.pid) for run in _running(ledger))), None)


def _running(ledger: Ledger) -> Iterator[Run]:
    return (run for run in reversed(ledger.runs) if run.cause is None and began_before(run.pid, run.started))


def wrong_window(run: Run | None, window: int | None) -> str | None:
    """Says so if the server has another window than `serve` gave it. It may round that up."""
    if run is None or not run.window or not window or is_same_window(run.window, window):
        return None
    return (
        f"The server has a window of {window:,} tokens, and {run.target} was measured with {run.window:,}: "
        "something, such as the profile's wrapper, changes the flags that glmlaunch passes."
    )


def _runs(launcher: Launcher, target: Target, server: Server) -> bool:
    try:
        command = launcher.prepare(target).command
    except GlmlaunchError:
        return False
    varied = {name: value for name, value in server.environ.items() if variables.can_vary(name)}
    same_variables = not server.environ or varied == {k: v for k, v in command.env.items() if variables.can_vary(k)}
    return same_variables and _flags(command.argv) == _flags(list(server.argv))


def _flags(argv: list[str]) -> list[str]:
    """Without the program, the address, and the key file, whose path only the unit knows."""
    model, *local = map(BY_NAME.spelling, (Setting.MODEL, Setting.API_KEY_FILE, Setting.HOST, Setting.PORT))
    words = argv[argv.index(model) :] if model in argv else argv
    key = {index + offset for index, word in enumerate(words) if word in local for offset in (0, 1)}
    return [word for index, word in enumerate(words) if index not in key]


def changed_files(launcher: Launcher | None, server: Server, started: float) -> list[Change]:
    """Its build, its weights and its profile. Without a launcher, what the process itself names."""
    mapped = mapped_files(server.pid)
    names = {path.removesuffix(_DELETED) for path in mapped}
    watched = {server.executable, *(path for path in names if is_own_library(path) or path.endswith(".gguf"))}
    watched |= {word for word in (server.model, *server.argv) if word and word.endswith(".gguf") and word[0] == "/"}
    unloaded = set()
    if launcher:
        watched.add(str(launcher.profile.path))
        with contextlib.suppress(GlmlaunchError):
            watched |= {file.path for file in launcher.model.files}
        if os.path.realpath(launcher.binary) != os.path.realpath(server.executable):
            # The profile no longer tells its files, and its maps name a library that was moved away by its new name.
            with contextlib.suppress(OSError):
                watched |= set(filter(is_own_library, map(str, Path(server.executable).parent.iterdir())))
        with contextlib.suppress(GlmlaunchError):
            build = launcher.build
            if build.executable == os.path.realpath(server.executable):
                watched |= {path for _, path in build.paths}
                # Back ends are left out: ggml opens each of them, and keeps only the best.
                needed = {os.path.realpath(path) for path in build.linked.values() if is_own_library(path)}
                unloaded = needed - names if mapped else set()
            elif not (launcher.pinned or server.pinned_build(launcher.home.path / "builds")):
                watched.add(build.executable)
                unloaded = {build.executable}
    changes = []
    for path in sorted({os.path.realpath(path) for path in watched}):
        how = "not loaded" if path in unloaded else _how_changed(path, path + _DELETED in mapped, started)
        if how:
            changes.append(Change(path, how))
    return changes


def _how_changed(path: str, was_unlinked: bool, started: float) -> str | None:
    try:
        status = os.stat(path)
    except OSError as error:
        return None if isinstance(error, PermissionError) else "removed"
    # ctime as well, so that a file dated in the future does not count.
    return "replaced" if was_unlinked else "modified" if min(status.st_mtime, status.st_ctime) > started else None
