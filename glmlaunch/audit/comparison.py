"""Two rungs or two measurements side by side."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glmlaunch.audit.prompts import OWN
from glmlaunch.audit.shares import Share, shares_differ
from glmlaunch.core.conversation import Conversation
from glmlaunch.core.flags import FlagTable
from glmlaunch.core.measurement import Audit, Fidelity, Measurement, Memory
from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import PROMPT_KINDS, Sample, Speed
from glmlaunch.core.stats import median, speed_ratio
from glmlaunch.core.target import Target
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, GlmlaunchError, Refused
from glmlaunch.gate.differences import Difference, differences, system_differences
from glmlaunch.gate.speed import Contender, Goal, Scale, is_clear
from glmlaunch.home import Home
from glmlaunch.home.records import read_measurement
from glmlaunch.host.files import file_error
from glmlaunch.launch.ladder import row
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess, assess_exactly
from glmlaunch.launch.targets import candidates, resolve

_SHORTEST_ID_PART = 6
# A process's VRAM drifts by this much from one load to the next.
_VRAM_NOISE_MIB = 16


@dataclass(frozen=True)
class Subject:
    """One side of a comparison. `measurement` gives the figures, and `audit` the divergence."""

    profile: str | None
    id: str
    measurement: Measurement
    audit: Audit | None = None
    audit_id: str | None = None
    fidelity: Fidelity | None = None
    conversation: Conversation | None = None
    contender: Contender | None = None

    @classmethod
    def of(cls, profile: str | None, record_id: str, measurement: Measurement) -> "Subject":
        audit, audit_id = measurement.audit, record_id if measurement.audit else None
        rung, record = Rung.parse(measurement.rung), measurement.summary(record_id)
        contender = Contender(Target(rung), record, rung.ctx) if record.passed else None
        return cls(profile, record_id, measurement, audit, audit_id, record.fidelity, record.conversation, contender)

    @property
    def ran(self) -> bool:
        """A failed probe's figures are only how far it got."""
        return self.measurement.outcome == "pass" or self.measurement.audit is not None

    @property
    def speed(self) -> Speed:
        return self.measurement.speed if self.ran else Speed()

    @property
    def divergence(self) -> Mapping[str, Any]:
        figures = self.audit.checks.get("divergence", {}) if self.audit else {}
        return figures if "diverged" in figures else {}

    @property
    def short(self) -> list[Sample]:
        samples = self.measurement.samples if self.ran else ()
        return [sample for sample in samples if sample.workload in (*PROMPT_KINDS, OWN)]

    def by_prompt(self, *, numbered: bool) -> dict[str, list[float]]:
        """A probe repeats one prompt of a kind. An audit asks several once each, so they pair by their number."""
        speeds: dict[str, list[float]] = {}
        for number, sample in enumerate(self.short):
            if sample.decode_tps:
                speeds.setdefault(str(number) if numbered else sample.workload, []).append(sample.decode_tps)
        return speeds

    @property
    def decode_tps(self) -> float | None:
        if self.measurement.reported:
            return self.speed.decode_tps
        return median([sample.decode_tps for sample in self.short if sample.decode_tps])

    @property
    def acceptance(self) -> float | None:
        if self.measurement.reported:
            return self.speed.acceptance
        return Share(sum(each.accepted for each in self.short), sum(each.drafted for each in self.short)).rate

    @property
    def kept(self) -> Share:
        """Greedy repeats of one prompt draft alike, so they count once."""
        distinct = {(sample.workload, sample.depth, sample.accepted, sample.drafted) for sample in self.short}
        return Share(sum(each[2] for each in distinct), sum(each[3] for each in distinct))

    def to_json(self) -> dict[str, Any]:
        record = self.measurement
        return {
            "profile": self.profile,
            "rung": record.rung,
            "name": record.name,
            "target": record.label,
            "args": record.variant.words,
            "measurement": self.id,
            "kind": record.kind,
            "outcome": record.outcome,
            "reported": record.reported,
            "failure": record.failure.message if record.failure else None,
            "audit": self.audit_id,
            "verdict": self.audit.verdict if self.audit else None,
        }


