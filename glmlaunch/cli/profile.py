"""`profile`: list, copy, rename, remove, prune and mask."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import typer

from glmlaunch.cli import output, render
from glmlaunch.cli.options import HomeOption, JsonOption, ModelOption, complete_profile
from glmlaunch.cli.output import Notes
from glmlaunch.cli.progress import showing_progress
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError
from glmlaunch.home import Home, operator, own_files
from glmlaunch.launch.copies import copy_profile
from glmlaunch.launch.ladder import row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.new_profile import typed_model
from glmlaunch.launch.standing import assess_selected
from glmlaunch.models.weights import model_name
from glmlaunch.service.choice.home_lock import changing
from glmlaunch.service.unit.managed import Service, running_server
from glmlaunch.service.upkeep import housekeeping, pruning
from glmlaunch.text import counted

NameArgument = Annotated[str, typer.Argument(metavar="PROFILE", help="Its name.", autocompletion=complete_profile)]
NewArgument = Annotated[str, typer.Argument(metavar="NEW", help="A name that no profile has.")]
AnyProfileArgument = Annotated[
    str | None, typer.Argument(metavar="[PROFILE]", help="Default: every profile.", autocompletion=complete_profile)
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask. Without a terminal it is required.")]

_LONGEST_MODEL_NAME = 26


def list_(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show every profile on one line: its model, selected rung, speed and state."""
    place = Home(home)
    found = [_summary(place, name) for name in place.profile_names()]
    if as_json:
        output.document(found)
        return
    if not found:
        output.say(f"{place.path} has no profiles. Make one: {place.command_line('init', '--help')}")
        return
    rows = [
        (
            each["profile"],
            _model_name(each["model"]),
            each["target"] or "",
            render.speed(each["decode_tps"]),
            render.status(each["state"]),
        )
        for each in found
    ]
    render.show(render.table(("profile", "model", "rung", "tok/s", "state"), rows, numeric=["tok/s"]))
    render.show(*(f"{each['profile']}: {each['reason']}" for each in found if each["reason"]))


def _summary(home: Home, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"profile": name, **dict.fromkeys(("model", "rung", "target", "decode_tps", "reason"))}
    try:
        service = Service.find(home, name)
        launcher = Launcher(service.seen_home if service else home, name)
        found |= {"model": str(launcher.profile.model), "state": "no rung", "admitted": False}
        # A damaged choice is named here; below it would read as none.
        _ = launcher.selection
        if standing := assess_selected(launcher):
            selected = row(launcher, standing.target).to_json()
            found |= {key: selected[key] for key in ("rung", "target", "decode_tps", "reason", "admitted")}
            # Reported figures are a status of their own, whether or not they admit the rung here.
            is_refused = selected["status"] == "reported" and not selected["admitted"]
            found["state"] = "refused" if is_refused else selected["status"]
        if running_server(launcher.home, name, service):
            found["state"] = "running"
    except GlmlaunchError as error:
        found |= {"state": "broken", "admitted": False, "reason": error.message}
    return found


def _model_name(path: str | None) -> str:
    """A long name keeps its end, which has the quant."""
    name = model_name(path or "")
    return name if len(name) <= _LONGEST_MODEL_NAME else f"{name[:12]}…{name[13 - _LONGEST_MODEL_NAME :]}"


