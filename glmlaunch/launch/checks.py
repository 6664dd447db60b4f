"""The checks of this moment and this environment, which come after the gate has admitted a launch."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from glmlaunch.core.flags import Setting
from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.llamacpp.rpc import State
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow
from glmlaunch.gate.differences import device_choice, system_differences
from glmlaunch.host import ports
from glmlaunch.launch.gpus import has_card_and_integrated
from glmlaunch.launch.inputs import has_api_key, open_tools
from glmlaunch.launch.ram import RamNeed, ram_warning, require_ram
from glmlaunch.launch.refusals import as_change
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
        return Check(name, *check())
    except Passing as passing:
        error = passing.error
        return Check(name, "fail", error.message, error) if strict else Check(name, "warn", error.message)
    except GlmlaunchError as error:
        return Check(name, "fail", error.message, as_change(standing.launcher, standing.target, error))


def circumstances(standing: Standing, *, strict: bool, leaving: Collection[int] = ()) -> Iterator[Check]:
    """`leaving` are the PIDs of a server that is stopped first, whose port and memory count as free."""
    checks: dict[str, Callable[[], Result]] = {
        "records": lambda: _records(standing),
        "system": lambda: _system(standing),
        "environment": lambda: _environment(standing),
        "api_key": lambda: _api_key(standing),
        "port": lambda: _port(standing, leaving),
        "workers": lambda: _workers(standing, leaving),
        "memory": lambda: _memory(standing, leaving),
        "ram": lambda: _ram(standing, leaving),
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
    setup = standing.prepared.setup
    is_named = Setting.DEVICE in device_choice(setup, standing.prepared.command.table)
    if has_card_and_integrated(setup.gpus) and not is_named:
        probe = standing.launcher.command_line("probe", standing.target)
        return "warn", f"It was measured on a card and an integrated GPU, and can be faster on the card alone: {probe}"
    if found := system_differences(record.setup, setup):
        return "warn", "The system changed, so the figures may have: " + "; ".join(map(str, found[:5])) + "."
    return "pass", "driver, system libraries, CPU and RAM are as measured"


def _environment(standing: Standing) -> Result:
    warning = standing.launcher.dropped_warning()
    return ("warn", warning) if warning else ("pass", "no stray variable")


def _api_key(standing: Standing) -> Result:
    profile = standing.launcher.profile
    has_key = has_api_key(standing.prepared.command)
    # A key from elsewhere, such as a unit's credential, stands in for the one that the profile refers to.
    key_places = (API_KEY, standing.prepared.command.table.spelling(Setting.API_KEY))
    unset = [name for name, place in profile.unset_secrets.items() if not (has_key and place in key_places)]
    if unset:
        message = f"The profile takes a secret from {', '.join(unset)}, which is not set here."
        raise Passing(BadInput(message, "Set it; for a service, in the unit's EnvironmentFile."))
    if not has_key and not all(map(ports.is_loopback, ports.hosts(profile.host))):
        if tools := open_tools(standing.prepared.command):
            message = f"With {', '.join(tools)} the server won't listen on {profile.host} without an API key."
            raise Passing(BadInput(message, "Set LLAMA_API_KEY, or listen on 127.0.0.1.", kind=ErrorKind.API_KEY))
        return "warn", f"{profile.host} is open to the network without an API key. Set LLAMA_API_KEY."
    return "pass", "set" if has_key else "none, and only this machine can connect"


def _port(standing: Standing, leaving: Collection[int]) -> Result:
    host, port = standing.launcher.profile.host, standing.launcher.profile.port
    try:
        require_address(host, port, leaving)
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
        # A need from the log goes with the build's own free figure, as it did in the first release.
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
    need, prepared = RamNeed(standing.decision.passes), standing.prepared
    if not need.peak:
        return "skipped", "no measured RAM to compare with"
    try:
        found = require_ram(need, prepared.setup.gpus, standing.target.rung, leaving)
    except NotNow as error:
        raise Passing(error) from None
    warning = ram_warning(need, prepared.command.prompt_cache_mib, leaving)
    return ("warn", warning) if warning else ("pass", found)
