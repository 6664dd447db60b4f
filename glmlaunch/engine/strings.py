"""Find text in a build's files."""

import mmap
import os
import re


def search(path: str, pattern: re.Pattern[bytes]) -> list[bytes]:
    """Every match in a file, without reading all of it into memory."""
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return pattern.findall(content)
