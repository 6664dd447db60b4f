"""bash's patterns, brace expansion and backslash escapes."""

import fnmatch
import re
from functools import lru_cache
from itertools import pairwise

from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.shell_lexer import Lexer

_CLASSES = {
    "alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z", "space": " \t\n",
    "blank": " \t", "xdigit": "0-9a-fA-F",
}  # fmt: skip
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "v": "\v", "s": " "}
_EXTENDED = re.compile(r"([@+*?!])\(([^()]*)\)")
_MOST_EXTENDED_WORK = 2_000
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})(?:\.\.-?([1-9][0-9]{0,17}))?")


def with_classes(pattern: str) -> str:
    """`[:digit:]` and its kin, as the ranges that Python knows."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), pattern)


@lru_cache(maxsize=256)
def matcher(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(with_classes(pattern).replace("[^", "[!")))


def matches(text: str, pattern: str) -> bool | None:
    """With extended patterns such as `@(a|b)` and `+([0-9])`. None where the answer could take long to find."""
    if not re.search(r"[@+*?!]\(", pattern):
        return bool(matcher(pattern).match(text))
    parts = _EXTENDED.split(pattern)
    if len(text) * len(pattern) > _MOST_EXTENDED_WORK or "(" in "".join(parts[::3]):
        return None

    def after(starts: set[int], choices: list[str]) -> set[int]:
        spans = ((start, end) for start in starts for end in range(start, len(text) + 1))
        return {end for start, end in spans if any(matcher(one).match(text[start:end]) for one in choices)}

    # Every place in the text that the pattern so far can end at, so that nothing backtracks.
    ends = after({0}, parts[:1])
    for symbol, group, plain in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        choices = group.split("|")
        if symbol == "!":
            reached = {end for start in ends for end in set(range(start, len(text) + 1)) - after({start}, choices)}
        else:
            reached = fresh = after(ends, choices)
            while symbol in "+*" and (fresh := after(fresh, choices) - reached):
                reached = reached | fresh
        ends = after(reached | ends if symbol in "?*" else reached, [plain])
    return len(text) in ends


def unescape(text: str, also: str = "\\'\"") -> str:
    """C escapes, as in `$'...'` and printf. `also` lists the characters that stand for themselves."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        if len(code) > 1:
            byte = int(code[1:], 16) if code[0] == "x" else int(code, 8) % 256
            return bytes([byte]).decode(errors="surrogateescape").strip("\0")
        return code if code in also and code != "s" else _ESCAPES.get(code, found[0])

    escapes = r"\\(x[0-9a-fA-F]{1,2}|[0-7]{2,3}|.)" if "s" in also else r"\\(x[0-9a-fA-F]{1,2}|[0-7]{2,3}|[^s])"
    # A number is a byte, and several of them can be one character.
    return re.sub(escapes, character, text).encode(errors="surrogateescape").decode(errors="replace")


def expand_braces(word: str, place: Place) -> list[str]:
    if "{" not in word:
        return [word]
    done, pending, characters = [], [word], 0
    while pending:
        word = pending.pop()
        choices = _first_braces(word, place)
        if choices is None:
            done.append(word)
        else:
            pending += reversed(choices)
        characters += len(word)
        limits.WORDS.check(len(done) + len(pending), place)
        limits.VALUE_LENGTH.check(characters, place)
    return done


def _first_braces(word: str, place: Place) -> list[str] | None:
    lexer = Lexer(word, place)
    opened: list[list[int]] = []
    at = 0
    while at < len(word):
        char = word[at]
        if char == "{":
            opened.append([at])
        elif char == "," and opened:
            opened[-1].append(at)
        elif char == "}" and opened:
            cuts = [*opened.pop(), at]
            parts = [word[start + 1 : end] for start, end in pairwise(cuts)]
            if len(parts) > 1 or (parts := _numbers(parts[0], place)):
                limits.VALUE_LENGTH.check(len(parts) * (len(word) - (at - cuts[0])), place)
                return [word[: cuts[0]] + part + word[at + 1 :] for part in parts]
        at = lexer.end_of(at) if char in "\\'\"`$" else at + 1
    return None


def _numbers(text: str, place: Place) -> list[str]:
    if not (found := _RANGE.fullmatch(text)):
        return []
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    limits.WORDS.check(len(numbers), place)
    padded = any(re.match(r"0\d", end) for end in found.group(1, 2))
    return [str(number).zfill(max(len(found[1]), len(found[2])) if padded else 0) for number in numbers]
