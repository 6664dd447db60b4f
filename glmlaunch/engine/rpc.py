"""Ask an RPC worker what it offers.

A worker serves one client, and `--list-devices` waits for ever on a busy one. So the three questions that a launcher
has are put here, with a time limit.
"""

import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from glmlaunch.core.setup import Gpu
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.host import connections
from glmlaunch.host.processes import describe

BACKEND = "RPC"
PATIENCE_S = 2.0
_DEVICE_MEMORY, _HELLO, _DEVICE_COUNT = 11, 14, 15
# A hello lists the client's faster transports, here none. Before protocol 4 it is empty.
_HELLOS = (bytes(24), b"")
_ROUND_TRIPS = 5
_MOST_DEVICES, _LONGEST_ANSWER = 64, 1024
# A worker that answers a connection which was closed while it waited dies of SIGPIPE. After a reset it does not.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class State(StrEnum):
    FREE = "free"
    BUSY = "busy"
    UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Worker:
    """One worker at one moment. Only a free one has figures; for any other, `why` says what was seen.

    `devices` has each one's total and free MiB. `round_trip_ms` is the quickest of a few, which load disturbs least.
    """

    address: str
    state: State
    why: str = ""
    protocol: str = ""
    devices: tuple[tuple[int, int], ...] = ()
    round_trip_ms: float | None = None

    @property
    def is_free(self) -> bool:
        return self.state is State.FREE

    def free_mib(self, gpu: Gpu) -> int:
        index = gpu.worker_device or 0
        return self.devices[index][1] if index < len(self.devices) else 0

    @property
    def refusal(self) -> NotNow:
        if self.state is State.BUSY:
            hint = "A worker serves one server. Stop that one; if there is none, restart the worker."
        else:
            hint = "Start ggml-rpc-server there, check the network, or correct `workers` in the profile."
        return NotNow(f"The worker {self.address} is {self.state}: {self.why}.", hint, kind=ErrorKind.WORKER)


def ask_all(workers: Sequence[str], patience_s: float = PATIENCE_S) -> list[Worker]:
    """Side by side, so that silent ones cost one wait together."""
    if len(workers) < 2:
        return [ask(address, patience_s) for address in workers]
    from multiprocessing.pool import ThreadPool

    with ThreadPool(len(workers)) as pool:
        return pool.map(lambda address: ask(address, patience_s), workers)


def ask(address: str, patience_s: float = PATIENCE_S) -> Worker:
    host, _, port = address.rpartition(":")
    try:
        place = socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError):
        return Worker(address, State.UNREACHABLE, f"the name {host} does not resolve")
    if client := _local_server(*place):
        return Worker(address, State.BUSY, f"{client} is using it")
    for hello in _HELLOS:
        try:
            connection = socket.create_connection(place, patience_s)
        except TimeoutError:
            return Worker(address, State.UNREACHABLE, "no reply; it is cut off, or busy with a full queue")
        except OSError as error:
            return Worker(address, State.UNREACHABLE, str(error.strerror).lower())
        try:
            with connection:
                return _interview(connection, address, hello)
        except TimeoutError:
            return Worker(address, State.BUSY, "it takes a connection and does not answer")
        except (OSError, struct.error):
            continue
    return Worker(address, State.UNREACHABLE, "what listens there does not speak llama.cpp's RPC")


def is_reachable(address: str) -> bool:
    """Whether it takes a connection, as one that is busy does too."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), PATIENCE_S) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    except OSError:
        return False
    return True


def addresses(gpus: Sequence[Gpu]) -> list[str]:
    return list(dict.fromkeys(gpu.worker for gpu in gpus if gpu.worker))


def as_gpus(workers: Sequence[Worker]) -> tuple[Gpu, ...]:
    """Under the server's names, which count through all workers."""
    offered = [(worker, index, total) for worker in workers for index, (total, _) in enumerate(worker.devices)]
    return tuple(
        Gpu(
            device=f"{BACKEND}{number}", total_mib=total, worker=one.address, worker_device=index, protocol=one.protocol
        )
        for number, (one, index, total) in enumerate(offered)
    )


def _local_server(ip: str, port: int) -> str | None:
    """The server on this machine that is attached. Knowing it saves the wait, and a place in the worker's queue."""
    if not connections.is_connected(ip, port):
        return None
    from glmlaunch.engine.process import Server

    clients = connections.clients(ip, port)
    return next((describe(pid) for pid in clients if pid is None or Server.at(pid)), None)


def _interview(connection: socket.socket, address: str, hello: bytes) -> Worker:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    version = struct.unpack_from("3B", _call(connection, _HELLO, hello))
    trips = []
    for _ in range(_ROUND_TRIPS):
        started = time.perf_counter()
        (count,) = struct.unpack("<I", _call(connection, _DEVICE_COUNT, b""))
        trips.append(time.perf_counter() - started)
    if not 0 < count <= _MOST_DEVICES:
        raise ConnectionError
    devices = []
    for index in range(count):
        free, total = struct.unpack("<2Q", _call(connection, _DEVICE_MEMORY, struct.pack("<I", index)))
        devices.append((total // 2**20, free // 2**20))
    return Worker(address, State.FREE, "", ".".join(map(str, version)), tuple(devices), round(min(trips) * 1000, 3))


def _call(connection: socket.socket, command: int, body: bytes) -> bytes:
    connection.sendall(struct.pack("<BQ", command, len(body)) + body)
    with connection.makefile("rb") as answer:
        (size,) = struct.unpack("<Q", answer.read(8))
        if size > _LONGEST_ANSWER:
            raise ConnectionError
        return answer.read(size)
