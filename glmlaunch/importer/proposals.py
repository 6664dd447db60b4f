"""An import from end to end: read, name, draft, and then write all of the profiles or none."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glmlaunch.core.flags import FlagTable
from glmlaunch.core.names import slug, unused
from glmlaunch.errors import BadInput, did_you_mean
from glmlaunch.home import Home
from glmlaunch.home.template import Draft
from glmlaunch.importer.drafting import Drafter, locate
from glmlaunch.importer.notes import Notes
from glmlaunch.importer.places import Places
from glmlaunch.importer.read import FoundLaunch, Reading
from glmlaunch.models.weights import model_name
from glmlaunch.progress import Progress

# Reads the source, by the given build's flags or else by all known ones.
Read = Callable[[FlagTable | None], Reading]


@dataclass(frozen=True)
class Choices:
    """What the operator typed. `only` picks among several launches, and `downloads` allows one to be made."""

    name: str | None = None
    binary: str | None = None
    model: str | None = None
    only: Sequence[str] = ()
    downloads: Progress | None = None


@dataclass(frozen=True)
class Proposal:
    """A profile to be written, or the `problem` that stands in its way. An existing profile leaves it its draft."""

    name: str
    launch: FoundLaunch
    notes: Notes
    draft: Draft | None = None
    problem: BadInput | None = None


@dataclass(frozen=True)
class Proposals:
    reading: Reading
    proposals: list[Proposal]


def propose(home: Home, read: Read, choices: Choices) -> Proposals:
    """Raises only where the source can't be read, so that a dry run shows what was read on any machine."""
    reading = read(None)
    if table := _common_table(home, _chosen(reading, choices), choices):
        reading = read(table)
    assigned = reading.format in ("llama-swap", "router")
    launches = _chosen(reading, choices)
    if len({launch.hub for launch in launches.values()}) > 1:
        # A llama-swap config can name terabytes.
        choices = replace(choices, downloads=None)
    return Proposals(reading, [_propose(home, name, launch, choices, assigned) for name, launch in launches.items()])


def write_profiles(home: Home, plan: Proposals) -> list[Path]:
    if problems := {proposal.name: proposal.problem for proposal in plan.proposals if proposal.problem}:
        raise _refusal(problems, plan)
    written: list[Path] = []
    try:
        for proposal in plan.proposals:
            assert proposal.draft, "a proposal without a problem has a draft"
            written.append(home.create_profile(proposal.name, proposal.draft.to_toml()))
    except BaseException:
        for path in written:
            path.unlink(missing_ok=True)
        raise
    return written


def _refusal(problems: dict[str, BadInput], plan: Proposals) -> BadInput:
    lines = [f"{name} can't be imported. {problem.message}" for name, problem in problems.items()]
    hints = list(dict.fromkeys(problem.hint for problem in problems.values()))
    if len(plan.proposals) > 1:
        lines.append("No profile was written.")
        hints.append("To import only one of the launches, add --only NAME.")
    return BadInput("\n".join(lines), "\n".join(hints), kind=next(iter(problems.values())).kind)


def _chosen(reading: Reading, choices: Choices) -> dict[str, FoundLaunch]:
    """The launches to import, by the names of their profiles."""
    launches: dict[str, FoundLaunch] = {}
    for launch in reading.launches:
        launches[unused(_own_name(launch, alone=len(reading.launches) == 1), launches)] = launch
    for typed in choices.only:
        if not any(typed in (name, launch.name) for name, launch in launches.items()):
            hint = f"{did_you_mean(typed, launches)}It has {', '.join(launches)}."
            raise BadInput(f"The source has no launch named {typed}.", hint)
    if choices.only:
        launches = {name: launch for name, launch in launches.items() if {name, launch.name} & {*choices.only}}
    if choices.model and len({(launch.model, launch.hub) for launch in launches.values()}) > 1:
        raise BadInput(
            "--model names one file, and these launches have different models.",
            f"Pick one with --only: {', '.join(launches)}.",
        )
    if choices.name is None:
        return launches
    return {choices.name + (f"-{name}" if len(launches) > 1 else ""): launch for name, launch in launches.items()}


def _own_name(launch: FoundLaunch, *, alone: bool) -> str:
    """Its name in the file; else the file's, if it is the only launch there; else its alias or its model's."""
    file = Path(launch.place.file)
    alias = next((flag.values[0].partition(",")[0] for flag in launch.flags if flag.name == "--alias"), "")
    model = model_name(launch.model or (launch.hub.repo if launch.hub else "")).lower()
    is_telling = alone and file.is_absolute() and file.stem not in ("Dockerfile", "Containerfile")
    names = (launch.name or "", file.stem if is_telling else "", alias, model, "imported")
    return next(filter(None, map(slug, names)))


def _common_table(home: Home, launches: dict[str, FoundLaunch], choices: Choices) -> FlagTable | None:
    """The flags of the build, where all of the launches have the same one and it is here."""
    try:
        builds = [locate(Places(home, one, Notes()), choices.binary, choices.model).build for one in launches.values()]
    except BadInput:
        return None
    same = len({build and build.executable for build in builds}) == 1
    return builds[0].table if same and builds[0] else None


def _propose(home: Home, name: str, launch: FoundLaunch, choices: Choices, assigned_port: bool) -> Proposal:
    path = home.profile_path(name)
    places = Places(home, launch, Notes(), None if os.path.lexists(path) else choices.downloads)
    proposal = Proposal(name, launch, places.notes)
    try:
        located = locate(places, choices.binary, choices.model)
        drafter = Drafter(places, located, typed_model=bool(choices.model), assigned_port=assigned_port)
        proposal = replace(proposal, draft=drafter.draft(name))
    except BadInput as error:
        return replace(proposal, problem=error)
    try:
        home.require_no_profile(name)
    except BadInput as error:
        return replace(proposal, problem=BadInput(error.message, "Choose another name with --name.", kind=error.kind))
    return proposal
