"""Audit a rung: load what it is set against, then the rung, then its plain twin; store the verdict."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from glmlaunch.audit import yardstick
from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.fidelity import Forcing
from glmlaunch.audit.checks.texts import answer_texts
from glmlaunch.audit.drafts import Replies, compare_lengths
from glmlaunch.audit.endpoint import Native
from glmlaunch.audit.examination import Examination
from glmlaunch.audit.meter import Meter, Work
from glmlaunch.audit.options import PLAIN_CHECKS, Options
from glmlaunch.audit.result import NOT_ASKED, Report
from glmlaunch.core.flags import Role
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Audit, Failure
from glmlaunch.core.profile import match_name
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, GlmlaunchError, RunFailed
from glmlaunch.gate.differences import differences
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.targets import candidates, measurable, resolve
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.run import require_known_need
from glmlaunch.probe.session import INTERRUPTED, Findings, ServerFailed, Session
from glmlaunch.progress import SILENT, Progress

# In a skipped check: the audit in which it failed, for as long as no audit has run it again.
FAILED_IN = "failed_in"


def audited_target(launcher: Launcher, typed: str | None) -> Target:
    """With speculation left open: the one measured launch that has any, else +mtp where that can work, else +none."""
    target = resolve(launcher, typed)
    if target.rung.spec is not None:
        return launcher.variant(target)
    known = [one for one in candidates(launcher, target) if one.rung.speculation.types]
    if len(known) > 1:
        names = ", ".join(one.typed for one in known)
        raise BadInput(f"{target.rung} was measured with several kinds of speculation.", f"Name one: {names}.")
    return launcher.variant(known[0]) if known else measurable(launcher, target)[-1]


def against_side(launcher: Launcher, typed: str) -> yardstick.Side:
    """`typed` is RUNG, PROFILE:RUNG, or PROFILE for its selected rung. Open speculation is none."""
    home, (name, colon, rung) = launcher.home, typed.partition(":")
    # A rung can have a colon too, between its K and V types.
    has_profile = bool(colon) and "/" not in name
    if has_profile or (match_name(typed, home.profile_names()) and not launcher.profile.rung_name(typed)):
        other = Launcher(home, name)
    else:
        other, rung = Launcher(home, launcher.profile), typed
    target = resolve(other, rung if rung or not name else None)
    return yardstick.Side(other, other.measurable(measurable(other, target)[0]))


def without_speculation(prepared: Prepared) -> Prepared:
    """The same launch in all else, whichever name's `args` it has."""
    names = prepared.command.table.with_role(Role.SPECULATION)
    target = replace(prepared.target, rung=prepared.target.rung.with_spec(PLAIN))
    return replace(prepared, target=target, command=prepared.command.without(names))


def audit_rung(
    launcher: Launcher,
    target: Target,
    options: Options,
    progress: Progress = SILENT,
    against: yardstick.Side | None = None,
) -> Report:
    """A failed audit is returned like a passed one. A refusal, or a rung that does not load, is raised.

    An audit `against` a launch of the operator's choice neither takes a rung away nor gives it back.
    """
    if warning := launcher.dropped_warning():
        progress.warn(warning)
    with measuring_lock(launcher.home.environ):
        return _RungAudit(launcher, target, options, progress, against).run()


def _left_out(option: str, check: str) -> BadInput:
    return BadInput(f"{option} is part of the {check} check, which is left out.", f"Include {check}, or drop {option}.")


