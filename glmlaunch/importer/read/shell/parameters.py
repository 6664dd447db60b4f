"""`${name OPERATOR word}`."""

import re
import shlex
from collections.abc import Callable
from typing import Protocol

from glmlaunch.importer.read import limits
from glmlaunch.importer.read.shell.arithmetic import calculate
from glmlaunch.importer.read.shell.patterns import matcher
from glmlaunch.importer.read.shell.variables import Variables
from glmlaunch.importer.read.shell_lexer import Lexer
from glmlaunch.importer.read.unknowns import Unknown, first_marker

_PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?([A-Za-z_]\w*|[0-9]+|[-@*#?$!])(?:\[((?:[^][]|\[[^]]*\])*+)\])?(.*)", re.DOTALL
)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|@[QUL]$|:|$")
_CASES: dict[str, Callable[[str], str]] = {
    "^^": str.upper, "@U": str.upper, ",,": str.lower, "@L": str.lower, "@Q": shlex.quote,
    "^": lambda text: text[:1].upper() + text[1:], ",": lambda text: text[:1].lower() + text[1:],
}  # fmt: skip


class Expands(Protocol):
    variables: Variables

    def text(self, word: str) -> str: ...
    def pattern(self, word: str) -> str: ...


def expand_parameter(inside: str, words: Expands) -> list[str] | str:
    """The values, or the word after the operator when that is to be expanded in their place."""
    variables = words.variables
    found = _PARAMETER.fullmatch(inside)
    operator = _OPERATOR.match(found[4]) if found else None
    if not found or not operator:
        return [variables.unknown(inside, "this kind of ${...} is not supported")]
    prefix, name, index = found.group(1, 2, 3)
    symbol, word = operator[0], found[4][operator.end() :]
    index = name if name in ("@", "*") else index
    whole = index in ("@", "*")
    if prefix == "!" and not whole:
        target = variables.value(name)
        with variables.context.nested(variables.place):
            return [target] if first_marker(target) else expand_parameter(target + found[4], words)
    held = variables.items(name)
    items = held or {}
    if whole:
        texts = list(items.keys() if prefix == "!" else items.values())
    else:
        key = "0" if index is None else subscript(name, index, words)
        lost = first_marker(key, items.get("0", "") if key not in items and len(items) == 1 else "")
        texts = [lost] if lost else [items[key]] if key in items else []
    variables.context.spend(variables.place, sum(map(len, texts)) + len(texts))
    if prefix == "#":
        known = variables.context.unknowns.without_unset("".join(texts))
        unsure = first_marker(known) if not whole or len(texts) == 1 else None
        return [unsure or str(len(texts) if whole else len(known))]
    if symbol.lstrip(":") in ("-", "=", "+", "?"):
        chosen = _choose(name, texts, symbol, word, words)
        if isinstance(chosen, str):
            return chosen
        texts = chosen
    elif held is None and not whole:
        texts = [variables.unset(name)]
    elif symbol == ":" and whole:
        texts = _slice([variables.value("0"), *texts] if name in ("@", "*") else texts, word, words)
    elif symbol:
        texts = [first_marker(text) or _edit(text, symbol, word, words) for text in texts]
    if index == "*":
        return [variables.value("IFS")[:1].join(texts)]
    return texts if whole else texts or [""]


def subscript(name: str, index: str, words: Expands) -> str:
    key = words.text(index)
    if words.variables.is_associative(name):
        return key
    key = calculate(key, words.variables)
    return str(len(words.variables.items(name) or {}) + int(key)) if re.fullmatch(r"-[0-9]+", key) else key


def _choose(name: str, texts: list[str], symbol: str, word: str, words: Expands) -> list[str] | str:
    variables = words.variables
    known = variables.context.unknowns.without_unset("".join(texts))
    present = bool(known if symbol.startswith(":") else texts)
    if symbol.endswith("+"):
        if symbol == ":+" and isinstance(undecided := variables.is_nonempty(known), str):
            return [undecided]
        return word if present else []
    if present:
        return texts
    if symbol.endswith("-"):
        return word
    if symbol.endswith("="):
        variables.assign(name, words.text(word))
    else:
        # The script stops here without it, but a secret or a value that is never used need not stop the import.
        variables.assign(name, variables.context.unknowns.marker(Unknown(name, variables.place, "it must be given")))
    return [variables.value(name)]


def _slice(items: list[str], word: str, words: Expands) -> list[str]:
    numbers = [calculate(words.text(part), words.variables) for part in word.split(":", 1)]
    if not all(re.fullmatch(r"-?[0-9]{1,19}", number) for number in numbers):
        return [first_marker(*numbers) or ""]
    start = int(numbers[0])
    rest = items[start:] if start >= -len(items) else []
    return rest[: int(numbers[1])] if len(numbers) > 1 else rest


def _edit(text: str, symbol: str, word: str, words: Expands) -> str:
    if symbol in _CASES:
        return _CASES[symbol](text)
    if symbol == ":":
        return "".join(_slice(list(text), word, words))
    variables = words.variables
    word, replacement = _split_replacement(word, variables) if symbol.startswith("/") else (word, "")
    pattern, replacement = words.pattern(word), words.text(replacement)
    if marker := first_marker(pattern):
        return marker
    if re.search(r"[@+*?!]\(", pattern):
        return variables.unknown(word, "extended patterns are not supported in ${...}")
    limits.VALUE_LENGTH.check(len(replacement) * (len(text) if symbol == "//" else 1), variables.place)
    if symbol in ("/", "//") and not re.search(r"[*?[]", pattern):
        return text.replace(pattern, replacement, -1 if symbol == "//" else 1) if pattern else text

    def matches(part: str) -> bool:
        variables.context.spend(variables.place, len(part))
        return bool(matcher(pattern).match(part))

    cuts = range(len(text) + 1)
    if symbol in ("#", "##", "/#"):
        end = next((cut for cut in (cuts if symbol == "#" else cuts[::-1]) if matches(text[:cut])), None)
        return text if end is None else replacement + text[end:]
    if symbol in ("%", "%%", "/%"):
        start = next((cut for cut in (cuts[::-1] if symbol == "%" else cuts) if matches(text[cut:])), None)
        return text if start is None else text[:start] + replacement
    result, at = "", 0
    while at < len(text):
        end = next((cut for cut in cuts[:at:-1] if matches(text[at:cut])), None)
        if end and symbol == "/":
            return result + replacement + text[end:]
        result, at = (result + replacement, end) if end else (result + text[at], at + 1)
    return result


def _split_replacement(word: str, variables: Variables) -> tuple[str, str]:
    lexer, at = Lexer(word, variables.place), 0
    while at < len(word) and word[at] != "/":
        at = lexer.end_of(at) if word[at] in "\\'\"`$" else at + 1
    return word[:at], word[at + 1 :]
