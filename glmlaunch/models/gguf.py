"""Read one GGUF header, within fixed bounds of time and memory.

`gguf.GGUFReader` takes ten seconds on GLM-4.7's vocabulary, which this skips over.
"""

import hashlib
import math
import os
import struct
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from glmlaunch.errors import BadInput, ErrorKind

MAX_HEADER_BYTES = 80 * 2**20
# GLM-4.7 has fewer than 2,000 tensors.
MAX_KEYS = 5_000
MAX_TENSORS = 20_000
# Twice the tokens and merges of Gemma 4, the largest vocabulary among llama.cpp's own. Each takes time to skip.
MAX_STRINGS = 1_600_000

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_CHUNK = 2**20
_LONGEST_KEPT_TEXT = 256

# Elements and bytes in one block, by ggml type.
BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66), 17: (256, 74),
    18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1),
    25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip

Scalar = int | float | bool | str


class _Tensor(NamedTuple):
    name: str
    kind: int
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Header:
    """A GGUF file's header.

    `metadata` has the numbers, the short texts and the SHA-256 of each list of texts, such as the vocabulary.
    `tensors` has the bytes of each. `listed` is the table of tensors, which starts at byte `listed_at` of the file.
    """

    metadata: dict[str, Scalar]
    tensors: dict[str, int]
    sha256: str
    listed: list[_Tensor]
    listed_at: int


def bad_model(path: str, why: str, hint: str = "Download the file again.") -> BadInput:
    return BadInput(f"{path} {why}.", hint, kind=ErrorKind.BAD_MODEL)


def read_header(descriptor: int, path: str) -> Header:
    return _Reader(descriptor, path).header()


def _sizes(tensors: list[_Tensor], data_bytes: int) -> dict[str, int]:
    """Any type that we don't know, such as ik_llama.cpp's many, fills the room up to the next tensor."""
    ordered = sorted(tensors, key=lambda tensor: tensor.offset)
    sizes, seen = {}, dict[tuple[int, tuple[int, ...]], int]()
    for tensor, following in zip_longest(ordered, ordered[1:]):
        if tensor.kind in BLOCK_SIZES:
            elements, block_bytes = BLOCK_SIZES[tensor.kind]
            sizes[tensor.name] = math.prod(tensor.shape) // elements * block_bytes
        elif following:
            sizes[tensor.name] = seen[tensor.kind, tensor.shape] = following.offset - tensor.offset
        else:
            # The file's end would hide that it is cut short, so a like tensor tells the size where there is one.
            sizes[tensor.name] = seen.get((tensor.kind, tensor.shape), max(data_bytes - tensor.offset, 0))
    return {tensor.name: sizes[tensor.name] for tensor in tensors}


class _Reader:
    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path = descriptor, path
        self.size = os.fstat(descriptor).st_size
        self.buffer = bytearray()
        self.at = 0
        self.strings_left = MAX_STRINGS

    def header(self) -> Header:
        start = os.pread(self.descriptor, 64, 0)
        if b"git-lfs" in start:
            raise bad_model(self.path, "is a Git LFS pointer, not the model", "Fetch the file with `git lfs pull`.")
        if not start.startswith(b"GGUF"):
            raise bad_model(
                self.path, "is not a GGUF file" if start else "is empty", "Check the path and the download."
            )
        _, version, tensor_count, key_count = self.unpack("4sIQQ")
        if version not in (2, 3):
            raise bad_model(self.path, f"has GGUF version {version}, which llama.cpp does not read here")
        if tensor_count > MAX_TENSORS or key_count > MAX_KEYS:
            raise self.absurd(f"{tensor_count:,} tensors and {key_count:,} keys")
        pairs = ((self.name(), self.value()) for _ in range(key_count))
        metadata = {key: value for key, value in pairs if value is not None}
        listed_at = self.at
        listed = [self.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.absurd(f"an alignment of {alignment}")
        data_start = self.at + -self.at % alignment
        tensors = _sizes(listed, self.size - data_start)
        needed = data_start + max((each.offset + tensors[each.name] for each in listed), default=0)
        if tensors and needed > self.size:
            raise bad_model(self.path, f"is truncated: it has {self.size:,} bytes of {needed:,}")
        digest = hashlib.sha256(memoryview(self.buffer)[: self.at]).hexdigest()
        return Header(metadata, tensors, digest, listed, listed_at)

    def absurd(self, what: str) -> BadInput:
        return bad_model(self.path, f"has a damaged header: it claims {what}")

    def fill(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise self.absurd(f"a length of {end:,} bytes or more")
        while len(self.buffer) < end:
            chunk = os.pread(self.descriptor, _CHUNK, len(self.buffer)) if end <= self.size else b""
            if not chunk:
                raise bad_model(self.path, f"is truncated: it ends inside its header, after {self.size:,} bytes")
            self.buffer += chunk

    def advance(self, count: int) -> int:
        start, self.at = self.at, self.at + count
        self.fill(self.at)
        return start

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from(f"<{layout}", self.buffer, self.advance(struct.calcsize(f"<{layout}")))

    def text(self) -> str | None:
        (length,) = self.unpack("Q")
        start = self.advance(length)
        return self.buffer[start : self.at].decode(errors="replace") if length <= _LONGEST_KEPT_TEXT else None

    def name(self) -> str:
        if name := self.text():
            return name
        raise self.absurd("a name that is empty or endless")

    def value(self) -> Scalar | None:
        (kind,) = self.unpack("I")
        if kind in _SCALARS:
            return self.unpack(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.text()
        item, count = self.unpack("IQ") if kind == _ARRAY else (kind, 0)
        if item in _SCALARS:
            self.advance(count * struct.calcsize(f"<{_SCALARS[item]}"))
        elif item == _STRING:
            start = self.at
            self.skip_strings(count)
            return hashlib.sha256(self.buffer[start : self.at]).hexdigest()
        else:
            raise self.absurd(f"a value of type {item}")
        return None

    def skip_strings(self, count: int) -> None:
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.absurd(f"a list of {count:,} strings")
        # The hot loop of a cold start: a vocabulary has half a million of these.
        buffer, at, length_at = self.buffer, self.at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            try:
                at += 8 + length_at(buffer, at)[0]
            except (struct.error, OverflowError, IndexError):
                self.fill(at + 8)
                at += 8 + length_at(buffer, at)[0]
        self.advance(at - self.at)

    def tensor(self) -> _Tensor:
        name = self.name()
        (dimensions,) = self.unpack("I")
        if dimensions > 4:
            raise self.absurd(f"a tensor of {dimensions:,} dimensions")
        *shape, kind, offset = self.unpack(f"{dimensions}QIQ")
        return _Tensor(name, kind, tuple(shape), offset)
