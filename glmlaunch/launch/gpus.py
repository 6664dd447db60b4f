"""Which GPUs a launch gets, and whether one that it was measured on is gone."""

from collections.abc import Sequence

from glmlaunch.core.setup import Gpu
from glmlaunch.errors import ErrorKind, NotNow, did_you_mean


def default_gpus(local: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """As the server chooses: integrated ones only where there is no card."""
    chosen = [gpu for gpu in local if not gpu.integrated] or local
    # Two back ends can list one card twice.
    return tuple(gpu for gpu in chosen if gpu.backend == chosen[0].backend)


def named_gpus(named: str, known: Sequence[Gpu]) -> tuple[Gpu, ...]:
    by_device = {gpu.device: gpu for gpu in known}
    for device in named.split(","):
        if device not in by_device:
            raise NotNow(
                f"--device names {device}, which is absent: the build lists {', '.join(by_device) or 'no GPU'}.",
                f"{did_you_mean(device, by_device)}Check the driver, or correct --device in the profile.",
                kind=ErrorKind.ABSENT,
            )
    return tuple(by_device[device] for device in named.split(","))


def is_one_gone(then: Sequence[Gpu], now: Sequence[Gpu], unused: Sequence[Gpu] = ()) -> bool:
    """`unused` are there, and no longer chosen. A worker that left the profile is a change, and no loss."""
    spare = {(gpu.device, gpu.name) for gpu in unused}
    then = [gpu for gpu in then if not gpu.worker and (gpu.device, gpu.name) not in spare]
    now = [gpu for gpu in now if not gpu.worker]
    pairs = list(zip(then, now, strict=False))
    unanswered = any(old.uuid and not new.uuid and "NVIDIA" in (new.name or "") for old, new in pairs)
    # With the card gone, the integrated GPU takes its place in the list.
    stood_in = any(new.integrated and not old.integrated and old.name != new.name for old, new in pairs)
    return len(now) < len(then) or unanswered or stood_in