def find_subject(home: Home, profile: str | None, typed: str) -> Subject:
    """`typed` is a record's file, a rung, a rung's name, or a record's id or a telling part of one."""
    if typed.endswith(".toml"):
        return _from_file(home, Path(typed))
    names = [home.profile_name(profile)] if profile else home.profile_names()
    is_name = len(names) == 1 and _may_be_id(typed) and home.profile(names[0]).rung_name(typed) is not None
    if _may_be_id(typed) and not is_name:
        if subject := _from_id(home, names, typed):
            return subject
        if typed[:8].isdigit():
            see = home.command_line("show", profile or "PROFILE", "RUNG")
            raise BadInput(f"There is no measurement {typed} in {home.path}.", f"See a rung's measurements: {see}")
    return _from_rung(Launcher(home, profile), typed)


def _may_be_id(typed: str) -> bool:
    return "/" not in typed and "@" not in typed and len(typed) >= _SHORTEST_ID_PART


def _from_file(home: Home, path: Path) -> Subject:
    try:
        measurement = read_measurement(path, home.salt)
    except OSError as error:
        raise BadInput(file_error("read", path, error).message, "Name a file below measurements/.") from None
    parents = path.resolve().parents
    is_here = len(parents) > 2 and parents[2] == (home.path / "measurements").resolve()
    return Subject.of(parents[1].name if is_here else None, path.stem, measurement)


def _from_id(home: Home, profiles: Sequence[str], part: str) -> Subject | None:
    found: list[tuple[str, Rung, str]] = []
    for profile in profiles:
        records = home.records(profile)
        found += [(profile, rung, each) for rung in records.rungs() for each in records.ids(rung) if part in each]
    if len(found) > 1:
        some = ", ".join(record_id for _, _, record_id in found[:4])
        raise BadInput(f"{len(found)} ids contain {part}.", f"Give more of the id, or its file: {some}")
    for profile, rung, record_id in found:
        return Subject.of(profile, record_id, home.records(profile).read(rung, record_id))
    return None


def _from_rung(launcher: Launcher, typed: str) -> Subject:
    """The record that `rungs` shows, with the newest audit of the same setup."""
    target = assess(launcher, resolve(launcher, typed)).target
    target = next(iter(candidates(launcher, target)), target)
    audits = [record for record in reversed(launcher.history(target).of(target.overlay).records) if record.verdict]
    shown = row(launcher, target)
    record = shown.record or next(iter(audits), None)
    if record is None:
        probe = launcher.command_line("probe", target)
        raise Refused(f"{target.rung} has no measurement to compare.", f"Measure it: {probe}")
    subject = Subject.of(launcher.profile.name, record.id, launcher.records.read(target.rung, record.id))
    subject = replace(subject, fidelity=shown.fidelity or subject.fidelity, conversation=shown.conversation)
    if shown.admitted:
        subject = replace(subject, contender=assess_exactly(launcher, target).contender)
    table = flag_table(launcher.home, [subject])
    # An audit with --against often has that one check, so it comes after all others.
    for audit in sorted(audits, key=lambda audit: audit.advisory):
        if not differences(record.setup, audit.setup, table, reported=record.reported):
            return replace(subject, audit=launcher.records.read(target.rung, audit.id).audit, audit_id=audit.id)
    return subject


def flag_table(home: Home, subjects: Sequence[Subject]) -> FlagTable:
    """A build tells which spellings are one flag. Records can be compared without one."""
    for subject in subjects:
        with contextlib.suppress(GlmlaunchError):
            if subject.profile:
                return Launcher(home, subject.profile).build.table
    return BY_NAME


