"""The ways in: tell the format, read it, and keep secrets out of what comes back."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from glmlaunch.core.flags import FlagTable
from glmlaunch.core.secrets import looks_secret
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.engine.engines import IK
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.importer.read import limits, yamltree
from glmlaunch.importer.read.combinations import Rerun, Run, with_table
from glmlaunch.importer.read.compose import read_compose
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.dockerfile import read_image
from glmlaunch.importer.read.follow import Follower
from glmlaunch.importer.read.formats import FORMATS, detect
from glmlaunch.importer.read.found import Format, FoundLaunch, Note, Place, Reading
from glmlaunch.importer.read.invocation import Container, Invocation
from glmlaunch.importer.read.launch import interpret
from glmlaunch.importer.read.pasted import without_fences, without_prompts
from glmlaunch.importer.read.process import running_command
from glmlaunch.importer.read.router import as_child, read_presets
from glmlaunch.importer.read.swap import read_swap
from glmlaunch.importer.read.systemd import Unit
from glmlaunch.importer.read.unknowns import MARKER
from glmlaunch.text import decode

_WHY_NO_LAUNCH = re.compile("can't be read|set -e|glmlaunch serve|an include|may start")
_ROUTER_FLAGS = ("--models-", "--no-models-")


def read_file(
    path: Path,
    *,
    settings: Mapping[str, str],
    environ: Mapping[str, str],
    table: FlagTable | None = None,
    only: Collection[str] = (),
) -> Reading:
    """With `only`, a fault in an entry of another name is noted and not raised."""
    context = Context(settings, environ, table, only)
    with _refusing_cleanly(str(path), context):
        path = Path(os.path.abspath(path))
        return _read(context.read(path), str(path), path, str(path.parent), context)


def read_text(
    text: str,
    *,
    settings: Mapping[str, str],
    environ: Mapping[str, str],
    table: FlagTable | None = None,
    only: Collection[str] = (),
) -> Reading:
    """Side files are looked for in the current folder."""
    context, name = Context(settings, environ, table, only), "standard input"
    with _refusing_cleanly(name, context):
        limits.FILE_BYTES.check(len(text), name)
        text = context.clean(decode(text.encode(errors="surrogatepass"), name), name)
        return _read(text, name, None, os.getcwd(), context)


def read_process(
    pid: int, *, settings: Mapping[str, str], environ: Mapping[str, str], table: FlagTable | None = None
) -> Reading:
    context = Context(settings, environ, table)
    with _refusing_cleanly(f"process {pid}", context):
        invocation = running_command(pid, context)
        return _reading("process", _served(invocation, "/", context), invocation.place.file, context)


@contextmanager
def _refusing_cleanly(source: str, context: Context) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(_shown(error.message, context), _shown(error.hint, context), kind=error.kind) from None
    except OSError as error:
        message = f"{error.filename or source} can't be read: {error.strerror}."
        raise BadInput(_shown(message, context), f"Give the path of {FORMATS}.") from None
    except RecursionError:
        # Each kind of nesting has its limit, but several kinds at once can still use up Python's stack.
        raise limits.NESTING.refusal(source) from None


def _shown(text: str, context: Context) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", "?", MARKER.sub("?", context.secrets.mask(text)))


def _read(text: str, source: str, path: Path | None, base: str, context: Context) -> Reading:
    if not text.strip():
        raise BadInput(f"{source} is empty.", f"Give {FORMATS}.")
    text = without_fences(text)
    kind = detect(text, source, path, context)
    launches: list[FoundLaunch] = []
    known_forks = set(context.fork_programs)
    for name, place, find in _entries(kind, text, source, path, base, context):
        follower = partial(Follower, context, base, inherits=kind in ("shell", "llama-swap"))
        with context.entry(name, place):
            launches += _launches(partial(_run, find, follower), base, context)
        limits.LAUNCHES.check(len(launches), source)
    if context.fork_programs != known_forks and any(launch.engine != IK.name for launch in launches):
        # A later launch may have shown that an earlier one's binary is the fork.
        context.warnings, context.left_out = {}, {}
        return _read(text, source, path, base, context)
    if not launches:
        raise _nothing_found(source, kind, context)
    return _reading(kind, launches, source, context)


_Find = Callable[[Follower], list[Invocation]]


def _run(find: _Find, new_follower: Callable[..., Follower], forced: Mapping[str, str]) -> Run:
    follower = new_follower(forced=forced)
    try:
        return Run(find(follower), list(follower.cases.values()))
    except BadInput as error:
        if error.kind == ErrorKind.TOO_LARGE:
            raise
        return Run([], list(follower.cases.values()), error)


def _launches(run: Rerun, base: str, context: Context) -> list[FoundLaunch]:
    invocations, cases, error = run({})
    if error:
        raise error
    found = [each for invocation in invocations for each in _served(invocation, base, context)]
    if len(found) <= 1 and (tabled := with_table(found[0] if found else None, cases, run, context)):
        return [tabled]
    return found


def _entries(
    kind: Format, text: str, source: str, path: Path | None, base: str, context: Context
) -> Iterator[tuple[str | None, Place, _Find]]:
    """For each entry of the file: its name, its place, and a function that finds its launches."""
    if kind == "shell":
        if padded := re.search(r"(?m)^[^#\n]*\\[ \t]+$", text):
            place = Place(source, text.count("\n", 0, padded.start()) + 1)
            context.warn(place, "A space follows the final \\. bash would end the command there; import does not.")
        for name in context.environ:
            if name.startswith(("LLAMA_ARG_", "GGML_", "CUDA_VISIBLE_")) and name not in text:
                context.warn(Place(source), f"{name} is set in this shell but not in the file, so it is not imported.")
        start, script = Place(source, 1), without_prompts(text)
        program = source if path else "bash"

        def find(follower: Follower) -> list[Invocation]:
            return follower.script(script, start, Invocation((program, *follower.given_arguments()), start))

        yield None, start, find
        return
    if kind == "systemd":
        commands = list(Unit(text, source, path, context).commands())
    elif kind == "quadlet":
        commands = [Unit(text, source, path, context).container_command(Place(source))]
    elif kind == "router":
        commands = list(read_presets(text, source, context))
    elif kind == "dockerfile":
        outline = Invocation((), Place(source), container=Container(""))
        commands = list(filter(None, [read_image(text, source, base, context, {}).run(outline, None, ())]))
    elif kind == "compose":
        commands = list(read_compose(yamltree.load(text, source), path, base, context))
    else:
        commands = list(read_swap(yamltree.load(text, source), context))
    yield from ((command.name, command.place, partial(_follow_entry, command)) for command in commands)


def _follow_entry(command: Invocation, follower: Follower) -> list[Invocation]:
    launches = follower.follow(command)
    if not launches:
        follower.context.leave_out(command.place, f"{command.name or 'a command'}, which does not start llama-server")
    return launches


def _served(invocation: Invocation, base: str, context: Context) -> list[FoundLaunch]:
    """The launch itself, or for a router the models of its preset file."""
    with context.quietly():
        launch = interpret(invocation, context)
    presets = next((flag.values[0] for flag in launch.flags if flag.name == "--models-preset"), None)
    if launch.model or launch.hub or not presets:
        return [interpret(invocation, context)]
    file = os.path.join(base, presets)
    try:
        text = context.read(Path(file))
    except OSError as error:
        raise BadInput(
            f"{invocation.place}: this is a router, and its preset {file} can't be read ({error.strerror}).",
            "Put the file there, or import the preset file itself with --binary.",
        ) from None
    launches = []
    for preset in read_presets(text, file, context):
        with context.entry(preset.name, preset.place):
            child = interpret(as_child(preset, invocation, context), context)
            flags = tuple(flag for flag in child.flags if not flag.name.startswith(_ROUTER_FLAGS))
            launches.append(replace(child, flags=flags))
    return launches


def _nothing_found(source: str, kind: Format, context: Context) -> BadInput:
    message = f"{source}, read as {kind}, does not start llama-server."
    unread = [str(note) for note in (*context.warnings, *context.left_out) if _WHY_NO_LAUNCH.search(note.text)]
    if context.unknown_command and not unread:
        return context.unknown_command.refusal()
    names = sorted(context.missed, key=lambda name: not name.isdigit())[:5]
    if not names or unread:
        return BadInput(" ".join((message, *unread[:1])), f"Give {FORMATS} that does, or a running server with --pid.")
    listed = ", ".join(f"{'$' if name.isdigit() else ''}{name} (line {context.missed[name].line})" for name in names)
    return BadInput(
        f"{message} It may need a value for {listed}.",
        f"Supply one with --set {names[0]}=VALUE, or import the running server with --pid.",
        kind=ErrorKind.UNKNOWN_VALUE,
    )


def _reading(kind: Format, launches: list[FoundLaunch], source: str, context: Context) -> Reading:
    for name in context.settings:
        if name not in context.used_settings:
            context.warn(Place(source), f"--set {name} is not used: the file sets it itself, or never reads it.")
    warnings, left_out = (
        sorted(Note(note.place, _shown(note.text, context)) for note in notes)
        for notes in (context.warnings, context.left_out)
    )
    if kind in ("shell", "llama-swap") and {API_KEY, API_KEY_FILE} & {*context.environ}:
        context.guard = context.guard or "the API key in this shell's environment"
    if unset := next((name for name in context.missed if "KEY" in name.upper() and looks_secret(name)), None):
        context.guard = context.guard or f"an API key in {unset}, wherever that is set"
    return Reading(kind, [replace(launch, guard=context.guard) for launch in launches], warnings, left_out)
