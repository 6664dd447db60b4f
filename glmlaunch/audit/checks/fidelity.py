"""`fidelity`: how far are its predictions, deep in the window, from those of a more precise launch?"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from glmlaunch.audit.agenda import SPARE_TOKENS, Agenda
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.prompts import Question
from glmlaunch.audit.result import Check
from glmlaunch.core.measurement import Fidelity
from glmlaunch.core.passage import Passage, fidelity
from glmlaunch.engine.client import BadOutput, Completion
from glmlaunch.probe.forcing import Ask, asking, compose, every, follow, in_strides
from glmlaunch.probe.prompts import PROSE

POSITIONS = 512
_NOISE_STRIDE = 4
# The noise floor comes from a quarter of the positions, so it is a rough figure.
_NOISE_MARGIN = 2
# In nats. A q8_0 cache stays below the smaller one.
_NOTICEABLE_KLD, _LARGE_KLD = 0.01, 0.1
_FIGURES = {"kld_mean", "kld_p99", "top1_agreement", "positions"}


@dataclass(frozen=True)
class Extent:
    """How many tokens lie in the window, and how many positions are compared after them."""

    depth: int
    positions: int

    @classmethod
    def within(cls, window: int) -> "Extent":
        positions = min(POSITIONS, window // 4)
        return cls(window - positions - SPARE_TOKENS, positions)


@dataclass(frozen=True)
class Baseline:
    """What a launch is set against. `noise` is the baseline against itself, in other batches.

    `advice` says what could lower a loss, and `remark` what else the operator should know. One that is
    `less_precise` than the launch can't fail it.
    """

    label: str
    passage: Passage
    noise: Fidelity | None = None
    advice: str = ""
    remark: str = ""
    less_precise: bool = False


class Forcing(Trial):
    """Follows the text of `baseline`, which can also be the reason why there is none.

    With `writes`, a server that has not failed then writes a text of its own, for others to follow.
    """

    label = "fidelity"
    serves = ("fidelity",)

    def __init__(self, agenda: Agenda, baseline: Baseline | str, writes: Extent | None = None) -> None:
        super().__init__(agenda)
        self.baseline, self.writes = baseline, writes
        self.found: Fidelity | None = None
        self.overrules = False
        self.fault: str | None = None
        self.written: Passage | None = None
        self.noise: Fidelity | None = None

    def fresh(self) -> "Forcing":
        return Forcing(self.agenda, self.baseline)

    @property
    def work(self) -> Work:
        parts = [Work(self.writes.depth, self.writes.positions * 5 // 4)] if self.writes else []
        if isinstance(self.baseline, Baseline):
            parts.append(Work(len(self.baseline.passage.prompt), len(self.baseline.passage.tokens)))
        return Work.total(parts)

    def speculative(self, server: Endpoint) -> None:
        if not isinstance(server, Native):
            return
        try:
            if isinstance(self.baseline, Baseline):
                text = self.baseline.passage
                # One token a request: none is drafted, and a recurrent model never has to go back.
                seen = follow(_after_prefill(server, text.prompt), text, run=1)
                self.found = fidelity(text, seen, self.baseline.label)
                if self.found.failed and self.baseline.less_precise:
                    self.found, self.overrules = self.found.model_copy(update={"failed": False}), True
            if self.writes and not (self.found and self.found.failed):
                self._write(server, self.writes)
        except BadOutput as error:
            self.found, self.fault = Fidelity(failed=True), error.message

    def plain(self, server: Endpoint) -> None:
        """No draft is made at one token a request, so there is nothing to set against plain decode."""

    def _write(self, server: Native, extent: Extent) -> None:
        prompt = server.lengthened(None, extent.depth, Question.of("", PROSE))
        ask = _after_prefill(server, prompt)
        text = compose(ask, prompt, extent.positions, sampled=True)
        self.noise = fidelity(every(_NOISE_STRIDE, text), in_strides(ask, text, _NOISE_STRIDE), "itself")
        self.written = text

    def judge(self) -> Check:
        baseline, found = self.baseline, self.found
        if self.fault:
            return Check("fail", self.fault)
        if isinstance(baseline, str) or found is None:
            return Check("skipped", str(baseline))
        noise = baseline.noise or self.noise
        figures = found.model_dump(exclude={"failed"}) | {"noise": noise and noise.model_dump(include=_FIGURES)}
        where = f"against {found.against} at {found.depth:,} tokens"
        if found.failed:
            return Check("fail", f"far more than rounding {where}: {found.describe()}", figures)
        if self.overrules:
            doubt = "the other launch is less precise and may be at fault, so audit it against this one"
            return Check("warn", f"far more than rounding {where}: {found.describe()}; {doubt}", figures)
        if found.kld_mean is None:
            return Check("skipped", "the server gives no log-probabilities", figures)
        is_noise = bool(noise and found.kld_mean <= _NOISE_MARGIN * (noise.kld_mean or 0))
        if is_noise or found.kld_mean < _NOTICEABLE_KLD:
            size = "no more than noise" if is_noise else "no loss that matters"
            return Check("pass", _joined(f"{size} {where}: {found.describe()}", baseline.remark), figures)
        size = "a large loss" if found.kld_mean >= _LARGE_KLD else "a noticeable loss"
        return Check("warn", _joined(f"{size} {where}: {found.describe()}", baseline.remark, baseline.advice), figures)


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _after_prefill(server: Native, prompt: Sequence[int]) -> Ask:
    """The long prompt is streamed first, so that the ETA moves and the timeout does not run out."""
    with server.streaming(Request(list(prompt[:-1]) or list(prompt), 1)) as pieces:
        list(pieces)
    plain = asking(server.client)

    def ask(prompt: Sequence[int], tokens: int, cached: bool) -> Completion:
        began = time.monotonic()
        answer = plain(prompt, tokens, True)
        server.meter.forced(time.monotonic() - began)
        return answer

    return ask
