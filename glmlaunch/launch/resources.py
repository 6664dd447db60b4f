"""What a launch needs at this moment: its address, and its VRAM."""

from collections.abc import Collection, Sequence

from glmlaunch.core.setup import Gpu
from glmlaunch.engine import rpc
from glmlaunch.engine.build import Build
from glmlaunch.engine.devices import free_vram
from glmlaunch.errors import ErrorKind, NotNow
from glmlaunch.host import ports
from glmlaunch.host.gpu import Reading
from glmlaunch.host.processes import describe
from glmlaunch.launch.launcher import Launcher
from glmlaunch.text import mib


def require_address(launcher: Launcher, leaving: Collection[int] = ()) -> None:
    """`leaving` are the PIDs of a server that will be stopped first."""
    port = launcher.profile.port
    for one in ports.hosts(launcher.profile.host):
        holder = ports.holder(one, port, launcher.build.engine.socket_option)
        if holder and not holder.listens and not leaving:
            raise NotNow(
                f"{ports.address(one, port)} is still held by a connection that is open, or has just ended.",
                "Try again in a minute, or choose another port.",
                kind=ErrorKind.PORT,
            )
        if holder and holder.listens and holder.pid not in leaving and (holder.pid or not _listens(leaving, one, port)):
            raise NotNow(
                f"{ports.address(one, port)} is taken by {describe(holder.pid)}.",
                "Stop that process, or choose another port.",
                kind=ErrorKind.PORT,
            )


def _listens(pids: Collection[int], host: str, port: int) -> bool:
    """Another user's sockets are hidden, but its command line is not."""
    from glmlaunch.engine.process import Server

    servers = filter(None, map(Server.at, pids))
    return any(host in ports.hosts(one.host) if ports.is_unix_socket(host) else one.port == port for one in servers)


def vram_available(build: Build, gpus: Sequence[Gpu], leaving: Collection[int] = ()) -> list[int | None]:
    """The MiB that each GPU will have free once `leaving` are gone; None where that can't be told."""
    return [_available(gpu, reading, leaving) for gpu, reading in zip(gpus, free_vram(build, gpus), strict=True)]


def _available(gpu: Gpu, reading: Reading | None, leaving: Collection[int]) -> int | None:
    if reading is None:
        return None
    own = [used for pid, used in reading.processes.items() if pid in leaving]
    if leaving and not any(own) and _may_hide_memory(gpu, reading, is_listed=bool(own)):
        return None
    return reading.free_mib + sum(used or 0 for used in own)


def _may_hide_memory(gpu: Gpu, reading: Reading, *, is_listed: bool) -> bool:
    """Whether a process for which the card shows no memory could still hold some."""
    lists_processes = gpu.uuid is not None and bool(reading.processes)
    return is_listed or not lists_processes


def require_vram(
    build: Build, gpus: Sequence[Gpu], need_mib: Sequence[int], rung: object, leaving: Collection[int] = ()
) -> str:
    """Say what is free against what is needed, or raise if that is too little."""
    found = []
    for gpu, need, reading in zip(gpus, need_mib, free_vram(build, gpus), strict=False):
        free = _available(gpu, reading, leaving)
        if reading is None or free is None:
            found.append(f"{gpu.place} needs {mib(need)}; what will be free can't be told")
            continue
        if free < need:
            if gpu.worker and not (worker := rpc.ask(gpu.worker)).is_free:
                raise worker.refusal
            others = sorted(((used or 0, pid) for pid, used in reading.processes.items() if pid not in leaving))
            holders = [f"{describe(pid)} holds {mib(used) if used else 'some'}" for used, pid in others[::-1][:4]]
            raise NotNow(
                f"{rung} needs {mib(need)} on {gpu.place}, and {mib(free)} are free: "
                f"{', '.join(holders) or 'the driver does not say who holds the rest'}.",
                "Stop what holds the memory, or choose a smaller rung.",
                kind=ErrorKind.VRAM,
            )
        found.append(f"{gpu.place} needs {mib(need)} of {mib(free)} free")
    return "; ".join(found)
