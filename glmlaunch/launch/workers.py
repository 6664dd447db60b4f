"""A profile's RPC workers: their devices for the setup, and whether they can be used now."""

from collections.abc import Collection, Sequence

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Failure, Summary
from glmlaunch.core.setup import Gpu
from glmlaunch.engine import rpc
from glmlaunch.engine.build import Build
from glmlaunch.engine.devices import accepts_worker
from glmlaunch.engine.rpc import State, Worker
from glmlaunch.errors import ErrorKind, Mismatch, NotNow
from glmlaunch.gate.differences import is_same_gpu
from glmlaunch.home.records import Records

# A round trip is much worse at this many times the measured one, and this much more, which a busy machine can add.
_WORSE_TIMES, _WORSE_BY_MS = 3, 1.0
# A worker frees its last server's memory before it answers the next.
PATIENCE_BEFORE_A_LOAD_S = 10


def worker_gpus(build: Build, workers: Sequence[Worker], records: Records) -> tuple[Gpu, ...]:
    """One that doesn't answer is taken as it was last measured, so that the gate works beside the running server."""
    for worker in workers:
        if worker.is_free and not accepts_worker(build, worker):
            raise Mismatch(
                f"The worker {worker.address} speaks protocol {worker.protocol}, which this build does not.",
                "Run ggml-rpc-server and llama-server from one version of llama.cpp.",
                kind=ErrorKind.WORKER,
            )
    return rpc.as_gpus([one if one.is_free else _as_measured(one, workers, records) for one in workers])


def _as_measured(worker: Worker, workers: Sequence[Worker], records: Records) -> Worker:
    """By its address, or else by its place in the list."""
    for record in sorted(records.summaries(), key=lambda record: record.id, reverse=True):
        then = rpc.addresses(record.setup.gpus)
        if worker.address in then or len(then) == len(workers):
            address = worker.address if worker.address in then else then[workers.index(worker)]
            own = [gpu for gpu in record.setup.gpus if gpu.worker == address]
            totals = {gpu.worker_device or 0: gpu.total_mib for gpu in own}
            devices = tuple((totals.get(index, 0), 0) for index in range(max(totals) + 1))
            return Worker(worker.address, worker.state, protocol=own[0].protocol or "", devices=devices)
    raise worker.refusal


def require_free(gpus: Sequence[Gpu]) -> list[Worker]:
    """The workers of these devices, asked afresh, just before a load that is to be recorded with them."""
    workers = rpc.ask_all(rpc.addresses(gpus), PATIENCE_BEFORE_A_LOAD_S)
    if blocked := first_obstacle(workers):
        raise blocked.refusal
    now = {(gpu.worker, gpu.worker_device): gpu for gpu in rpc.as_gpus(workers)}
    for gpu in gpus:
        if gpu.worker and not is_same_gpu(gpu, now.get((gpu.worker, gpu.worker_device))):
            raise NotNow(f"The worker {gpu.worker} has just changed.", "Try again.", kind=ErrorKind.WORKER)
    return workers


def lost_worker(gpus: Sequence[Gpu]) -> Failure:
    """The server's last words don't say which one it lost."""
    workers = rpc.ask_all(rpc.addresses(gpus))
    gone = [worker.address for worker in workers if not worker.is_free] or [worker.address for worker in workers]
    return Failure(cause="worker", message=f"the server lost the worker {' or '.join(gone)}; its log there says why")


def cut_off_worker(gpus: Sequence[Gpu]) -> Failure | None:
    """A server waits in silence for a worker that the network has lost."""
    gone = [address for address in rpc.addresses(gpus) if not rpc.is_reachable(address)]
    return Failure(cause="worker", message=f"the worker {' and '.join(gone)} was cut off") if gone else None


def in_use(command: Command, workers: Sequence[Worker]) -> Sequence[Worker]:
    return workers if command.value(Setting.WORKERS) else ()


def first_obstacle(workers: Sequence[Worker], leaving: Collection[int] = ()) -> Worker | None:
    """An unreachable worker, else one that is busy with any server but `leaving`, which is stopped first."""
    released = attached_to(leaving) if leaving else set()
    blocked = [one for one in workers if not one.is_free and not (one.state is State.BUSY and one.address in released)]
    return min(blocked, key=lambda worker: worker.state is State.BUSY, default=None)


def attached_to(pids: Collection[int]) -> set[str]:
    """The workers that these servers were started with."""
    from glmlaunch.engine.process import Server

    servers = filter(None, map(Server.at, pids))
    return {address for server in servers for address in (server.value(Setting.WORKERS) or "").split(",")}


def slower_links(workers: Sequence[Worker], gpus: Sequence[Gpu], record: Summary) -> list[str]:
    """`gpus` are today's, which stand in the record's order."""
    then = {gpu.worker: device.round_trip_ms for gpu, device in zip(gpus, record.memory.devices, strict=False)}
    return [
        f"A round trip to {worker.address} takes {now:.2f} ms, and took {before:.2f} ms in the probe: "
        "expect slower decode."
        for worker in workers
        if (now := worker.round_trip_ms) and (before := then.get(worker.address))
        if now > max(before * _WORSE_TIMES, before + _WORSE_BY_MS)
    ]
