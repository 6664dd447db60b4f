"""Find out what the search needs to know of this machine, model and profile."""

from collections.abc import Collection, Sequence

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Task
from glmlaunch.core.rung import MTP, PLAIN, Rung
from glmlaunch.core.target import Target
from glmlaunch.engine.expert_memory import is_locked
from glmlaunch.engine.process import Server
from glmlaunch.gate.speed import AGENT_TURN_TOKENS, Goal
from glmlaunch.host.cpus import usable_cpus
from glmlaunch.host.memory import ram_room
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.probe.encoding import probed_task
from glmlaunch.tune import settings
from glmlaunch.tune.point import Rig

_LARGEST_UBATCH = 8192
# Locked memory can't be paged out, so this much must stay available beside it and the prompt cache.
_SPARE_RAM_SHARE, _LEAST_SPARE_RAM_MIB = 0.1, 2048


def has_ram_to_lock(host_mib: int, prompt_cache_mib: int, available_mib: int) -> bool:
    return host_mib + prompt_cache_mib + max(host_mib * _SPARE_RAM_SHARE, _LEAST_SPARE_RAM_MIB) <= available_mib


def survey(frontier: Frontier, ctx: int, kv: Kv, goal: Goal, vary: Collection[str], ubatches: Sequence[int]) -> Rig:
    launcher, placer, model = frontier.launcher, frontier.placer, frontier.launcher.model
    anchor, plain = frontier.anchor(ctx, kv, PLAIN), frontier.best(ctx, kv, PLAIN)
    has_mtp = MTP in frontier.specs
    prepared = launcher.prepare(Target(Rung(ctx, 0, *kv, MTP if has_mtp else PLAIN)))
    command, gpus = prepared.command, prepared.setup.gpus
    # With unified memory there is no upload to save, and a worker's experts would cross the network.
    has_card = any(not (gpu.integrated or gpu.worker) for gpu in gpus)
    axes = settings.open_axes(command, vary) if probed_task(prepared) is Task.TEXT else frozenset()
    if any(gpu.worker for gpu in gpus) or command.value(Setting.SPLIT_MODE) == "tensor":
        axes -= {"cache", "cpu-share"}
    host_mib = placer.host_expert_mib(anchor, plain)
    is_batch_fixed = command.value(Setting.BATCH) is not None and settings.BATCH not in vary
    available = ram_room([server.pid for server in Server.serving(launcher.profile.model)]).resident_mib
    cores, cpus = usable_cpus()
    draft_mib = frontier.anchor(ctx, kv, MTP).split["mtp"] if has_mtp else 0
    return Rig(
        goal=goal if command.window >= AGENT_TURN_TOKENS else Goal.CHAT,
        open_axes=axes,
        has_card=has_card,
        host_share=host_mib / max(placer.expert_mib, 1e-3) if gpus else 1,
        active_share=model.number("expert_used_count") / max(model.number("expert_count"), 1),
        can_lock=has_card and has_ram_to_lock(anchor.ram_mib, command.prompt_cache_mib, available),
        is_locked=is_locked(command),
        has_cache=command.number(Setting.EXPERT_CACHE, 0) > 0,
        ubatch=command.ubatch,
        largest_ubatch=min(command.batch if is_batch_fixed else _LARGEST_UBATCH, command.window // 2),
        asked_ubatches=[size for size in ubatches if size != command.ubatch],
        threads=anchor.projection.threads or command.number(Setting.THREADS, cores),
        cores=cores,
        cpus=cpus,
        has_mtp=has_mtp,
        draft_kv_share=draft_mib / max(placer.expert_mib - host_mib, 1),
    )