class _RungAudit:
    def __init__(
        self, launcher: Launcher, target: Target, options: Options, progress: Progress, against: yardstick.Side | None
    ) -> None:
        self.launcher, self.target, self.options, self.progress = launcher, target, options, progress
        self.prepared, self.against = launcher.measurable(target), against
        yardstick.require_text(self.prepared)
        self.lengths = self._draft_rungs()
        launcher.records.require_writable()
        require_known_need(launcher, self.prepared)
        command, speculation = self.prepared.command, target.rung.speculation
        self.agenda = Agenda(options, command.window, command.slots, speculates=bool(speculation.types))
        if not self.agenda.checks:
            raise BadInput(
                f"{target.rung} has no speculation to audit.",
                f"Without speculation, the checks are {', '.join(sorted(PLAIN_CHECKS))}.",
            )
        self.yardstick = self._yardstick()
        own_text = None if self.yardstick.needs_a_load else self.yardstick.extent
        forcing = Forcing(self.agenda, self.yardstick.baseline, own_text)
        self.meter = Meter(Pace.like(nearest_timing(launcher, target.rung), progress, 0, 0))
        self.exam = Examination(self.agenda, self.meter, forcing, idle_is_free=not speculation.has_draft)
        self.sessions: list[Session] = []
        self.doubts: list[str] = []

    def _yardstick(self) -> yardstick.Yardstick:
        own, depth = yardstick.Side(self.launcher, self.prepared), self.options.depth
        if "fidelity" in self.agenda.checks:
            return yardstick.named(own, self.against, depth) if self.against else yardstick.from_reference(own, depth)
        if self.against or depth:
            raise _left_out("--against" if self.against else "--depth", "fidelity")
        return yardstick.Yardstick(own, NOT_ASKED)

    def _draft_rungs(self) -> list[Rung]:
        rung, spec = self.target.rung, self.target.rung.speculation
        if self.options.drafts and not spec.has_draft:
            raise BadInput(
                f"--draft compares the draft lengths of MTP or a draft model, and {rung} has neither.",
                "To try an n-gram length, pass its flag, for example: -- --spec-ngram-simple-size-m 16",
            )
        if self.options.drafts and "payoff" not in self.options.checks:
            raise _left_out("--draft", "payoff")
        return [rung.with_spec(replace(spec, draft_length=length)) for length in self.options.drafts]

    def run(self) -> Report:
        others = [rung for rung in self.lengths if rung != self.target.rung]
        self.loads_left = 1 + self.yardstick.needs_a_load + self.exam.needs_plain + len(others)
        self.exam.after = self.exam.texts.work.times(len(others))
        if self.yardstick.needs_a_load:
            self._write_baseline()
        self._speculative()
        if self.exam.needs_plain:
            self._plain()
        # Acceptance is compared across setups, since an upgrade is what most often lowers it.
        report = self.exam.report(str(self.target), self._earlier_audits(this_setup=False))
        report.doubts += self.doubts
        if self.lengths and self.exam.texts.references:
            results = {rung: self._draft_length(rung) for rung in self.lengths}
            payoff = report.checks["payoff"]
            figures = payoff.figures | compare_lengths(results, self.exam.texts.references)
            report.checks["payoff"] = replace(payoff, figures=figures)
        if not self.against:
            self._keep_veto(report)
        for warning in self.agenda.warnings:
            self.progress.warn(warning)
        self._store(report)
        if report.verdict != "fail":
            self.yardstick.keep(self.exam.forcing)
        return report

    @contextlib.contextmanager
    def _loaded(self, prepared: Prepared, work: Work, other: Launcher | None = None) -> Iterator[Native]:
        """`work` is all that is still to do. `other` has the launch that the rung is set against."""
        self.loads_left = max(self.loads_left - 1, 0)
        self.meter.stage(prepared.target.label if other else f"+{prepared.target.rung.spec}", self.loads_left)
        self.meter.step("loading", Work(), work)
        session = Session(other or self.launcher, prepared, self.options.timeout_s)
        if not other:
            self.sessions.append(session)
        with session.running(self.meter.loading) as client:
            self.meter.pace.load_s = session.load_s
            server = Native.connect(client)
            server.meter = self.meter
            yield server

    def _write_baseline(self) -> None:
        """It comes first: a broken launch can write a loop, which even a sound one would predict."""
        writer, exam = self.yardstick.writer, self.exam
        assert writer
        label = writer.label_for(self.yardstick.own)
        trial = Forcing(self.agenda, exam.forcing.baseline, self.yardstick.extent)
        later = Work.total([exam.work, exam.plain_work, exam.after, trial.work])
        try:
            require_known_need(writer.launcher, writer.prepared)
            with self._loaded(writer.prepared, Work.total([trial.work, later]), writer.launcher) as server:
                self.meter.step("writing the text to follow", trial.work, later)
                trial.speculative(server)
            problem = None if trial.written else trial.judge().detail
        except GlmlaunchError as error:
            if self.against and not isinstance(error, ServerFailed):
                raise
            problem = error.message.rstrip(".")
        if problem is None:
            self.yardstick.keep(trial)
            exam.forcing.baseline = self.yardstick.baseline_from(trial)
        elif self.against:
            see = writer.launcher.command_line("probe", writer.prepared.target)
            raise RunFailed(f"{label} gave nothing to compare with: {problem}.", f"See if it runs at all: {see}")
        else:
            self.doubts.append(f"{label} failed on a long prompt, so fidelity uses only a short one: {problem}.")

    def _speculative(self) -> None:
        exam = self.exam
        try:
            with self._loaded(self.prepared, Work.total([exam.work, exam.plain_work, exam.after])) as server:
                exam.ask_speculative(server, has_reference=True)
        except ServerFailed as error:
            began = exam.speculative.current or exam.speculative.done or exam.speculative.errors
            # Whether a rung fits is for `probe` to say: an audit on a busy card must not take a service's rung away.
            if not began or error.failure.cause in (INTERRUPTED, *ALLOCATION_CAUSES):
                raise self._abandon(error.failure) from None
            exam.speculative.lose(error.message)

    def _plain(self) -> None:
        work = Work.total([self.exam.plain_work, self.exam.after])
        try:
            with self._loaded(without_speculation(self.prepared), work) as server:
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
            elsewhere = record.advisory or differences(record.setup, self.prepared.setup, table)
            if record.verdict and not (this_setup and elsewhere):
                with contextlib.suppress(GlmlaunchError):
                    if audit := records.read(self.target.rung, record.id).audit:
                        yield record.id, audit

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
                report.standing.append(f"{name}: it failed in audit {failed_in}, and no audit has tested it since")

    def _store(self, report: Report) -> None:
        failure = Failure(cause="audit", message="; ".join(report.failures)) if report.failures else None
        findings = Findings(
            failure,
            audit=Audit(verdict=report.verdict, checks=report.to_json()["checks"]),
            samples=self.exam.samples,
            coverage=self.exam.coverage,
            warnings=[*report.doubts, *self.agenda.warnings],
            fidelity=self.exam.forcing.found,
            advisory=self.against is not None,
        )
        measurement = self.sessions[0].measurement("audit", findings)
        log = "".join(f"==== {each.prepared.target.rung} ====\n{each.server.log}" for each in self.sessions)
        report.measurement = self.launcher.records.add(measurement, log).id