def copy(
    name: NameArgument,
    new: NewArgument,
    model: ModelOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a profile with its records, its choice of rung and its pin.

    With --model the copy runs another file, such as another quant. Its records are then stale, and
    `probe --stale` measures the same rungs on it.
    """
    place = Home(home)
    name = place.profile_name(name)
    with showing_progress() as progress:
        place.require_no_profile(new)
        # A download must not hold the home's lock.
        path = model and typed_model(place, model, progress).path
        with changing(place, progress):
            written = copy_profile(place, name, new, path, progress)
    notes = [f"It has the port and the alias of {name}: change them there to run both at once."]
    if service := Service.find(place, name):
        notes.append(f"{service.unit} goes on serving {name}. For the copy: {service.install_line(new)}")
    if model:
        notes.append(f"Probe its rungs with the new model: {place.command_line('probe', new, '--stale')}")
    _done(f"Wrote {written}", notes, {"profile": new, "path": str(written)}, as_json)


def rename(name: NameArgument, new: NewArgument, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Rename a profile, with its records, its choice of rung and its pin.

    The profile's unit must be stopped and disabled. Its alias, the model's name in the API, stays.
    """
    place = Home(home)
    name = place.profile_name(name)
    service = housekeeping.idle_unit(place, name)
    running = _goes_on_running(place, name, service)
    with showing_progress() as progress:
        path = housekeeping.rename_profile(place, name, new, progress)
    notes = [_unit_stays(service), f"Install one for the new name: {service.install_line(new)}"] if service else []
    _done(f"Renamed {name} to {new}.", notes + running, {"profile": new, "path": str(path)}, as_json)


def remove(name: NameArgument, yes: YesOption = False, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Delete a profile with its records, choice of rung and saved conversations, and a pinned build of its own.

    It shows what would go, and asks. The model and the binary stay. The profile's unit must be stopped and disabled.
    """
    place = Home(home)
    name = place.profile_name(name)
    service = housekeeping.idle_unit(place, name)
    going = housekeeping.belongings(place, name)
    notes = [_unit_stays(service)] if service else []
    notes += _goes_on_running(place, name, service)
    _confirm([f"In {place.path}, this deletes:", *_listed(place, going)], notes, yes)
    with showing_progress() as progress:
        housekeeping.remove_profile(place, name, progress)
    result = {"profile": name, "removed": list(map(str, going.paths))}
    _done(f"Removed {name}.", notes if as_json else [], result, as_json)


def _goes_on_running(home: Home, name: str, service: Service | None) -> list[str]:
    with contextlib.suppress(GlmlaunchError):
        if server := running_server(home, name, service):
            return [f"Its server, pid {server.pid}, goes on running."]
    return []


def prune(
    name: AnyProfileArgument = None, yes: YesOption = False, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Delete the records and pinned builds that nothing uses any more.

    It deletes the records of an earlier build, model or flags if the rung has been probed again since, and those of
    interrupted runs. Without PROFILE, it also deletes what removed profiles left. It lists them and asks first.
    This never changes what `serve` will start, and never touches a file that glmlaunch did not write.
    """
    place = operator.as_owner(Home(home))
    name = name and place.profile_name(name)
    going = pruning.plan(place, name, Notes())
    result = {
        "records": [str(each.path) for each in going.records],
        "orphans": going.orphans,
        "builds": list(map(str, going.builds)),
        "leftovers": list(map(str, going.leftovers)),
    }
    if not going:
        _done("Nothing to prune.", [], result, as_json)
        return
    counts = Counter((each.profile, each.record.label, each.reason) for each in going.records)
    lines = [f"{profile} {label}: {counted(count, f'{why} record')}" for (profile, label, why), count in counts.items()]
    for orphan in going.orphans:
        left = replace(housekeeping.belongings(place, orphan), builds=())
        lines += [f"{line}, whose profile is gone" for line in _listed(place, left)]
    lines += [f"builds/{copy.name}, a pinned build that no choice uses" for copy in going.builds]
    lines += [f"{path.relative_to(place.path)}, left by a command that was killed" for path in going.leftovers]
    _confirm([f"In {place.path}, this deletes:", *lines], [], yes)
    with showing_progress() as progress:
        pruning.prune(place, going, name, progress)
    _done("Pruned.", [], result, as_json)


def mask(name: AnyProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Mask the secrets that earlier releases wrote into records and their logs.

    `verify` names such files. Each record admits the same launch afterwards.
    """
    place = Home(home)
    names = [place.profile_name(name)] if name else place.profile_names()
    paths = [str(path) for each in names for path in place.records(each).mask_secrets()]
    notes = ["Copies of these files, in git too, still hold the secrets. Replace any that others could read."]
    text = f"Masked {counted(len(paths), 'record')}." if paths else "No record holds a secret."
    _done(text, notes if paths else [], {"records": paths}, as_json)


def _listed(home: Home, going: housekeeping.Belongings) -> Iterator[str]:
    for path in going.paths:
        count = f" ({counted(len(own_files.records_in(path)), 'record')})" if path == going.records else ""
        name = f"the saved conversations in {path}" if path in going.conversations else path.relative_to(home.path)
        yield f"{name}{count}"


def _confirm(going: Iterable[str], notes: Iterable[str], yes: bool) -> None:
    output.note("\n".join(["\n  ".join(going), *notes]))
    if yes:
        return
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise BadInput("There is no terminal to ask on, so nothing was deleted.", "Pass --yes.", kind=ErrorKind.USAGE)
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        output.note("")
    if answer.strip().lower() not in ("y", "yes"):
        raise BadInput("Nothing was deleted.", kind=ErrorKind.USAGE)


def _unit_stays(service: Service) -> str:
    listing = service.manager.command_line("cat", service.unit)
    return f"{service.unit} stays installed, with its settings, and can't start any more. To find its files: {listing}"


def _done(text: str, notes: list[str], result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.document({**result, "notes": notes})
    else:
        output.say("\n".join([text, *notes]))


HELP = "List, copy, rename, remove, prune and mask profiles."
COMMANDS = {"list": list_, "copy": copy, "rename": rename, "remove": remove, "prune": prune, "mask": mask}
