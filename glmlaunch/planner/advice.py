"""What a probe takes from the planner, and gives back to it."""

from glmlaunch.core.measurement import Memory
from glmlaunch.errors import ErrorKind, NotNow, Refused
from glmlaunch.host import machine
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.resources import require_vram
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.text import mib

# Twice the worst error that a calibrated prediction is allowed.
_DOUBT_MIB = 128


def decline_hopeless(launcher: Launcher, forecast: Prediction) -> None:
    """Raise if the load clearly can't fit: with every doubt in its favour, it still needs more than there is."""
    prepared = launcher.prepare(forecast.target)
    gpus, projection = prepared.setup.gpus, forecast.projection
    anyway = f"To load it all the same: {launcher.command_line('probe', forecast.target, '--anyway')}"
    plan = f"See what should fit: {launcher.home.command_line('plan', launcher.profile.name)}"
    if forecast.calibrated:
        least = [need - _DOUBT_MIB for need in forecast.device_mib]
    else:
        least = [round(parts.total * (0.8 if projection.derived else 1)) for parts in projection.devices]
    # Mapped weights can stay on the disk; locked ones, caches and buffers can't.
    unmapped = projection.host.total - (0 if forecast.is_locked else projection.host.weights)
    memory = machine.total_ram_mib() + (machine.proc_mib("/proc/meminfo", "SwapTotal") or 0)
    places = [(gpu.device, need, gpu.total_mib) for gpu, need in zip(gpus, least, strict=True)]
    if forecast.is_locked and unmapped > memory:
        plan = f"To page the experts in from disk, {launcher.build.engine.paging_advice}.\n{plan}"
    for place, need, size in (*places, ("RAM and swap", unmapped, memory)):
        if need > size:
            raise Refused(
                f"{forecast.rung} can't fit: it needs at least {mib(need)} of {place}, which has {mib(size)}.",
                f"{plan}\n{anyway}",
                kind=ErrorKind.TOO_LARGE,
            )
    try:
        require_vram(launcher.build, gpus, least, f"By the planner, {forecast.rung}")
    except NotNow as error:
        raise NotNow(error.message, f"{error.hint}\n{anyway}", kind=error.kind) from None


def with_projection(memory: Memory, forecast: Prediction | None) -> Memory:
    """A record that has the projection beside the peak teaches the planner the difference."""
    if forecast is None or forecast.projection.derived:
        return memory
    pairs = zip(memory.devices, forecast.projection.devices, strict=True)
    devices = tuple(device.model_copy(update={"projected_mib": round(parts.total)}) for device, parts in pairs)
    return memory.model_copy(update={"devices": devices, "ram_projected_mib": round(forecast.projection.host.total)})
