"""A model on disk: its shards, their fingerprints, and what their headers say."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.setup import WeightFile
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.host.cache import Cache
from glmlaunch.host.files import file_error
from glmlaunch.host.hashes import SAMPLING, sampled_hash
from glmlaunch.models.gguf import Scalar, bad_model, read_header

# The tensors that --n-cpu-moe moves, with their block.
EXPERT_TENSOR = re.compile(r"blk\.(\d+)\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps")
EXTRA_SHARD = "extra shard"
# Given a file with only this tensor, the server does without the shard that holds it.
_LAYER_TABLE = "per_layer_token_embd.weight"
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class Weights:
    files: tuple[WeightFile, ...]
    metadata: dict[str, Scalar]
    tensors: dict[str, int]

    @property
    def path(self) -> str:
        return self.files[0].path

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def number(self, key: str) -> int:
        """`<architecture>.<key>`, or 0."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    @property
    def block_count(self) -> int:
        """Including the MTP head's blocks, which come last."""
        return self.number("block_count")

    @property
    def training_ctx(self) -> int:
        return self.number("context_length")


def open_weights(path: str, role: str, cache: Cache, named: Sequence[str] = ()) -> Weights:
    """Each of the `named` files stands in for the shard of the same name, or else is one more."""
    first = _shard(path, role, cache)
    shards, roles = {path: first}, {}
    others = _other_shards(path, first["metadata"])
    placed = {os.path.basename(each): each for each in named}
    numbered = {os.path.basename(each) for each in others}
    extras = {each: _shard(each, EXTRA_SHARD, cache) for each in named if os.path.basename(each) not in numbered}
    has_own_table = any(list(extra["tensors"]) == [_LAYER_TABLE] for extra in extras.values())
    for number, beside in enumerate(others, start=1):
        other = placed.get(os.path.basename(beside), beside)
        if has_own_table and not os.path.exists(other):
            continue
        shards[other] = _shard(other, f"{role}'s shard", cache)
        if shards[other]["metadata"].get("split.no") != number:
            raise bad_model(other, f"is not shard {number + 1} of {path}")
    for name, extra in extras.items():
        if name != path:
            shards[name], roles[name] = extra, EXTRA_SHARD
    files = tuple(WeightFile(role=roles.get(name, role), path=name, **shard["file"]) for name, shard in shards.items())
    tensors = {name: size for shard in shards.values() for name, size in shard["tensors"].items()}
    return Weights(files, first["metadata"], tensors)


def model_name(path: str) -> str:
    """Its file's name, without the shard's number and the suffix."""
    return re.sub(r"(?i)(-\d{5}-of-\d{5})?[.-]gguf$", "", os.path.basename(path))


def shard_names(first: str) -> list[str]:
    """Every shard that goes with a file, by its name alone."""
    name = _SHARD_NAME.fullmatch(first)
    if not name:
        return [first]
    return [f"{name[1]}-{number:05}-of-{name[3]}.gguf" for number in range(1, int(name[3]) + 1)] or [first]


def _other_shards(path: str, metadata: dict[str, Scalar]) -> list[str]:
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count < 2:
        return []
    name = _SHARD_NAME.fullmatch(path)
    if metadata.get("split.no"):
        first = f"{name[1]}-00001-of-{name[3]}.gguf" if name else "the first one"
        raise BadInput(f"{path} is not the first shard of its model.", f"Name {first}.")
    if not name or (int(name[2]), int(name[3])) != (1, count):
        raise bad_model(
            path,
            f"is the first of {count} shards, and its name does not say so",
            "Rename it to end in -00001-of-NNNNN.gguf.",
        )
    return shard_names(path)[1:]


def _shard(path: str, role: str, cache: Cache) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        if not os.path.isfile(path):
            raise BadInput(f"The {role} {path} is not a file.", "Name a .gguf file, or a split model's first shard.")
        with open(path, "rb") as file:
            header = read_header(file.fileno(), path)
            size = os.fstat(file.fileno()).st_size
            sample = sampled_hash(file.fileno(), size)
        fingerprint = {"size": size, "header_sha256": header.sha256, "sampling": SAMPLING, "sample_sha256": sample}
        return {"file": fingerprint, "metadata": header.metadata, "tensors": header.tensors}

    try:
        # A remembered header must not hide that the server could not open the file.
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        return cache.about("gguf", [path], read)
    except (FileNotFoundError, NotADirectoryError):
        raise NotNow(
            f"The {role} {path} is absent.",
            "Mount its disk, finish the download, or correct the path in the profile.",
            kind=ErrorKind.ABSENT,
        ) from None
    except OSError as error:
        raise file_error(f"read the {role}", path, error) from None
