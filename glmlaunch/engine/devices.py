"""The GPUs that a build sees, matched to the machine's cards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from glmlaunch.core.setup import Gpu
from glmlaunch.engine import library, rpc
from glmlaunch.engine.build import Build
from glmlaunch.engine.llamacpp.helptext import parse_devices
from glmlaunch.engine.protocol import Listed
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine
from glmlaunch.host.gpu import Card, Reading

_MAKERS_NAMES = {"AMD": re.compile("AMD|Radeon"), "Intel": re.compile("Intel")}
# How far a back end's total can be from the driver's.
_TOTAL_SLACK = 0.05
_PICK_DEVICES = ("CUDA_", "GGML_", "HIP_", "ROCR_", "HSA_", "VK_", "ONEAPI_", "LD_", "MESA_")


def list_devices(build: Build, env: Mapping[str, str], *, fresh: bool = False) -> list[Listed]:
    """Asking starts the driver, so it is asked once a boot. Its free figures hold only when `fresh`."""
    topic = "devices" if env == build.env else "all-devices"
    rows = build.remember(topic, lambda: build.engine.list_devices(build, env), given=_depends_on(env), fresh=fresh)
    return [Listed(*row) for row in rows]


def _depends_on(env: Mapping[str, str]) -> list[Any]:
    return [machine.gpu_nodes(), {name: value for name, value in env.items() if name.startswith(_PICK_DEVICES)}]


def local_gpus(build: Build, *, fresh: bool = False) -> tuple[Gpu, ...]:
    """Every GPU of this machine that the build lists."""
    listed = list_devices(build, build.env, fresh=fresh)
    nvidia = _cards_by_device(build, listed, fresh)
    others = [row for row in listed if row.device not in nvidia]
    facts = _facts(build, others) if others else {}
    return tuple(_nvidia(row, nvidia[row.device]) if row.device in nvidia else _other(row, facts) for row in listed)


def _nvidia(row: Listed, card: Card) -> Gpu:
    total = card.total_mib or row.total_mib
    return Gpu(
        device=row.device, name=card.name, total_mib=total, uuid=card.uuid, pci=card.pci, integrated=card.integrated
    )


def _other(row: Listed, facts: Mapping[str, Sequence[Any]]) -> Gpu:
    integrated, pci = facts.get(row.device, (False, None))
    return Gpu(device=row.device, name=row.name, total_mib=row.total_mib, pci=pci, integrated=integrated)


def _facts(build: Build, listed: Sequence[Listed]) -> dict[str, Sequence[Any]]:
    """Whether each is integrated, and its PCI address: from the build's libraries, or else from the kernel's cards."""
    told = build.remember(
        "device-facts",
        lambda: library.device_facts(build.linked, build.executable, build.env),
        given=[*_depends_on(build.env), [(row.device, row.name) for row in listed]],
    )
    facts: dict[str, Sequence[Any]] = {}
    for row, card in match_by_maker(listed, host_gpu.other_cards()):
        integrated, pci = told.get(row.device, (card and card.integrated, None))
        facts[row.device] = bool(integrated), pci or (card and card.pci)
    return facts


def match_by_maker(listed: Sequence[Listed], cards: Sequence[Card]) -> list[tuple[Listed, Card | None]]:
    """A card by its maker and size, and the maker's integrated GPU where no card fits; None where that is unclear."""
    matched = []
    for row in listed:
        made = [card for card in cards if _MAKERS_NAMES[card.name].search(row.name)]
        alike = [card for card in made if _has_size(card, row.total_mib)]
        if not alike and not any(card.total_mib is None and not card.integrated for card in made):
            alike = [card for card in made if card.integrated]
        alike = alike or (made if len(made) == 1 else [])
        # Like cards keep their PCI order, unless some are hidden from the build.
        twins = [other for other in listed if _is_twin(other, row)]
        matched.append((row, alike[twins.index(row)] if len(alike) == len(twins) else None))
    return matched


def _has_size(card: Card, total_mib: int) -> bool:
    return not card.integrated and abs((card.total_mib or 0) - total_mib) <= total_mib * _TOTAL_SLACK


def _is_twin(one: Listed, other: Listed) -> bool:
    return one.name == other.name and one.device.rstrip("0123456789") == other.device.rstrip("0123456789")


def accepts_worker(build: Build, worker: rpc.Worker) -> bool:
    """Whether the build speaks a free worker's protocol. Only a yes is remembered, since a no can be a lost link."""

    def ask() -> bool:
        listed = parse_devices(build.ask("--rpc", worker.address, "--list-devices").stdout)
        return any(row.device.startswith(rpc.BACKEND) for row in listed)

    topic = f"protocol {worker.protocol}"
    return bool(build.remember(topic, ask) or build.remember(topic, ask, fresh=True))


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
    """What is free on each GPU now, and who holds the rest where the driver tells. A worker in use has nothing free."""
    workers = {worker.address: worker for worker in rpc.ask_all(rpc.addresses(gpus))}
    needs_list = any(not (gpu.uuid or gpu.worker) for gpu in gpus)
    listed = {row.device: row for row in list_devices(build, build.env, fresh=True)} if needs_list else {}
    readings: list[Reading | None] = []
    for gpu in gpus:
        if gpu.worker:
            readings.append(Reading(workers[gpu.worker].free_mib(gpu), {}))
        else:
            readings.append(host_gpu.read(gpu) if gpu.uuid else _without_nvml(gpu, listed.get(gpu.device)))
    return readings


def _without_nvml(gpu: Gpu, row: Listed | None) -> Reading | None:
    """ROCm's figure misses a desktop, and Intel's driver shows only this user's processes, so the lower one holds."""
    if row is None or row.name != gpu.name:
        raise NotNow(
            f"{gpu.name} ({gpu.device}) is gone from the build's list.", "Check the driver.", kind=ErrorKind.ABSENT
        )
    reading = host_gpu.read(gpu)
    if not row.total_mib:
        return reading
    return replace(reading, free_mib=min(reading.free_mib, row.free_mib)) if reading else Reading(row.free_mib, {})
