"""Hashes of whole files, and of samples from files too large to read at every launch."""

import hashlib
import os
import zlib
from functools import partial
from pathlib import Path

from glmlaunch.host.cache import Cache

_BLOCKS, _BLOCK_BYTES = 128, 64 * 1024
SAMPLING = "sha256-128x64KiB-even"
_STRIPES, _READ_BYTES = 8, 4 * 2**20


def file_hash(path: str, cache: Cache, algorithm: str = "sha256") -> str:
    def read() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()

    return cache.about(algorithm, [path], read)


def checksum(path: Path) -> str:
    """For finding damage in many gigabytes quickly: the size, and a CRC of each part, from a thread each."""
    from glmlaunch.host.background import in_background

    def crc(start: int) -> int:
        value = 0
        with path.open("rb") as file:
            for offset in range(start, min(start + stripe, size), _READ_BYTES):
                value = zlib.crc32(os.pread(file.fileno(), _READ_BYTES, offset), value)
        return value

    size = path.stat().st_size
    stripe = (size // (_STRIPES * _READ_BYTES) + 1) * _READ_BYTES
    parts = [in_background(partial(crc, start)) for start in range(0, size, stripe)]
    return " ".join([str(size), *(f"{part.result():08x}" for part in parts)])


def known_hash(path: str, cache: Cache) -> str | None:
    """The SHA-256 that `file_hash` has already found, without reading the file."""
    return cache.known("sha256", path) or None


def sampled_hash(descriptor: int, size: int) -> str:
    """Evenly spaced blocks from the first byte to the last; all of a file of 8 MiB or less."""
    digest = hashlib.sha256()
    # Read-ahead would fetch megabytes around each block.
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    last = max(size - _BLOCK_BYTES, 0)
    for index in range(_BLOCKS):
        digest.update(os.pread(descriptor, _BLOCK_BYTES, last * index // (_BLOCKS - 1)))
    return digest.hexdigest()
