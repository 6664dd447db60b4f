"""Audit a rung: load it with speculation, then without, and store the verdict."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.speed import Earlier
from glmlaunch.audit.checks.texts import answer_texts
from glmlaunch.audit.drafts import Replies, compare_lengths
from glmlaunch.audit.endpoint import Native
from glmlaunch.audit.examination import Examination
from glmlaunch.audit.meter import Meter, Work
from glmlaunch.audit.options import Options
from glmlaunch.audit.result import Report
from glmlaunch.core.flags import Role
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Audit, Failure
from glmlaunch.core.rung import MTP, PLAIN, Rung
from glmlaunch.core.target import Target, target_for
from glmlaunch.errors import BadInput, GlmlaunchError, RunFailed
from glmlaunch.gate.differences import differences
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.targets import candidates, resolve
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.run import require_known_need
from glmlaunch.probe.session import INTERRUPTED, Findings, ServerFailed, Session
from glmlaunch.progress import SILENT, Progress

# In a skipped check: the audit in which it failed, for as long as no audit has run it again.
FAILED_IN = "failed_in"


def speculative_target(launcher: Launcher, typed: str | None) -> Target:
    """With speculation left open: the one measured launch that has any, else +mtp."""
    target = resolve(launcher, typed)
    if target.rung.spec is None:
        known = [one for one in candidates(launcher, target) if one.rung.speculation.types]
        if len(known) > 1:
            names = ", ".join(one.typed for one in known)
            raise BadInput(f"{target.rung} has several kinds of speculation.", f"Name one: {names}.")
        target = (
            known[0]
            if known
            else target_for(launcher.profile, target.rung.with_spec(MTP), target.name).with_overlay(target.overlay)
        )
    if not target.rung.speculation.types:
        raise BadInput(
            f"{target.rung} has no speculation to audit.",
            f"Name a rung that has, such as {target.rung.triple}+mtp or {target.rung.triple}+ngram-simple.",
        )
    return launcher.variant(target)


def without_speculation(prepared: Prepared) -> Prepared:
    """The same launch in all else, whichever name's `args` it has."""
    names = prepared.command.table.with_role(Role.SPECULATION)
    target = replace(prepared.target, rung=prepared.target.rung.with_spec(PLAIN))
    return replace(prepared, target=target, command=prepared.command.without(names))


def audit_rung(launcher: Launcher, target: Target, options: Options, progress: Progress = SILENT) -> Report:
    """A failed audit is returned like a passed one. A refusal, or a rung that does not load, is raised."""
    if warning := launcher.dropped_warning():
        progress.warn(warning)
    with measuring_lock(launcher.home.environ):
        return _RungAudit(launcher, target, options, progress).run()


