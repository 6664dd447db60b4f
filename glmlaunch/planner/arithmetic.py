"""From a projection and this machine's measurements to a prediction. Pure."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

from glmlaunch.core.command import DEFAULT_UBATCH
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.models.weights import EXPERT_TENSOR, Weights
from glmlaunch.planner.filling import layer_counts

MIB = 2**20
# What a projection leaves out before anything is measured. Seen on an H200: 725 MiB, and 917 with MTP.
CAUTIOUS_VRAM_MIB = 1024
CAUTIOUS_DRAFT_MIB = 256
CAUTIOUS_RAM_MIB = 512
# CUDA's scratch pool grows with the micro-batch. This stands in for its slope until two sizes are measured.
CAUTIOUS_MIB_PER_UBATCH_TOKEN = 0.125
# llama.cpp looks these up on the CPU, wherever the layers are.
_INPUT_TENSORS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
_KEY_TENSOR = re.compile(r"\.attn_(k|qkv|kv\w*)\.")


@dataclass(frozen=True)
class Lesson:
    """A probe of this model on these GPUs, with what decides whether it speaks for another rung."""

    record: Summary
    has_draft: bool
    ubatch: int


@dataclass(frozen=True)
class Overhead:
    """What the projection leaves out: the driver's context, scratch pools, the process itself."""

    devices: tuple[float, ...]
    ram: float
    calibrated: bool


@dataclass(frozen=True)
class Room:
    """MiB that a launch may take, of which `headroom_mib` stays free in each place.

    The devices `in_ram` are integrated. Each has what the firmware set aside, and takes the rest out of `ram_mib`.
    """

    devices: dict[str, int]
    ram_mib: int
    headroom_mib: int
    in_ram: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Prediction:
    target: Target
    projection: Projection
    overhead: Overhead
    room: Room
    warnings: tuple[str, ...] = ()
    # The weights on the CPU are copied into RAM, so they can't be paged in from disk.
    is_locked: bool = False

    @property
    def rung(self) -> Rung:
        return self.target.rung

    @property
    def device_mib(self) -> list[int]:
        pairs = zip(self.projection.devices, self.overhead.devices, strict=True)
        return [math.ceil(parts.total + overhead) if parts.total else 0 for parts, overhead in pairs]

    @property
    def spare_mib(self) -> list[int]:
        """What each device has left beyond the headroom. One that the launch leaves unused needs none."""
        pairs = zip(self.device_mib, self.room.devices.values(), strict=True)
        return [room - self.room.headroom_mib - need if need else 0 for need, room in pairs]

    @property
    def vram_mib(self) -> int:
        return sum(self.device_mib)

    @property
    def ram_mib(self) -> int:
        return math.ceil(self.projection.host.total + self.overhead.ram)

    @property
    def calibrated(self) -> bool:
        return self.overhead.calibrated and not self.projection.derived

    @property
    def fits(self) -> bool:
        ram_is_enough = not self.is_locked or self.ram_mib + self.room.headroom_mib <= self.room.ram_mib
        return self.fits_mapped and ram_is_enough

    @property
    def fits_mapped(self) -> bool:
        """Beside a card RAM doesn't decide, since mapped experts can be paged in from disk."""
        sizes = zip(self.room.devices, self.device_mib, strict=True)
        shared = sum(max(need - self.room.in_ram[name], 0) for name, need in sizes if name in self.room.in_ram)
        ram_decides = self.room.in_ram or not self.room.devices
        if ram_decides and self.ram_mib + shared + self.room.headroom_mib > self.room.ram_mib:
            return False
        return all(spare >= 0 for spare in self.spare_mib)

    @property
    def split(self) -> dict[str, int]:
        """The parts of the VRAM figure, or without a GPU of the RAM figure."""
        parts = sum(self.projection.devices, Parts()) if self.room.devices else self.projection.host
        return _with_overhead(parts, self.vram_mib if self.room.devices else self.ram_mib)

    def to_json(self) -> dict[str, Any]:
        devices = zip(self.room.devices.items(), self.projection.devices, self.device_mib, strict=True)
        return {
            "rung": str(self.rung),
            "name": self.target.name,
            "target": self.target.typed,
            "args": self.target.overlay.words,
            "vram_mib": self.vram_mib,
            "ram_mib": self.ram_mib,
            "fits": self.fits,
            "calibrated": self.calibrated,
            "parts": self.split,
            "devices": [
                {"name": name, "vram_mib": need, "available_mib": room, "parts": _with_overhead(parts, need)}
                for (name, room), parts, need in devices
            ],
            "warnings": list(self.warnings),
        }


