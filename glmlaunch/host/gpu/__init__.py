"""Every reading of a GPU. Each function answers with nothing where no source does."""

from collections.abc import Sequence

from glmlaunch.core.setup import Gpu
from glmlaunch.host.gpu import nvml
from glmlaunch.host.gpu.reading import Card, Reading

__all__ = ["Card", "Reading", "cards", "computing_pids", "driver_version", "held_mib", "read"]


def cards() -> list[Card]:
    return nvml.cards()


def read(gpu: Gpu) -> Reading | None:
    return nvml.read(gpu.uuid) if gpu.uuid else None


def held_mib(pid: int) -> int | None:
    """What one process holds on all cards."""
    held = [reading.processes.get(pid) for card in cards() if (reading := nvml.read(card.uuid))]
    return sum(used or 0 for used in held) or None


def computing_pids(gpu: Gpu) -> set[int]:
    """The processes that compute on a card, which leaves out a desktop."""
    return nvml.computing_pids(gpu.uuid) if gpu.uuid else set()


def driver_version(gpus: Sequence[Gpu]) -> str | None:
    return nvml.driver_version() if any(gpu.uuid for gpu in gpus) else None
