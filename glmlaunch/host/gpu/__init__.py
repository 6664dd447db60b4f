"""Every reading of a GPU. Each function answers with nothing where no source does."""

from collections.abc import Collection, Sequence

from glmlaunch.core.setup import Gpu
from glmlaunch.host.gpu import drm, nvml
from glmlaunch.host.gpu.reading import Card as Card
from glmlaunch.host.gpu.reading import Reading as Reading

# A desktop keeps a card about this busy.
_IDLE_PERCENT = 10


# NVIDIA's cards, and AMD's and Intel's.
cards, other_cards = nvml.cards, drm.cards


def read(gpu: Gpu, pids: Collection[int] | None = None) -> Reading | None:
    """With `pids`, other processes may be left out, which is quicker."""
    if gpu.uuid:
        return nvml.read(gpu.uuid)
    return drm.read(gpu.pci, gpu.total_mib, integrated=gpu.integrated, pids=pids) if gpu.pci else None


def set_aside_mib(gpu: Gpu) -> int:
    """What the firmware gave an integrated GPU. It is no part of the RAM that the kernel counts."""
    return next((card.total_mib or 0 for card in other_cards() if card.pci == gpu.pci), 0)


def held_mib(pid: int) -> int | None:
    """What one process holds on all cards."""
    readings = [nvml.read(card.uuid) for card in cards()]
    readings += [drm.read(card.pci, 0, integrated=card.integrated, pids=[pid]) for card in other_cards()]
    return sum(reading.processes.get(pid) or 0 for reading in readings if reading) or None


def computing_pids(gpu: Gpu) -> set[int]:
    """The processes that compute on a card, which leaves out a desktop."""
    return nvml.computing_pids(gpu.uuid) if gpu.uuid else set()


def is_busy(gpu: Gpu) -> bool:
    """Whether anything computes on a card now. Only NVIDIA's tell."""
    return bool(gpu.uuid and nvml.busy_percent(gpu.uuid) > _IDLE_PERCENT)


def throttling(gpu: Gpu) -> list[str]:
    """What holds a card's clock down now. Only NVIDIA's tell."""
    return nvml.throttling(gpu.uuid) if gpu.uuid else []


def driver_version(gpus: Sequence[Gpu]) -> str | None:
    return nvml.driver_version() if any(gpu.uuid for gpu in gpus) else None