def _with_overhead(parts: Parts, total: int) -> dict[str, int]:
    rounded = {name: round(size) for name, size in asdict(parts).items()}
    return rounded | {"overhead": total - sum(rounded.values())}


def learn_overhead(
    lessons: Sequence[Lesson], device_count: int, *, has_draft: bool, ubatch: int, counted: Collection[int] = ()
) -> Overhead:
    """The highest overhead among like probes. An unlike one stands in with a margin, and does not calibrate.

    The free memory of the devices `counted` was read by the build itself, so its driver's context is already off it.
    """
    passes = [lesson for lesson in lessons if lesson.record.passed]
    like = [lesson for lesson in passes if lesson.has_draft == has_draft]
    teachers = like or passes
    draft_margin = CAUTIOUS_DRAFT_MIB if has_draft and not like else 0
    calibrated, devices = bool(like), []
    for index in range(device_count):
        if seen := _overhead_by_ubatch(teachers, index):
            learned = _at_ubatch(seen, ubatch) + draft_margin
        elif index in counted:
            learned = 0
        else:
            learned = _at_ubatch({DEFAULT_UBATCH: CAUTIOUS_VRAM_MIB}, ubatch) + (CAUTIOUS_DRAFT_MIB if has_draft else 0)
        calibrated &= ubatch in seen or len(seen) > 1
        same = [lesson for lesson in lessons if (lesson.has_draft, lesson.ubatch) == (has_draft, ubatch)]
        devices.append(max([learned, *_lower_bounds(same, index)]))
    nearest = [lesson for lesson in teachers if lesson.ubatch == ubatch]
    ram = [
        max(memory.ram_mib - memory.ram_projected_mib, 0)
        for lesson in nearest or teachers
        if (memory := lesson.record.memory).ram_mib and memory.ram_projected_mib is not None
    ]
    calibrated &= bool(device_count or (ram and nearest))
    return Overhead(tuple(devices), max(ram, default=CAUTIOUS_RAM_MIB), calibrated)


def _overhead_by_ubatch(lessons: Sequence[Lesson], index: int) -> dict[int, float]:
    seen: dict[int, float] = {}
    for lesson in lessons:
        device = lesson.record.memory.devices[index]
        # The log's figures lack just what is to be learned here.
        if device.source != "log" and device.vram_mib and device.projected_mib is not None:
            overhead = device.vram_mib - device.projected_mib
            seen[lesson.ubatch] = max(overhead, seen.get(lesson.ubatch, overhead))
    return seen


def _at_ubatch(seen: Mapping[int, float], ubatch: int) -> float:
    """On the line through the two nearest sizes. A larger micro-batch is never taken to need less."""
    near, *others = sorted(seen, key=lambda size: abs(math.log(size / ubatch)))
    if not others:
        return seen[near] + max(ubatch - near, 0) * CAUTIOUS_MIB_PER_UBATCH_TOKEN
    slope = (seen[others[0]] - seen[near]) / (others[0] - near)
    return seen[near] + max(slope, 0) * (ubatch - near)


def _lower_bounds(lessons: Sequence[Lesson], index: int) -> list[float]:
    """A load that ran out of VRAM since the last pass had more overhead than there was room for."""
    last_pass = max((lesson.record.id for lesson in lessons if lesson.record.passed), default="")
    bounds = []
    for record in (lesson.record for lesson in lessons if lesson.record.id > last_pass):
        slack = [(device.free_mib or 0) - (device.projected_mib or 0) for device in record.memory.devices]
        ran_out = record.failure and record.failure.cause in ALLOCATION_CAUSES and not record.failure.on_host
        if ran_out and slack[index] == min(slack):
            bounds.append(slack[index] + 1.0)
    return bounds


def _placed(tensor: str, overrides: Sequence[str]) -> str | None:
    """The buffer type that the first matching pattern among the values of -ot gives a tensor."""
    for override in ",".join(overrides).split(","):
        pattern, _, place = override.rpartition("=")
        with contextlib.suppress(re.error):
            if pattern and re.search(pattern, tensor):
                return place
    return None


