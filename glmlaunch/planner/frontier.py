"""For each context and KV type, the smallest `--n-cpu-moe` that fits, from a handful of projections.

A projection takes seconds, and a frontier has thousands of candidates. So the build is asked only at the shortest
and longest context with every expert on the CPU. Contexts between are interpolated, and experts are moved by the
sizes in the GGUF.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from glmlaunch.core.flags import Setting
from glmlaunch.core.rung import MTP, PLAIN, Rung, Spec
from glmlaunch.core.target import Target, targets_for
from glmlaunch.engine.llamacpp.projection import Parts, Projection
from glmlaunch.errors import RunFailed
from glmlaunch.planner.arithmetic import Prediction, movable_experts
from glmlaunch.planner.predict import Planner

Kv = tuple[str, str]

_USUAL_CONTEXTS = tuple(2**power for power in range(13, 19))
_USUAL_KV_TYPES = ("q8_0", "f16", "q4_0")
_MOST_CONTEXTS = 5


class Frontier:
    """The rungs that just fit.

    Without `contexts` or `kv_types` it takes the usual ones, and those of the profile's named and measured rungs.
    """

    def __init__(self, planner: Planner, contexts: Sequence[int] = (), kv_types: Sequence[Kv] = ()) -> None:
        self.planner = planner
        self.launcher = launcher = planner.launcher
        known = [named.rung for named in launcher.profile.rungs.values()]
        known += [rung for rung in launcher.records.rungs() if launcher.records.history(rung).passes(True)]
        trained = launcher.model.training_ctx or _USUAL_CONTEXTS[-1]
        usual = sorted({min(ctx, trained) for ctx in _USUAL_CONTEXTS})[-_MOST_CONTEXTS:]
        self.contexts = sorted(set(contexts) or {*usual, *(rung.ctx for rung in known if rung.ctx <= trained)})
        self._wanted_kv_types = list(dict.fromkeys(kv_types or self._usual_kv_types(known)))

    def _usual_kv_types(self, known: Sequence[Rung]) -> list[Kv]:
        """A quantized cache needs flash attention, and heads whose size is a multiple of its block."""
        model, sample = self.launcher.model, Target(Rung(4096, 0, "f16", "f16", PLAIN))
        head = model.number("attention.key_length")
        head = head or model.number("embedding_length") // max(model.number("attention.head_count"), 1)
        if self.launcher.prepare(sample).command.value(Setting.FLASH_ATTENTION) in ("off", "0", "false") or head % 32:
            return [("f16", "f16")]
        return [*((name, name) for name in _USUAL_KV_TYPES), *((r.cache_type_k, r.cache_type_v) for r in known)]

    @cached_property
    def kv_types(self) -> list[Kv]:
        """A build can crash on one KV type of a model, and run the others."""
        problems = {kv: self._problem(kv, PLAIN) for kv in self._wanted_kv_types}
        failures = [problem for problem in problems.values() if problem]
        if len(failures) == len(problems):
            raise failures[0]
        for failure in failures:
            self.planner.progress.warn(f"{failure.message} That KV type is left out.")
        return [kv for kv, problem in problems.items() if problem is None]

    @cached_property
    def specs(self) -> list[Spec]:
        if self.launcher.mtp_problem(self._anchor(self.contexts[0], self.kv_types[0], MTP)):
            return [PLAIN]
        if problem := self._problem(self.kv_types[0], MTP):
            self.planner.progress.warn(f"{problem.message} MTP is left out.")
        return [PLAIN] if problem else [PLAIN, MTP]

    def _problem(self, kv: Kv, spec: Spec) -> RunFailed | None:
        try:
            self.planner.project(self._anchor(self.contexts[0], kv, spec))
        except RunFailed as error:
            return error
        return None

    def all(self) -> list[Prediction]:
        return [self.best(ctx, kv, spec) for ctx in self.contexts[::-1] for kv in self.kv_types for spec in self.specs]

    def best(self, ctx: int, kv: Kv, spec: Spec) -> Prediction:
        """The rung with the most experts on the GPU that fits; if none does, the one with the fewest."""
        all_on_cpu = self._interpolated(ctx, kv, spec)
        on_gpu = {block: place for block, place in self._homes.items() if block < self.layers(spec)}
        forecast = self.planner.prediction(Target(Rung(ctx, 0, *kv, spec)), all_on_cpu)
        n_cpu_moe = self.layers(spec) if on_gpu else 0
        for block in sorted(on_gpu, reverse=True):
            moved = replace(forecast, projection=_moved(forecast.projection, on_gpu[block], self._experts[block]))
            if not moved.fits:
                break
            forecast, n_cpu_moe = moved, block if block > min(on_gpu) else 0
        return self._as_named(Rung(ctx, n_cpu_moe, *kv, spec), forecast.projection)

    def _as_named(self, rung: Rung, projection: Projection) -> Prediction:
        """A name's `args` are not in `projection`. Where they tip the rung over, the next one up takes its place."""
        target = self.target(rung)
        if not (target.name and self.launcher.profile.rungs[target.name].args):
            return self.planner.prediction(target, projection)
        forecast, block = self.planner.predict(target), rung.cpu_layers
        later = [each for each in sorted(self._homes) if block <= each < self.layers(rung.speculation)]
        if forecast.fits or not later:
            return forecast
        eased = _moved(projection, self._homes[later[0]], -self._experts[later[0]])
        return self._as_named(replace(rung, n_cpu_moe=later[0] + 1), eased)

    def target(self, rung: Rung) -> Target:
        """With the name that `probe` would give it, unless names would make it ambiguous."""
        return targets_for(self.launcher.profile, rung)[0]

    def layers(self, spec: Spec) -> int:
        """The `--n-cpu-moe` that leaves no expert on a GPU."""
        model = self.launcher.model
        return model.block_count - (0 if spec.has_mtp else model.number("nextn_predict_layers"))

    def _anchor(self, ctx: int, kv: Kv, spec: Spec) -> Target:
        return Target(Rung(ctx, "all", *kv, spec))

    def _interpolated(self, ctx: int, kv: Kv, spec: Spec) -> Projection:
        low, high = self.contexts[0], self.contexts[-1]

        def at(kv: Kv, spec: Spec) -> list[Parts]:
            short, long = (_places(self.planner.project(self._anchor(end, kv, spec))) for end in (low, high))
            share = (ctx - low) / (high - low) if high > low else 0
            return [a + (b - a) * share for a, b in zip(short, long, strict=True)]

        places = at(kv, PLAIN)
        if spec != PLAIN:
            # The draft's cache has a type of its own, so what speculation adds is projected for one KV type only.
            first = self.kv_types[0]
            places = [
                own + more - less for own, more, less in zip(places, at(first, spec), at(first, PLAIN), strict=True)
            ]
        sample = self.planner.project(self._anchor(low, kv, PLAIN))
        return replace(sample, devices=tuple(places[:-1]), host=places[-1])

    @cached_property
    def _experts(self) -> dict[int, float]:
        command = self.launcher.prepare(self._anchor(self.contexts[0], self.kv_types[0], PLAIN)).command
        flags = [flag for flag in command.flags if flag.name in command.table.names(Setting.OVERRIDE_TENSOR)]
        return movable_experts(self.launcher.model, [part for flag in flags for part in flag.values[0].split(",")])

    @cached_property
    def _homes(self) -> dict[int, int]:
        """The device that each block's experts go to. Blocks are dealt out in order, the last to the last device."""
        anchor = self._anchor(self.contexts[0], self.kv_types[0], PLAIN)
        without = self.planner.project(anchor).devices
        if not (without and self._experts):
            return {}
        loaded = self.planner.project(Target(replace(anchor.rung, n_cpu_moe=0))).devices
        left = [full.weights - empty.weights for full, empty in zip(loaded, without, strict=True)]
        homes, device = {}, len(left) - 1
        for block in sorted(self._experts, reverse=True):
            if block < self.layers(PLAIN):
                # The build's figures are whole MiB.
                while device >= 0 and left[device] + 1 < self._experts[block] / 2:
                    device -= 1
                if device < 0:
                    break
                left[device] -= self._experts[block]
            homes[block] = device
        return homes


def _places(projection: Projection) -> list[Parts]:
    return [*projection.devices, projection.host]


def _moved(projection: Projection, device: int, size_mib: float) -> Projection:
    devices = list(projection.devices)
    devices[device] += Parts(weights=size_mib)
    return replace(projection, devices=tuple(devices), host=projection.host - Parts(weights=size_mib))
