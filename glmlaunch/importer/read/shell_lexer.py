"""Cut a script into bash's tokens.

tree-sitter-bash misplaces the ends of words in common launch lines: a comment between backticks, a
continuation inside a word, flags after a redirection. So words are cut here, and it gets the grammar.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place

_BLANK = re.compile(r"(?:[ \t]|\\[ \t]*\n)*+(?:#.*)?")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
_REDIRECTION = re.compile(r"(?:\d{1,3}|\{\w{1,64}\})?(<<<|<<-|<<|<&|<>|>>|>&|>\||<(?!\()|>(?!\())|(&>>?)")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>\\'"`$]+""")
_ARRAY_START = re.compile(r"\w+\+?=")
_SINGLE = re.compile(r"'[^']*+'|\$'(?:[^'\\]|\\.)*+'|`(?:[^`\\]|\\.)*+`", re.DOTALL)
_SPECIAL = re.compile(r"""[\\'"`$(){}]""")
_PADDED_CONTINUATION = re.compile(r"\\[ \t]+\n")


@dataclass
class Token:
    """A redirection's `text` is its target. `parts` are the words of `[[ ]]`, `body` is a here-document."""

    kind: Literal["word", "operator", "redirection", "test", "arithmetic"]
    text: str
    place: Place
    operator: str = ""
    parts: tuple[str, ...] = ()
    body: str = ""