def movable_experts(model: Weights, overrides: Sequence[str] = ()) -> dict[int, dict[str, float]]:
    """MiB by block and tensor that `--n-cpu-moe` moves: the experts that no -ot pattern has placed first."""
    sizes: dict[int, dict[str, float]] = {}
    for name, size in model.tensors.items():
        if (found := EXPERT_TENSOR.match(name)) and not _placed(name, overrides):
            block = sizes.setdefault(int(found[1]), {})
            block[found[0]] = block.get(found[0], 0) + size / MIB
    return sizes


def with_missing_draft(projection: Projection, rung: Rung, model: Weights, head: Weights) -> Projection:
    """Add the draft context that older builds leave out: an f16 cache for its layers, and a compute buffer."""
    if projection.has_draft or not rung.speculation.has_draft:
        return projection
    layers = head.number("nextn_predict_layers") if rung.speculation.has_mtp else head.block_count
    head_size = head.number("embedding_length") // max(head.number("attention.head_count"), 1)
    width = sum(head.number(f"attention.{side}_length") or head_size for side in ("key", "value"))
    cache = rung.ctx * layers * max(head.number("attention.head_count_kv"), 1) * width * 2 / MIB
    if not any(_KEY_TENSOR.search(name) for name in head.tensors):
        # A head without keys of its own, as Gemma 4's, reads the model's cache.
        cache = 0
    own_weights = 0 if head is model else sum(head.tensors.values()) / MIB
    *others, last = projection.devices or (projection.host,)
    last = replace(last, mtp=cache + own_weights + last.compute)
    return replace(projection, devices=(*others, last)) if projection.devices else replace(projection, host=last)


def move_order(model: Weights, *, moves_last: bool, spread_over: Sequence[float] = ()) -> tuple[int, ...]:
    """The blocks in the order in which `--n-cpu-moe` takes them. `spread_over` has each GPU's share of the layers."""
    if len(spread_over) > 1:
        blocks = iter(range(model.block_count))
        by_gpu = [list(islice(blocks, count)) for count in layer_counts(spread_over, model.block_count)]
        turns = {block: (place + 0.5) / len(own) for own in by_gpu for place, block in enumerate(reversed(own))}
        return tuple(sorted(turns, key=turns.__getitem__))
    trunk = model.block_count - model.number("nextn_predict_layers")
    with_experts = (block for block in sorted(movable_experts(model), reverse=True) if block < trunk)
    return tuple(with_experts if moves_last else range(model.block_count))


def onto_devices(
    on_cpu: Projection, rung: Rung, model: Weights, shares: Sequence[float], overrides: Sequence[str], cache_mib: int
) -> Projection:
    """What a projection on the CPU means with every layer on GPUs, which take `shares` of it.

    For a card that is not here, one too full to start a driver context on, or an engine that projects no GPU.
    """
    trunk = model.block_count - (0 if rung.speculation.has_mtp else model.number("nextn_predict_layers"))
    moved = (on_cpu.move_order or range(model.block_count))[: rung.cpu_layers]
    if on_cpu.moves_last and rung.cpu_layers >= model.block_count:
        # Told to move every layer, such a build leaves the MTP head's experts where they are, on several GPUs too.
        moved = move_order(model, moves_last=True)
    on_host = on_gpu = largest_offloaded = 0.0
    for name, size in model.tensors.items():
        block = int(name.split(".")[1]) if name.startswith("blk.") else -1
        if block >= trunk:
            continue
        by_rung = "CPU" if EXPERT_TENSOR.match(name) and block in moved else None
        if (_placed(name, overrides) or by_rung) == "CPU":
            on_host, largest_offloaded = on_host + size / MIB, max(largest_offloaded, size / MIB)
        elif name.startswith(_INPUT_TENSORS):
            on_host += size / MIB
            is_output_too = name.startswith("token_embd.") and "output.weight" not in model.tensors
            on_gpu += size / MIB if is_output_too else 0
        else:
            on_gpu += size / MIB
    # A long prompt runs the CPU's experts on the GPU, on copies. Room for one was 265 MiB short on GLM-4.7.
    compute = on_cpu.host.compute + 2 * largest_offloaded
    head_on_cpu = rung.speculation.has_mtp and model.block_count - 1 in moved
    whole = Parts(on_gpu, on_cpu.host.kv, 0, on_cpu.host.mtp + (largest_offloaded if head_on_cpu else 0), cache_mib)
    devices = tuple(whole * (share / sum(shares)) + Parts(compute=compute if share else 0) for share in shares)
    return replace(on_cpu, devices=devices, host=Parts(weights=on_host), derived=True)
