"""Where a server's log says that its memory lies."""

import math
import re
from collections.abc import Sequence

from glmlaunch.core.setup import Gpu
from glmlaunch.engine.log import device_buffers

_EXPERT_CACHE = re.compile(r"(\S+) MoE cache size = +([\d.]+) MiB")
_PROJECTOR_WEIGHTS = re.compile(r"load_hparams: model size: +([\d.]+) MiB")
_PROJECTOR_DEVICE = re.compile(r"(?:clip|mtmd)\w*: (?:CLIP )?using (\S+) backend")
_PROMPT_CACHE = re.compile(r"cache state: \d+ prompts, ([\d.]+) MiB")
_CHECKPOINT = re.compile(r"created context checkpoint (\d+) of (\d+) .*size = ([\d.]+) MiB")
_SPLIT_TENSORS = "Meta("


def on_gpus(log: str, gpus: Sequence[Gpu]) -> list[float]:
    """Each one's MiB: its buffers, its expert cache and a projector's weights."""
    sizes = device_buffers(log)
    extras = [(device, float(size)) for device, size in _EXPERT_CACHE.findall(log)]
    if (weights := _PROJECTOR_WEIGHTS.search(log)) and (devices := _PROJECTOR_DEVICE.findall(log)):
        extras.append((devices[-1], float(weights[1])))
    for device, size in extras:
        sizes[device] = sizes.get(device, 0) + size
    # With tensors split across the GPUs, the log has one figure: that of the GPU with the largest share.
    split = sum(size for name, size in sizes.items() if name.startswith(_SPLIT_TENSORS))
    return [sizes.get(_buffer_name(gpu), 0) + split for gpu in gpus]


def _buffer_name(gpu: Gpu) -> str:
    """A worker's buffers are numbered within that worker."""
    return f"RPC{gpu.worker_device}[{gpu.worker}]" if gpu.worker else gpu.device


def host_buffers_mib(log: str) -> int:
    return math.ceil(sum(size for name, size in device_buffers(log).items() if name.endswith("_Host")))


def prompt_cache_mib(log: str) -> int:
    """The most that the prompt cache held."""
    return math.floor(max(map(float, _PROMPT_CACHE.findall(log)), default=0))


def prompt_cache_now_mib(log: str) -> float | None:
    """None where the log does not say, or has lost its last word on it."""
    sizes = _PROMPT_CACHE.findall(log.rpartition(" lines left out]")[2])
    return float(sizes[-1]) if sizes else None


def checkpoints_mib(log: str) -> int:
    """What one slot's checkpoints take once it has all that it may. Recurrent and sliding-window models make them."""
    return math.ceil(max((int(most) * float(size) for _, most, size in _CHECKPOINT.findall(log)), default=0))


def held_checkpoints_mib(log: str) -> int:
    """The most that one slot's checkpoints took at once."""
    return math.floor(max((int(count) * float(size) for count, _, size in _CHECKPOINT.findall(log)), default=0))
