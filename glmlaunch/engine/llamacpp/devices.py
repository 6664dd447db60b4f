"""The GPUs that a build sees, matched to the machine's cards."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from glmlaunch.core.setup import Gpu
from glmlaunch.engine.build import Build
from glmlaunch.errors import ErrorKind, NotNow, did_you_mean
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine
from glmlaunch.host.gpu import Card, Reading

_ROW = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
# Accelerators that compute in host memory.
_NOT_GPUS = ("BLAS", "CPU", "AMX", "ZenDNN", "zDNN", "Accelerate")


class Listed(NamedTuple):
    device: str
    name: str
    total_mib: int
    free_mib: int


def parse_devices(text: str) -> list[Listed]:
    rows = [Listed(device, name, int(total), int(free)) for device, name, total, free in _ROW.findall(text)]
    return [row for row in rows if not row.device.startswith(_NOT_GPUS)]


def list_devices(build: Build, env: Mapping[str, str], *, fresh: bool = False) -> list[Listed]:
    """Asking starts the driver, so it is asked once a boot. Its free figures hold only when `fresh`."""
    given = [machine.gpu_nodes(), {name: value for name, value in env.items() if _picks_devices(name)}]
    topic = "devices" if env == build.env else "all-devices"
    rows = build.remember(topic, lambda: build.engine.list_devices(build, env), given=given, fresh=fresh)
    return [Listed(*row) for row in rows]


def _picks_devices(name: str) -> bool:
    return name.startswith(("CUDA_", "GGML_", "HIP_", "ROCR_", "HSA_", "VK_", "ONEAPI_", "LD_", "MESA_"))


def find_gpus(build: Build, named: str | None, *, fresh: bool = False) -> tuple[Gpu, ...]:
    """The devices in `--device`, or else all of the first back end: two back ends can list one card twice."""
    if named == "none":
        return ()
    listed = list_devices(build, build.env, fresh=fresh)
    cards = _cards_by_device(build, listed, fresh)
    gpus = {row.device: _gpu(row, cards.get(row.device)) for row in listed}
    if named is None:
        first = next((gpu.backend for gpu in gpus.values()), None)
        return tuple(gpu for gpu in gpus.values() if gpu.backend == first)
    for device in named.split(","):
        if device not in gpus:
            if not fresh:
                return find_gpus(build, named, fresh=True)
            raise NotNow(
                f"--device names {device}, which is absent: the build lists {', '.join(gpus) or 'no GPU'}.",
                f"{did_you_mean(device, gpus)}Check the driver, or correct --device in the profile.",
                kind=ErrorKind.ABSENT,
            )
    return tuple(gpus[device] for device in named.split(","))


def _gpu(row: Listed, card: Card | None) -> Gpu:
    if card is None:
        return Gpu(device=row.device, name=row.name, total_mib=row.total_mib)
    return Gpu(device=row.device, name=card.name, total_mib=card.total_mib, uuid=card.uuid, pci=card.pci)


def _cards_by_device(build: Build, listed: Sequence[Listed], fresh: bool) -> dict[str, Card]:
    cuda = [row for row in listed if row.device.startswith("CUDA")]
    others = [row for row in listed if row not in cuda and "NVIDIA" in row.name]
    if not cuda and not others:
        return {}
    cards, visible = host_gpu.cards(), build.env.get("CUDA_VISIBLE_DEVICES")
    if visible is None or len(cards) == 1:
        return match_by_name(cuda, cards) | match_by_name(others, cards)
    # An index there counts in CUDA's order, fastest first, which only the unfiltered list shows.
    unfiltered = {name: value for name, value in build.env.items() if name != "CUDA_VISIBLE_DEVICES"}
    in_cuda_order = match_by_name(list_devices(build, unfiltered, fresh=fresh), cards)
    matched = match_by_name(others, cards)
    for row, entry in zip(cuda, (entry.strip() for entry in visible.split(",")), strict=False):
        by_uuid = next((card for card in cards if entry and card.uuid.startswith(entry)), None)
        if card := by_uuid or in_cuda_order.get(f"CUDA{entry}"):
            matched[row.device] = card
    return matched


def match_by_name(listed: Sequence[Listed], cards: Sequence[Card]) -> dict[str, Card]:
    """Like cards keep their PCI order in every back end, so the nth of a name is NVML's nth."""
    left, matched = list(cards), {}
    for row in listed:
        if card := next((card for card in left if card.name == row.name), None):
            left.remove(card)
            matched[row.device] = card
    return matched


def free_vram(build: Build, gpus: Sequence[Gpu]) -> list[Reading | None]:
    """What is free on each GPU now: from NVML, with who holds the rest, or else from the build."""
    readings = [host_gpu.read(gpu) for gpu in gpus]
    if all(readings):
        return readings
    rows = list_devices(build, build.env, fresh=True)
    listed = {row.device: Reading(row.free_mib, {}) for row in rows if row.total_mib}
    return [reading or listed.get(gpu.device) for gpu, reading in zip(gpus, readings, strict=True)]