class _RungAudit:
    def __init__(self, launcher: Launcher, target: Target, options: Options, progress: Progress) -> None:
        self.launcher, self.target, self.options, self.progress = launcher, target, options, progress
        self.prepared = launcher.loadable(target)
        self.lengths = self._draft_rungs()
        launcher.records.require_writable()
        require_known_need(launcher, self.prepared)
        self.agenda = Agenda(options, self.prepared.command.window, self.prepared.command.slots)
        self.meter = Meter(Pace.like(nearest_timing(launcher, target.rung), progress, 0, 0))
        self.exam = Examination(self.agenda, self.meter, idle_is_free=not target.rung.speculation.has_draft)
        self.sessions: list[Session] = []

    def _draft_rungs(self) -> list[Rung]:
        rung, spec = self.target.rung, self.target.rung.speculation
        if self.options.drafts and not spec.has_draft:
            raise BadInput(
                f"--draft compares the lengths of a head's or a draft model's drafts, and {rung} has neither.",
                "N-gram lengths are flags: audit again with, for example, -- --spec-ngram-simple-size-m 16",
            )
        if self.options.drafts and "payoff" not in self.options.checks:
            raise BadInput(
                "--draft is part of the payoff check, which is left out.", "Include payoff, or drop --draft."
            )
        return [rung.with_spec(replace(spec, draft_length=length)) for length in self.options.drafts]

    def run(self) -> Report:
        others = [rung for rung in self.lengths if rung != self.target.rung]
        self.loads_left = 2 + len(others)
        self.exam.after = self.exam.texts.work.times(len(others))
        self._speculative()
        self._plain()
        report = self.exam.report(str(self.target), self._earlier_acceptance())
        if self.lengths and self.exam.texts.references:
            results = {rung: self._draft_length(rung) for rung in self.lengths}
            payoff = report.checks["payoff"]
            figures = payoff.figures | compare_lengths(results, self.exam.texts.references)
            report.checks["payoff"] = replace(payoff, figures=figures)
        self._keep_veto(report)
        for warning in self.agenda.warnings:
            self.progress.warn(warning)
        self._store(report)
        return report

    @contextlib.contextmanager
    def _loaded(self, prepared: Prepared, work: Work) -> Iterator[Native]:
        """`work` is all that is still to do."""
        self.loads_left -= 1
        self.meter.stage(f"+{prepared.target.rung.spec}", self.loads_left)
        self.meter.step("loading", Work(), work)
        self.sessions.append(session := Session(self.launcher, prepared, self.options.timeout_s))
        with session.running(self.meter.loading) as client:
            self.meter.pace.load_s = session.load_s
            server = Native.connect(client)
            server.meter = self.meter
            yield server

    def _speculative(self) -> None:
        exam = self.exam
        try:
            with self._loaded(self.prepared, Work.total([exam.work, exam.work, exam.after])) as server:
                exam.ask_speculative(server, has_reference=True)
        except ServerFailed as error:
            began = exam.speculative.current or exam.speculative.done or exam.speculative.errors
            # Whether a rung fits is for `probe` to say: an audit on a busy card must not take a service's rung away.
            if not began or error.failure.cause in (INTERRUPTED, *ALLOCATION_CAUSES):
                raise self._abandon(error.failure) from None
            exam.speculative.lose(error.message)

    def _plain(self) -> None:
        try:
            with self._loaded(
                without_speculation(self.prepared), Work.total([self.exam.work, self.exam.after])
            ) as server:
                self.exam.ask_plain(server)
        except GlmlaunchError as error:
            self.exam.plain.lose(error.message.rstrip("."))

    def _draft_length(self, rung: Rung) -> Replies | str:
        if rung == self.target.rung:
            return self.exam.texts.replies
        try:
            prepared = self.launcher.loadable(replace(self.target, rung=rung))
            work = self.exam.texts.work
            with self._loaded(prepared, work.times(self.loads_left)) as server:
                self.meter.step("texts", work, work.times(self.loads_left))
                return answer_texts(server, self.agenda)
        except GlmlaunchError as error:
            return error.message

    def _abandon(self, failure: Failure) -> RunFailed:
        """Keep the log, in a record that decides nothing."""
        session = self.sessions[0]
        measurement = session.measurement("audit", Findings(failure, abandoned=True))
        record = self.launcher.records.add(measurement, session.server.log)
        return RunFailed(
            f"{self.target.rung} could not be audited: {failure.message}.\n"
            f"Its log: {self.launcher.records.path(self.target.rung, record.id, '.log')}",
            f"`serve` is not affected. See if it runs at all: {self.launcher.command_line('probe', self.target)}",
        )

    def _earlier_audits(self, *, this_setup: bool) -> Iterator[tuple[str, Audit]]:
        """Newest first."""
        records, table = self.launcher.records, self.launcher.build.table
        for record in reversed(self.launcher.history(self.target).records):
            if record.verdict and not (this_setup and differences(record.setup, self.prepared.setup, table)):
                with contextlib.suppress(GlmlaunchError):
                    if audit := records.read(self.target.rung, record.id).audit:
                        yield record.id, audit

    def _earlier_acceptance(self) -> Iterator[Earlier]:
        """In any setup, since an upgrade is what most often lowers it."""
        for record_id, audit in self._earlier_audits(this_setup=False):
            yield Earlier(record_id, audit.checks.get("acceptance", {}))

    def _keep_veto(self, report: Report) -> None:
        """Only running a failed check again can lift its veto."""
        record_id, last = next(self._earlier_audits(this_setup=True), ("", None))
        for name, check in report.checks.items():
            then = last.checks.get(name, {}) if last else {}
            failed_in = record_id if then.get("status") == "fail" else then.get(FAILED_IN)
            # Without plain decode, a warning can stand for what would have been a failure.
            unsettled = check.status == "warn" and (self.exam.plain.lost or self.exam.plain.errors)
            if failed_in and (unsettled or (check.status == "skipped" and not check.tried)):
                report.checks[name] = replace(check, figures=check.figures | {FAILED_IN: failed_in})
                report.standing.append(f"{name}: it failed in {failed_in}, and has not been exercised since")

    def _store(self, report: Report) -> None:
        failure = Failure(cause="audit", message="; ".join(report.failures)) if report.failures else None
        findings = Findings(
            failure,
            audit=Audit(verdict=report.verdict, checks=report.to_json()["checks"]),
            samples=self.exam.samples,
            coverage=self.exam.coverage,
            warnings=[*report.doubts, *self.agenda.warnings],
        )
        measurement = self.sessions[0].measurement("audit", findings)
        log = "".join(f"==== {each.prepared.target.rung} ====\n{each.server.log}" for each in self.sessions)
        report.measurement = self.launcher.records.add(measurement, log).id