def compare(a: Subject, b: Subject, table: FlagTable) -> dict[str, Any]:
    """Ratios are B over A. `significant` is false where the samples can't tell, and null where a figure is missing."""
    one, other, sides = a.measurement, b.measurement, (("a", a), ("b", b))
    same_prompts = _same_prompts(a, b)
    # Only plain decode is equally fast on all prompts.
    alike = same_prompts or not any(Rung.parse(each.rung).speculation.types for each in (one, other))
    short = [subject.by_prompt(numbered=same_prompts and one.kind == "audit") for subject in (a, b)]
    depths = [_speed([a.decode_tps, b.decode_tps], short[0], short[1], 0)]
    if not alike and depths[0]["significant"]:
        depths[0]["significant"] = False
    for depth in sorted({*a.speed.by_depth, *b.speed.by_depth}):
        runs = [subject.speed.by_depth.get(depth, []) for subject in (a, b)]
        depths.append(_speed([median(each) for each in runs], {"": runs[0]}, {"": runs[1]}, depth))
    rungs = [{"part": "rung", "subject": "rung", "a": one.rung, "b": other.rung}] if one.rung != other.rung else []
    prefills = [subject.speed.runs("prefill") for subject in (a, b)]
    memories = [subject.measurement.memory if subject.ran else Memory() for subject in (a, b)]
    return {
        "a": a.to_json(),
        "b": b.to_json(),
        "differences": rungs + [_difference(each) for each in _setup_differences(one, other, table)],
        "vram_mib": _vram(memories),
        "ram_mib": {"a": memories[0].ram_mib, "b": memories[1].ram_mib},
        "decode_tps": depths,
        "prefill_tps": _speed([a.speed.prefill_tps, b.speed.prefill_tps], prefills[0], prefills[1], 0),
        "session_s": _session([each.contender for each in (a, b) if each.contender]),
        "reuse": {side: each.conversation and each.conversation.reuse.model_dump() for side, each in sides},
        "tools": {side: each.conversation and each.conversation.tools for side, each in sides},
        "fidelity": {side: each.fidelity and each.fidelity.model_dump() for side, each in sides},
        "acceptance": _pair([a.acceptance, b.acceptance], alike and shares_differ(a.kept, b.kept)),
        "divergence": _divergence(a.divergence, b.divergence),
        "same_prompts": same_prompts,
        "comparable": alike,
    }


def _session(pair: Sequence[Contender]) -> dict[str, Any] | None:
    """At the depth that both reach. The ratio is of the times, and its interval counts each load as one sample."""
    scale = Scale.of(pair, Goal.AGENT)
    if len(pair) < 2 or not scale.by_steps or not (ratio := scale.ratio(*pair)):
        return None
    seconds = _pair([1 / scale.score(each) for each in pair], ratio.significant)
    return {"depth": scale.depth, **seconds, "ratio": ratio.value, "interval": [ratio.low, ratio.high]}


def _same_prompts(a: Subject, b: Subject) -> bool:
    """An audit's prompts depend on --prompts, --positions and the window."""
    audits = [subject.measurement.audit for subject in (a, b)]
    if not (audits[0] and audits[1]):
        return a.measurement.kind == b.measurement.kind
    digests = [audit.checks.get("acceptance", {}).get("prompts") for audit in audits if audit]
    if all(digests):
        return bool(digests[0] == digests[1])
    mine, theirs = ([(sample.workload, sample.depth, sample.tokens) for sample in each.short] for each in (a, b))
    return mine == theirs


def _setup_differences(one: Measurement, other: Measurement, table: FlagTable) -> list[Difference]:
    """A reported setup is partial, so only what it carries is compared."""
    if other.reported and not one.reported:
        return [replace(d, recorded=d.current, current=d.recorded) for d in _setup_differences(other, one, table)]
    found = differences(one.setup, other.setup, table, reported=one.reported)
    return [*found, *system_differences(one.setup, other.setup)]


def _difference(difference: Difference) -> dict[str, str]:
    return {"part": difference.part, "subject": difference.subject, "a": difference.recorded, "b": difference.current}


def _pair(values: Sequence[float | None], significant: bool) -> dict[str, Any]:
    return {"a": values[0], "b": values[1], "significant": None if None in values else significant}


def _vram(memories: Sequence[Memory]) -> dict[str, Any]:
    peaks = [memory.vram_mib if memory.devices else None for memory in memories]
    return _pair(peaks, abs((peaks[0] or 0) - (peaks[1] or 0)) > _VRAM_NOISE_MIB)


def _speed(
    medians: Sequence[float | None], one: Mapping[str, list[float]], other: Mapping[str, list[float]], depth: int
) -> dict[str, Any]:
    ratio = speed_ratio(other, one)
    bare = medians[1] / medians[0] if medians[0] and medians[1] else None
    return {
        "depth": depth,
        **_pair(medians, bool(ratio and ratio.low is not None and is_clear(ratio))),
        "ratio": ratio.value if ratio else bare,
        "interval": [ratio.low, ratio.high] if ratio and ratio.low is not None else None,
    }


def _divergence(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    shares = [Share(figures.get("diverged", 0), figures.get("positions", 0)) for figures in (one, other)]
    gaps = {"a": one.get("worst_gap"), "b": other.get("worst_gap")}
    return _pair([share.rate for share in shares], shares_differ(*shares)) | {"worst_gap": gaps}
