"""From any command to the llama-server launches behind it: through wrappers, containers and scripts."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, pairwise, takewhile
from pathlib import Path

from glmlaunch.importer.read import docker
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation, located
from glmlaunch.importer.read.shell.interpreter import Interpreter
from glmlaunch.importer.read.shell.state import State, Variable
from glmlaunch.importer.read.shell.subjects import CaseSeen
from glmlaunch.importer.read.shell.variables import Surroundings
from glmlaunch.importer.read.unknowns import first_marker
from glmlaunch.importer.read.wrappers import split_options, starts_server, unwrap

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
_IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?#!.*\b(ba|da|z|k|a)?sh\b")


class Follower:
    """A reader of the scripts that a launch calls.

    `base` is where relative paths are looked for. `forced` values win over a script's own.
    """

    def __init__(self, context: Context, base: str, *, inherits: bool, forced: Mapping[str, str] | None = None) -> None:
        self.context = context
        self.base = base
        self.inherits = inherits
        self.forced = {name: value for name, value in (forced or {}).items() if not name.isdigit()}
        # These are the outermost script's alone: functions and other scripts have their own.
        self._arguments = {int(name): value for name, value in (forced or {}).items() if re.fullmatch("[1-9]", name)}
        self.cases: dict[tuple[Place, str], CaseSeen] = {}

    def follow(self, invocation: Invocation, document: str | None = None) -> list[Invocation]:
        # A container's script can't be kept as a wrapper, so it is read even where a whole launch follows it.
        if invocation.container and invocation.words and (launches := self._as_script(invocation)):
            return launches
        invocation, typed = unwrap(invocation, self.context), invocation
        if not invocation.words:
            return []
        if (run_words := docker.run_words(invocation.words)) is not None:
            inside = docker.read_run(invocation, run_words, self.base, self.context)
            with self.context.nested(invocation.place):
                return self.follow(inside) if inside else []
        if ("glmlaunch", "serve") in pairwise(map(os.path.basename, invocation.words)):
            self.context.warn(invocation.place, "This runs `glmlaunch serve`, so it has a profile already.")
            return []
        if os.path.basename(invocation.words[0]) in _SHELLS:
            return self._shell(invocation, document)
        # A script may well be called llama-server, and add flags of its own.
        if not (typed.container and typed == invocation) and (launches := self._as_script(invocation)):
            return launches
        if starts_server(invocation):
            return [invocation]
        program, *arguments = invocation.words
        unknown = self.context.unknowns.first(program) if len(program) == 1 else None
        if unknown and not unknown.unset and all(word.startswith("-") for word in arguments[:1]):
            self.context.unknown_command = unknown
        if script := next((word for word in invocation.words[1:] if word.endswith(".sh")), None):
            self.context.leave_out(invocation.place, f"{script}, which this command may start. Import it by itself")
        return []

    def script(self, text: str, start: Place, caller: Invocation) -> list[Invocation]:
        """`caller.words` are the script's `$0`, `$1` and so on."""
        program = caller.words[0]
        inherits = self.inherits and caller.container is None
        surroundings = Surroundings(self.context, self.base, program, program, inherits, self.forced, caller.container)
        variables = {name: Variable({"0": value}, exported=True) for name, value in caller.env.items()}
        given, self._arguments = dict(enumerate(caller.words)) | self._arguments, {}
        arguments = tuple(given.get(number, "") for number in range(1, max(given) + 1))
        state = State(variables, arguments=arguments, folder=caller.folder)

        def follow_inside(inner: Invocation, document: str | None) -> list[Invocation]:
            return self.follow(replace(inner, wrapper=caller.wrapper, container=caller.container), document)

        launches = Interpreter(surroundings, follow_inside, self.cases).launches(text, start, state)
        return [replace(launch, name=caller.name) for launch in launches]

    def given_arguments(self) -> tuple[str, ...]:
        """A script's own arguments come from `--set 1=...`, `--set 2=...`."""
        given = (self.context.setting(str(number)) for number in count(1))
        return tuple(value or "" for value in takewhile(lambda value: value is not None, given))

    def _shell(self, invocation: Invocation, document: str | None) -> list[Invocation]:
        options, rest = split_options(invocation.words[1:], ("-o", "-O", "-eo", "-euo", "-euxo", "--rcfile"))
        if rest and any(re.fullmatch("-[a-z]*c[a-z]*", option) for option, _ in options):
            self.context.unknowns.require(rest[0].strip()[:1] if len(rest[0].strip()) == 1 else "")
            return self.script(rest[0], invocation.place, replace(invocation, words=rest[1:] or ("sh",)))
        if not rest:
            return self.script(document or "", invocation.place, replace(invocation, words=("sh",)))
        invocation = replace(invocation, words=rest)
        path = self._script_path(invocation)
        return self._script_file(invocation, path) if path else []

    def _as_script(self, invocation: Invocation) -> list[Invocation]:
        program, container = invocation.words[0], invocation.container
        if container and "/" not in program:
            on_path = (
                located(program, folder)
                for folder in f"{invocation.env.get('PATH', '')}:{_IMAGE_PATH}".split(":")
                if folder
            )
            program = next((path for path in on_path if os.path.isfile(container.host_path(path) or "")), program)
            invocation = replace(invocation, words=(program, *invocation.words[1:]))
        path = self._script_path(invocation) if "/" in program or (container and program.endswith(".sh")) else None
        return self._script_file(invocation, path) if path and _is_shell_script(path) else []

    def _script_path(self, invocation: Invocation) -> Path | None:
        named = located(invocation.words[0], invocation.folder or self.base)
        path = invocation.container.host_path(named) if named and invocation.container else named
        if path and not first_marker(path) and os.path.isfile(path) and os.access(path, os.R_OK):
            return Path(path)
        if named.endswith(".sh") and not first_marker(path or named):
            script = path or f"{named} is inside the image and"
            self.context.warn(invocation.place, f"The script {script} can't be read here, so it is not followed.")
        return None

    def _script_file(self, invocation: Invocation, path: Path) -> list[Invocation]:
        program = located(invocation.words[0], invocation.folder or self.base)
        caller = replace(invocation, words=(program, *invocation.words[1:]))
        return self.script(self.context.read(path), Place(str(path), 1), caller)


def _is_shell_script(path: Path) -> bool:
    # The system's own scripts, such as `service` or `ldd`, are long and launch no model.
    if str(path.parent) in ("/bin", "/sbin", "/usr/bin", "/usr/sbin") and "llama" not in path.name:
        return False
    with path.open("rb") as file:
        return path.suffix == ".sh" or bool(_SHEBANG.match(file.readline(200)))