class Lexer:
    def __init__(self, text: str, start: Place) -> None:
        self.text = text
        self.start = start
        self.at = 0
        self._newlines = [found.start() for found in re.finditer("\n", text)]
        self._depth = 0

    def place(self, at: int) -> Place:
        return Place(self.start.file, self.start.line + bisect_left(self._newlines, at))

    def tokens(self, *, until_parenthesis: bool = False) -> list[Token]:
        tokens: list[Token] = []
        documents: list[Token] = []
        opened, parentheses, cases = self.at, 0, 0
        while self._skip_blanks():
            token = self._next(tokens[-1] if tokens else None)
            limits.STEPS.check(2 * len(tokens), token.place)
            if token.operator in ("<<", "<<-"):
                documents.append(token)
            elif token.kind == "word":
                starts_command = not tokens or tokens[-1].kind == "operator"
                cases += (token.text == "case" and starts_command) - (token.text == "esac" and cases > 0)
            elif token.text == "\n":
                while documents:
                    self._read_document(documents.pop(0))
            elif token.text == ")" and until_parenthesis and not parentheses and not cases:
                return tokens
            elif token.text in ("(", ")"):
                parentheses = max(0, parentheses + (1 if token.text == "(" else -1))
            tokens.append(token)
        if until_parenthesis:
            raise self._unclosed("parenthesis", opened)
        return tokens

    def _skip_blanks(self) -> bool:
        if blank := _BLANK.match(self.text, self.at):
            self.at = blank.end()
        return self.at < len(self.text) and self.text[self.at : self.at + 2] != "\\"

    def _next(self, previous: Token | None) -> Token:
        place, start = self.place(self.at), self.at
        if found := _REDIRECTION.match(self.text, start):
            self.at = found.end()
            self._skip_blanks()
            if not (target := self._word()):
                raise BadInput(
                    f"{place}: a redirection has no target.", "Replace any <placeholder> with its value, or quote it."
                )
            return Token("redirection", target, place, found[1] or found[2], parts=(found[0],))
        if self.text.startswith("((", start) and self.text[(end := self._closing(start, "()")) - 2] == ")":
            self.at = end
            return Token("arithmetic", self.text[start + 2 : end - 2], place)
        if found := _OPERATOR.match(self.text, start):
            self.at = found.end()
            return Token("operator", found[0], place)
        word = self._word()
        keywords = ("if", "elif", "while", "until", "then", "else", "do", "!", "{")
        if word == "[[" and (previous is None or previous.kind == "operator" or previous.text in keywords):
            parts = self._test_words(start)
            return Token("test", self.text[start : self.at], place, parts=parts)
        return Token("word", word, place)

    def _word(self, also: str = "") -> str:
        text, start = self.text, self.at
        while self.at < len(text):
            char = text[self.at]
            if plain := _PLAIN.match(text, self.at):
                self.at = plain.end()
            elif char == "\\" and _PADDED_CONTINUATION.match(text, self.at):
                break
            elif char in "\\'\"`$":
                self.at = self.end_of(self.at)
            elif char in "<>" and text.startswith("(", self.at + 1):
                self.at = self._end_of_commands(self.at + 2)
            elif char == "(" and _ARRAY_START.fullmatch(text, start, self.at):
                self.at = self._end_of_commands(self.at + 1)
            elif char == "(" and (also or (self.at > start and text[self.at - 1] in "@+*?!")):
                self.at = self._closing(self.at, "()")
            elif char in also:
                self.at += 1
            else:
                break
        return text[start : self.at]

    def _test_words(self, opened: int) -> tuple[str, ...]:
        words: list[str] = []
        while self._skip_blanks():
            word = self._word("|<>" if words[-1:] == ["=~"] else "")
            if not word:
                word = self.text[self.at : self.at + 2]
                word = word if word in ("&&", "||") else word[0]
                self.at += len(word)
            if word == "]]":
                return tuple(words)
            if word != "\n":
                words.append(word)
        raise self._unclosed("[[", opened)

    def _read_document(self, token: Token) -> None:
        end_word = re.sub(r"""['"\\]""", "", token.text)
        lines = []
        while self.at < len(self.text):
            end = self.text.find("\n", self.at)
            end = len(self.text) if end < 0 else end
            line, self.at = self.text[self.at : end], end + 1
            line = line.lstrip("\t") if token.operator == "<<-" else line
            if line.rstrip() == end_word:
                break
            lines.append(line + "\n")
        token.body = "".join(lines)

    def end_of(self, at: int) -> int:
        """Just past the escape, quote or expansion that starts at `at`."""
        text = self.text
        if text[at] == "\\":
            return min(at + 2, len(text))
        if text.startswith(("'", "`", "$'"), at):
            if found := _SINGLE.match(text, at):
                return found.end()
            raise self._unclosed("quote", at)
        limits.NESTING.check(self._depth + 1, self.place(at))
        self._depth += 1
        try:
            if text[at] == '"':
                return self._end_of_string(at)
            if text.startswith(("${", "$(("), at):
                return self._closing(at + 1, "{}" if text[at + 1] == "{" else "()")
            return self._end_of_commands(at + 2) if text.startswith("$(", at) else at + 1
        finally:
            self._depth -= 1

    def _end_of_string(self, opened: int) -> int:
        at = opened + 1
        while found := _SPECIAL.search(self.text, at):
            if found[0] == '"':
                return found.end()
            nests = found[0] in "\\`$" and not self.text.startswith("$'", found.start())
            at = self.end_of(found.start()) if nests else found.end()
        raise self._unclosed("quote", opened)

    def _closing(self, opened: int, pair: str) -> int:
        at, depth = opened + 1, 1
        while found := _SPECIAL.search(self.text, at):
            at = found.end() if found[0] in "(){}" else self.end_of(found.start())
            # Inside ${...} a bare { opens nothing.
            depth += (found[0] == pair[0] == "(") - (found[0] == pair[1])
            limits.NESTING.check(depth, self.start)
            if not depth:
                return at
        raise self._unclosed(pair[0], opened)

    def _end_of_commands(self, at: int) -> int:
        limits.NESTING.check(self._depth // 2, self.place(at))
        resume, self.at = self.at, at
        self._depth += 1
        self.tokens(until_parenthesis=True)
        self._depth -= 1
        end, self.at = self.at, resume
        return end

    def _unclosed(self, what: str, at: int) -> BadInput:
        return BadInput(f"{self.place(at)}: a {what} is not closed.", "Close it; `bash -n FILE` checks a script.")
