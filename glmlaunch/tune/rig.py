"""Find out what the search needs to know of this machine, model and profile."""

import contextlib
from collections.abc import Collection, Sequence

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Task
from glmlaunch.core.rung import DRAFT_TYPES, MTP, PLAIN, Rung, Spec
from glmlaunch.core.target import Target
from glmlaunch.engine.expert_memory import LOCKED, is_locked
from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.speed import Goal
from glmlaunch.host.cpus import usable_cpus
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.conversations import forecast_prompt_cache
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.probe.encoding import probed_task
from glmlaunch.tune import settings
from glmlaunch.tune.point import Rig

_LARGEST_UBATCH = 4096
# It locks the experts too, and reads them past the page cache.
_DIRECT = "dio"


def survey(frontier: Frontier, ctx: int, kv: Kv, goal: Goal, vary: Collection[str], ubatches: Sequence[int]) -> Rig:
    launcher, placer, model = frontier.launcher, frontier.placer, frontier.launcher.model
    anchor, plain = frontier.anchor(ctx, kv, PLAIN), frontier.best(ctx, kv, PLAIN)
    draft = MTP if MTP in frontier.specs else _draft_model(launcher, plain.rung)
    prepared = launcher.prepare(Target(Rung(ctx, 0, *kv, draft)))
    command, gpus = prepared.command, prepared.setup.gpus
    # With unified memory there is no upload to save, and a worker's experts would cross the network.
    has_card = any(not (gpu.integrated or gpu.worker) for gpu in gpus)
    axes = settings.open_axes(command, vary) if probed_task(prepared) is Task.TEXT else frozenset()
    if any(gpu.worker for gpu in gpus) or command.value(Setting.SPLIT_MODE) == "tensor":
        axes -= {"cache", "cpu-share"}
    host_mib = placer.host_expert_mib(anchor, plain)
    is_batch_fixed = command.value(Setting.BATCH) is not None and settings.BATCH not in vary
    cores, cpus = usable_cpus()
    draft_mib = frontier.anchor(ctx, kv, MTP).split["mtp"] if draft == MTP else 0
    with_both = _prepared(launcher, Target(plain.rung.with_spec(Spec((*draft.types, settings.NGRAM)))))
    with_ngram = with_both or _prepared(launcher, Target(plain.rung.with_spec(Spec((settings.NGRAM,)))))
    if with_ngram:
        # The profile's n-gram settings show only in the command of a launch that drafts so.
        axes -= {"ngram-length", "ngram-match"} - settings.open_axes(with_ngram.command, vary)
    return Rig(
        goal=goal,
        open_axes=axes,
        has_gpu=bool(gpus),
        has_card=has_card,
        host_share=host_mib / max(placer.expert_mib, 1e-3) if gpus else 1,
        active_share=model.number("expert_used_count") / max(model.number("expert_count"), 1) or 1,
        load_modes=_load_modes(launcher, anchor) if has_card else (),
        is_locked=is_locked(command),
        has_cache=command.number(Setting.EXPERT_CACHE, 0) > 0,
        ubatch=command.ubatch,
        largest_ubatch=min(command.batch if is_batch_fixed else _LARGEST_UBATCH, command.window // 2),
        asked_ubatches=[size for size in ubatches if size != command.ubatch],
        # A count below one stands for all logical CPUs.
        threads=anchor.projection.threads or max(command.number(Setting.THREADS, cores), 0) or cpus,
        cores=cores,
        cpus=cpus,
        draft_type=next(iter(draft.types), None),
        has_ngram=bool(with_ngram) and "ngram" in axes,
        mixes_drafts=bool(with_both),
        levers=launcher.build.engine.levers(command, model, on_gpu=bool(gpus)),
        expert_gb=(placer.expert_mib or sum(model.tensors.values()) / 2**20) / 1024,
        draft_share=draft_mib / max(placer.expert_mib, 1),
        ubatch_share=anchor.split["compute"] / command.ubatch / max(placer.expert_mib, 1),
    )


def _prepared(launcher: Launcher, target: Target) -> Prepared | None:
    """None where the build or the profile lacks what the launch needs."""
    with contextlib.suppress(GlmlaunchError):
        return launcher.prepare(target)
    return None


def _draft_model(launcher: Launcher, rung: Rung) -> Spec:
    """The speculation that uses the profile's draft model. A head such as EAGLE's has a type of its own name."""
    simple = Spec(("draft-simple",))
    if (prepared := _prepared(launcher, Target(rung.with_spec(simple)))) is None:
        return PLAIN
    own = f"draft-{prepared.head.architecture}"
    return Spec((own,)) if own in DRAFT_TYPES else simple


def _load_modes(launcher: Launcher, anchor: Prediction) -> tuple[str, ...]:
    """Locked experts can't be paged out, so the RAM must hold them and a prompt cache for a whole window."""
    cache = forecast_prompt_cache(launcher, anchor)
    if (spare := cache.spare_mib - (cache.largest_mib if cache.is_stated else cache.wanted_mib)) < 0:
        return ()
    if not launcher.build.table.get(Setting.LOAD_MODE):
        return (LOCKED,)
    # The page cache speeds up the next start only if it has room for a second copy of the experts.
    return (LOCKED, _DIRECT) if spare >= anchor.ram_mib else (_DIRECT, LOCKED)
