"""What a report knows, whatever its format."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Role
from glmlaunch.core.measurement import Measurement, Summary
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.core.secrets import MASK
from glmlaunch.core.setup import BuildFile, Setup, WeightFile
from glmlaunch.core.stats import Ratio
from glmlaunch.engine.engines import engine_with_command
from glmlaunch.errors import GlmlaunchError
from glmlaunch.export.confidential import Redactor
from glmlaunch.gate.differences import describe_gpu
from glmlaunch.gate.speed import Contender, Goal, Scale, fastest, speedup
from glmlaunch.launch.ladder import Row, ladder, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly

_SHOWN_DIGITS = 16
_LOG_TAIL_BYTES, _LOG_LINES = 8192, 8


@dataclass(frozen=True)
class Gain:
    """A row's speed over that of the baseline at its context and KV type, for one goal."""

    row: Row
    goal: Goal
    own: Contender
    baseline: Contender
    ratio: Ratio

    def describe(self) -> str:
        scale = Scale.of([self.own, self.baseline], self.goal)
        theirs = " ".join(scale.describe(self.baseline).split()[:2])
        return f"{scale.describe(self.own)}, against {theirs} with {self.baseline.baseline_name}"


@dataclass(frozen=True)
class Pick:
    """The launch that `use --fastest` chooses for `goal`."""

    row: Row
    goal: Goal
    own: Contender
    command: str


@dataclass(frozen=True)
class Facts:
    """All that a report says.

    `setups` has each distinct setup in words, and `setup_of` the place among them of each record's, from 1.
    Text from a record or a profile goes through `redact` on its way out.
    """

    launcher: Launcher
    rows: list[Row]
    pick: Pick | None
    gains: list[Gain]
    setups: list[dict[str, str]]
    setup_of: dict[tuple[str, str], int]
    redact: Redactor

    @property
    def standing_rows(self) -> list[Row]:
        """Without the variants that `tune` tried and that lost, but with its baselines."""
        return [row for row in self.rows if not row.beaten_by or self.is_baseline(row)]

    def is_baseline(self, row: Row) -> bool:
        return any(gain.baseline.target == row.target for gain in self.gains)

    @property
    def profile(self) -> str:
        return self.launcher.profile.name

    def setup_number(self, row: Row) -> int | None:
        record = row.record or row.audit
        return self.setup_of[record.rung, record.id] if record else None

    def whole(self, record: Summary) -> Measurement | None:
        """The record with its samples, unless it has gone since the ladder was read."""
        with contextlib.suppress(GlmlaunchError):
            return self.launcher.records.read(Rung.parse(record.rung), record.id)
        return None

    def warnings(self, row: Row) -> Iterator[str]:
        """Of its probe and its audit, each with its reason."""
        if row.record and (probe := self.whole(row.record)):
            yield from (f"Probe: {warning}" for warning in probe.warnings)
        if row.audit and (whole := self.whole(row.audit)) and whole.audit:
            checks = whole.audit.checks
            # An audit in which nothing passed warns because of what it had to skip.
            has_pass = any(check["status"] == "pass" for check in checks.values())
            for name, check in checks.items():
                if check["status"] in ("warn", "fail") or not has_pass:
                    yield f"Audit, {name} ({check['status']}): {check['detail']}"
            yield from (f"Audit: {warning}" for warning in whole.warnings)

    def log_tail(self, record: Summary) -> str:
        path = self.launcher.records.path(Rung.parse(record.rung), record.id, ".log")
        if not path.is_file() or not os.access(path, os.R_OK):
            return ""
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
            # A line that is cut could end a secret or a path that nothing would recognise.
            lines = self.redact(file.read().decode(errors="replace")).splitlines()[bool(start) :]
        return "\n".join([line.rstrip() for line in lines if line.strip()][-_LOG_LINES:])


def gather(launcher: Launcher) -> Facts:
    """Needs neither the build nor the model: the setups are those that the records carry."""
    rows = [_with_audit(launcher, row) for row in ladder(launcher)]
    setups, setup_of = _setups([record for row in rows if (record := row.record or row.audit)])
    pick, gains = _pick(launcher, rows), list(_gains(launcher, rows))
    return Facts(launcher, rows, pick, gains, setups, setup_of, Redactor(launcher.home, launcher.profile))


def _pick(launcher: Launcher, rows: Sequence[Row]) -> Pick | None:
    """For the goal of the last tune, or else for chat."""
    by_target = {row.target: row for row in rows if row.admitted}
    standings = [assess_exactly(launcher, target) for target in by_target]
    if not (contenders := [standing.contender for standing in standings if standing.may_be_picked]):
        return None
    goals = {record.id: record.tuning.goal for each in contenders for record in each.passes if record.tuning}
    goal = Goal(goals[max(goals)]) if goals else Goal.CHAT
    own = fastest(contenders, goal, selected_launch(launcher))
    return Pick(
        by_target[own.target], goal, own, shlex.join(["glmlaunch", "use", launcher.profile.name, own.target.typed])
    )


