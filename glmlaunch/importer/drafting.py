"""One launch as a profile that is known to read back and to build its commands."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from glmlaunch.core.flags import Flag, FlagTable, Role, Setting
from glmlaunch.core.names import rung_slug, unused
from glmlaunch.core.profile import DEFAULT_HOST, NAME, escape
from glmlaunch.core.target import parse_target
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.engine.arguments import chosen_flags
from glmlaunch.engine.build import Build
from glmlaunch.engine.command import build_command
from glmlaunch.engine.engines import ENGINES
from glmlaunch.errors import BadInput
from glmlaunch.home import Home
from glmlaunch.home.template import ArgValue, Draft, as_args, as_path
from glmlaunch.importer.arguments import Translator, variables
from glmlaunch.importer.defaults import ServerDefaults
from glmlaunch.importer.places import Places
from glmlaunch.importer.read import FoundLaunch
from glmlaunch.launch.access import is_local
from glmlaunch.launch.new_profile import launcher_for

Args = Mapping[str, ArgValue]


@dataclass(frozen=True)
class Located:
    """A launch on its way to a profile.

    `build` is None where the binary is absent, and `env` holds the launch's variables.
    """

    binary: str
    model: str
    env: dict[str, str]
    build: Build | None


def locate(places: Places, binary: str | None, model: str | None) -> Located:
    """Asks for the binary and the model in one go where both are lacking."""
    found, problems = [], []
    for find, typed in ((Places.binary, binary), (Places.model, model)):
        try:
            found.append(find(places, typed))
        except BadInput as error:
            problems.append(error)
            # Nothing is downloaded for a launch that has no binary.
            places = replace(places, downloads=None)
    if problems:
        message, hint = " ".join(e.message for e in problems), " ".join(e.hint for e in problems)
        raise BadInput(message, hint, kind=problems[0].kind)
    env = variables(_with_default_row(places.launch), places)
    return Located(found[0], found[1], env, places.build(found[0], env))


def _with_default_row(launch: FoundLaunch) -> dict[str, str]:
    """Without a default, the first row stands for it."""
    row = max(launch.rungs or (), key=lambda row: row.is_default, default=None)
    return {**launch.env, **dict(row.env if row else ())}


class Drafter:
    def __init__(self, places: Places, located: Located, *, typed_model: bool, assigned_port: bool) -> None:
        self.places = places
        self.located = located
        self.launch = places.launch
        self.notes = places.notes
        self.table = located.build.table if located.build else ENGINES[self.launch.engine].known_flags()
        self.translator = Translator(places, self.table, self.notes, has_build=located.build is not None)
        self.defaults = ServerDefaults(located.build, places.weights(located.model), self.table, self.notes)
        self.assigned_port = assigned_port
        self.secret_args, self.secret_env, self.added = self.translator.secrets()
        if located.build and located.build.system_config:
            places.name_config_files()
        if self.launch.hub and not typed_model:
            self.added += places.sidecars(self.launch.hub, located.model)

    def draft(self, name: str) -> Draft:
        launch, located = self.launch, self.located
        rungs, default = self._table()
        if rungs:
            args = _shared([own for _, own in rungs.values()])
        else:
            flags = self._flags(())
            args, default = as_args(flags, self.table), str(self.defaults.rung(launch, flags))
        host = launch.host_address or DEFAULT_HOST
        draft = Draft(
            binary=as_path(located.binary, self.places.home.environ),
            model=as_path(located.model, self.places.home.environ),
            host=escape(self.places.path(host) if host.endswith(".sock") else host),
            port=self.defaults.port(launch, assigned=self.assigned_port),
            open_to_network=self._was_open(host, [args, *(own for _, own in rungs.values())]),
            default=default,
            wrapper=[escape(word) for word in self._wrapper()],
            workers=[escape(worker) for worker in launch.workers],
            args={**args, **self.secret_args},
            env={variable: escape(value) for variable, value in located.env.items()} | self.secret_env,
            rungs={label: (rung, _without(own, args)) for label, (rung, own) in rungs.items()},
            comments=[
                f"Imported from {os.path.basename(launch.place.file)}.",
                *self.notes.filled,
                *(f"Left out: {what}" for what in self.notes.left_out),
            ],
        )
        _check(self.places.home, name, draft, self.table if located.build else None)
        return draft

    def _was_open(self, host: str, layers: Sequence[Args]) -> bool:
        """Whether anyone on the network could use the launch. Either way the operator is told."""
        specs = [self.table.spec(name) for args in (*layers, self.secret_args) for name in args]
        keyed = {self.table.canonical(Setting.API_KEY), self.table.canonical(Setting.API_KEY_FILE)}
        variables = {*self.located.env, *self.secret_env}
        has_key = any(spec.name in keyed for spec in specs) or variables & {API_KEY, API_KEY_FILE}
        if is_local(host) or has_key:
            return False
        needs_key = f"The profile listens on {host}, so it starts only with an API key: set {API_KEY}."
        if guard := self.launch.guard:
            self.notes.warn(f"The launch was guarded by {guard}, and a profile can't carry that. {needs_key}")
        elif any(spec.has(Role.TOOLS) for spec in specs):
            self.notes.warn(f"The launch offers tools, which are never open to the network. {needs_key}")
        else:
            self.notes.warn(
                f"The launch listens on {host} without an API key, so the profile has open_to_network = true. "
                f"To close it, remove that line and set {API_KEY}."
            )
            return True
        return False

    def _flags(self, own: Sequence[Flag]) -> list[Flag]:
        given = [*self.launch.flags, *own]
        self.translator.warn_of_fit(given)
        return self.defaults.with_slots([*self.translator.flags(given), *self.added])

    def _wrapper(self) -> list[str]:
        words = enumerate(self.launch.wrapper)
        return [self.places.path(word) if at == 0 and "/" in word else word for at, word in words]

    def _table(self) -> tuple[dict[str, tuple[str, Args]], str | None]:
        """Each allowed combination by name with all its flags, and the name of the one that the file starts."""
        rungs: dict[str, tuple[str, Args]] = {}
        default = None
        for row in self.launch.rungs or ():
            if {**self.launch.env, **dict(row.env)} != _with_default_row(self.launch):
                self.notes.leave_out(f"the row {row.label}, since a rung can't have variables of its own")
                continue
            rung = row.rung if row.says_draft_length else self.defaults.with_draft_length(row.rung)
            name = unused(row.label if NAME.fullmatch(row.label) else rung_slug(rung), rungs)
            rungs[name] = str(rung), as_args(self._flags(row.flags), self.table)
            default = name if row.is_default else default
        return rungs, default


def _shared(rows: Sequence[Args]) -> dict[str, ArgValue]:
    return {name: value for name, value in rows[0].items() if all(row.get(name) == value for row in rows)}


def _without(own: Args, shared: Args) -> Args:
    return {name: value for name, value in own.items() if shared.get(name) != value}


def _check(home: Home, name: str, draft: Draft, table: FlagTable | None) -> None:
    profile = launcher_for(home, name, draft).profile
    if table is None:
        return
    for typed in dict.fromkeys(filter(None, [draft.default, *draft.rungs])):
        target = parse_target(profile, typed)
        flags = chosen_flags(profile, target, (), table, home.environ)
        build_command(profile, target.rung, flags, binary=str(profile.binary), table=table, devices=(), env=profile.env)
