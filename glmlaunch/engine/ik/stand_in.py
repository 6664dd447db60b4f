"""A small stand-in for a model, for the fork's dry run.

A dry run reserves one block for all weights, which the kernel refuses for a model larger than RAM. Mapping them is no
way out: they are then counted into the compute buffer. The stand-in is the model's header with only the experts that
one token uses, and with the large tensors in the smallest type. Its caches and buffers are those of the model.
"""

import re
import struct
from pathlib import Path

from glmlaunch.models.gguf import read_header
from glmlaunch.models.weights import shard_names

# A GGUF file starts with its magic and version, the number of its tensors, and then its keys.
_COUNT_AT, _KEYS_AT = 8, 16
_UINT32, _IQ1_S, _IQ1_S_BLOCK = 4, 19, 256
_LARGE_BYTES = 32 * 2**20
_PER_EXPERT = re.compile(r"_exps|ffn_gate_inp|exp_probs_b")


def write_stand_in(model: str, path: Path) -> dict[str, int]:
    """One sparse file stands in for all shards. Returns the bytes of each of the model's own tensors."""
    with open(model, "rb") as file:
        headers = [read_header(file.fileno(), model)]
        start = file.read(headers[0].listed_at)
    metadata = headers[0].metadata
    for shard in shard_names(model)[1:] if metadata.get("split.count") else ():
        with open(shard, "rb") as file:
            headers.append(read_header(file.fileno(), shard))
    sizes = {name: size for header in headers for name, size in header.tensors.items()}
    prefix = f"{metadata.get('general.architecture')}.expert_"
    experts, used, groups = (int(metadata.get(prefix + key, 0)) for key in ("count", "used_count", "group_count"))
    # Routing by groups looks at two experts of each.
    kept = min(experts, max(used, 2 * groups, 2))
    old, new = (f"{prefix}count".encode() + struct.pack("<II", _UINT32, count) for count in (experts, kept))
    keys = start[_KEYS_AT:].replace(old, new)
    with path.open("wb") as file:
        # Under another name of the same length, the key no longer sends the server looking for shards.
        file.write(start[:_COUNT_AT] + struct.pack("<Q", len(sizes)) + keys.replace(b"split.count", b"split.total"))
        for name, kind, (*shape, last), _ in (tensor for header in headers for tensor in header.listed):
            shape.append(kept if last == experts and _PER_EXPERT.search(name) else last)
            is_shrunk = sizes[name] > _LARGE_BYTES and shape[0] % _IQ1_S_BLOCK == 0
            file.write(struct.pack("<Q", len(name.encode())) + name.encode())
            file.write(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, _IQ1_S if is_shrunk else kind, 0))
        # Every tensor starts at offset 0, and the server only checks that it ends inside the file.
        file.truncate(file.tell() + max(sizes.values(), default=0) + _LARGE_BYTES)
    return sizes
