"""Which shared libraries a program would load, as its own loader says."""

import logging
import re
import struct
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

_PT_INTERP = 3


@dataclass(frozen=True)
class Libraries:
    """A program's shared libraries.

    `found` maps the name that was asked for to its path; `complaint` is the loader's, if it gave up.
    """

    found: dict[str, str]
    missing: list[str]
    complaint: str = ""


def interpreter(path: str) -> str | None:
    """The dynamic loader of a 64-bit ELF program; None for a static one. ValueError for any other file."""
    with open(path, "rb") as file:
        header = file.read(64)
        if len(header) < 64 or header[:5] != b"\x7fELF\x02":
            raise ValueError("not a 64-bit ELF file")
        order = "<" if header[5] == 1 else ">"
        table, entry_size, entries = struct.unpack_from(f"{order}Q14xHH", header, 32)
        try:
            for index in range(entries):
                file.seek(table + index * entry_size)
                kind, offset, size = struct.unpack(f"{order}I4xQ16xQ", file.read(40))
                if kind == _PT_INTERP:
                    file.seek(offset)
                    return file.read(min(size, 4096)).rstrip(b"\0").decode()
        except (struct.error, OverflowError, OSError):
            raise ValueError("a damaged ELF file") from None
    return None


def libraries(loader: str, path: str, env: Mapping[str, str], cwd: str) -> Libraries:
    """What `ldd` does, without its shell: the loader resolves every library and runs none of their code."""
    logging.getLogger(__name__).debug("run %s %s to list its libraries", loader, path)
    traced = subprocess.run(
        [loader, path] if "musl" not in loader else [loader, "--list", path],
        env={**env, "LD_TRACE_LOADED_OBJECTS": "1"},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )
    found, missing = {}, []
    for line in traced.stdout.splitlines():
        if line.endswith("=> not found"):
            missing.append(line.split()[0])
        elif row := re.fullmatch(r"\t(?!linux-vdso|linux-gate)(?:(\S+) => )?(.+) \(0x[0-9a-f]+\)", line):
            found[row[1] or row[2].rpartition("/")[2]] = row[2] if row[2].startswith("/") else f"{cwd}/{row[2]}"
    complaint = traced.stderr.strip() or f"the loader ended with status {traced.returncode}"
    return Libraries(found, list(dict.fromkeys(missing)), complaint if traced.returncode else "")
