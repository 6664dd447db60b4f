"""The GPUs that a build of ik_llama.cpp sees. It has no --list-devices, but names them before it opens a model."""

import re
from collections.abc import Mapping

from glmlaunch.engine.protocol import Binary, Listed

_IN_USE = re.compile(r"using device ([A-Za-z]+)(\d+) - (\d+) MiB free")
_CUDA_CARD = r"Device {}: (.*), compute capability .*?(?:VRAM: (\d+) MiB)?$"
_VULKAN_CARD = r"ggml_vulkan: {} = (.*) \([^()]*\) \| uma()"


def list_devices(build: Binary, env: Mapping[str, str]) -> list[Listed]:
    # It binds its port first, and ends when it can't open the model.
    answer = build.ask("--model", "/dev/null/none", "--host", "127.0.0.1", "--port", "0", env=env)
    return parse_devices(answer.stdout + answer.stderr)


def parse_devices(log: str) -> list[Listed]:
    rows = []
    for backend, index, free in _IN_USE.findall(log):
        is_vulkan = backend == "Vulkan"
        card = re.search((_VULKAN_CARD if is_vulkan else _CUDA_CARD).format(index), log, re.MULTILINE)
        # What its Vulkan back end calls free is the size of the card's heap.
        total = free if is_vulkan else (card and card[2]) or 0
        rows.append(Listed(backend + index, card[1] if card else backend + index, int(total), int(free)))
    return rows
