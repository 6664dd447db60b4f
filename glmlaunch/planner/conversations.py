"""What a forecast means for the prompt cache."""

import math

from glmlaunch.core.measurement import Memory
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.prompt_cache import PromptCache, size_prompt_cache
from glmlaunch.launch.ram import RamNeed
from glmlaunch.planner.arithmetic import Prediction


def forecast_memory(forecast: Prediction) -> Memory:
    """As a probe would record it."""
    places = (*forecast.projection.devices, forecast.projection.host)
    weights_mib = 0 if forecast.is_locked else forecast.projection.host.weights
    return Memory(
        ram_mib=forecast.ram_mib,
        ram_held_mib=math.ceil(forecast.ram_mib - weights_mib),
        state_mib=math.ceil(sum(parts.kv + parts.mtp for parts in places)),
    )


def forecast_prompt_cache(launcher: Launcher, forecast: Prediction, leaving: list[int]) -> PromptCache:
    need = RamNeed([], launcher.profile.wrapper, forecast_memory(forecast))
    return size_prompt_cache(launcher, launcher.prepare(forecast.target), need, leaving)
