"""A preset file of llama-server's router. Its grammar is narrower than configparser's."""

import re
from collections.abc import Iterator
from dataclasses import replace

from glmlaunch.core.flags import FlagSpec, switch_value
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation

_HEADER = re.compile(r"\[([^]]+)\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=([^;#]*)(?:[;#].*)?")
_ROUTER_KEYS = ("load-on-startup", "stop-timeout", "dedup-cache-models")
_SET_BY_THE_ROUTER = ("--host", "--port", "--alias")
_KEYS_TO_TELL = 200

# A section's flags: under the name of each setting, the words that it becomes.
Section = dict[str, tuple[str, ...]]


def is_preset(text: str, context: Context) -> bool:
    """Most of its keys are flags, and not only those that any server's settings have. A newer build may add some."""
    keys = [found[1] for found in re.finditer(r"(?m)^[ \t]*+-*+([A-Za-z_][\w.-]*+)[ \t=]", text)]
    keys = [key for key in dict.fromkeys(keys[:_KEYS_TO_TELL]) if key not in ("version", *_ROUTER_KEYS)]
    specs = [spec for key in keys if (spec := _spec(key, context) or _spec(key.lower(), context))]
    return 2 * len(specs) > len(keys) and any(spec.name not in _SET_BY_THE_ROUTER for spec in specs)


def _spec(key: str, context: Context) -> FlagSpec | None:
    by_variable = (context.table.set_by(key) if context.table else None) or LLAMA_CPP.known_flags().set_by(key)
    return context.flag(f"--{key}") or context.flag(f"-{key}") or by_variable


def read_presets(text: str, file: str, context: Context) -> Iterator[Invocation]:
    name, current = "*", Section()
    sections = {"default": (Place(file, 1), current)}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        place = Place(file, number)
        if header := _HEADER.fullmatch(line):
            name, current = header[1].strip(), {}
            if name in sections and sections[name][1]:
                context.warn(place, f"This section replaces the earlier [{name}].")
            sections[name] = (place, current)
            limits.LAUNCHES.check(len(sections), place)
        elif line and not line.startswith((";", "#")):
            with context.entry(None if name == "*" else name, place):
                if not (setting := _SETTING.fullmatch(line)):
                    raise BadInput(
                        f"{place}: this is neither [section] nor key = value.", "Write flags without their dashes."
                    )
                current |= _setting(setting[1], setting[2].strip(), place, context)
    _, shared = sections.pop("*", (None, {}))
    if not sections["default"][1] and (len(sections) > 1 or not shared):
        del sections["default"]
    for name, (place, own) in sections.items():
        yield Invocation(("", *(word for words in (shared | own).values() for word in words)), place, name=name)


def as_child(preset: Invocation, router: Invocation, context: Context) -> Invocation:
    """A preset as the router starts it: its own flags replace the preset's, even those that otherwise add up."""
    given = {spec.name for word in router.words[1:] if (spec := context.flag(word))}
    words: list[str] = []
    replaced = False
    for word in preset.words[1:]:
        replaced = word in given if word.startswith("--") else replaced
        words += [] if replaced else [word]
    return replace(router, words=(router.words[0], *words, *router.words[1:]), place=preset.place, name=preset.name)


def _setting(key: str, value: str, place: Place, context: Context) -> Section:
    if key == "version":
        return {}
    context.spend(place, 500)
    spec = _spec(key, context)
    # Reading it in lower case would be a guess: C is the CPU mask and c the context.
    if spec is None and (context.flag(f"--{key.lower()}") or context.flag(f"-{key.lower()}")):
        raise BadInput(f"{place}: the router knows no key {key}, since letter case counts.", f"Write {key.lower()}.")
    if re.fullmatch(r"""(["'])(-?[0-9.]+|.*\.gguf)\1""", value):
        raise BadInput(f"{place}: in a preset, quotes are part of the value of {key}.", "Remove them.")
    if key in _ROUTER_KEYS or (spec and spec.name in _SET_BY_THE_ROUTER):
        context.leave_out(place, f"{key}, which only the router uses")
        return {}
    if spec is None:
        return {key: (f"--{key}",) if value == "true" else () if value == "false" else (f"--{key}", value)}
    if spec.value_count:
        return {spec.name: (spec.name, value)}
    flag = spec.opposite if switch_value(value, strictly=True) is False else spec.name
    return {min(spec.name, spec.opposite or spec.name): (flag,) if flag else ()}
