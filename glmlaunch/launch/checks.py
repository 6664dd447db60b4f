"""The checks of this moment and this environment, which come after the gate has admitted a launch."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Task
from glmlaunch.engine.rpc import State
from glmlaunch.errors import ErrorKind, GlmlaunchError, NotNow
from glmlaunch.gate.differences import system_differences
from glmlaunch.host import ports
from glmlaunch.launch.access import access_of, is_local, require_allowed
from glmlaunch.launch.conversation import shared_pool_warning
from glmlaunch.launch.ram import ram_warning, require_ram
from glmlaunch.launch.refusals import as_change, wrong_answers
from glmlaunch.launch.resources import require_address, require_vram
from glmlaunch.launch.standing import Standing
from glmlaunch.launch.workers import first_obstacle, in_use, slower_links

Status = Literal["pass", "warn", "fail", "skipped"]
Result = tuple[Status, str]


@dataclass(frozen=True)
class Check:
    """One line of `verify`. `error` is there when it failed."""

    name: str
    status: Status
    detail: str
    error: GlmlaunchError | None = field(default=None, compare=False)


class Passing(Exception):
    """An obstacle that can be gone by the time of the real start, such as a taken port."""

    def __init__(self, error: GlmlaunchError) -> None:
        self.error = error


def run_check(name: str, standing: Standing, check: Callable[[], Result], *, strict: bool = False) -> Check:
    """Without `strict`, a passing obstacle is a warning."""
    try:
        found = Check(name, *check())
    except Passing as passing:
        error = passing.error
        found = Check(name, "fail", error.message, error) if strict else Check(name, "warn", error.message)
    except GlmlaunchError as error:
        found = Check(name, "fail", error.message, as_change(standing.launcher, standing.target, error))
    logging.getLogger(__name__).debug("check %s: %s, %s", name, found.status, found.detail)
    return found


def circumstances(standing: Standing, *, strict: bool, leaving: Collection[int] = ()) -> Iterator[Check]:
    """`leaving` are the PIDs of a server that is stopped first, whose port and memory count as free."""
    checks: dict[str, Callable[[], Result]] = {
        "records": lambda: _records(standing),
        "answers": lambda: _answers(standing),
        "system": lambda: _system(standing),
        "environment": lambda: _environment(standing),
        "api_key": lambda: _api_key(standing),
        "port": lambda: _port(standing, leaving),
        "workers": lambda: _workers(standing, leaving),
        "memory": lambda: _memory(standing, leaving),
        "ram": lambda: _ram(standing, leaving),
        "prompt_cache": lambda: _conversations(standing, leaving),
    }
    return (run_check(name, standing, check, strict=strict) for name, check in checks.items())


def _records(standing: Standing) -> Result:
    history = standing.launcher.history(standing.target)
    if history.damaged:
        return "warn", "\n".join(damaged.problem for damaged in history.damaged[-3:])
    return "pass", f"{len(history.records)} read, none damaged"


def _system(standing: Standing) -> Result:
    record = standing.decision.record
    if record is None or record.reported:
        return "skipped", "no measured record to compare with"
    if found := system_differences(record.setup, standing.prepared.setup):
        return "warn", "The system changed since the probe, so its speed and memory may differ: " + "; ".join(
            map(str, found[:5])
        ) + "."
    return "pass", "driver, system libraries, CPU and RAM are as measured"


def _environment(standing: Standing) -> Result:
    warning = standing.launcher.dropped_warning()
    return ("warn", warning) if warning else ("pass", "no stray variable")


def _api_key(standing: Standing) -> Result:
    home, profile = standing.launcher.home, standing.launcher.profile
    access = access_of(home, profile, standing.prepared.command)
    require_allowed(home, profile, access)
    if access.lacking:
        raise Passing(access.lacking)
    if access.has_key:
        return "pass", "set"
    why = ", and only this machine can connect" if is_local(profile.host) else ": open_to_network is set"
    return "pass", f"none{why}"


def _answers(standing: Standing) -> Result:
    if standing.failed_fidelity:
        return "warn", wrong_answers(standing.target, standing.decision)
    return "pass", "no check has found them wrong"


def _port(standing: Standing, leaving: Collection[int]) -> Result:
    host, port = standing.launcher.profile.host, standing.launcher.profile.port
    try:
        require_address(standing.launcher, leaving)
    except GlmlaunchError as error:
        raise Passing(error) from None
    return "pass", f"{ports.address(host, port)} is free"


def _workers(standing: Standing, leaving: Collection[int]) -> Result:
    workers = in_use(standing.prepared.command, standing.launcher.workers)
    if not workers:
        return "skipped", "none in use"
    blocked, gpus = first_obstacle(workers, leaving), standing.prepared.setup.gpus
    if blocked:
        raise Passing(blocked.refusal) if blocked.state is State.BUSY else blocked.refusal
    if standing.decision.record and (slower := slower_links(workers, gpus, standing.decision.record)):
        return "warn", "\n".join(slower)
    trips = [f"{one.address} answers in {one.round_trip_ms:.2f} ms" for one in workers if one.is_free]
    return "pass", "; ".join(trips) or "in use by the server that is being replaced"


def _memory(standing: Standing, leaving: Collection[int]) -> Result:
    gpus, decision = standing.prepared.setup.gpus, standing.decision
    if not (gpus and any(decision.need_mib)):
        return "skipped", "no measured VRAM to compare with" if gpus else "no GPU in use"
    if all(device.source == "log" for record in decision.passes for device in record.memory.devices):
        # The log leaves out what the driver takes, so its need is set against the build's own figure of what is free.
        gpus = tuple(gpu.model_copy(update={"pci": None}) for gpu in gpus)
    # What a worker in use has free can't be asked; the check before this one has said so.
    workers = in_use(standing.prepared.command, standing.launcher.workers)
    silent = {worker.address for worker in workers if not worker.is_free}
    asked = {gpu: need for gpu, need in zip(gpus, decision.need_mib, strict=False) if gpu.worker not in silent}
    try:
        found = require_vram(standing.launcher.build, list(asked), list(asked.values()), standing.target.rung, leaving)
    except NotNow as error:
        raise error if error.kind == ErrorKind.ABSENT else Passing(error) from None
    return ("pass", found) if found else ("skipped", "its workers can't be asked now")


def _ram(standing: Standing, leaving: Collection[int]) -> Result:
    need, prepared = standing.ram_need, standing.prepared
    if not need.peak:
        return "skipped", "no measured RAM to compare with"
    try:
        found = require_ram(need, prepared.setup.gpus, standing.target.rung, leaving)
    except NotNow as error:
        raise Passing(error) from None
    warning = ram_warning(need, standing.prompt_cache(leaving).largest_mib, leaving)
    return ("warn", warning) if warning else ("pass", found)


def _conversations(standing: Standing, leaving: Collection[int]) -> Result:
    if not standing.decision.passes:
        return "skipped", "no measured launch to size it for"
    if standing.record.task is not Task.TEXT:
        return "skipped", "it writes no text"
    cache, command = standing.prompt_cache(leaving), standing.prepared.command
    warnings = [cache.warning(standing.record.speed.prefill_tps), shared_pool_warning(command)]
    if any(warnings):
        return "warn", " ".join(filter(None, warnings))
    if not command.table.get(Setting.PROMPT_CACHE):
        return "skipped", "this build has no prompt cache"
    return "pass", f"a conversation of {command.window:,} tokens outlasts a side request"
