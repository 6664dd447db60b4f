"""The placement that `--fit on` would choose, read from its log."""

import re
from collections import Counter
from collections.abc import Sequence

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.engine.llamacpp.projection import FIT_ENDED, log_until
from glmlaunch.engine.placement import HOST, override_flags, split_flag
from glmlaunch.engine.server import private

_LAYER = re.compile(r"layer +\d+ assigned to device (\w+)")
_OVERRIDDEN = re.compile(r"tensor (\S+) \(.*\) buffer type overridden to (\S+)")
_PLACED = re.compile(r"offloaded \d+/\d+ layers|model buffer size")
_DEBUG_LEVEL = "5"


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
    """The loader turns an override to the CPU into a locked or repacked buffer by itself."""
    return HOST if buffer.startswith((HOST, "AMX")) or buffer.endswith("_Host") else buffer
