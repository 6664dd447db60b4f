"""`import`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption, ModelOption
from glmlaunch.core.secrets import shown_env
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.home.template import Draft
from glmlaunch.text import decode

if TYPE_CHECKING:
    from glmlaunch.importer import Proposal, Proposals
    from glmlaunch.importer.proposals import Read

_STANDARD_INPUT = "standard input"
_VARIABLE = re.compile(r"the variable (\S+), which (.*)")


def import_(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="A command, script, unit, Quadlet, llama-swap config, preset, compose file or Dockerfile; - is stdin.",
        ),
    ] = None,
    pid: Annotated[int | None, typer.Option(metavar="N", help="A running llama-server, instead of a file.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The profile's name, or a prefix for several.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Import only this launch of the file. Repeatable.")
    ] = None,
    binary: Annotated[str | None, typer.Option(metavar="B", help="The llama-server binary on this machine.")] = None,
    model: ModelOption = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Give a variable that the file expects. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the result, and write nothing.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a launch that you already have into a profile.

    The file is read, never run. Each launch in it gives one profile, and none is ever overwritten.
    """
    from glmlaunch.cli.progress import showing_progress
    from glmlaunch.importer import Choices, propose, write_profiles

    place = Home(home)
    read = _reader(file, pid, _settings(settings or ()), only or (), place)
    with showing_progress() as progress:
        plan = propose(place, read, Choices(name, binary, model, only or (), None if dry_run else progress))
    paths = [] if dry_run else write_profiles(place, plan)
    warnings, filled, left_out = _notes(plan)
    for warning in warnings:
        output.warn(warning)
    for title, lines in (("Filled in:", filled), ("Left out:", left_out)):
        if lines:
            output.note("\n  ".join([title, *lines]))
    launches = [proposal.launch.to_json() for proposal in plan.proposals]
    if dry_run:
        _show(plan, place, launches if as_json else None)
    elif as_json:
        profiles = [_written(proposal, path, place) for proposal, path in zip(plan.proposals, paths, strict=True)]
        notes = {"warnings": warnings, "filled": filled, "left_out": left_out}
        output.document({"launches": launches, "profiles": profiles, **notes})
    else:
        for proposal, path in zip(plan.proposals, paths, strict=True):
            output.say(f"Wrote {path}\nMeasure it before you serve it: {_probe(proposal, place)}")


def _settings(typed: Sequence[str]) -> dict[str, str]:
    if not all(re.match(r"[\w.-]+=", pair) for pair in typed):
        # What was typed may be a secret, so it is not repeated.
        raise BadInput("--set takes NAME=VALUE.", "Write it as in --set MODEL=/srv/m.gguf.", kind=ErrorKind.USAGE)
    return dict(pair.partition("=")[::2] for pair in typed)


def _reader(file: Path | None, pid: int | None, settings: dict[str, str], only: Sequence[str], home: Home) -> Read:
    from glmlaunch.importer.read import limits, read_file, read_process, read_text

    if pid is not None and file is None:
        return lambda table: read_process(pid, settings=settings, environ=home.environ, table=table)
    if pid is not None or file is None:
        hint = "Give FILE, - for stdin, or --pid N."
        raise BadInput("import takes either a file or --pid.", hint, kind=ErrorKind.USAGE)
    if file != Path("-") and not (file.is_fifo() and str(file).startswith(("/dev/", "/proc/"))):
        return lambda table: read_file(file, settings=settings, environ=home.environ, table=table, only=only)
    if file == Path("-") and os.isatty(0):
        output.note("Paste the launch, then press Ctrl-D.")
    with open(0 if file == Path("-") else file, "rb", closefd=file != Path("-")) as stream:
        raw = stream.read(limits.FILE_BYTES.most + 1)
    limits.FILE_BYTES.check(len(raw), _STANDARD_INPUT)
    text = decode(raw, _STANDARD_INPUT)
    return lambda table: read_text(text, settings=settings, environ=home.environ, table=table, only=only)


def _notes(plan: Proposals) -> tuple[list[str], list[str], list[str]]:
    """The warnings, what was filled in, and what was left out."""
    warnings, filled, left_out = [str(note) for note in plan.reading.warnings], [], list(_left_out(plan))
    for proposal in plan.proposals:
        whose = f"{proposal.name}: " if len(plan.proposals) > 1 else ""
        warnings += [whose + text for text in proposal.notes.warnings]
        filled += [whose + text for text in proposal.notes.filled]
        left_out += [whose + text for text in proposal.notes.left_out]
    return warnings, filled, left_out


def _left_out(plan: Proposals) -> Iterator[str]:
    """A running server has dozens of variables, so those left out for one reason share a line."""
    variables: dict[tuple[str, str], list[str]] = {}
    for note in plan.reading.left_out:
        if variable := _VARIABLE.fullmatch(note.text):
            variables.setdefault((str(note.place), variable[2]), []).append(variable[1])
        else:
            yield str(note)
    for (place, why), names in variables.items():
        listed = f"the variable {names[0]}, which" if len(names) == 1 else f"{', '.join(names)}, each a variable that"
        yield f"{place}: {listed} {why}"


def _probe(proposal: Proposal, home: Home) -> str:
    assert proposal.draft
    return home.command_line("probe", proposal.name, *(proposal.draft.rungs or [proposal.draft.default]))


def _written(proposal: Proposal, path: Path, home: Home) -> dict[str, object]:
    assert proposal.draft
    rungs = {name: rung for name, (rung, _) in proposal.draft.rungs.items()}
    found = {"profile": proposal.name, "path": str(path), "default": proposal.draft.default, "rungs": rungs}
    return {**found, "probe": _probe(proposal, home)}


def _show(plan: Proposals, home: Home, launches: object) -> None:
    for proposal in plan.proposals:
        if problem := proposal.problem:
            output.warn(f"{proposal.name} can't be written yet. {problem.message} {problem.hint}")
    if launches:
        output.document({"launches": launches})
        return
    for at, proposal in enumerate(plan.proposals):
        gap = "\n" if at else ""
        if proposal.draft:
            output.verbatim(f"{gap}# {home.profile_path(proposal.name)}\n{_masked(proposal.draft).to_toml().rstrip()}")
        else:
            output.say(gap + "\n".join(_as_read(proposal)))


def _masked(draft: Draft) -> Draft:
    """A variable that glmlaunch doesn't know may hold a secret. A reference to one holds none."""
    references = {name: value for name, value in draft.env.items() if value.startswith("${")}
    return replace(draft, env=shown_env(draft.env) | references)


def _as_read(proposal: Proposal) -> Iterator[str]:
    launch = proposal.launch
    values = launch.to_json() | {
        "name": None,
        "model": launch.model or (launch.hub and f"-hf {launch.hub}"),
        "rungs": " ".join(str(row.rung) for row in launch.rungs or ()),
        "flags": shlex.join(word for flag in launch.flags for word in flag.words),
        "env": shlex.join(f"{name}={value}" for name, value in shown_env(launch.env).items()),
        "workers": " ".join(launch.workers),
        "wrapper": shlex.join(launch.wrapper),
    }
    yield f"{proposal.name}, as read from {launch.place}:"
    yield from (f"  {key:<17} {value}" for key, value in values.items() if value not in (None, ""))
