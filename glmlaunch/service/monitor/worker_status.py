"""Each of a profile's workers, as `status` shows it."""

from dataclasses import dataclass

from glmlaunch.core.measurement import Summary
from glmlaunch.engine import rpc
from glmlaunch.engine.rpc import State, Worker
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.workers import attached_to


@dataclass(frozen=True)
class WorkerStatus:
    """`state` is in-use by the profile's server, lost by it, or else free, busy or unreachable.

    The figures are sums over its devices. Only a free worker tells what it has free.
    """

    address: str
    state: str
    detail: str
    total_mib: int | None
    free_mib: int | None
    peak_mib: int | None
    round_trip_ms: float | None


def worker_statuses(launcher: Launcher, server_pid: int | None, record: Summary | None) -> list[WorkerStatus]:
    """`record` is the measurement of the rung that runs, or that would start."""
    attached = attached_to([server_pid]) if server_pid and launcher.workers else set()
    if record and len(used := rpc.addresses(record.setup.gpus)) < len(launcher.workers):
        # The server lets go of a worker that --device leaves out.
        attached &= set(used)
    measured = _measured_mib(record) if record else []
    if len(measured) != len(launcher.workers):
        measured = [(None, None)] * len(launcher.workers)
    return [
        WorkerStatus(
            worker.address,
            _state(worker, is_attached=worker.address in attached),
            worker.why,
            sum(size for size, _ in worker.devices) if worker.is_free else total,
            sum(free for _, free in worker.devices) if worker.is_free else None,
            peak,
            worker.round_trip_ms,
        )
        for worker, (total, peak) in zip(launcher.workers, measured, strict=True)
    ]


def _state(worker: Worker, *, is_attached: bool) -> str:
    """A server that has lost its worker stays healthy until its next request."""
    if not is_attached:
        return worker.state.value
    return "in-use" if worker.state is State.BUSY else "lost"


def _measured_mib(record: Summary) -> list[tuple[int | None, int | None]]:
    """Each worker's total and peak, in order."""
    sums: list[tuple[int | None, int | None]] = []
    pairs = list(zip(record.setup.gpus, record.memory.devices, strict=False))
    for address in rpc.addresses(record.setup.gpus):
        own = [(gpu, device) for gpu, device in pairs if gpu.worker == address]
        sums.append((sum(gpu.total_mib for gpu, _ in own), sum(device.vram_mib or 0 for _, device in own)))
    return sums
