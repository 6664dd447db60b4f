"""The builtins that change a script's own state."""

import os
import re
from collections.abc import Callable
from itertools import count, zip_longest

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.shell.arithmetic import calculate
from glmlaunch.importer.read.shell.conditions import evaluate_test
from glmlaunch.importer.read.shell.parameters import subscript
from glmlaunch.importer.read.shell.state import Flow, Status, Variable
from glmlaunch.importer.read.shell.words import ASSIGNMENT, Words
from glmlaunch.importer.read.unknowns import first_marker
from glmlaunch.importer.read.wrappers import split_options

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_GETOPTS_PLACE = "place in getopts"


def declare(command: str, typed: list[str], words: Words) -> Status:
    """Gets its words as typed, since assignments among them are not split."""
    variables, state = words.variables, words.variables.state
    options = "".join(word for word in typed if word.startswith("-"))
    if "f" in options.lower() or "p" in options:
        return True
    local = bool(state.hidden) and command in ("local", "declare", "typeset") and "g" not in options
    for word in typed:
        literal = ASSIGNMENT.fullmatch(word)
        for field in [word] if literal else words.fields(word):
            name, equals, value = field.partition("=")
            name = literal[1] if literal else words.context.unknowns.require(name)
            if not name.isidentifier():
                continue
            if local and name not in state.hidden[-1]:
                state.hidden = (*state.hidden[:-1], {**state.hidden[-1], name: state.variables.get(name)})
                if not equals:
                    state.variables[name] = Variable({})
            if "A" in options:
                state.variables[name] = variables.held(name)._replace(associative=True)
            if literal:
                words.assign(word)
            elif equals:
                variables.assign(name, value)
            if equals and "i" in options:
                variables.assign(name, calculate(variables.value(name), variables))
            if equals and "n" in options and command != "export":
                raise BadInput(f"{words.place}: a name reference (declare -n) can't be followed.", limits.WAY_AROUND)
            if command == "export" or "x" in options:
                held = state.variables.get(name) or Variable(variables.items(name) or {})
                state.variables[name] = held._replace(exported="n" not in options)
    return True


def is_nonzero(result: str) -> Status:
    return first_marker(result) or result != "0"


def _unset(arguments: list[str], words: Words) -> Status:
    variables = words.variables
    for word in arguments:
        name, _, index = word.rstrip("]").partition("[")
        if "-f" in arguments:
            variables.state.functions.pop(name, None)
        elif index:
            key = subscript(name, index, words)
            variables.store(name, {at: item for at, item in variables.held(name).items.items() if at != key})
        else:
            variables.state.variables[name] = Variable({})
    return True


def _set(arguments: list[str], words: Words) -> Status:
    state = words.variables.state
    rest = list(arguments)
    while rest and re.fullmatch(r"[-+]\w+", rest[0]):
        option = rest.pop(0)
        long_name = rest.pop(0) if option.endswith("o") and rest else ""
        if "a" in option or long_name == "allexport":
            state.export_all = option[0] == "-"
        if "e" in option or long_name == "errexit":
            state.stops_on_error = option[0] == "-"
        if "f" in option or long_name == "noglob":
            state.no_globs = option[0] == "-"
    if rest:
        state.arguments = tuple(rest[rest[0] == "--" :])
    return True


def _count(arguments: list[str]) -> int:
    return int(arguments[0]) if arguments and re.fullmatch("[0-9]{1,9}", arguments[0]) else 1


def _shift(arguments: list[str], words: Words) -> Status:
    state, by = words.variables.state, _count(arguments)
    if by > len(state.arguments):
        return False
    state.arguments = state.arguments[by:]
    return True


def _cd(arguments: list[str], words: Words) -> Status:
    variables = words.variables
    target = next(iter(split_options(arguments, ())[1]), None)
    if target is None:
        target = words.text("$OLDPWD" if "-" in arguments else "$HOME")
    if not target.startswith("/") and not first_marker(target[:1]):
        variables.state.folder = variables.working_folder()
    variables.store("OLDPWD", {"0": variables.path(".")})
    folder = variables.path(target or ".")
    variables.state.folder = folder if first_marker(folder) else os.path.normpath(folder)
    return True


def _pushd(arguments: list[str], words: Words) -> Status:
    words.variables.state.folder_stack += (words.variables.state.folder,)
    return _cd(arguments, words)


