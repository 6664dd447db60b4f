"""Fill the GPUs: with the experts of whole blocks, with single tensors across unequal cards, or with a cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target, targets_for
from glmlaunch.engine.placement import HOST, override_flags, split_flag
from glmlaunch.engine.projection import Parts
from glmlaunch.planner import filling
from glmlaunch.planner.arithmetic import MIB, Prediction, movable_experts
from glmlaunch.planner.predict import Planner

_MOST_CORRECTIONS = 6
# A cache's size is a multiple of about this share of itself, so that a few MiB more free don't make a new variant.
_CACHE_STEPS = 64


class Placer:
    """Places one profile's rungs. `sample` is any plain rung that the build can project."""

    def __init__(self, planner: Planner, sample: Rung) -> None:
        self.planner = planner
        self.launcher = planner.launcher
        self._sample = Target(replace(sample, n_cpu_moe="all"))

    def anchor(self, rung: Rung, settings: Sequence[Flag] = ()) -> Target:
        """`rung` with every expert on the CPU, from where the GPUs are filled."""
        return self.launcher.variant(Target(replace(rung, n_cpu_moe="all")), [*self._split, *settings])

    def estimated(self, anchor: Prediction) -> Prediction:
        """The most experts that should fit, by their sizes in the GGUF; if none do, the launch with the fewest."""
        room: Sequence[float] = anchor.spare_mib if anchor.fits_mapped else [0] * len(anchor.spare_mib)
        while True:
            estimate = self._filled(anchor, room)
            name, taken = estimate.target.name, _taken_mib(anchor, estimate)
            if not (name and self.launcher.profile.rungs[name].args):
                return estimate
            # A name's `args` are not in the estimate. Where they tip the rung over, the next one takes its place.
            forecast = self.planner.predict(estimate.target)
            if forecast.fits_mapped or not any(taken):
                return forecast
            room = [size - 1 for size in taken]

    def confirmed(self, anchor: Prediction, cache_share: float = 0) -> Prediction | None:
        """A launch that fits by the build's projection of that very launch. `cache_share` of the room is a cache."""
        room: Sequence[float] = anchor.spare_mib
        for _ in range(_MOST_CORRECTIONS if anchor.fits_mapped else 0):
            estimate = self._filled(anchor, room, cache_share)
            has_blocks = estimate.split["weights"] > anchor.split["weights"]
            if (cache_share and not estimate.split["cache"]) or (0 < cache_share < 1 and not has_blocks):
                return None
            forecast = self.planner.predict(estimate.target)
            if forecast.fits_mapped:
                # The GPUs are full, so a launch that lacks the RAM for its locked experts has no smaller neighbour.
                return forecast if forecast.fits else None
            # Buffers grow with what is placed, so a device that is over gets that much less than it just took.
            sizes = zip(room, _taken_mib(anchor, estimate), forecast.spare_mib, strict=True)
            room = [took + spare if spare < 0 else had for had, took, spare in sizes]
        return None

    def as_fit_would(self, rung: Rung) -> Target | None:
        """The launch that `llama-server --fit on` makes of `rung`. None where the profile or the build rules it out."""
        plain = Target(replace(rung, n_cpu_moe=0))
        prepared = self.launcher.prepare(plain)
        command, gpus = prepared.command, prepared.setup.gpus
        can_fit = self.launcher.build.engine.projects_gpus and command.table.get(Setting.FIT_HEADROOM)
        layers = command.number(Setting.GPU_LAYERS, -1)
        if not (gpus and can_fit and self.planner.has_room_to_ask(gpus)) or 0 <= layers <= self._block_count:
            return None
        self.planner.progress.update(f"asking --fit on for {rung.ctx}/{rung.kv}")
        free = self.planner.unplanned_mib(prepared)
        flags = self.launcher.build.engine.fitted_flags(
            command, [gpu.device for gpu in gpus], free, self.planner.timeout_s
        )
        return None if flags is None else self.launcher.variant(plain, flags)

    @property
    def expert_mib(self) -> float:
        return sum(size for block in self._homes for size in self._experts[block].values())

    def host_expert_mib(self, anchor: Prediction, forecast: Prediction) -> float:
        """Of the experts that `anchor` has on the CPU, what `forecast` leaves there."""
        return max(self.expert_mib - (forecast.split["weights"] - anchor.split["weights"]), 0)

    def _filled(self, anchor: Prediction, room_mib: Sequence[float], cache_share: float = 0) -> Prediction:
        layers = self._layers(anchor.rung)
        order = anchor.projection.move_order or range(layers)
        homes = {block: self._homes[block] for block in order if block in self._homes and block < layers}
        for_experts = [room * (1 - cache_share) for room in room_mib]
        placed = filling.last_blocks(self._experts, homes, for_experts)
        on_cpu = [block for block in homes if not placed.keys() >= self._experts[block].keys()]
        rung, flags = replace(anchor.rung, n_cpu_moe=max(map(order.index, on_cpu), default=-1) + 1), []
        if cache_share == 1:
            rung = anchor.rung
        elif on_cpu and self._spreads:
            gpus = self.launcher.prepare(self._sample).setup.gpus
            remote = [index for index, gpu in enumerate(gpus) if gpu.worker]
            placed = filling.every_card(self._experts, homes, for_experts, remote)
            moved = {
                tensor: gpus[placed[tensor]].device if tensor in placed else HOST
                for block, home in homes.items()
                for tensor in self._experts[block]
                if placed.get(tensor) != home
            }
            rung, flags = replace(rung, n_cpu_moe=0), override_flags(moved, self._command.table)
        used = filling.used_mib(self._experts, placed, len(room_mib))
        added = [Parts(weights=size) for size in used]
        if cache_share and (size := self._cache_mib(room_mib, used)):
            flags.append(Flag(self._command.table.spelling(Setting.EXPERT_CACHE), (str(size),)))
            added = [parts + Parts(cache=size * share) for parts, share in zip(added, self._shares, strict=True)]
        devices = tuple(parts + more for parts, more in zip(anchor.projection.devices, added, strict=True))
        projection = replace(anchor.projection, devices=devices, host=anchor.projection.host - Parts(weights=sum(used)))
        target = targets_for(self.launcher.profile, rung)[0].with_overlay(anchor.target.overlay)
        return self.planner.prediction(self.launcher.variant(target, flags), projection)

    def _cache_mib(self, room_mib: Sequence[float], used_mib: Sequence[float]) -> int:
        """The server deals the cache out as it does the layers, so the fullest device decides."""
        sizes = zip(room_mib, used_mib, self._shares, strict=True)
        size = int(
            min(self.expert_mib - sum(used_mib), *((room - used) / share for room, used, share in sizes if share))
        )
        step = 2 ** max((size // _CACHE_STEPS).bit_length() - 1, 0)
        return max(size - size % step, 0)

    def _layers(self, rung: Rung) -> int:
        """The `--n-cpu-moe` that leaves no expert on a GPU."""
        unused = 0 if rung.speculation.has_mtp else self.launcher.model.number("nextn_predict_layers")
        return self._block_count - unused

    @property
    def _block_count(self) -> int:
        return self.launcher.model.block_count

    @property
    def _command(self) -> Command:
        return self.launcher.prepare(self._sample).command

    @cached_property
    def _spreads(self) -> bool:
        """Whether single tensors are ours to place. `--n-cpu-moe` alone would leave the first card nearly empty."""
        projection = self.planner.project(self._sample)
        by_layer = self._command.value(Setting.SPLIT_MODE) in (None, "layer")
        is_stated = self._command.value(Setting.OVERRIDE_TENSOR) is not None
        return len(projection.devices) > 1 and by_layer and not (is_stated or projection.derived)

    @cached_property
    def _split(self) -> list[Flag]:
        """The default split follows the memory that is free at each start, so a placement needs a fixed one."""
        if not self._spreads or self._command.value(Setting.TENSOR_SPLIT) is not None:
            return []
        sample = self.planner.predict(self._sample)
        places = zip(sample.room.devices.values(), sample.overhead.devices, sample.projection.devices, strict=True)
        room = [size - sample.room.headroom_mib - overhead - parts.compute for size, overhead, parts in places]
        room[-1] -= self.launcher.model.tensors.get("output.weight", 0) / MIB
        layers = self._command.number(Setting.GPU_LAYERS, -1)
        count = layers if 0 < layers <= self._block_count else self._block_count + 1
        return [split_flag(filling.layer_counts(room, count), self._command.table)]

    @cached_property
    def _shares(self) -> list[float]:
        """Each device's share of the layers."""
        anchor = self.anchor(self._sample.rung)
        stated = self.launcher.prepare(anchor).command.value(Setting.TENSOR_SPLIT)
        room = self.planner.predict(anchor).room.devices.values()
        shares = [float(share) for share in stated.replace("/", ",").split(",")] if stated else list(room)
        shares = (shares + [0] * len(room))[: len(room)]
        return [share / sum(shares) for share in shares]

    @cached_property
    def _experts(self) -> dict[int, dict[str, float]]:
        return movable_experts(self.launcher.model, self._command.values(Setting.OVERRIDE_TENSOR))

    @cached_property
    def _homes(self) -> dict[int, int]:
        """The device that each block's experts go to. Blocks are dealt out in order, the last to the last device."""
        anchor = self.anchor(self._sample.rung)
        without = self.planner.project(anchor).devices
        if not (without and self._experts):
            return {}
        loaded = self.planner.project(replace(anchor, rung=replace(anchor.rung, n_cpu_moe=0))).devices
        left = [full.weights - empty.weights for full, empty in zip(loaded, without, strict=True)]
        homes, device = {}, len(left) - 1
        for block in sorted(self._experts, reverse=True):
            size = sum(self._experts[block].values())
            # An MTP head comes last, and lies with the output.
            if block >= self._layers(anchor.rung):
                homes[block] = max(index for index, parts in enumerate(loaded) if parts.total or not index)
                continue
            # The build's figures are whole MiB.
            while device >= 0 and left[device] + 1 < size / 2:
                device -= 1
            if device < 0:
                break
            left[device] -= size
            homes[block] = device
        return homes


def _taken_mib(anchor: Prediction, filled: Prediction) -> list[float]:
    pairs = zip(anchor.projection.devices, filled.projection.devices, strict=True)
    return [after.total - before.total for before, after in pairs]