def _setups(records: Sequence[Summary]) -> tuple[list[dict[str, str]], dict[tuple[str, str], int]]:
    """A variant's settings stand beside its rung, so it shares a setup that differs in those alone."""
    setup_of = {}
    distinct: list[tuple[Setup, dict[str, str]]] = []
    for record in sorted(records, key=lambda record: bool(record.overlay)):
        overlay = record.variant
        table = engine_with_command("", (flag[0] for flag in record.setup.flags)).known_flags()
        setup = _without(record.setup, overlay, table)
        own = _described(setup, table)
        known = [_described(_without(each, overlay, table), table) if overlay else text for each, text in distinct]
        if own not in known:
            known.append(own)
            distinct.append((setup, own))
        setup_of[record.rung, record.id] = known.index(own) + 1
    return [described for _, described in distinct], setup_of


def _without(setup: Setup, overlay: Overlay, table: FlagTable) -> Setup:
    names = {setting.name for setting in overlay.settings}
    flags = tuple(flag for flag in setup.flags if table.canonical(flag[0]) not in names)
    env = {name: value for name, value in setup.env.items() if name not in names}
    return setup.model_copy(update={"flags": flags, "env": env})


def _with_audit(launcher: Launcher, row: Row) -> Row:
    """An audit needs no probe, so it can be all that is known of a rung."""
    if row.record or row.audit:
        return row
    records = launcher.history(row.target).of(row.target.overlay).records
    return replace(row, audit=next((record for record in reversed(records) if record.verdict), None))


def _gains(launcher: Launcher, rows: Sequence[Row]) -> Iterator[Gain]:
    """Only admitted rows have one: other figures may be of another build than the baseline's."""
    admitted = [row for row in rows if row.admitted]
    contenders = [assess_exactly(launcher, row.target).contender for row in admitted]
    baselines = [each for each in contenders if each.is_baseline]
    for row, own in zip(admitted, contenders, strict=True):
        for goal in Goal:
            found = None if row.beaten_by else speedup(own, baselines, goal)
            if found and (goal is Goal.CHAT or Scale.of([own, found[0]], goal).by_steps):
                yield Gain(row, goal, own, *found)


def _described(setup: Setup, table: FlagTable) -> dict[str, str]:
    """Files go by name and hash. What the rung sets is left to the rung."""
    flags = [word for flag in setup.passed_flags for word in _public(flag, table)]
    variables = [f"{name}={_variable(name, value, table)}" for name, value in setup.env.items()]
    wrapper = [os.path.basename(setup.wrapper[0]), *setup.wrapper[1:]] if setup.wrapper else []
    facts = {
        "build": setup.version,
        "build files": "\n".join(map(_build_file, setup.build)),
        "architecture": setup.architecture,
        "weights": "\n".join(map(_weight_file, setup.weights)),
        "GPU": "\n".join(map(describe_gpu, setup.gpus)) or "none",
        **{name: setup.system.get(name, "") for name in ("CPU", "RAM", "driver")},
        "flags": shlex.join(flags),
        "variables": "\n".join(variables),
        "wrapper": shlex.join(wrapper),
    }
    return {name: value for name, value in facts.items() if value}


def public_settings(overlay: Overlay) -> list[str]:
    """Each of a variant's settings as it is typed, with the care that the setup gets."""
    table, found = engine_with_command("", (setting.name for setting in overlay.settings)).known_flags(), []
    for setting in overlay.settings:
        if setting.is_variable:
            found.append(shlex.quote(f"{setting.name}={_variable(setting.name, ' '.join(setting.values), table)}"))
        elif words := _public(setting, table):
            found.append(shlex.join(words))
    return found


def _public(flag: Flag, table: FlagTable) -> tuple[str, ...]:
    spec = table.spec(flag.name)
    if spec.has(Role.UNPUBLISHED | Role.OWNED):
        return ()
    return (flag.name, _file_names(spec, flag.values[0])) if flag.values and spec.has(Role.PATH) else flag.words


def _variable(name: str, value: str, table: FlagTable) -> str:
    spec = table.set_by(name)
    if spec and spec.has(Role.UNPUBLISHED):
        return MASK
    return _file_names(spec, value) if spec and spec.has(Role.PATH) else value


def _file_names(spec: FlagSpec, value: str) -> str:
    return ",".join(os.path.basename(path.rstrip("/")) + scale for path, scale in spec.paths(value))


def _build_file(file: BuildFile) -> str:
    kind, digest = ("SHA-256", file.sha256) if file.sha256 else ("MD5", file.md5)
    return os.path.basename(file.path) + (f", {kind} {digest[:_SHOWN_DIGITS]}" if digest else "")


def _weight_file(file: WeightFile) -> str:
    role = "" if file.role == "model" else f"{file.role}: "
    return f"{role}{os.path.basename(file.path)}, {file.size:,} bytes, header {file.header_sha256[:_SHOWN_DIGITS]}"
