"""A script's structure, from tree-sitter-bash."""

from bisect import bisect_right
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from glmlaunch.errors import BadInput
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.shell_lexer import Lexer, Token

_BASH = Language(tree_sitter_bash.language())
_OPENERS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!")
_CLOSERS = ("fi", "done", "esac", "}")
_ARM_ENDS = (";;", ";&", ";;&")


class Script:
    """The parser sees each word as `w`; `token` gives back the word that a node stands for."""

    def __init__(self, text: str, start: Place) -> None:
        self._starts: list[int] = []
        self._tokens: list[Token] = []
        outline = bytearray()
        for piece, token in _outline(Lexer(text, start).tokens()):
            self._starts.append(len(outline))
            self._tokens.append(token)
            outline += piece.encode() + b" "
        self.root = Parser(_BASH).parse(bytes(outline) + b"\n").root_node
        if self.root.has_error:
            raise BadInput(
                f"{self.token(_first_error(self.root)).place}: this is not valid shell, nor another known format.",
                "Check it with `bash -n FILE`. A value with ( ) or | in it needs quotes.",
            )

    def token(self, node: Node) -> Token:
        return self._tokens[bisect_right(self._starts, node.start_byte) - 1]

    def tokens(self, node: Node) -> list[Token]:
        first = bisect_right(self._starts, node.start_byte) - 1
        return self._tokens[first : bisect_right(self._starts, node.end_byte - 1)]


def _first_error(node: Node) -> Node:
    while not node.is_error and (child := next((child for child in node.children if child.has_error), None)):
        node = child
    return node


def _outline(tokens: list[Token]) -> Iterator[tuple[str, Token]]:
    """Keywords count only where bash expects one, so this tracks what may come next."""
    expect = "command"
    for at, token in enumerate(tokens):
        text = token.text
        keyword = text if token.kind == "word" else ""
        if token.kind == "operator":
            if text == "\n":
                if expect in ("argument", "end", "for-in"):
                    yield ";", token
                    expect = "command"
                continue
            yield text, token
            if text in _ARM_ENDS or (expect == "pattern" and text != ")"):
                expect = "pattern"
            else:
                ends_subshell = text == ")" and expect != "pattern" and tokens[at - 1].text != "("
                expect = "end" if ends_subshell else "command"
        elif expect == "end" and token.kind == "redirection":
            continue
        elif (expect in ("command", "end") and keyword in _OPENERS + _CLOSERS) or (expect, keyword) in (
            ("pattern", "esac"),
            ("for-in", "do"),
        ):
            yield ("; do" if expect == "for-in" else keyword), token
            expect = "command" if keyword in _OPENERS else "end"
        elif expect == "command" and keyword in ("case", "for", "select", "function"):
            expect = "for" if keyword == "select" else keyword
            if keyword != "function":
                yield expect, token
        elif expect in ("case-in", "for-in") and keyword == "in":
            yield keyword, token
            expect = "pattern" if expect == "case-in" else "argument"
        elif expect == "function":
            has_parentheses = at + 1 < len(tokens) and tokens[at + 1].text == "("
            yield ("w" if has_parentheses else "w ( )"), token
            expect = "command"
        else:
            yield "w", token
            expect = {"case": "case-in", "for": "for-in", "pattern": "pattern"}.get(expect, "argument")
