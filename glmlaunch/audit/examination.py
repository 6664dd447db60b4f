"""Put the trials to one server and then to the other, and collect the verdicts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks import divergence, speed
from glmlaunch.audit.checks.concurrency import Concurrency
from glmlaunch.audit.checks.depths import Depths
from glmlaunch.audit.checks.ending import IgnoreEos
from glmlaunch.audit.checks.fidelity import Forcing
from glmlaunch.audit.checks.replay import Replay
from glmlaunch.audit.checks.stop import Stop
from glmlaunch.audit.checks.texts import Texts
from glmlaunch.audit.checks.tool_call import ToolCall
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint
from glmlaunch.audit.meter import Meter, Work
from glmlaunch.audit.options import CHECKS
from glmlaunch.audit.prompts import OWN
from glmlaunch.audit.reply import made_no_draft
from glmlaunch.audit.result import NO_SPECULATION, NOT_ASKED, Check, Report, plain_does_too
from glmlaunch.core.measurement import Audit, Coverage
from glmlaunch.core.speed import PROMPT_KINDS, Sample
from glmlaunch.engine.client import RequestFailed

Step = Callable[[Endpoint], None]
_NEED_REFERENCE = ("identity", "divergence", "payoff")


@dataclass
class Side:
    """How one server got through the trials. `lost` says why it got no further."""

    done: set[Trial] = field(default_factory=set)
    errors: dict[Trial, RequestFailed] = field(default_factory=dict)
    failed_at: dict[Trial, str] = field(default_factory=dict)
    current: Trial | None = None
    lost: str | None = None

    def lose(self, why: str) -> None:
        self.lost = why
        if self.current:
            self.errors[self.current] = RequestFailed(why)


class Examination:
    """One audit's questions to both servers, and its verdict.

    `after` is work that follows both servers' turns. `idle_is_free` where only n-grams are known to draft.
    """

    def __init__(self, agenda: Agenda, meter: Meter, forcing: Forcing, *, idle_is_free: bool = False) -> None:
        self.agenda, self.meter, self.forcing, self.idle_is_free = agenda, meter, forcing, idle_is_free
        self.texts, self.depths = Texts(agenda), Depths(agenda)
        self.replay, self.ignore_eos, self.stop = Replay(agenda), IgnoreEos(agenda), Stop(agenda)
        self.concurrency, self.tool_call = Concurrency(agenda), ToolCall(agenda)
        trials: list[Trial] = [self.texts, self.replay, self.ignore_eos, self.stop, self.tool_call, self.concurrency]
        # The deep prompts come last: they take longest, and are the likeliest to bring a server down.
        trials += [self.depths, forcing]
        self.trials = [trial for trial in trials if not agenda.checks.isdisjoint(trial.serves)]
        self.speculative, self.plain = Side(), Side()
        self.after = Work()

    @property
    def work(self) -> Work:
        return Work.total(trial.work for trial in self.trials)

    @property
    def plain_work(self) -> Work:
        return Work.total(trial.work for trial in self.trials if trial is not self.forcing and self.agenda.speculates)

    @property
    def needs_plain(self) -> bool:
        return self.agenda.speculates and (self.trials != [self.forcing] or bool(self.speculative.errors))

    def ask_speculative(self, server: Endpoint, *, has_reference: bool) -> None:
        """Raises RequestFailed if the server stops answering; the caller then tells `speculative.lose` why."""
        later = Work.total([self.plain_work if has_reference else Work(), self.after])
        self._ask(server, self.speculative, {trial: trial.speculative for trial in self.trials}, later)

    def ask_plain(self, server: Endpoint) -> None:
        """A trial that failed under speculation is put to plain decode afresh, to see if that fails too."""
        done = [trial for trial in self.trials if trial in self.speculative.done and trial is not self.forcing]
        steps: dict[Trial, Step] = {trial: trial.plain for trial in done}
        steps |= {trial: trial.fresh().speculative for trial in self.speculative.errors}
        self._ask(server, self.plain, steps, self.after)

    def _ask(self, server: Endpoint, side: Side, steps: Mapping[Trial, Step], later: Work) -> None:
        server.meter = self.meter
        trials = list(steps)
        for index, trial in enumerate(trials):
            side.current = trial
            self.meter.step(trial.label, trial.work, Work.total([later, *(rest.work for rest in trials[index + 1 :])]))
            try:
                steps[trial](server)
            except RequestFailed as error:
                side.failed_at[trial] = self.meter.label
                if error.status is None:
                    raise
                side.errors[trial] = error
            else:
                side.done.add(trial)
        side.current = None

    def report(self, subject: str, history: Iterable[tuple[str, Audit]] = (), *, no_reference: str = "") -> Report:
        """`no_reference` says why there was none."""
        texts = self.texts
        always_drafts = bool(texts.replies) and all(reply.drafted for reply in texts.replies.values())
        judges: dict[str, tuple[Trial, Callable[[], Check]]] = {
            "identity": (texts, lambda: divergence.identity(texts)),
            "divergence": (texts, lambda: divergence.divergence(texts)),
            "replay": (self.replay, self.replay.judge),
            "ignore_eos": (self.ignore_eos, self.ignore_eos.judge),
            "stop": (self.stop, self.stop.judge),
            "long_prompt": (self.depths, lambda: self.depths.judge(always_drafts)),
            "concurrency": (self.concurrency, self.concurrency.judge),
            "tool_call": (self.tool_call, self.tool_call.judge),
            "acceptance": (texts, lambda: speed.acceptance(texts, history)),
            "payoff": (texts, lambda: speed.payoff(texts, self.depths, idle_is_free=self.idle_is_free)),
            "fidelity": (self.forcing, self.forcing.judge),
        }
        checks = {name: self._obstacle(name, judges[name][0], no_reference) or judges[name][1]() for name in CHECKS}
        for trial, error in self.speculative.errors.items():
            name = next(name for name in trial.serves if name in self.agenda.checks)
            checks[name] = self._failure(trial, error)
        return Report(subject, checks, self._doubts())

    def _obstacle(self, name: str, trial: Trial, no_reference: str) -> Check | None:
        if name not in self.agenda.options.checks:
            return Check("skipped", NOT_ASKED)
        if name not in self.agenda.checks:
            return Check("skipped", NO_SPECULATION)
        if trial not in self.speculative.done:
            error = self.speculative.errors.get(trial)
            why = f"its requests failed: {error.message}" if error else "the server stopped answering before this check"
            return Check("skipped", why)
        if name in _NEED_REFERENCE and trial not in self.plain.done:
            why = str(self.plain.errors.get(trial, self.plain.lost))
            return Check("skipped", no_reference or f"plain decode failed: {why}")
        return None

    def _failure(self, trial: Trial, error: RequestFailed) -> Check:
        fault = f"a request failed ({self.speculative.failed_at.get(trial, trial.label)}): {error.message}"
        if trial in self.plain.errors:
            return plain_does_too(fault)
        if trial not in self.plain.done and error.status is not None and error.status < 500:
            return Check("skipped", f"the server rejects this check's requests: {error.message}")
        return Check("fail", fault)

    def _doubts(self) -> list[str]:
        doubts = []
        if self.plain.lost or self.plain.errors:
            why = self.plain.lost or next(iter(self.plain.errors.values())).message
            doubts.append(f"Plain decode failed, which is not held against speculation: {why}.")
        if self.speculative.lost and not self.speculative.errors:
            doubts.append(f"The server stopped during the audit: {self.speculative.lost}.")
        if self.texts.replies and made_no_draft(self.texts.replies.values()):
            doubts.append("The server made no draft on these prompts, so little of speculation was tested.")
        return doubts

    @property
    def samples(self) -> list[Sample]:
        """The speculating server's, under the workloads that a probe has."""
        # An operator's kind can be any word, and "depth" or "prefill" would be read as those workloads.
        replies = self.texts.replies.items()
        samples = [reply.sample(text.kind if text.kind in PROMPT_KINDS else OWN) for text, reply in replies]
        return samples + [run.sample("depth", level.depth) for level in self.depths.levels for run in level.runs]

    @property
    def coverage(self) -> Coverage:
        deepest = max((sample.depth for sample in self.samples), default=0)
        return Coverage(prompt_tokens=deepest, slots=(self.concurrency.answers and self.concurrency.slots) or 1)
