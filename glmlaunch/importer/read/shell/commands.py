"""One simple command: assignments, then a function, a builtin or a program."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Protocol

from tree_sitter import Node

from glmlaunch.core.variables import is_influential
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.shell import builtins
from glmlaunch.importer.read.shell.printing import formatted, output_of
from glmlaunch.importer.read.shell.state import State, Variable
from glmlaunch.importer.read.shell.subjects import traced
from glmlaunch.importer.read.shell.variables import Surroundings
from glmlaunch.importer.read.shell.words import ASSIGNMENT, Words
from glmlaunch.importer.read.shell_lexer import Token
from glmlaunch.importer.read.shell_syntax import Script
from glmlaunch.importer.read.unknowns import first_marker

# Gives the llama-server launches that a program amounts to, with any document on its standard input.
Follow = Callable[[Invocation, str | None], list[Invocation]]

_ASSUMED_TO_WORK = frozenset(
    ("mkdir", "sleep", "touch", "rm", "cp", "mv", "ln", "chmod", "chown", "ulimit", "umask", "trap", "shopt", "wait",
     "disown", "tee", "sync", "date", "clear", "logger", "exec")
)  # fmt: skip
_TOOLCHAIN_SCRIPTS = re.compile(r"activate|setvars\.sh|conda\.sh|\.?bashrc|\.?(bash_)?profile|init-functions")
_PRINTABLE_NAME = re.compile(r"[A-Za-z][A-Za-z_.+-]{0,30}[0-9]?")


class Runs(Protocol):
    surroundings: Surroundings
    follow: Follow
    # How many conditions, and how many $(...), are being evaluated.
    testing: int
    capturing: int

    def words(self, state: State, place: Place) -> Words: ...
    def run(self, script: Script, node: Node, state: State) -> list[State]: ...
    def run_text(self, text: str, start: Place, state: State) -> list[State]: ...


class Command:
    def __init__(self, tokens: list[Token], state: State, shell: Runs) -> None:
        self.shell = shell
        self.state = state
        self.place = tokens[0].place
        self.context = shell.surroundings.context
        self.words = shell.words(state, self.place)
        self.variables = self.words.variables
        self.redirections = [token for token in tokens if token.kind == "redirection"]
        typed = [token for token in tokens if token.kind != "redirection"]
        first = next((at for at, token in enumerate(typed) if not ASSIGNMENT.fullmatch(token.text)), len(typed))
        self.assignments, self.typed = typed[:first], typed[first:]

    def run(self) -> list[State]:
        state = self.state
        if self.typed and self.typed[0].text in builtins.DECLARATIONS:
            name, *rest = (token.text for token in self.typed)
            return state.finish(builtins.declare(name, rest, self.words))
        fields, expanded = list[str](), set(self.context.expanded)
        for token in self.typed:
            fields += self.shell.words(state, token.place).fields(token.text)
            limits.WORDS.check(len(fields), self.place)
        if fields[:1] in (["echo"], ["printf"]) and not self.shell.capturing and "-v" not in fields:
            # A variable that is only printed may still be meant for the server.
            self.context.expanded = expanded
        # An unset variable in front, such as $SUDO, leaves no word behind; one that is the program stays.
        while len(fields) > 1 and self._is_unset(fields[0]) and not fields[1].startswith("-"):
            del fields[0]
        names = [re.split(r"\W", token.text)[0] for token in self.assignments]
        before = {name: state.variables.get(name) for name in names}
        for token in self.assignments:
            self.shell.words(state, token.place).assign(token.text)
        if not fields:
            return state.finish(self._assignment_status(names))
        for name in names:
            state.variables[name] = state.variables[name]._replace(exported=True)
        output = state.output
        results = self._dispatch(fields[0], fields[1:])
        for result in results:
            restore(result, before)
            if any(re.fullmatch(r"1?>[>&|]?|&>>?", token.parts[0]) for token in self.redirections):
                result.output = output
        return results

    def _is_unset(self, field: str) -> bool:
        return bool(field) and not self.context.unknowns.without_unset(field)

    def _assignment_status(self, names: list[str]) -> bool | str:
        """That of the last `$(...)`, which is not known where its output is not."""
        if not names or not re.search(r"\$\((?!\()|`", self.assignments[-1].text):
            return True
        if self.state.status is False and re.match(r'\w+="?(\$\((?!\()|`)', self.assignments[-1].text):
            return False
        return first_marker(self.variables.value(names[-1])) or True

    def _dispatch(self, name: str, arguments: list[str]) -> list[State]:
        state = self.state
        if name in state.functions:
            return self._call(*state.functions[name], arguments)
        if name == "builtin" and arguments:
            name, *arguments = arguments
        if name in builtins.BUILTINS:
            return state.finish(builtins.BUILTINS[name](arguments, self.words))
        if name in ("read", "mapfile", "readarray"):
            return state.finish(builtins.read(name, arguments, self._document(), self.words))
        if name in ("source", ".") and arguments:
            return self._source(arguments[0], arguments[1:])
        if name == "eval":
            self.context.unknowns.require(" ".join(arguments).strip()[:1])
            return self.shell.run_text(" ".join(arguments), self.place, state)
        if name == "printf" and arguments[:1] == ["-v"] and len(arguments) > 2:
            text = formatted(arguments[2:], self.variables)
            self.variables.assign(arguments[1], self._unknown_output(name) if text is None else text)
            return state.finish(True)
        if name in ("which", "type", "hash") or (name == "command" and arguments[:1] in (["-v"], ["-V"])):
            return self._look_up(arguments[-1] if arguments else "")
        if re.match(r"--?[A-Za-z]", name):
            self._warn_of_stray_flags(name, arguments)
            return state.finish(False)
        return self._program(name, arguments)

    def _call(self, script: Script, body: Node, arguments: list[str]) -> list[State]:
        state = self.state
        outer = state.arguments, state.passed
        typed = takewhile(lambda word: "@" not in word, (token.text for token in self.typed[1:]))
        state.passed = tuple((str(number), traced(word, state)) for number, word in enumerate(typed, 1))
        state.arguments = tuple(arguments)
        state.hidden += ({},)
        results = self.shell.run(script, body, state)
        for result in results:
            restore(result, result.hidden[-1])
            result.hidden, (result.arguments, result.passed) = result.hidden[:-1], outer
        return _returned(results)

    def _source(self, name: str, arguments: list[str]) -> list[State]:
        state, surroundings = self.state, self.shell.surroundings
        if _TOOLCHAIN_SCRIPTS.fullmatch(os.path.basename(name)):
            self.context.warn(self.place, f"{os.path.basename(name)} is not read. Add what the server needs to [env].")
            return state.finish(True)
        path = self.variables.path(name)
        optional = bool(self.shell.testing or self.redirections) or path in surroundings.tested_paths
        text = self.variables.settings_file(name, optional=optional)
        if text is None:
            return state.finish(False)
        outer_arguments, outer_file = state.arguments, surroundings.source_file
        state.arguments, surroundings.source_file = tuple(arguments) or outer_arguments, path
        results = self.shell.run_text(text, Place(self.variables.host_path(name) or path, 1), state)
        surroundings.source_file = outer_file
        for result in results if arguments else ():
            result.arguments = outer_arguments
        return _returned(results)

    def _look_up(self, program: str) -> list[State]:
        """A bare name is as good as its path, since the launch keeps the PATH to find it on."""
        self.state.output += program + "\n"
        if program in self.state.functions:
            return self.state.finish(True)
        if marker := first_marker(program):
            return self.state.finish(marker)
        here = bool(shutil.which(program, path=self.variables.value("PATH")))
        return self.state.finish(self.variables.unknown_status(program, "it looks for a program", here))

    def _warn_of_stray_flags(self, name: str, arguments: list[str]) -> None:
        flags = ", ".join(word for word in (name, *arguments) if self.context.flag(word)) or "flags"
        self.context.warn(
            self.place,
            f"bash never passes {flags} to the server: a comment, a blank line or a missing \\ above ends the command.",
        )
        self.context.leave_out(self.place, f"{flags}, which bash never passes")

    def _warn_of_unexported(self, launch: Invocation) -> None:
        """Not of those that the script passes on by other means, or names the server's own path with."""
        names = [
            name
            for name, held in self.state.variables.items()
            if is_influential(name) and not name.startswith("LLAMA_SERVER_") and not held.exported
            if held.items and name not in launch.env and held.items.get("0") not in launch.words
        ]
        if names:
            why = "These variables are never exported, so neither llama-server nor the profile gets them"
            self.context.warn(self.place, f"{why}: {', '.join(names)}.")

    def _document(self) -> str | None:
        for token in reversed(self.redirections):
            if token.operator == "<<<":
                return self.words.text(token.text) + "\n"
            if token.operator in ("<<", "<<-"):
                return token.body if re.search(r"""['"\\]""", token.text) else self.words.text(token.body, "document")
        return None

    def _program(self, name: str, arguments: list[str]) -> list[State]:
        state, program = self.state, os.path.basename(name)
        document = self._document()
        if self.shell.capturing:
            read_file = [self.words.text(token.text) for token in self.redirections if token.operator == "<"]
            output = output_of(program, arguments + read_file, document, self.variables)
            state.output += self._unknown_output(program) if output is None else output
            self.context.sized(state.output, self.place)
            if output is not None and not first_marker(output):
                return state.finish(True)
        if program in ("echo", "printf") or not name:
            return state.finish(bool(name))
        self.context.spend(self.place, 4 * len(state.variables))
        launches = self.shell.follow(Invocation((name, *arguments), self.place, state.env, state.folder), document)
        state.launches += tuple(launch for launch in launches if launch not in state.launches)
        limits.LAUNCHES.check(len(state.launches), self.place)
        if name == "exec" and arguments:
            state.flow = "exit"
        if launches:
            self._warn_of_unexported(launches[0])
            if self.redirections:
                self.context.leave_out(self.place, "the redirection of the server's input or output")
            return state.finish(True)
        if unknown := self.context.unknowns.first(program, *(arguments[:1] if name == "exec" else ())):
            # If nothing else launches, this might have.
            self.context.missed = {unknown.name: unknown.place} | self.context.missed
        if not self.shell.capturing:
            self.context.leave_out(self.place, _described(program))
        if program in _ASSUMED_TO_WORK:
            return state.finish(True)
        reason = f"it is whether {_described(program)} succeeds"
        return state.finish(self.variables.unknown_status(shlex.join((name, *arguments)), reason))

    def _unknown_output(self, program: str) -> str:
        source = " ".join(token.text for token in self.typed)
        return self.variables.unknown(f"$({source})", f"it is the output of {_described(program)}")


def _described(program: str) -> str:
    """A line that holds nothing but a key reads as a command, so only plain names are shown."""
    return f"the command {program}" if _PRINTABLE_NAME.fullmatch(program) else "a command"


def _returned(results: list[State]) -> list[State]:
    for result in results:
        if result.flow == "return":
            result.flow = "on"
    return results


def restore(state: State, before: Mapping[str, Variable | None]) -> None:
    for name, held in before.items():
        if held is None:
            state.variables.pop(name, None)
        else:
            state.variables[name] = held