def _popd(_: list[str], words: Words) -> Status:
    state = words.variables.state
    if not state.folder_stack:
        return False
    state.folder, state.folder_stack = state.folder_stack[-1], state.folder_stack[:-1]
    return True


def _leave(flow: Flow) -> Callable[[list[str], Words], Status]:
    def leave(arguments: list[str], words: Words) -> Status:
        state = words.variables.state
        state.flow, state.loops_to_leave = flow, _count(arguments)
        if flow in ("break", "continue"):
            return True
        return (first_marker(arguments[0]) or arguments[0] == "0") if arguments else state.status

    return leave


def _getopts(arguments: list[str], words: Words) -> Status:
    variables = words.variables
    letters, name, *given = [*arguments, "", ""][: max(2, len(arguments))]
    at = _count([variables.value("OPTIND")])
    word, *following = (given or list(variables.state.arguments))[at - 1 :] or [""]
    words.context.unknowns.require(word[:2])
    if len(word) < 2 or word[0] != "-" or word == "--":
        variables.assign("OPTIND", str(at + (word == "--")))
        return False
    # bash keeps its place inside a cluster such as -vc to itself, too.
    inside = _count([variables.value(_GETOPTS_PLACE)])
    letter, rest = word[inside : inside + 1], word[inside + 1 :]
    if letter == ":" or letter not in letters:
        letter = "?"
    elif f"{letter}:" in letters and (rest or following):
        variables.assign("OPTARG", rest or following[0])
        at, rest = at + (not rest), ""
    elif f"{letter}:" in letters:
        letter = ":" if letters.startswith(":") else "?"
    variables.assign(name, letter)
    variables.assign("OPTIND", str(at + (not rest)))
    variables.state.variables[_GETOPTS_PLACE] = Variable({"0": str(inside + 1 if rest else 1)})
    return True


def read(command: str, arguments: list[str], document: str | None, words: Words) -> Status:
    """`read` and `mapfile`. Their input is known only when it is written in the script."""
    variables = words.variables
    # In a cluster such as -ra, only the last letter can take a value.
    spread = [f"-{letter}" if word[0] == "-" else word for word in arguments if word for letter in _letters(word)]
    valued = ("-a", "-d", "-i", "-n", "-N", "-p", "-t", "-u") if command == "read" else ("-d", "-n", "-s", "-O")
    listed, operands = split_options(spread, valued)
    options = dict(listed)
    names = [options["-a"]] if "-a" in options else list(operands) or ["REPLY" if command == "read" else "MAPFILE"]
    if document is None or first_marker(document) or options.keys() & {"-d", "-n", "-N", "-s", "-O"}:
        for name in names:
            variables.store(name, {"0": words.context.unknown(name, words.place, "it is read from input")})
        return variables.unknown_status(command, "it depends on input")
    if command != "read":
        variables.store(names[0], dict(zip(map(str, count()), document.splitlines("-t" not in options), strict=False)))
        return True
    separators = variables.value("IFS")
    blanks = "".join(char for char in separators if char.isspace())
    line = document.partition("\n")[0].strip(blanks)
    gap = "[" + (re.escape(separators) or r"\0") + "]" + (f"[{blanks}]*" if blanks else "")
    if "-a" in options:
        variables.store(names[0], dict(zip(map(str, count()), re.split(gap, line) if line else (), strict=False)))
    else:
        fields = re.split(gap, line, maxsplit=len(names) - 1) if len(names) > 1 else [line]
        for name, field in zip_longest(names, fields, fillvalue=""):
            variables.assign(name, field)
    return True


def _letters(word: str) -> str:
    return word[1:] if word[0] == "-" else word[0]


BUILTINS: dict[str, Callable[[list[str], Words], Status]] = {
    ":": lambda *_: True,
    "true": lambda *_: True,
    "false": lambda *_: False,
    "test": lambda arguments, words: evaluate_test(arguments, words, extended=False),
    "[": lambda arguments, words: evaluate_test(arguments[:-1], words, extended=False),
    "let": lambda arguments, words: is_nonzero(calculate(",".join(arguments), words.variables)),
    "unset": _unset,
    "set": _set,
    "shift": _shift,
    "cd": _cd,
    "pushd": _pushd,
    "popd": _popd,
    "getopts": _getopts,
    "exit": _leave("exit"),
    "return": _leave("return"),
    "break": _leave("break"),
    "continue": _leave("continue"),
}
