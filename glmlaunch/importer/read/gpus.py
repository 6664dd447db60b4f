"""The NVIDIA GPUs that a container is given, as the variable that picks them without one."""

import re
from collections.abc import Sequence

_CDI_PREFIX = "nvidia.com/gpu="


def of_option(value: str) -> tuple[str, ...]:
    """Of `--gpus`, as in `all`, `2` or `"device=1,3"`."""
    value = value.replace('"', "")
    if listed := re.search(r"device=((?:[^,=]+(?:,|$))+)", value):
        return tuple(filter(None, listed[1].split(",")))
    return first(value.removeprefix("count=").partition(",")[0])


def of_device(value: str) -> tuple[str, ...]:
    """Of `--device`, which names a GPU as `nvidia.com/gpu=1`."""
    return (value.removeprefix(_CDI_PREFIX),) if value.startswith(_CDI_PREFIX) else ()


def first(count: str) -> tuple[str, ...]:
    return tuple(map(str, range(int(count)))) if re.fullmatch("[0-9]{1,2}", count) else ("all",)


def visible(given: Sequence[str], inside: str | None) -> str | None:
    """CUDA_VISIBLE_DEVICES on the host. `inside` is the container's own, which counts among those `given`."""
    if not given or "all" in given:
        return inside
    if given[0] in ("none", "void", ""):
        return ""
    # A container numbers its GPUs in the host's order, however they were listed.
    ordered = sorted(given, key=lambda name: name.zfill(3))
    if inside is None:
        return ",".join(ordered)
    by_number = {str(number): name for number, name in enumerate(ordered)}
    picked = (by_number.get(name) if name.isdigit() else name for name in inside.replace(" ", "").split(","))
    return ",".join(filter(None, picked))
