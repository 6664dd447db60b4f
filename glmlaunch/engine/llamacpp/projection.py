"""The build's own forecast: what `--fit on` logs before it reads a weight."""

import re
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.engine import log as server_log
from glmlaunch.engine.projection import TIMEOUT_S, Parts, Projection
from glmlaunch.engine.server import ChildServer, private
from glmlaunch.errors import RunFailed
from glmlaunch.text import duration

_DONE = re.compile(r"projected to use \d+ MiB of (host|device) memory")
_TABLE = "memory breakdown [MiB]"
_ROW = re.compile(r"\| +- (\S+)[^|]*\|.*?\d+ = +(\d+) \+ +(\d+) \+ +(\d+)\)?(?: \+ +-?\d+)? *\|")
FIT_ENDED = "fitting params to free memory took"
# llama.cpp logs from a thread, so a segfault can overtake the line that gives its reason.
_MOST_TRIES = 5
# What a CUDA build has vector attention kernels for, unless it says otherwise.
_DEFAULT_FAST_KV = ("f16-f16", "bf16-bf16", "q8_0-q8_0", "q4_0-q4_0")


def projection_log(command: Command, timeout_s: float = TIMEOUT_S) -> str:
    """The lines that matter, from a server that is stopped as soon as it has written them."""
    if not command.table.get(Setting.FIT):
        raise RunFailed("this build has no --fit.", "Update llama.cpp, or probe the rung without a plan.")
    for _ in range(_MOST_TRIES):
        log, status = log_until(private(command).with_values({Setting.FIT: "on"}), _is_projected, timeout_s)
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


def _is_projected(log: str) -> bool:
    return bool(_DONE.search(log)) or FIT_ENDED in log


def log_until(command: Command, is_done: Callable[[str], bool], timeout_s: float) -> tuple[str, int | None]:
    """The log of a server that is stopped once it `is_done`, and the exit status if it ended by itself."""
    deadline, status = time.monotonic() + timeout_s, None
    with ChildServer(command, patience_s=0) as server:
        while not is_done(server.log) and (status := server.wait(0.02)) is None:
            if time.monotonic() > deadline:
                raise RunFailed(f"the server gave no answer in {duration(timeout_s)}.", "Try the command by hand.")
    return server.log, status


def parse_projection(log: str, devices: Sequence[str], *, shares_model: bool) -> Projection:
    """The first table is the model's. A second is the draft's, which repeats the weights when it `shares_model`."""
    tables = [_places(text, devices) for text in log.split(_TABLE)[1:3]]
    if not tables:
        raise RunFailed(
            "The build's log does not say how much memory it needs.", "Update glmlaunch, or probe the rung."
        )
    places = tables[0]
    if len(tables) > 1:
        extras = (extra.total - (extra.weights if shares_model else 0) for extra in tables[1])
        places = [replace(parts, mtp=extra) for parts, extra in zip(places, extras, strict=True)]
    threads = int(found[1]) if (found := re.search(r"n_threads = (\d+)", log)) else None
    return Projection(tuple(places[:-1]), places[-1], len(tables) > 1, _fast_kv(log, devices), threads=threads)


def _places(table: str, devices: Sequence[str]) -> list[Parts]:
    """Each device's row, then all the others together: Host, and buffer types such as CPU_REPACK."""
    places = [Parts()] * (len(devices) + 1)
    for name, *sizes in _ROW.findall(table):
        places[devices.index(name) if name in devices else -1] += Parts(*map(float, sizes))
    return places


def _fast_kv(log: str, devices: Sequence[str]) -> tuple[str, ...] | None:
    if not any(device.startswith(("CUDA", "ROCm")) for device in devices) or "FA_ALL_QUANTS = 1" in log:
        return None
    if listed := re.search(r"\bFA_QUANTS = (\S+)", log):
        return None if listed[1] == "all" else tuple(re.split(r"[,;]", listed[1]))
    return _DEFAULT_FAST_KV
