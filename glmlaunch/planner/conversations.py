"""What a forecast means for the prompt cache."""

import math

from glmlaunch.core.measurement import Memory
from glmlaunch.engine.process import Server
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


def side_request_warning(launcher: Launcher, forecast: Prediction) -> str | None:
    """The seconds in it come from the newest probe of any rung."""
    records = launcher.records
    passes = [record for rung in records.rungs() for record in records.history(rung).passes(trust_reported=True)]
    newest = max(passes, key=lambda record: record.id, default=None)
    return forecast_prompt_cache(launcher, forecast).warning(newest.speed.prefill_tps if newest else None)


def forecast_prompt_cache(launcher: Launcher, forecast: Prediction) -> PromptCache:
    """The RAM of a server that has this model loaded counts as free."""
    leaving = [server.pid for server in Server.serving(launcher.profile.model)]
    need = RamNeed([], launcher.profile.wrapper, forecast_memory(forecast))
    return size_prompt_cache(launcher, launcher.prepare(forecast.target), need, leaving)
