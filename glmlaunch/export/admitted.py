"""What every export starts from: the launches that the gate admits now."""

from collections.abc import Sequence
from dataclasses import dataclass

from glmlaunch.core import roles
from glmlaunch.core.command import Command
from glmlaunch.core.measurement import Summary
from glmlaunch.core.names import rung_slug, slug, unused
from glmlaunch.core.selection import Target
from glmlaunch.errors import BadInput, Refused
from glmlaunch.export.confidential import secret_values
from glmlaunch.launch.admission import refusal
from glmlaunch.launch.ladder import Row, ladder
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.refusals import figures


@dataclass(frozen=True)
class Entry:
    """`model_id` is what a client of llama-swap or the router asks for."""

    model_id: str
    launcher: Launcher
    prepared: Prepared
    record: Summary
    selected: bool

    @property
    def target(self) -> Target:
        return self.prepared.target

    @property
    def command(self) -> Command:
        return self.prepared.command

    @property
    def description(self) -> str:
        return ": ".join(filter(None, (str(self.target), figures(self.record))))

    def to_json(self) -> dict[str, str | None]:
        return {
            "id": self.model_id,
            "profile": self.launcher.profile.name,
            "rung": str(self.target.rung),
            "name": self.target.name,
            "measurement": self.record.id,
        }


@dataclass(frozen=True)
class Export:
    text: str
    entries: Sequence[Entry]
    warnings: Sequence[str]

    def __post_init__(self) -> None:
        for launcher in dict.fromkeys(entry.launcher for entry in self.entries):
            for variable, value in secret_values(launcher.profile, launcher.home.environ, referred_to=True):
                if value in self.text:
                    raise BadInput(
                        f"The export would hold the value of {variable}, which is a secret.",
                        f"In {launcher.profile.path}, use it only for --api-key or under a secret's name in [env].",
                    )


def admitted(launcher: Launcher, taken: Sequence[Entry] = ()) -> tuple[list[Entry], list[str]]:
    """The admitted rungs, and a line for each that once passed and is refused now. None at all is a refusal."""
    rows = ladder(launcher)
    names = [row.target.name for row in rows if row.admitted]
    entries: list[Entry] = []
    ids = {entry.model_id for entry in taken}
    for row in rows:
        if row.admitted and row.record:
            name = row.target.name
            if name and names.count(name) > 1:
                name = f"{name}-{slug(str(row.rung.speculation))}"
            ids.add(model_id := unused(f"{launcher.profile.name}-{name or rung_slug(row.rung)}", ids))
            entries.append(Entry(model_id, launcher, launcher.prepare(row.target), row.record, row.selected))
    refused = [row for row in rows if not row.admitted and row.record and row.record.passed]
    if not entries:
        raise _nothing_admitted(launcher, refused)
    return entries, [f"{row.target} is left out: {row.reason}" for row in refused]


def _nothing_admitted(launcher: Launcher, refused: Sequence[Row]) -> Exception:
    name = launcher.profile.name
    lead = f"{name} has no admitted rung to export."
    nearest = next((row for row in refused if row.selected), refused[0] if refused else None)
    if nearest and (error := refusal(launcher, nearest.target)):
        return type(error)(f"{lead} {error.message}", error.hint, kind=error.kind)
    rung = () if launcher.profile.default else ("RUNG",)
    return Refused(lead, f"Measure one: {launcher.home.command_line('probe', name, *rung)}")


def needed_secrets(entry: Entry) -> list[str]:
    """The variables in which the profile hands the server a secret, whether or not this shell has it."""
    profile = entry.launcher.profile
    own = profile.rungs[entry.target.name].args if entry.target.name else {}
    given = [name for name, flags in {**profile.args, **own}.items() if flags]
    places = [*map(entry.command.table.canonical, given), *profile.env, *profile.unset_secrets.values()]
    variables = (roles.SECRET_FLAGS.get(place, place) for place in places)
    return list(dict.fromkeys(name for name in variables if name[0] != "-" and roles.is_secret_variable(name)))


def own_variables(entry: Entry) -> dict[str, str]:
    """What glmlaunch adds to the inherited environment, without the secrets."""
    return {
        name: value
        for name, value in entry.command.env.items()
        if not roles.is_secret_variable(name) and (name in entry.launcher.profile.env or not roles.is_inherited(name))
    }


def comment(text: str) -> str:
    """Text that can't leave its `#` comment."""
    lines = ("".join(char if char.isprintable() else "?" for char in line) for line in text.split("\n"))
    return "\n".join(f"# {line}".rstrip() for line in lines)
