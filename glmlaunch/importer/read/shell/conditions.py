"""`test`, `[ ]` and `[[ ]]`."""

import operator
import os
import re
import warnings
from collections.abc import Callable, Sequence

from glmlaunch.importer.read.shell.arithmetic import calculate
from glmlaunch.importer.read.shell.parameters import subscript
from glmlaunch.importer.read.shell.patterns import matches, with_classes
from glmlaunch.importer.read.shell.state import Status
from glmlaunch.importer.read.shell.words import Words
from glmlaunch.importer.read.unknowns import first_marker

_NUMERIC = {name: getattr(operator, name[1:]) for name in ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")}
_BINARY = ("=", "==", "!=", "<", ">", "=~", "-nt", "-ot", "-ef", *_NUMERIC)
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-L": os.path.islink, "-h": os.path.islink,
    "-r": lambda path: os.access(path, os.R_OK), "-w": lambda path: os.access(path, os.W_OK),
    "-x": lambda path: os.access(path, os.X_OK), "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
}  # fmt: skip
# Python's engine backtracks, so only expressions that can't take long are tried.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MOST_TRIES = 10**7


def evaluate_test(parts: Sequence[str], words: Words, *, extended: bool) -> Status:
    """`[[ ]]` is `extended` and gets its words as typed; `[ ]` gets them expanded."""
    test = _Test(parts, words, extended)
    here = test.result()
    if isinstance(here, bool) and test.looked_at_files:
        return words.variables.unknown_status(" ".join(parts), "it tests a file", here)
    return here


class _Test:
    def __init__(self, parts: Sequence[str], words: Words, extended: bool) -> None:
        self.rest = list(reversed(parts))
        self.words = words
        self.variables = words.variables
        self.extended = extended
        self.looked_at_files = False

    def result(self) -> Status:
        status = self._either() if self.rest else False
        return (first_marker(*self.rest) or False) if self.rest else status

    def _take(self, symbol: str) -> bool:
        return self.rest[-1:] == [symbol] and bool(self.rest.pop())

    def _either(self) -> Status:
        status = self._both()
        while self._take("||" if self.extended else "-o"):
            status = _combine(status, self._both(), deciding=True)
        return status

    def _both(self) -> Status:
        status = self._single()
        while self._take("&&" if self.extended else "-a"):
            status = _combine(status, self._single(), deciding=False)
        return status

    def _single(self) -> Status:
        rest = self.rest
        if len(rest) > 2 and rest[-2] in _BINARY:
            return self._compare(rest.pop(), rest.pop(), rest.pop())
        if len(rest) > 1 and rest[-1] in ("!", "("):
            with self.words.context.nested(self.words.place):
                if self._take("!"):
                    status = self._single()
                    return not status if isinstance(status, bool) else status
                rest.pop()
                status = self._either()
            self._take(")")
            return status
        if len(rest) > 1 and re.fullmatch("-[a-zA-Z]", rest[-1]):
            return self._unary(rest.pop(), self._text(rest.pop()))
        return self._unary("-n", self._text(rest.pop())) if rest else False

    def _text(self, word: str) -> str:
        return self.words.context.unknowns.without_unset(self.words.text(word) if self.extended else word)

    def _unary(self, symbol: str, text: str) -> Status:
        if symbol in ("-n", "-z"):
            status = self.variables.is_nonempty(text)
            return status if isinstance(status, str) else status == (symbol == "-n")
        if symbol == "-v":
            name, _, index = text.removesuffix("]").partition("[")
            items = self.variables.items(name) or {}
            key = subscript(name, index, self.words) if index not in ("", "@", "*") else None
            return first_marker(text, key or "") or (bool(items) if key is None else key in items)
        path, outside = self.variables.path(text), self.variables.host_path(text)
        if marker := first_marker(path, outside or ""):
            return marker
        if symbol not in _FILE_TESTS:
            return self.variables.unknown_status(symbol + text, f"it depends on the test {symbol}")
        self.variables.surroundings.tested_paths.add(path)
        if outside is None:
            return self.variables.unknown_status(symbol + text, "it tests a file inside the container")
        self.looked_at_files = True
        return _FILE_TESTS[symbol](outside)

    def _compare(self, left: str, symbol: str, right: str) -> Status:
        left = self._text(left)
        if self.extended and symbol in ("=", "==", "!=", "=~"):
            right = self.words.pattern(right, re.escape) if symbol == "=~" else self.words.pattern(right)
            right = self.words.context.unknowns.without_unset(right)
        else:
            right = self._text(right)
        if self.extended and symbol in _NUMERIC:
            left, right = calculate(left, self.variables), calculate(right, self.variables)
        if marker := first_marker(left, right):
            return marker
        if symbol in _NUMERIC:
            numbers = all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", side) for side in (left, right))
            return numbers and bool(_NUMERIC[symbol](int(left), int(right)))
        if symbol in ("<", ">"):
            return left < right if symbol == "<" else left > right
        if symbol == "=~":
            return self._search(left, right)
        same = None if symbol.startswith("-") else matches(left, right) if self.extended else left == right
        if same is None:
            return self.variables.unknown_status(left + symbol + right, "this kind of test is not supported")
        return same == (symbol != "!=")

    def _search(self, text: str, expression: str) -> Status:
        repeats, choices = (sum(map(expression.count, symbols)) for symbols in ("*+{", "?|"))
        tries = (len(text) + 1) ** (min(repeats, 32) + (not expression.startswith("^"))) * 2 ** min(choices, 32)
        if _REPEATED_GROUP.search(expression) or tries > _MOST_TRIES:
            return self.variables.unknown_status(expression, "its regular expression is too involved")
        try:
            with warnings.catch_warnings(action="ignore"):
                found = re.search(with_classes(expression), text)
        except (re.error, OverflowError):
            return False
        groups = (found[0], *found.groups("")) if found else ()
        self.variables.store("BASH_REMATCH", {str(at): group for at, group in enumerate(groups)})
        return bool(found)


def _combine(one: Status, other: Status, *, deciding: bool) -> Status:
    if one is deciding or other is deciding:
        return deciding
    return one if isinstance(one, str) else other
