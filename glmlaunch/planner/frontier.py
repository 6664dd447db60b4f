"""For each context and KV type, the placement that just fits, from a handful of projections.

A projection takes seconds, and a frontier has thousands of candidates. So the build is asked only at the shortest
and longest context with every expert on the CPU. Contexts between are interpolated, and experts are moved by the
sizes in the GGUF.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from glmlaunch.core.flags import Setting
from glmlaunch.core.rung import MTP, PLAIN, Rung, Spec
from glmlaunch.core.target import Target
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.errors import RunFailed
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.placer import Placer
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
        self._best: dict[tuple[int, Kv, Spec], Prediction] = {}
        known = [named.rung for named in launcher.profile.rungs.values()]
        known += [rung for rung in launcher.records.rungs() if launcher.records.history(rung).passes(True)]
        trained = launcher.model.training_ctx or _USUAL_CONTEXTS[-1]
        usual = sorted({min(ctx, trained) for ctx in _USUAL_CONTEXTS})[-_MOST_CONTEXTS:]
        self.contexts = sorted(set(contexts) or {*usual, *(rung.ctx for rung in known if rung.ctx <= trained)})
        self._wanted_kv_types = list(dict.fromkeys(kv_types or self._usual_kv_types(known)))

    @cached_property
    def placer(self) -> Placer:
        return Placer(self.planner, Rung(self.contexts[0], "all", *self.kv_types[0], PLAIN))

    def _usual_kv_types(self, known: Sequence[Rung]) -> list[Kv]:
        """A quantized cache needs flash attention, and heads whose size is a multiple of its block."""
        model, sample = self.launcher.model, Target(Rung(4096, 0, "f16", "f16", PLAIN))
        head = model.number("attention.key_length")
        head = head or model.number("embedding_length") // max(model.number("attention.head_count"), 1)
        if self.launcher.prepare(sample).command.is_off(Setting.FLASH_ATTENTION) or head % 32:
            return [("f16", "f16")]
        return [*((name, name) for name in _USUAL_KV_TYPES), *((r.cache_type_k, r.cache_type_v) for r in known)]

    @cached_property
    def kv_types(self) -> list[Kv]:
        """A build can crash on one KV type of a model, and run the others."""
        problems = {kv: self._problem(kv, PLAIN) for kv in self._wanted_kv_types}
        failures = {kv: problem for kv, problem in problems.items() if problem}
        if len(failures) == len(problems):
            raise next(iter(failures.values()))
        for kv in failures:
            rung = self._anchor(self.contexts[0], kv, PLAIN).rung
            why = self.launcher.home.command_line("plan", self.launcher.profile.name, rung)
            self.planner.progress.warn(f"The KV type {rung.kv} fails here, so it is left out. To see why: {why}")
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
        if (ctx, kv, spec) not in self._best:
            self._best[ctx, kv, spec] = self.placer.estimated(self.anchor(ctx, kv, spec))
        return self._best[ctx, kv, spec]

    def anchor(self, ctx: int, kv: Kv, spec: Spec) -> Prediction:
        """With every expert on the CPU."""
        target = self.placer.anchor(Rung(ctx, "all", *kv, spec))
        return self.planner.prediction(target, self._interpolated(ctx, kv, spec))

    def _anchor(self, ctx: int, kv: Kv, spec: Spec) -> Target:
        return Target(Rung(ctx, "all", *kv, spec))

    def _interpolated(self, ctx: int, kv: Kv, spec: Spec) -> Projection:
        low, high = self.contexts[0], self.contexts[-1]

        def at(kv: Kv, spec: Spec) -> list[Parts]:
            short, long = (
                _places(self.planner.project(self.placer.anchor(Rung(end, "all", *kv, spec)))) for end in (low, high)
            )
            share = (ctx - low) / (high - low) if high > low else 0
            return [a + (b - a) * share for a, b in zip(short, long, strict=True)]

        places = at(kv, PLAIN)
        if spec != PLAIN:
            # The draft's cache has a type of its own, so what speculation adds is projected for one KV type only.
            first = self.kv_types[0]
            places = [
                own + more - less for own, more, less in zip(places, at(first, spec), at(first, PLAIN), strict=True)
            ]
        sample = self.planner.project(self.placer.anchor(Rung(low, "all", *kv, PLAIN)))
        return replace(sample, devices=tuple(places[:-1]), host=places[-1])


def _places(projection: Projection) -> list[Parts]:
    return [*projection.devices, projection.host]
