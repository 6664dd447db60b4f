"""Undo what terminals, blogs and word processors do to a command. Line numbers stay as they are."""

import re

from glmlaunch.engine.engines import LLAMA_CPP

_SPACES = dict.fromkeys((0xA0, 0x2007, 0x2009, 0x202F, 0x3000), " ") | dict.fromkeys((0x200B, 0x2060, 0xFEFF, 0xAD), "")
_HYPHENS = dict.fromkeys((0x2010, 0x2011, 0x2212), "-")
_DASHED_FLAG = re.compile(r"(?<![^\s\"'(\[=,])(-?[\u2013\u2014][-\u2013\u2014]?)([A-Za-z][\w-]*|(?=\d)|(?= ))")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_QUOTE = re.compile('["\u201c\u201d\u201e\u2018\u2019]')
_PROMPT = re.compile(r"[ \t]*(?:(?:\([\w.-]+\) )?(?:[\w.-]+@[\w.-]+:[^\s$#]*[$#]|\[[\w.-]+@[^\]]*\][$#]|\$)) +")


def straighten(text: str) -> str:
    text = _COLOUR.sub("", text)
    if text.isascii():
        return text
    text = _DASHED_FLAG.sub(_hyphens, text.translate(_SPACES | _HYPHENS))
    return "\n".join(map(_straight_quotes, text.split("\n")))


def _hyphens(found: re.Match[str]) -> str:
    """One long dash may have been `-` or `--`; the flag's name says which."""
    dashes, name = found.groups()
    if not name:
        before = found.string[max(0, found.start() - 80) : found.start()].rpartition("\n")[2]
        is_prose = before.strip() and found.string[found.end()] == " "
        return found[0] if is_prose else "-"
    short = len(dashes) == 1 and (len(name) == 1 or LLAMA_CPP.known_flags().get(f"-{name}"))
    return ("-" if short and not LLAMA_CPP.known_flags().get(f"--{name}") else "--") + name


def _straight_quotes(line: str) -> str:
    """Apostrophes, and curly quotes between straight ones, are content."""
    inside = False

    def straight(found: re.Match[str]) -> str:
        nonlocal inside
        at = found.start()
        if found[0] == '"':
            inside = not inside
        elif not inside and found[0] in "\u201c\u201d\u201e":
            return '"'
        elif not inside and not (line[at - 1 : at].isalpha() and line[at + 1 : at + 2].isalpha()):
            return "'"
        return found[0]

    return _QUOTE.sub(straight, line)


def without_fences(text: str) -> str:
    """Of Markdown with fenced code, only the code."""
    lines = text.split("\n")
    fences = [at for at, line in enumerate(lines) if re.fullmatch(r"```[\w-]*", line.strip())]
    if len(fences) < 2 or text.startswith("#!"):
        return text
    code = {at for start, end in zip(fences[::2], fences[1::2], strict=False) for at in range(start + 1, end)}
    return "\n".join(line if at in code else "" for at, line in enumerate(lines))


def without_prompts(text: str) -> str:
    lines = text.split("\n")
    prompted = False
    for at, line in enumerate(lines):
        if prompt := _PROMPT.match(line):
            lines[at], prompted = line[prompt.end() :], True
        elif prompted and lines[at - 1].endswith("\\") and re.match(r">\s+-", line):
            lines[at] = line[1:]
    return "\n".join(lines)
