"""Read and write a script's variables at one place in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from glmlaunch.core.secrets import looks_secret
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Container, located
from glmlaunch.importer.read.shell.state import State, Status, Variable
from glmlaunch.importer.read.unknowns import MARKER, Unknown, first_marker

_SET_BY_THE_RUN = ("$", "!", "-", "RANDOM", "SECONDS", "PPID", "BASHPID", "UID", "EUID", "HOSTNAME", "LINENO")
_FIXED = {"IFS": " \t\n", "OSTYPE": "linux-gnu", "OPTIND": "1"}


@dataclass
class Surroundings:
    """What holds for a whole run of a script."""

    context: Context
    # Where relative paths are looked for until the script changes folder.
    base: str
    program: str
    source_file: str
    # A service or container does not see the importer's environment.
    inherits: bool = True
    # Values that win over the script's own, to try one row of a table.
    forced: Mapping[str, str] = field(default_factory=dict)
    container: Container | None = None
    # Files that the script checks for, and so can do without.
    tested_paths: set[str] = field(default_factory=set)


class Variables:
    def __init__(self, surroundings: Surroundings, state: State, place: Place) -> None:
        self.surroundings = surroundings
        self.context = surroundings.context
        self.state = state
        self.place = place

    def items(self, name: str) -> Mapping[str, str] | None:
        """None when nothing here sets the variable. One that the script has unset has no items."""
        state = self.state
        self.context.expanded.add(name)
        if name in self.surroundings.forced:
            return {"0": self.surroundings.forced[name]}
        if name in ("@", "*"):
            return {str(at): value for at, value in enumerate(state.arguments)}
        if name in state.variables:
            return state.variables[name].items
        value = self._special(name)
        if value is None and name.isdigit():
            self.context.missed.setdefault(name, self.place)
        elif value is None:
            inherits = self.surroundings.inherits
            value = self.context.outside(name, self.place) if inherits else self.context.setting(name)
        return None if value is None else {"0": value}

    def _special(self, name: str) -> str | None:
        state = self.state
        if name in ("0", "BASH_SOURCE"):
            return self.surroundings.program if name == "0" else self.surroundings.source_file
        if name.isdigit():
            return state.arguments[int(name) - 1] if len(name) < 5 and 0 < int(name) <= len(state.arguments) else None
        if name == "#":
            self.context.missed.setdefault("1", self.place)
            return str(len(state.arguments))
        if name == "?":
            return state.status if isinstance(state.status, str) else str(int(not state.status))
        if name == "PWD":
            return self.working_folder()
        if name in _SET_BY_THE_RUN:
            return self.unknown(name, f"bash sets ${name} anew for each run")
        return _FIXED.get(name)

    def value(self, name: str) -> str:
        return (self.items(name) or {}).get("0", "")

    def is_nonempty(self, text: str) -> Status:
        """An unknown secret is taken to be there, so that the launch keeps its reference."""
        text = self.context.unknowns.without_unset(text)
        unknown = self.context.unknowns.first(text)
        if unknown is None or MARKER.sub("", text) or looks_secret(unknown.name):
            return bool(text)
        return text[0]

    def is_associative(self, name: str) -> bool:
        return name in self.state.variables and self.state.variables[name].associative

    def working_folder(self) -> str:
        if folder := self.state.folder or self.context.setting("PWD"):
            return folder
        self.context.warn(
            self.place, f"The current folder is taken to be {self.surroundings.base}. Change it with --set PWD=DIR."
        )
        return self.surroundings.base

    def path(self, name: str) -> str:
        return located(name, self.state.folder or self.context.setting("PWD") or self.surroundings.base)

    def host_path(self, name: str) -> str | None:
        """Where this machine has a file that the script names. None if only its container has it."""
        path, container = self.path(name), self.surroundings.container
        return container.host_path(path) if container and not first_marker(path) else path

    def settings_file(self, name: str, *, optional: bool) -> str | None:
        path = self.context.unknowns.require(self.path(name))
        if outside := self.host_path(name):
            return self.context.read_side_file(
                Path(self.context.unknowns.require(outside)), self.place, optional=optional
            )
        if not optional:
            return self.context.instead_of_file(f"{path} is inside the container", self.place)
        self.context.warn(self.place, f"{path} is inside the container, so any settings in it are not imported.")
        return None

    def unset(self, name: str) -> str:
        return self.context.unset(name, self.place)

    def unknown(self, source: str, reason: str, file: str | None = None) -> str:
        """The value of an expression that has no name of its own; `source` tells it from others on its line."""
        name = self.context.made_up_name(self.place, source)
        if (given := self.context.setting(name)) is not None:
            return given
        return self.context.unknowns.marker(Unknown(name, self.place, reason, anonymous=True, file=file))

    def unknown_status(self, source: str, reason: str, here: bool | None = None) -> Status:
        name = self.context.made_up_name(self.place, source)
        if (given := self.context.setting(name)) is not None:
            return given.lower() in ("true", "yes", "on", "1")
        return self.context.unknowns.marker(Unknown(name, self.place, reason, here=here, example="true (or =false)"))

    def named(self, name: str, value: str) -> str:
        """Let `--set` replace a value that can't be known, and call it by the variable that holds it."""
        unknown = self.context.unknowns.first(value)
        if unknown is None:
            return value
        if not unknown.unset and (given := self.context.setting(name)) is not None:
            return given
        if unknown.anonymous:
            file = unknown.file if len(value) == 1 else None
            return self.context.unknowns.marker(replace(unknown, name=name, anonymous=False, file=file))
        return value

    def assign(self, name: str, value: str, key: str = "0", source: str = "") -> None:
        # ARGS="$ARGS --more" is written to work whether or not ARGS is set.
        if len(value) > 1 and name not in self.state.variables:
            value = value.replace(self.unset(name), "")
        value = self.context.sized(self.named(name, value), self.place)
        self.context.secrets.watch(name, value)
        # X=${X:-1} is no use of the value that it sets.
        self.context.expanded.discard(name)
        self.store(name, {**self.held(name).items, key: value}, source)

    def held(self, name: str) -> Variable:
        """A variable that came from outside is exported already."""
        inherited = name == "PATH" or (self.surroundings.inherits and name in self.context.environ)
        return self.state.variables.get(name, Variable({}, exported=inherited))

    def store(self, name: str, items: Mapping[str, str], source: str = "") -> None:
        limits.WORDS.check(len(items), self.place)
        self.context.spend(self.place, len(items))
        held = self.held(name)
        exported = held.exported or self.state.export_all
        self.state.variables[name] = Variable(items, exported, held.associative, source)
