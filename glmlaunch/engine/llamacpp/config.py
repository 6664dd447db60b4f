"""llama.cpp's system-wide config.ini, which no flag or variable can switch off."""

import re
from pathlib import Path

_SECTIONS_THAT_APPLY = ("*", "default")


def applied_keys(path: Path) -> list[str]:
    """The keys that every llama-server would take from it: those above the first section, or in one that applies."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    keys, applies = [], True
    for line in text.splitlines():
        if section := re.match(r"\s*\[\s*([^\]]*?)\s*\]", line):
            applies = section[1] in _SECTIONS_THAT_APPLY
        elif applies and (key := re.match(r"\s*([A-Za-z_][\w.-]*)\s*=", line)) and key[1] != "version":
            keys.append(key[1])
    return keys
