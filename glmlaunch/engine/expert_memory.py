"""What the log says of the experts in host memory: whether they are locked and cached, and the cache's hit rate."""

import re

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.overlay import Overlay
from glmlaunch.engine.engines import engine_of

# The load mode that copies the host's experts into memory which the GPU can read directly.
LOCKED = "none"
# A batch of fewer tokens stays on the CPU, and a larger one has the experts uploaded.
OFFLOAD_VARIABLE = "GGML_OP_OFFLOAD_MIN_BATCH"

_CACHE_SIZE = re.compile(r"(\S+) MoE cache size = +([\d.]+) MiB")
_CACHE_LEFT_OUT = re.compile(
    r"no layer has all of its experts in host memory|MoE cache budget is too small for \d+ layers"
)
_HITS = re.compile(r"llama_moe_cache: [^\n]*?hits = (\d+), misses = (\d+)")
_HOST_WEIGHTS = re.compile(r"(CPU|\w+_Host) +model buffer size = *([\d.]+) MiB")
_LOAD_SETTINGS = (Setting.LOAD_MODE, Setting.NO_MMAP)
_LOCKING_BACK_ENDS = ("CUDA", "ROCm", "Vulkan", "SYCL")


def is_locked(command: Command) -> bool:
    return engine_of(command.table).locks_experts(command)


def cache_hit_rate(log: str) -> float | None:
    """The server logs it at a clean exit."""
    counts = [(int(hits), int(misses)) for hits, misses in _HITS.findall(log)]
    asked = sum(map(sum, counts))
    return round(sum(hits for hits, _ in counts) / asked, 4) if asked else None


def not_applied(command: Command, overlay: Overlay, log: str) -> str | None:
    """Why a loaded server is not the variant: it goes on in silence without the cache, or without locking them."""
    varied = {command.table.canonical(setting.name) for setting in overlay.settings}
    if command.table.canonical(Setting.EXPERT_CACHE) in varied and command.number(Setting.EXPERT_CACHE, 0):
        if left_out := _CACHE_LEFT_OUT.search(log):
            return f"the server ran without its expert cache: {left_out[0]}"
        if not _CACHE_SIZE.search(log):
            return "the server made no expert cache"
    can_lock = (command.value(Setting.DEVICE) or "").startswith(_LOCKING_BACK_ENDS)
    if can_lock and is_locked(command) and varied & set(map(command.table.canonical, _LOAD_SETTINGS)):
        sizes = _HOST_WEIGHTS.findall(log)
        pageable = sum(float(size) for kind, size in sizes if kind == "CPU")
        locked = sum(float(size) for kind, size in sizes if kind != "CPU")
        if pageable > locked:
            return "the experts in host memory were not locked"
    return None
