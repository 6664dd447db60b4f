"""Text as people save it, and as they like to read it."""

import codecs
import re

from glmlaunch.errors import BadInput

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def decode(raw: bytes, source: object) -> str:
    """UTF-8 or UTF-16 with any line ending, as clean text. `source` names the file in an error."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not UTF-8 text.", "Save the file as UTF-8.") from None
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def mib(amount: float) -> str:
    return f"{round(amount):,} MiB"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `30m` or `1h30m`."""
    typed = text.lower().replace(" ", "")
    part = r"(\d+(?:\.\d+)?)(min|[smh]|$)"
    if not re.fullmatch(f"(?:{part})+", typed):
        raise BadInput(f"'{text}' is not a length of time.", "Write it as 90s, 30m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, typed))
