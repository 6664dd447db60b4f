"""Where the weights go, in llama.cpp's words: written as flags, and read from what `--fit on` logs."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagTable, Setting
from glmlaunch.engine.llamacpp.projection import FIT_ENDED, log_until
from glmlaunch.engine.server import private

HOST = "CPU"
_LAYER = re.compile(r"layer +\d+ assigned to device (\w+)")
_OVERRIDDEN = re.compile(r"tensor (\S+) \(.*\) buffer type overridden to (\S+)")
_PLACED = re.compile(r"offloaded \d+/\d+ layers|model buffer size")
_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.([^.]+)")
_DEBUG_LEVEL = "5"


def split_flag(layers: Sequence[int], table: FlagTable) -> Flag:
    """Shares that add up to the number of layers, the output's included, give each device just that many."""
    return Flag(table.spelling(Setting.TENSOR_SPLIT), (",".join(map(str, layers)),))


def override_flags(places: Mapping[str, str], table: FlagTable) -> list[Flag]:
    """One -ot that puts each tensor of a block, such as `blk.3.ffn_up_exps`, on its device or the `HOST`."""
    kinds: dict[tuple[int, str], set[str]] = {}
    for tensor, place in places.items():
        if found := _BLOCK_TENSOR.match(tensor):
            kinds.setdefault((int(found[1]), place), set()).add(found[2])
    blocks: dict[tuple[str, str], list[str]] = {}
    for (block, place), names in sorted(kinds.items()):
        blocks.setdefault(("|".join(sorted(names)), place), []).append(str(block))
    patterns = [rf"blk\.({'|'.join(numbers)})\.({names})\.={place}" for (names, place), numbers in blocks.items()]
    return [Flag(table.spelling(Setting.OVERRIDE_TENSOR), (",".join(patterns),))] if patterns else []


def fitted_flags(
    command: Command, devices: Sequence[str], free_mib: Sequence[int], timeout_s: float
) -> list[Flag] | None:
    """The flags that fix what `--fit on` would choose, leaving `free_mib` on each device. None if it gives up.

    The server is stopped before it reads a weight.
    """
    table = command.table
    asked = private(command, _DEBUG_LEVEL).without(
        ["--n-cpu-moe", Setting.GPU_LAYERS, Setting.LOAD_MODE, Setting.LOCK_MEMORY, Setting.NO_MMAP]
    )
    # --numa keeps it from prefetching the whole file.
    values = {Setting.FIT: "on", Setting.FIT_HEADROOM: ",".join(map(str, free_mib)), "--numa": "distribute"}
    log, _ = log_until(asked.with_values(values), _is_placed, timeout_s)
    if not _is_placed(log) or "failed to fit params" in log:
        return None
    loaded = log.rpartition(FIT_ENDED)[2]
    layers = Counter(_LAYER.findall(loaded))
    on_gpus = [layers[device] for device in devices]
    flags = override_flags({name: _place(buffer) for name, buffer in _OVERRIDDEN.findall(loaded)}, table)
    if layers[HOST]:
        flags.append(Flag(table.spelling(Setting.GPU_LAYERS), (str(sum(on_gpus)),)))
    if len(devices) > 1 and any(on_gpus):
        flags.append(split_flag(on_gpus, table))
    return flags


def _is_placed(log: str) -> bool:
    return FIT_ENDED in log and bool(_PLACED.search(log.rpartition(FIT_ENDED)[2]))


def _place(buffer: str) -> str:
    """The loader turns an override to the CPU into a pinned or repacked buffer by itself."""
    return HOST if buffer.startswith((HOST, "AMX")) or buffer.endswith("_Host") else buffer
