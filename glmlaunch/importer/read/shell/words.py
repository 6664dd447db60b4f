"""bash's word expansion: quotes, `~`, variables, substitutions, splitting and file names."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from glmlaunch.importer.read import limits
from glmlaunch.importer.read.shell.arithmetic import calculate
from glmlaunch.importer.read.shell.parameters import expand_parameter, subscript
from glmlaunch.importer.read.shell.patterns import expand_braces, unescape
from glmlaunch.importer.read.shell.variables import Variables
from glmlaunch.importer.read.shell_lexer import Lexer
from glmlaunch.importer.read.unknowns import first_marker

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^]]*)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)
_SIMPLE_PARAMETER = re.compile(r"\$([A-Za-z_]\w*|[-0-9@*#?$!])", re.ASCII)
_LITERAL = re.compile(r""".[^\\'"`$]*""", re.DOTALL)
_PLAIN_WORD = re.compile(r"[\w./:=,+-]+")
_TILDE = re.compile(r"~([\w.-]*)(?=/|$)")

Mode = Literal["bare", "string", "document"]


class Piece(NamedTuple):
    """Only `expanded` text is split. `break` parts the items of an array."""

    text: str
    kind: Literal["literal", "quoted", "expanded", "break"]


class Words:
    def __init__(self, variables: Variables, substitute: Callable[[str, Variables], str]) -> None:
        self.variables = variables
        self.context = variables.context
        self.place = variables.place
        self._substitute = substitute

    def fields(self, word: str) -> list[str]:
        """The arguments that a word of a command becomes."""
        self.context.spend(self.place, len(word))
        if _PLAIN_WORD.fullmatch(word):
            return [word]
        fields = [
            name
            for choice in expand_braces(word, self.place)
            for field in self._split(self._pieces(choice, "bare"))
            for name in self._file_names(field)
        ]
        limits.WORDS.check(len(fields), self.place)
        return fields

    def text(self, word: str, mode: Mode = "bare") -> str:
        return "".join(piece.text for piece in self._pieces(word, mode))

    def pattern(self, word: str, escape: Callable[[str], str] = glob.escape) -> str:
        return "".join(escape(text) if kind == "quoted" else text for text, kind in self._pieces(word, "bare"))

    def assign(self, word: str) -> None:
        found = ASSIGNMENT.fullmatch(word)
        assert found
        name, index, append, source = found.groups()
        if source.startswith("(") and source.endswith(")"):
            self._assign_array(name, source[1:-1], bool(append))
            return
        key = "0" if index is None else subscript(name, index, self)
        before = (self.variables.items(name) or {}).get(key, "") if append else ""
        value = self.text(re.sub(r":~(?=/)", ":$HOME", source) if "'" not in source and '"' not in source else source)
        self.variables.assign(name, before + value, key, source)

    def _assign_array(self, name: str, source: str, append: bool) -> None:
        items = dict(self.variables.held(name).items) if append else {}
        following = max((int(key) + 1 for key in items if re.fullmatch("[0-9]{1,19}", key)), default=0)
        for token in Lexer(source, self.place).tokens():
            words = Words(Variables(self.variables.surroundings, self.variables.state, token.place), self._substitute)
            if keyed := re.fullmatch(r"\[([^]]*)\]=(.*)", token.text, re.DOTALL):
                items[subscript(name, keyed[1], words)] = words.text(keyed[2])
            elif token.kind == "word":
                for field in words.fields(token.text):
                    items[str(following)] = field
                    following += 1
            limits.WORDS.check(len(items), self.place)
        self.variables.store(name, items)

    def _pieces(self, word: str, mode: Mode) -> list[Piece]:
        pieces, length = [], 0
        with self.context.nested(self.place):
            for piece in self._scan(word, mode):
                length += len(piece.text)
                limits.VALUE_LENGTH.check(length, self.place)
                pieces.append(piece)
        self.context.spend(self.place, length + len(word) + 16 * len(pieces))
        return pieces

    def _scan(self, word: str, mode: Mode) -> Iterator[Piece]:
        lexer, at, bare = Lexer(word, self.place), 0, mode == "bare"
        if bare and word.startswith(("<(", ">(")):
            yield Piece(self.variables.unknown(word, "it is the output of a command"), "quoted")
            return
        if bare and (tilde := _TILDE.match(word)):
            yield Piece(os.path.expanduser(tilde[0]) if tilde[1] else self.text("$HOME"), "quoted")
            at = tilde.end()
        while at < len(word):
            char = word[at]
            if simple := _SIMPLE_PARAMETER.match(word, at):
                end = simple.end()
                yield from self._parameter(simple[1], mode)
            elif char in "\\`" or word.startswith(("${", "$("), at) or (bare and word.startswith(("'", "$'"), at)):
                end = lexer.end_of(at)
                yield from self._construct(word[at:end], mode)
            elif char == '"' and mode != "document":
                end = lexer.end_of(at)
                inside = word[at + 1 : end - 1]
                yield from self._pieces(inside, "string") if inside else [Piece("", "quoted")]
            elif bare and word.startswith('$"', at):
                end = at + 1
            else:
                literal = _LITERAL.match(word, at)
                assert literal
                end = literal.end()
                yield Piece(literal[0], "literal" if bare else "quoted")
            at = end

    def _construct(self, source: str, mode: Mode) -> Iterator[Piece]:
        kind: Literal["expanded", "quoted"] = "expanded" if mode == "bare" else "quoted"
        if source.startswith("\\"):
            escapes = mode == "bare" or source[1:] in ("$", "`", "\\") or (source[1:] == '"' and mode == "string")
            if source != "\\\n":
                yield Piece(source[1:] if escapes else source, "quoted")
        elif source.startswith(("'", "$'")):
            yield Piece(source[1:-1] if source[0] == "'" else unescape(source[2:-1]), "quoted")
        elif source.startswith("${"):
            yield from self._parameter(source[2:-1], mode)
        elif source.startswith("$((") and source.endswith("))"):
            yield Piece(calculate(self.text(source[3:-2], "string"), self.variables), kind)
        else:
            commands = re.sub(r"\\([$`\\])", r"\1", source[1:-1]) if source[0] == "`" else source[2:-1]
            yield Piece(self._substitute(commands, self.variables), kind)

    def _parameter(self, inside: str, mode: Mode) -> Iterator[Piece]:
        values = expand_parameter(inside, self)
        if isinstance(values, str):
            pieces = self._pieces(values, "bare" if mode == "bare" else "string")
            yield from (Piece(text, "expanded" if kind == "literal" else kind) for text, kind in pieces)
            if not values and mode != "bare":
                yield Piece("", "quoted")
            return
        for at, text in enumerate(values):
            if at:
                yield Piece(" ", "break")
            yield Piece(text, "expanded" if mode == "bare" else "quoted")

    def _split(self, pieces: list[Piece]) -> list[list[Piece]]:
        separators = self.variables.items("IFS") or {"0": " \t\n"}
        blanks = re.escape("".join(char for char in separators.get("0", "") if char in " \t\n")) or r"\0"
        others = re.escape("".join(char for char in separators.get("0", "") if char not in " \t\n")) or r"\0"
        gap = re.compile(f"[{blanks}]*+([{others}])[{blanks}]*+|[{blanks}]+")
        fields: list[list[Piece]] = [[]]
        for piece in pieces:
            if piece.kind == "break":
                fields.append([])
            elif piece.kind != "expanded":
                fields[-1].append(piece)
            else:
                # The split alternates text with the separator after it, which is None for blanks alone.
                for at, part in enumerate(gap.split(piece.text)):
                    if at % 2:
                        fields[-1] += [Piece("", "quoted")] if part else []
                        fields.append([])
                    elif part:
                        fields[-1].append(Piece(part, "literal"))
        return [field for field in fields if field]

    def _file_names(self, field: list[Piece]) -> list[str]:
        text = "".join(piece.text for piece in field)
        wild = any(kind == "literal" and re.search(r"[*?[]", part) for part, kind in field)
        # Tensor patterns are full of wildcards and match no file, so only what looks like a path is looked up.
        is_path = ("/" in text and "=" not in text and "://" not in text) or text.endswith(".gguf")
        if not wild or not is_path or self.variables.state.no_globs or first_marker(text):
            return [text]
        if self.variables.surroundings.container:
            return [self.variables.unknown(text, "its pattern matches files inside the container")]
        pattern = "".join(glob.escape(part) if kind == "quoted" else part for part, kind in field)
        folder = self.variables.path(".")
        names = []
        if not first_marker(folder) and sum(map(glob.has_magic, pattern.split("/"))) <= limits.WILD_FOLDERS:
            self.context.spend(self.place, 100 * limits.CHARACTERS_PER_STEP)
            names = sorted(islice(glob.iglob(pattern, root_dir=folder), limits.WORDS.most + 1))
        return names or [self.variables.unknown(text, "no file here matches its pattern")]
