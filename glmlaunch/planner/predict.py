"""Predict one profile's rungs: gather the projection, the measurements and the room, and do the arithmetic."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Role, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Gpu
from glmlaunch.core.target import Target
from glmlaunch.engine import rpc
from glmlaunch.engine.devices import free_vram
from glmlaunch.engine.process import Server
from glmlaunch.engine.projection import TIMEOUT_S, Parts, Projection
from glmlaunch.errors import BadInput, RunFailed
from glmlaunch.gate.differences import differences
from glmlaunch.host.gpu import Reading, set_aside_mib
from glmlaunch.host.memory import ram_capacity
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.workers import first_obstacle
from glmlaunch.planner import arithmetic
from glmlaunch.planner.arithmetic import MIB, Lesson, Prediction, Room
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import mib

DEFAULT_HEADROOM_MIB = 1024
# A projection starts a driver context of about 550 MiB, which must not come out of a running server's reserve.
_ROOM_FOR_A_CONTEXT_MIB = 1000
_GPU_SETTINGS = (
    Setting.OVERRIDE_TENSOR, Setting.TENSOR_SPLIT, Setting.SPLIT_MODE, Setting.MAIN_GPU, Setting.DRAFT_DEVICE,
    Setting.WORKERS, Setting.EXPERT_CACHE, Setting.EXPERT_CACHE_CPU_SHARE,
)  # fmt: skip
# These take no memory, so launches that differ only in them share a projection.
_WEIGHTLESS = (Setting.EXPERT_CACHE_CPU_SHARE, Setting.BATCH_THREADS, Setting.DRAFT_THRESHOLD)
_HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


class Planner:
    """A predictor of one profile's memory.

    `vram_mib` is a budget for each GPU. With `as_is`, the profile's running server does not count as free.
    """

    def __init__(
        self,
        launcher: Launcher,
        *,
        headroom_mib: int = DEFAULT_HEADROOM_MIB,
        vram_mib: Sequence[int] = (),
        as_is: bool = False,
        progress: Progress = SILENT,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self.launcher = launcher
        self.headroom_mib = headroom_mib
        self.budget = tuple(vram_mib)
        self.as_is = as_is
        self.progress = progress
        self.timeout_s = min(timeout_s, TIMEOUT_S)
        self._projections: dict[Target, Projection] = {}
        self._readings: dict[tuple[Gpu, ...], list[Reading | None]] = {}

    def predict(self, target: Target) -> Prediction:
        return self.prediction(target, self.project(target))

    def prediction(self, target: Target, projection: Projection) -> Prediction:
        """`projection` may be interpolated, as the frontier's are."""
        prepared = self.launcher.prepare(target)
        overhead = arithmetic.learn_overhead(
            # What was learned is the gap to the build's own figures, which derived ones only approach.
            [] if projection.derived else self._lessons(prepared),
            len(projection.devices),
            has_draft=target.rung.speculation.has_draft,
            ubatch=prepared.command.ubatch,
            counted=[index for index, gpu in enumerate(prepared.setup.gpus) if not (gpu.uuid or self.budget)],
        )
        # Without a GPU, RAM decides whether or not the weights are locked.
        is_locked = bool(projection.devices) and self.launcher.build.engine.locks_experts(prepared.command)
        forecast = Prediction(target, projection, overhead, self.room(prepared), is_locked=is_locked)
        return replace(forecast, warnings=tuple(self._warnings(prepared, forecast)))

    def project(self, target: Target) -> Projection:
        if target not in self._projections:
            prepared = self.launcher.prepare(target)
            if problem := self.launcher.mtp_problem(target):
                raise problem
            self._projections[target] = _with_projector(self._with_cache_apart(prepared), prepared)
        return self._projections[target]

    def room(self, prepared: Prepared) -> Room:
        gpus = prepared.setup.gpus
        names = [gpu.device for gpu in gpus] or [f"GPU{index}" for index in range(len(self.budget))]
        if self.budget and len(self.budget) not in (1, len(names)):
            hint = "Give one figure for all of them, or one for each GPU."
            raise BadInput(f"--vram has {len(self.budget)} figures for {', '.join(names)}.", hint)
        sizes = self.budget * (len(names) // len(self.budget)) if self.budget else self._available(gpus)
        in_ram = {gpu.device: set_aside_mib(gpu) for gpu in gpus if gpu.integrated}
        uses_huge_pages = prepared.command.value(Setting.HUGE_PAGES) is not None
        ram = ram_capacity(self.launcher.profile.wrapper, uses_huge_pages=uses_huge_pages)
        return Room(dict(zip(names, sizes, strict=True)), ram.resident_mib, self.headroom_mib, in_ram)

    def unplanned_mib(self, prepared: Prepared) -> list[int]:
        """What is free on each GPU and not in its room: the headroom, and all beyond a budget."""
        pairs = zip(self._available(prepared.setup.gpus), self.room(prepared).devices.values(), strict=False)
        return [self.headroom_mib + max(free - room, 0) for free, room in pairs]

    def _read(self, gpus: tuple[Gpu, ...]) -> list[Reading | None]:
        if gpus not in self._readings:
            # A worker that does not answer would count as one without room.
            workers = rpc.ask_all(rpc.addresses(gpus))
            if workers and (blocked := first_obstacle(workers, self._own_servers)):
                raise blocked.refusal
            self._readings[gpus] = free_vram(self.launcher.build, gpus)
        return self._readings[gpus]

    def _available(self, gpus: tuple[Gpu, ...]) -> tuple[int, ...]:
        sizes = []
        for gpu, reading in zip(gpus, self._read(gpus), strict=True):
            held = [reading.processes[pid] for pid in self._own_servers if pid in reading.processes] if reading else []
            if reading is None or (self._own_servers and not any(held)):
                sizes.append(gpu.total_mib)
            else:
                sizes.append(reading.free_mib + sum(size or 0 for size in held))
        return tuple(sizes)

    @cached_property
    def _own_servers(self) -> list[int]:
        """The running servers of this profile's model: the planned rung would take their place."""
        return [] if self.as_is else [server.pid for server in Server.serving(self.launcher.profile.model)]

    def _with_cache_apart(self, prepared: Prepared) -> Projection:
        """The build counts the expert cache with the KV cache, so it is asked without one too."""
        whole = self._project(prepared, prepared.command)
        if whole.derived or not prepared.command.number(Setting.EXPERT_CACHE, 0):
            return whole
        bare = self._project(prepared, prepared.command.without([Setting.EXPERT_CACHE]))
        pairs = zip(whole.devices, bare.devices, strict=True)
        return replace(whole, devices=tuple(replace(own, kv=less.kv, cache=own.kv - less.kv) for own, less in pairs))

    def _project(self, prepared: Prepared, command: Command) -> Projection:
        gpus = prepared.setup.gpus
        if len(gpus) > 1 and command.value(Setting.TENSOR_SPLIT) is None:
            # The default split follows free memory, so it is spelled out for the room that is planned for.
            shares = (max(size // 64, 1) for size in self.room(prepared).devices.values())
            command = command.with_values({Setting.TENSOR_SPLIT: ",".join(map(str, shares))})
        if not gpus and not self.budget:
            return self._ask(prepared, command, ())
        split_mode = command.value(Setting.SPLIT_MODE)
        # The build has no projection of tensors that are split across GPUs.
        if gpus and self.launcher.build.engine.projects_gpus and split_mode != "tensor":
            roomy = self.has_room_to_ask(gpus)
            try:
                return self._ask(prepared, command, [gpu.device for gpu in gpus], may_start=roomy)
            except RunFailed:
                if roomy:
                    raise
        on_cpu = command.without([*_GPU_SETTINGS, Setting.DEVICE])
        if command.table.get(Setting.DEVICE) and (no_device := self.launcher.build.engine.no_device):
            on_cpu = on_cpu.with_values({Setting.DEVICE: no_device})
        projection = self._ask(prepared, replace(on_cpu, env=on_cpu.env | _HIDDEN_GPUS), ())
        sizes = [max(size, 1) for size in self.room(prepared).devices.values()]
        if split_mode == "none":
            main = command.number(Setting.MAIN_GPU, 0) if len(sizes) > 1 else 0
            sizes = [size if index == main % len(sizes) else 0 for index, size in enumerate(sizes)]
        cache_mib = command.number(Setting.EXPERT_CACHE, 0)
        model, overrides = prepared.weights[0], command.values(Setting.OVERRIDE_TENSOR)
        spreads = self.launcher.build.engine.spreads_cpu_layers and split_mode in (None, "layer")
        order = arithmetic.move_order(model, moves_last=projection.moves_last, spread_over=sizes if spreads else ())
        projection = replace(projection, move_order=order)
        return arithmetic.onto_devices(projection, prepared.target.rung, model, sizes, overrides, cache_mib)

    def has_room_to_ask(self, gpus: tuple[Gpu, ...]) -> bool:
        if any(gpu.worker for gpu in gpus) and not self.launcher.workers_are_free:
            return False
        pairs = zip(gpus, self._read(gpus), strict=True)
        return all(not gpu.uuid or not reading or reading.free_mib >= _ROOM_FOR_A_CONTEXT_MIB for gpu, reading in pairs)

    def _ask(self, prepared: Prepared, command: Command, devices: Sequence[str], may_start: bool = True) -> Projection:
        engine = self.launcher.build.engine

        def start() -> str:
            if not may_start:
                raise RunFailed("The GPU is too full for a projection.")
            self.progress.update(f"projecting {prepared.target.rung}")
            try:
                return engine.projection_log(command, self.timeout_s)
            except RunFailed as error:
                raise RunFailed(f"No projection of {prepared.target.rung}: {error.message}", error.hint) from None

        shape = command.without([*command.table.with_role(Role.HARMLESS), *_WEIGHTLESS])
        setup = prepared.setup
        given = [shape.argv, setup.env, [file.header_sha256 for file in setup.weights], [g.name for g in setup.gpus]]
        topic = f"forecast {hashlib.sha256(repr(given).encode(errors='replace')).hexdigest()}"
        model, head = prepared.weights[0], prepared.head
        log = self.launcher.build.remember(topic, start)
        projection = engine.parse_projection(log, devices, shares_model=head is model)
        return arithmetic.with_missing_draft(projection, prepared.target.rung, model, head)

    def _lessons(self, prepared: Prepared) -> list[Lesson]:
        """This model's probes on these GPUs; those of this very build, once there is one."""
        table, by_build = self.launcher.build.table, dict[bool, list[Lesson]]()
        for record in self.launcher.records.summaries():
            if record.kind != "probe" or record.memory.ram_projected_mib is None:
                continue
            differing = differences(record.setup, prepared.setup, table)
            if any(d.part == "gpu" or (d.part == "model" and not d.subject.startswith("draft")) for d in differing):
                continue
            ran = Command((), "", tuple(record.setup.passed_flags), record.setup.env, table)
            lesson = Lesson(record, Rung.parse(record.rung).speculation.has_draft, ran.ubatch)
            by_build.setdefault(all(d.part != "build" for d in differing), []).append(lesson)
        current = by_build.get(True, [])
        return current if any(lesson.record.passed for lesson in current) else [*by_build.get(False, []), *current]

    def _warnings(self, prepared: Prepared, forecast: Prediction) -> list[str]:
        rung, found = forecast.rung, []
        cache = prepared.command.prompt_cache_mib
        if forecast.fits_mapped and not forecast.fits:
            found.append(
                f"The experts on the CPU are locked in RAM, and this machine's {mib(forecast.room.ram_mib)} are too "
                f"little. To page them in from disk, which is slower, {self.launcher.build.engine.paging_advice}."
            )
        elif forecast.ram_mib + max(cache, 0) > forecast.room.ram_mib:
            found.append(
                f"The weights on the CPU and the prompt cache (--cache-ram {cache}) exceed this machine's "
                f"{mib(forecast.room.ram_mib)} of RAM: expect paging, or the OOM killer."
            )
        if 0 < (trained := prepared.weights[0].training_ctx) < prepared.command.window:
            outcome = (
                "the server caps it, and a probe fails" if is_capped(prepared) else "only a probe shows if it runs"
            )
            found.append(f"The context exceeds the model's {trained:,} tokens: {outcome}.")
        if _lacks_fast_kernel(rung, forecast.projection):
            found.append(f"This build has no fast attention kernel for {rung.kv}, so it will be slow. Try q8_0 or f16.")
        if forecast.projection.derived:
            found.append(
                "The GPU figures are estimates, worked out from a projection on the CPU with every layer offloaded."
            )
        return found


def is_capped(prepared: Prepared) -> bool:
    """Whether the server will cut the window to the model's context, since no flag stretches that."""
    command = prepared.command
    stretched = any(command.value(name) is not None for name in command.table.with_role(Role.STRETCHES))
    return 0 < prepared.weights[0].training_ctx < command.window and not stretched


def _lacks_fast_kernel(rung: Rung, projection: Projection) -> bool:
    return projection.fast_kv is not None and f"{rung.cache_type_k}-{rung.cache_type_v}" not in projection.fast_kv


def _with_projector(projection: Projection, prepared: Prepared) -> Projection:
    """No build projects a multimodal projector. Its weights are known; its buffers are learned as overhead."""
    extra = Parts(weights=sum(file.size for file in prepared.setup.weights if file.role == "projector") / MIB)
    if projection.devices and prepared.command.value(Setting.PROJECTOR_ON_CPU) is None:
        return replace(projection, devices=(projection.devices[0] + extra, *projection.devices[1:]))
    return replace(projection, host=projection.host + extra)
