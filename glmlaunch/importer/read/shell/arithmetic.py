"""`$(( ))`: 64-bit integers with C's operators."""

import operator
import re
from collections.abc import Callable
from functools import partial

from glmlaunch.importer.read.shell.variables import Variables
from glmlaunch.importer.read.unknowns import first_marker

_TOKEN = re.compile(r"\w+(?:#\w+|\[\w+\])?|\+\+|--|\*\*|<<=?|>>=?|&&|\|\||[-+*/%&|^<>=!]=|\S")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda a, b: bool(a or b), "&&": lambda a, b: bool(a and b), "|": operator.or_, "^": operator.xor,
    "&": operator.and_, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "<=": operator.le,
    ">=": operator.ge, "<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63), "+": operator.add,
    "-": operator.sub, "*": operator.mul, "/": _divide, "%": lambda a, b: a - _divide(a, b) * b,
    "**": lambda a, b: pow(a, b, 2**64),
}  # fmt: skip
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")


class _NotKnown(Exception):
    """Carries the marker of the operand."""


def calculate(expression: str, variables: Variables) -> str:
    """The result as text, or an unknown's marker."""
    try:
        return str(_Calculation(expression, variables).result())
    except _NotKnown as error:
        marker = str(error)
    except (ValueError, ZeroDivisionError):
        marker = variables.unknown(expression, "its arithmetic is not valid")
    for name in re.findall(r"\b([A-Za-z_]\w*+)\s*+(?:[-+*/%]?=(?!=)|\+\+|--)", expression):
        variables.assign(name, marker)
    return marker


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class _Calculation:
    def __init__(self, expression: str, variables: Variables) -> None:
        if marker := first_marker(expression):
            raise _NotKnown(marker)
        variables.context.spend(variables.place, 16 * len(expression))
        self.variables = variables
        self.rest = ["", *reversed(_TOKEN.findall(expression))]
        # False on the side that && || ?: do not take.
        self.live = True

    def result(self) -> int:
        value = self._sequence() if self.rest[-1] else 0
        self._expect("")
        return value

    def _take(self, *symbols: str) -> str:
        return self.rest.pop() if self.rest[-1] in symbols else ""

    def _expect(self, symbol: str) -> None:
        if self.rest.pop() != symbol:
            raise ValueError

    def _only_if(self, taken: object, part: Callable[[], int]) -> int:
        live, self.live = self.live, self.live and bool(taken)
        with self.variables.context.nested(self.variables.place):
            value = part()
        self.live = live
        return value

    def _sequence(self) -> int:
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        if len(self.rest) > 2 and self.rest[-2] in _ASSIGNMENTS and self.rest[-1].isidentifier():
            name, symbol = self.rest.pop(), self.rest.pop()
            value = self._only_if(True, self._assignment)
            return self._store(name, value if symbol == "=" else self._apply(symbol[:-1], self._load(name), value))
        test = self._binary(0)
        if not self._take("?"):
            return test
        chosen = self._only_if(test, self._assignment)
        self._expect(":")
        otherwise = self._only_if(not test, self._assignment)
        return chosen if test else otherwise

    def _binary(self, lowest: int) -> int:
        left = self._unary()
        while (level := _PRECEDENCE.get(self.rest[-1], -1)) >= lowest:
            symbol = self.rest.pop()
            needed = {"&&": left, "||": not left}.get(symbol, True)
            right = self._only_if(needed, partial(self._binary, level + (symbol != "**")))
            left = self._apply(symbol, left, right)
        return left

    def _apply(self, symbol: str, left: int, right: int) -> int:
        return _wrapped(_BINARY[symbol](left, right)) if self.live else 0

    def _unary(self) -> int:
        token = self.rest.pop()
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._only_if(True, self._unary)))
        if token in ("++", "--") and self.rest[-1].isidentifier():
            name = self.rest.pop()
            return self._store(name, self._apply(token[0], self._load(name), 1))
        if token == "(":
            value = self._only_if(True, self._sequence)
            self._expect(")")
            return value
        if not re.match("[A-Za-z_]", token):
            base, _, digits = token.rpartition("#")
            return _wrapped(int(digits, int(base) if base else 8 if re.fullmatch(r"0\d+", token) else 0))
        value = self._load(token)
        if step := self._take("++", "--"):
            self._store(token, self._apply(step[0], value, 1))
        return value

    def _load(self, reference: str) -> int:
        if not self.live:
            return 0
        name, _, index = reference.rstrip("]").partition("[")
        items = self.variables.items(name)
        if index and not self.variables.is_associative(name):
            index = str(self._load(index)) if index.isidentifier() else index
        text = self.variables.unset(name) if items is None else items.get(index or "0", "")
        with self.variables.context.nested(self.variables.place):
            return _Calculation(text, self.variables).result()

    def _store(self, name: str, value: int) -> int:
        if self.live:
            self.variables.assign(name, str(value))
        return value
