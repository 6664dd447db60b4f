"""The checks of this moment and this environment, which come after the gate has admitted a launch."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from glmlaunch.core.flags import Setting
from glmlaunch.core.variables import API_KEY
from glmlaunch.errors import BadInput, GlmlaunchError, NotNow
from glmlaunch.gate.differences import system_differences
from glmlaunch.host import ports
from glmlaunch.launch.inputs import has_api_key
from glmlaunch.launch.refusals import as_change
from glmlaunch.launch.resources import require_address, require_vram
from glmlaunch.launch.standing import Standing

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
        "memory": lambda: _memory(standing, leaving),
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
        return "warn", f"{profile.host} is open to the network without an API key. Set LLAMA_API_KEY."
    return "pass", "set" if has_key else "none, and only this machine can connect"


def _port(standing: Standing, leaving: Collection[int]) -> Result:
    host, port = standing.launcher.profile.host, standing.launcher.profile.port
    try:
        require_address(host, port, leaving)
    except GlmlaunchError as error:
        raise Passing(error) from None
    return "pass", f"{ports.address(host, port)} is free"


def _memory(standing: Standing, leaving: Collection[int]) -> Result:
    gpus, need = standing.prepared.setup.gpus, standing.decision.need_mib
    if not (gpus and any(need)):
        return "skipped", "no measured VRAM to compare with" if gpus else "no GPU in use"
    try:
        return "pass", require_vram(standing.launcher.build, gpus, need, standing.target.rung, leaving)
    except NotNow as error:
        raise Passing(error) from None
