"""The build's own forecast: what `--fit on` logs before it reads a weight."""

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from glmlaunch.core.command import Command
from glmlaunch.engine.llamacpp import log as server_log
from glmlaunch.engine.server import ChildServer, private
from glmlaunch.errors import RunFailed

_DONE = re.compile(r"projected to use \d+ MiB of (host|device) memory")
_TABLE = "memory breakdown [MiB]"
_ROW = re.compile(r"\| +- (\S+)[^|]*\|.*?\d+ = +(\d+) \+ +(\d+) \+ +(\d+)\)?(?: \+ +-?\d+)? *\|")
_TIMEOUT_S = 300
# llama.cpp logs from a thread, so a segfault can overtake the line that gives its reason.
_MOST_TRIES = 5
# What a CUDA build has vector attention kernels for, unless it says otherwise.
_DEFAULT_FAST_KV = ("f16-f16", "bf16-bf16", "q8_0-q8_0", "q4_0-q4_0")


@dataclass(frozen=True)
class Parts:
    """MiB in one place. `mtp` is the draft's own context, and its model if it has one."""

    weights: float = 0
    kv: float = 0
    compute: float = 0
    mtp: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.kv + self.compute + self.mtp

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Parts":
        return Parts(*(part * factor for part in astuple(self)))

    def __sub__(self, other: "Parts") -> "Parts":
        return self + other * -1


@dataclass(frozen=True)
class Projection:
    """The build's forecast of each device and of the host.

    `fast_kv` has the K-V pairs with a fast attention kernel; None where all have one, or nothing says.
    `derived` marks device figures that were worked out from a projection on the CPU.
    """

    devices: tuple[Parts, ...]
    host: Parts
    has_draft: bool = False
    fast_kv: tuple[str, ...] | None = None
    derived: bool = False


def projection_log(command: Command) -> str:
    """The lines that matter, from a server that is stopped as soon as it has written them."""
    if not command.table.get("--fit"):
        raise RunFailed("this build has no --fit.", "Update llama.cpp, or just probe.")
    for _ in range(_MOST_TRIES):
        log, status = _run_until_projected(command)
        if status != -signal.SIGSEGV or _DONE.search(log) or server_log.error_line(log):
            break
    if not _DONE.search(log):
        if bad_argument := server_log.bad_argument(log):
            raise server_log.rejected(bad_argument)
        ending = server_log.explain_exit(log, status, loaded=False).message if status else server_log.error_line(log)
        why = ending or "the server logged none"
        raise RunFailed(
            f"{why.rstrip('.')}.", "A load would most likely fail too. Check the rung and the profile's flags."
        )
    head = log[: log.index("projected to use")]
    return "\n".join(line for line in head.splitlines() if re.search(r"system_info|breakdown", line))


def _run_until_projected(command: Command) -> tuple[str, int | None]:
    """The log, and the exit status if the server ended by itself."""
    deadline, status = time.monotonic() + _TIMEOUT_S, None
    with ChildServer(private(command).with_values({"--fit": "on"}), patience_s=0) as server:
        while not _DONE.search(server.log) and "fitting params to free memory took" not in server.log:
            if (status := server.wait(0.01)) is not None or time.monotonic() > deadline:
                break
    return server.log, status


def parse_projection(log: str, devices: Sequence[str], *, shares_model: bool) -> Projection:
    """The first table is the model's. A second is the draft's, which repeats the weights when it `shares_model`."""
    tables = [_places(text, devices) for text in log.split(_TABLE)[1:3]]
    if not tables:
        raise RunFailed("The build's projection has no memory breakdown.", "Update glmlaunch, or just probe.")
    places = tables[0]
    if len(tables) > 1:
        extras = (extra.total - (extra.weights if shares_model else 0) for extra in tables[1])
        places = [replace(parts, mtp=extra) for parts, extra in zip(places, extras, strict=True)]
    return Projection(tuple(places[:-1]), places[-1], len(tables) > 1, _fast_kv(log, devices))


def _places(table: str, devices: Sequence[str]) -> list[Parts]:
    """Each device's row, then all the others together: Host, and buffer types such as CPU_REPACK."""
    places = [Parts()] * (len(devices) + 1)
    rows = _ROW.findall(table)
    for name, *sizes in rows:
        places[devices.index(name) if name in devices else -1] += Parts(*map(float, sizes))
    return places


def _fast_kv(log: str, devices: Sequence[str]) -> tuple[str, ...] | None:
    if not any(device.startswith(("CUDA", "ROCm")) for device in devices) or "FA_ALL_QUANTS = 1" in log:
        return None
    if listed := re.search(r"\bFA_QUANTS = (\S+)", log):
        return None if listed[1] == "all" else tuple(re.split(r"[,;]", listed[1]))
    return _DEFAULT_FAST_KV
