"""The timed requests of a load, and the speeds that follow from them."""

from collections.abc import Sequence
from typing import Literal

from glmlaunch.core.schema import Model
from glmlaunch.core.stats import median
from glmlaunch.core.work import StepSpeed

Phase = Literal["decode", "prefill", "decode at depth"]

PROMPT_KINDS = ("code", "prose", "copy")
# The start of the workload of a timed append. Its number of tokens follows.
APPEND = "append "


class Sample(Model):
    """One request. `workload` says what was asked, and `depth` how many tokens were in the window.

    `dictation_ms` is what each token of a dictated answer took beyond the model's own time.
    """

    workload: str
    depth: int
    prompt_tokens: int
    prompt_ms: float
    tokens: int
    decode_ms: float
    drafted: int = 0
    accepted: int = 0
    dictation_ms: float | None = None

    @property
    def decode_tps(self) -> float | None:
        if self.tokens < 2 or self.decode_ms <= 0:
            return None
        # The first token comes out of the prompt's pass, before the decode clock starts.
        token_ms = self.decode_ms / (self.tokens - 1)
        # On a busy machine the cost of dictating can be measured as higher than the whole token's.
        return 1000 / max(token_ms - (self.dictation_ms or 0), token_ms / 4)

    @property
    def prefill_tps(self) -> float | None:
        return self.prompt_tokens * 1000 / self.prompt_ms if self.prompt_ms > 0 else None


class Speed(Model):
    """Medians, with the speeds behind them: of decode by prompt kind and by depth, and of prefill by prompt length.

    `answer_tokens` has how long the answers were, for each prompt kind and each depth.
    """

    decode_tps: float | None = None
    prefill_tps: float | None = None
    acceptance: float | None = None
    by_prompt: dict[str, list[float]] = {}
    by_depth: dict[int, list[float]] = {}
    by_length: dict[int, list[float]] = {}
    answer_tokens: dict[str, int] = {}
    steps: StepSpeed | None = None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Speed":
        by_prompt: dict[str, list[float]] = {}
        by_depth: dict[int, list[float]] = {}
        by_length: dict[int, list[float]] = {}
        answer_tokens, drafted, accepted = {}, 0, 0
        for sample in samples:
            if sample.workload == "prefill" and sample.prefill_tps:
                by_length.setdefault(sample.prompt_tokens, []).append(sample.prefill_tps)
            elif sample.workload == "depth" and sample.decode_tps:
                by_depth.setdefault(sample.depth, []).append(sample.decode_tps)
                answer_tokens[str(sample.depth)] = sample.tokens
            elif sample.workload in PROMPT_KINDS and sample.decode_tps:
                by_prompt.setdefault(sample.workload, []).append(sample.decode_tps)
                answer_tokens[sample.workload] = sample.tokens
                drafted, accepted = drafted + sample.drafted, accepted + sample.accepted
        speed = cls(
            decode_tps=median([speed for speeds in by_prompt.values() for speed in speeds]),
            prefill_tps=median([speed for speeds in by_length.values() for speed in speeds]),
            acceptance=accepted / drafted if drafted else None,
            by_prompt=by_prompt,
            by_depth=by_depth,
            by_length=by_length,
            answer_tokens=answer_tokens,
        )
        return speed.model_copy(update={"steps": speed._steps(samples)})

    def _steps(self, samples: Sequence[Sample]) -> StepSpeed | None:
        """A launch that drafts with a head or model wrote prose of its own, so it is credited with its gain on code."""
        answers = {sample.workload: sample for sample in samples}
        code, prose = (median(self.by_prompt.get(kind, [])) for kind in ("code", "prose"))
        if not ((copied := answers.get("copied")) and copied.decode_tps and prose and self.prefill_tps):
            return None
        credit = (1 + prose / code) / 2 if code and "fresh" not in answers else 1
        fresh_tps = answers["fresh"].decode_tps if "fresh" in answers else median(self.by_depth.get(copied.depth, []))
        appends = {name.removeprefix(APPEND): each for name, each in answers.items() if name.startswith(APPEND)}
        if not (fresh_tps and appends):
            return None
        return StepSpeed(
            depth=copied.depth,
            append_s={int(size): max(each.prompt_ms, 1e-3) / 1000 for size, each in appends.items()},
            fresh_s=credit / fresh_tps,
            copied_s=1 / copied.decode_tps,
            shallow_prompt_s=1 / self.prefill_tps,
            shallow_fresh_s=credit / prose,
        )

    def runs(self, phase: Phase, depth: int | None = None) -> dict[str, list[float]]:
        """The speeds of a phase by their whole request. Two runs are compared only if they have the same key."""
        if phase == "prefill":
            return {str(length): speeds for length, speeds in self.by_length.items()}
        at_depth = {str(each): speeds for each, speeds in self.by_depth.items() if depth in (None, each)}
        found = self.by_prompt if phase == "decode" else at_depth
        return {f"{asked} {self.answer_tokens.get(asked)}": speeds for asked, speeds in found.items()}

    @property
    def depth_medians(self) -> dict[int, float]:
        return {depth: median(speeds) or 0 for depth, speeds in sorted(self.by_depth.items())}

    @property
    def decode_range(self) -> tuple[float, float] | None:
        speeds = [speed for speeds in self.by_prompt.values() for speed in speeds]
        return (min(speeds), max(speeds)) if speeds else None
