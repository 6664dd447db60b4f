"""What every export starts from: the launches that the gate admits now."""

from collections.abc import Sequence
from dataclasses import dataclass

from glmlaunch.core import secrets, variables
from glmlaunch.core.command import Command
from glmlaunch.core.flags import Role
from glmlaunch.core.measurement import Summary
from glmlaunch.core.names import rung_slug, slug, unused
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, Refused
from glmlaunch.export.confidential import secret_values
from glmlaunch.launch.access import Access, access_of, require_allowed
from glmlaunch.launch.ladder import Row, ladder
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.refusals import figures
from glmlaunch.launch.standing import assess


@dataclass(frozen=True)
class Entry:
    """One admitted launch. `model_id` is what a client of llama-swap or the router asks for."""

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
    def access(self) -> Access:
        return access_of(self.launcher.home, self.launcher.profile, self.command)

    @property
    def description(self) -> str:
        return ": ".join(filter(None, (str(self.target), figures(self.record))))

    def to_json(self) -> dict[str, str | None]:
        return {
            "id": self.model_id,
            "profile": self.launcher.profile.name,
            "rung": str(self.target.rung),
            "name": self.target.name,
            "target": self.target.typed,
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


def admitted(launcher: Launcher, taken: Sequence[Entry] = (), *, listens: bool) -> tuple[list[Entry], list[str]]:
    """The admitted rungs, and a line for each that once passed and is refused now. None at all is a refusal.

    An export that `listens` on the profile's own address is refused where `serve` would be, for want of a key.
    """
    rows = [row for row in ladder(launcher) if not row.beaten_by]
    names = [row.target.name for row in rows if row.admitted and not row.target.overlay]
    entries: list[Entry] = []
    ids = {entry.model_id for entry in taken}
    for row in rows:
        if row.admitted and row.record:
            name = row.target.name
            if name and names.count(name) > 1:
                name = f"{name}-{slug(str(row.rung.speculation))}"
            parts = (launcher.profile.name, name or rung_slug(row.rung), row.target.overlay.tag)
            ids.add(model_id := unused("-".join(filter(None, parts)), ids))
            entries.append(Entry(model_id, launcher, launcher.prepare(row.target), row.record, row.selected))
    refused = [row for row in rows if not row.admitted and row.record and row.record.passed]
    if not entries:
        raise _nothing_admitted(launcher, refused)
    for entry in entries if listens else ():
        require_allowed(launcher.home, launcher.profile, entry.access)
    wrong = [f"{row.target}: {row.reason}" for row in rows if row.status == "suspect"]
    return entries, [*wrong, *(f"{row.target} is left out: {row.reason}" for row in refused)]


def _nothing_admitted(launcher: Launcher, refused: Sequence[Row]) -> Exception:
    name = launcher.profile.name
    lead = f"{name} has no admitted rung to export."
    nearest = next((row for row in refused if row.selected), refused[0] if refused else None)
    if nearest and (error := assess(launcher, nearest.target).refusal):
        return type(error)(f"{lead} {error.message}", error.hint, kind=error.kind)
    rung = () if launcher.profile.default else ("RUNG",)
    return Refused(lead, f"Measure one: {launcher.home.command_line('probe', name, *rung)}")


def withheld_variables(entry: Entry) -> list[str]:
    """Those that the profile gives to the server and that may not be shown, whether or not this shell has them."""
    profile, table = entry.launcher.profile, entry.command.table
    own = profile.rungs[entry.target.name].args if entry.target.name else {}
    given = [name for name, flags in {**profile.args, **own}.items() if flags]
    places = [*given, *profile.unset_secrets.values()]
    names = [table.spec(place).detail for place in places if table.spec(place).has(Role.SECRET)]
    names += [place for place in places if not place.startswith("-")]
    names += [name for name, value in profile.env.items() if not secrets.is_shown(name, value)]
    names += [variables.API_KEY] if variables.API_KEY in entry.command.env else []
    return list(dict.fromkeys(names))


def own_variables(entry: Entry) -> dict[str, str]:
    """What glmlaunch adds to the inherited environment, as far as it may be shown."""
    return {
        name: value
        for name, value in entry.command.env.items()
        if secrets.is_shown(name, value) and (name in entry.launcher.profile.env or not variables.is_inherited(name))
    }


def shown_command(command: Command) -> tuple[Command, list[str]]:
    """Without the flags whose value may not be shown, with a line for each. Raises if that would change the launch."""
    hidden = [flag.name for flag in command.flags if not secrets.is_flag_shown(flag, command.table)]
    needed = [name for name in hidden if not command.table.spec(name).has(Role.HARMLESS)]
    needed += ["the wrapper"] if secrets.hidden_in(command.wrapper, command.private_words) else []
    if needed:
        raise BadInput(
            f"The export would contain a value of {needed[0]}, which could be a secret.",
            "Set variables under [env], or export llama-swap, which starts the profile itself.",
        )
    return command.without(hidden), [f"{name} is left out: its value could hold a secret." for name in hidden]


def comment(text: str) -> str:
    """Text that can't leave its `#` comment."""
    lines = ("".join(char if char.isprintable() else "?" for char in line) for line in text.split("\n"))
    return "\n".join(f"# {line}".rstrip() for line in lines)
