"""Several probes in one call: which rungs they are, and going on past one that can't run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from glmlaunch.core.measurement import Summary
from glmlaunch.core.target import Target
from glmlaunch.errors import ErrorKind, GlmlaunchError
from glmlaunch.launch.ladder import Row, ladder, row, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.targets import measurable
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import auto_placed, is_auto, require_one_fitting
from glmlaunch.probe.run import Options, probe
from glmlaunch.progress import SILENT, Progress

Job = tuple[Target, Options]


@dataclass
class Outcome:
    """What some probes came to: a row for each new record, and the refusals of rungs that were not loaded."""

    rows: list[Row] = field(default_factory=list)
    skipped: list[GlmlaunchError] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(row.record and not row.record.passed for row in self.rows)


class Prefixed(Progress):
    """Puts what is being worked on in front of each step."""

    def __init__(self, inner: Progress, prefix: str) -> None:
        self.inner, self.prefix = inner, prefix

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        self.inner.update(f"{self.prefix}: {label}", fraction, eta_s)

    def note(self, text: str) -> None:
        self.inner.note(text)

    def warn(self, text: str) -> None:
        self.inner.warn(text)

    def warn_once(self, text: str) -> None:
        self.inner.warn_once(text)


def jobs_for(
    launcher: Launcher,
    typed: Sequence[str],
    options: Options,
    *,
    stale: Sequence[Row] = (),
    progress: Progress = SILENT,
) -> list[Job]:
    """The typed rungs, each open one as +none and, where it can work, +mtp; then those of `stale`."""
    jobs = {target: options for text in typed for target in _meant(launcher, text, options, progress)}
    # A typing mistake in the last rung should not show up an hour into the first.
    for target in jobs:
        launcher.loadable(target, to_measure=True)
    for outdated in stale:
        earlier = outdated.record and launcher.records.read(outdated.rung, outdated.record.id)
        jobs.setdefault(outdated.target, options.like(earlier) if earlier else options)
    if options.renew_reference:
        return sorted(jobs.items(), key=lambda job: -job[0].rung.kv_bits)
    return list(jobs.items())


def _meant(launcher: Launcher, typed: str, options: Options, progress: Progress) -> list[Target]:
    if not is_auto(typed):
        return measurable(launcher, typed, progress)
    planner = Planner(launcher, progress=progress, timeout_s=options.timeout_s)
    forecasts = auto_placed(planner, typed)
    require_one_fitting(planner, typed, forecasts)
    for forecast in forecasts:
        progress.note(f"The planner picks {forecast.target.label}." if forecast.fits else f"{forecast.rung} can't fit.")
    return [forecast.target for forecast in forecasts if forecast.fits]


def stale_rows(launcher: Launcher) -> list[Row]:
    return sorted(
        (row for row in ladder(launcher) if row.status == "stale" and not row.beaten_by),
        key=lambda row: not row.selected,
    )


def probe_all(launcher: Launcher, jobs: Sequence[Job], progress: Progress = SILENT) -> Outcome:
    """Raises the refusal if no rung at all could be loaded. The caller holds `measuring_lock`."""
    if warning := launcher.dropped_warning():
        progress.warn(warning)
    done: list[tuple[Target, Summary]] = []
    outcome = Outcome()
    for number, (target, options) in enumerate(jobs, start=1):
        prefix = f"[{number}/{len(jobs)}] {target.label}" if len(jobs) > 1 else target.label
        # The first pass renews the reference, and the others are set against it.
        if any(record.passed for _, record in done):
            options = replace(options, renew_reference=False)
        try:
            record = probe(launcher, target, options, Prefixed(progress, prefix))
        except GlmlaunchError as error:
            if error.kind == ErrorKind.DISK_FULL or (number == len(jobs) and not done and not outcome.skipped):
                raise
            outcome.skipped.append(error)
            progress.warn(f"Skipped {target.label}: {error.message} {error.hint}")
        else:
            done.append((target, record))
            progress.note(f"{prefix}: {'passed' if record.passed else 'did not pass'}")
    if outcome.skipped and not done:
        raise outcome.skipped[0]
    selected = selected_launch(launcher)
    outcome.rows = [_with_record(row(launcher, target, selected), record) for target, record in done]
    return outcome


def _with_record(standing: Row, record: Summary) -> Row:
    """The new record is shown even where an older one decides."""
    if record.failure:
        return replace(
            standing, status="failed", record=record, reason=record.failure.message, fidelity=record.fidelity
        )
    return replace(standing, record=record, fidelity=standing.fidelity or record.fidelity)
