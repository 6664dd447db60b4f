"""A llama-swap configuration."""

import re
from collections.abc import Iterator

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.wrappers import split_quoted
from glmlaunch.importer.read.yamltree import Entry

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
# llama-swap picks a port for each model, so the file names none; port 0 says the same to the reader.
_ANY_PORT = "0"


def read_swap(root: Entry, context: Context) -> Iterator[Invocation]:
    for secret in root["apiKeys"].listed:
        context.secrets.add(secret.text or "")
        context.guard = "llama-swap's apiKeys"
    for name, entry in root.fields.items():
        if name not in ("models", "macros"):
            context.leave_out(entry.place, f"llama-swap's {name}")
    limits.LAUNCHES.check(len(root["models"].fields), root.place)
    for name, model in root["models"].fields.items():
        for key, entry in model.fields.items():
            if key not in ("cmd", "env", "macros"):
                context.leave_out(entry.place, f"llama-swap's {key} of {name}")
        with context.entry(name, model.place):
            yield from _command(name, model, _Macros(name, root["macros"].fields | model["macros"].fields, context))


def _command(name: str, model: Entry, macros: "_Macros") -> Iterator[Invocation]:
    place = model["cmd"].place
    command = _without_comments(macros.expand(_without_comments(model["cmd"].text or ""), place))
    words = split_quoted(re.sub(r"\\[ \t]*(\n|$)", " ", command), place)
    env = dict(macros.expand(item.text or "", item.place).partition("=")[::2] for item in model["env"].listed)
    if words and words[0]:
        yield Invocation(words, place, env, name=name)
    else:
        macros.context.leave_out(model.place, f"{name}, which has no cmd")


def _without_comments(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))


class _Macros:
    def __init__(self, model: str, defined: dict[str, Entry], context: Context) -> None:
        self.fixed = {"MODEL_ID": model, "PORT": _ANY_PORT}
        self.defined = defined
        self.context = context
        self.open: list[str] = []

    def expand(self, text: str, place: Place) -> str:
        self.context.spend(place, len(text))
        return self.context.sized(_MACRO.sub(lambda found: self._value(found[1], place), text), place)

    def _value(self, name: str, place: Place) -> str:
        context = self.context
        if name in self.fixed:
            return self.fixed[name]
        if name.startswith("env."):
            value = context.outside(name[4:], place)
            return context.unknown(name[4:], place, "nothing sets it") if value is None else context.sized(value, place)
        if name not in self.defined:
            return context.unknown(name, place, "no macro has this name")
        entry = self.defined[name]
        if name in self.open:
            raise BadInput(f"{entry.place}: the macro {name} refers to itself.", "Write its value out.")
        self.open.append(name)
        with context.nested(entry.place):
            value = self.expand(_without_comments(entry.text or ""), entry.place)
        context.secrets.watch(self.open.pop(), value)
        return value
