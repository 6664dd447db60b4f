"""The words of a refusal: what was asked, why not, what is available, and what to type next."""

import contextlib
from collections.abc import Sequence
from itertools import islice

from glmlaunch.core.measurement import ALLOCATION_CAUSES, Summary
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.target import Target, targets_for
from glmlaunch.errors import ErrorKind, GlmlaunchError, Mismatch, Refused
from glmlaunch.gate.decision import rung_distance
from glmlaunch.gate.differences import Difference, build_differences
from glmlaunch.launch.launcher import Launcher
from glmlaunch.text import mib

_NEIGHBOURS = 6
_OUTLOOK_NEIGHBOURS = 24
_MOST_DIFFERENCES = 12


def figures(record: Summary) -> str:
    vram, speed = record.memory.vram_mib, record.speed.decode_tps
    parts = [mib(vram) if vram else "", f"{speed:.2f} tok/s" if speed else "", "reported" if record.reported else ""]
    return ", ".join(filter(None, parts))


def describe_failure(record: Summary) -> str:
    how = "is reported to fail" if record.reported else f"failed its {record.kind} {record.id}"
    return f"{record.label} {how}: {record.failure.message if record.failure else 'no cause recorded'}."


def unmeasured(launcher: Launcher, target: Target) -> Refused:
    """No build or model file is opened for this one."""
    histories = [launcher.records.history(rung).of(target.overlay) for rung in launcher.records.rungs(target.rung)]
    failures = [history.last_failure for history in histories if history.last_failure]
    asked = f"{target.label} ({target.why})" if target.why else target.label
    lines = [f"{asked} has no passing measurement in {launcher.profile.name}."]
    lines += map(describe_failure, failures)
    lines += [damaged.problem for history in histories for damaged in history.damaged[-3:]]
    if not launcher.profile.trust_reported and any(history.passes(True) for history in histories):
        lines.append("It has reported figures, which count only with trust_reported = true in the profile.")
    neighbours = _by_distance(launcher, target.rung)
    if not failures:
        lines += _outlook(launcher, target.rung, neighbours)
    kind = ErrorKind.DAMAGED if any(history.damaged for history in histories) else ErrorKind.UNMEASURED
    if failures:
        kind = ErrorKind.KNOWN_FAILURE
    return Refused("\n".join([*lines, *_available(launcher, neighbours)]), _probe(launcher, target), kind=kind)


def known_failure(launcher: Launcher, target: Target, record: Summary) -> Refused:
    lines = [
        describe_failure(record),
        *_log(launcher, record),
        *_available(launcher, _by_distance(launcher, target.rung)),
    ]
    return Refused(
        "\n".join(lines), _probe(launcher, target, "Once the cause is gone, measure"), kind=ErrorKind.KNOWN_FAILURE
    )


def vetoed(launcher: Launcher, target: Target, audit: Summary) -> Refused:
    plain = targets_for(launcher.profile, target.rung.with_spec(PLAIN))[0]
    measured = launcher.history(plain).passes(launcher.profile.trust_reported)
    offer = f"{'Serve' if measured else 'Measure'} the plain rung: "
    offer += launcher.command_line("serve" if measured else "probe", plain)
    again = f"A passing audit lifts this: {launcher.command_line('audit', target)}"
    return Refused(describe_failure(audit), f"{offer}\n{again}", kind=ErrorKind.AUDIT_FAILED)


def changed(launcher: Launcher, target: Target, nearest: Summary, found: Sequence[Difference]) -> GlmlaunchError:
    files = [part for part in ("build", "model") if any(difference.part == part for difference in found)]
    what = f"The {' and the '.join(files)} changed since" if files else "The setup differs from the one in which"
    lines = [f"{what} {nearest.label} was {'reported' if nearest.reported else 'measured'} ({nearest.id}):"]
    lines += [f"  {difference}" for difference in found[:_MOST_DIFFERENCES]]
    if len(found) > _MOST_DIFFERENCES:
        lines.append(f"  and {len(found) - _MOST_DIFFERENCES} more")
    lines += [damaged.problem for damaged in launcher.history(target).damaged[-3:]]
    hint = _probe(launcher, target, "Go back to that, or measure")
    return Mismatch("\n".join(lines), hint) if files else Refused("\n".join(lines), hint, kind=ErrorKind.SETUP_DIFFERS)


def as_change(launcher: Launcher, target: Target, error: GlmlaunchError) -> GlmlaunchError:
    """A build or model that once passed and now can't even be read has changed."""
    passes = launcher.history(target).passes(launcher.profile.trust_reported)
    if not passes or error.kind not in (ErrorKind.BROKEN_BUILD, ErrorKind.BAD_MODEL):
        return error
    if error.kind == ErrorKind.BAD_MODEL:
        return Mismatch(f"{error.message}\nThe model changed since {target.rung} was measured.", error.hint)
    lines, last = [error.message, f"The build changed since {target.rung} was measured."], passes[-1]
    with contextlib.suppress(GlmlaunchError):
        now = launcher.build.files(md5=last.reported)
        lines += [f"  {found}" for found in build_differences(last.setup.build, now, reported=last.reported)]
    return Mismatch("\n".join(lines), error.hint)


def _probe(launcher: Launcher, target: Target, verb: str = "Measure") -> str:
    return f"{verb} it: {launcher.command_line('probe', target)}"


def _log(launcher: Launcher, record: Summary) -> list[str]:
    path = launcher.records.path(Rung.parse(record.rung), record.id, ".log")
    return [f"Its log: {path}"] if path.exists() else []


def _by_distance(launcher: Launcher, asked: Rung) -> list[Rung]:
    others = (rung for rung in launcher.records.rungs() if not asked.includes(rung))
    return sorted(others, key=lambda rung: rung_distance(rung, asked))


def _last_word(launcher: Launcher, rung: Rung) -> Summary | None:
    """The newest pass or failure of a rung, in any setup."""
    history = launcher.records.history(rung)
    known = [*history.passes(trust_reported=True)[-1:], *filter(None, [history.last_failure])]
    return max(known, key=lambda record: record.id, default=None)


def _available(launcher: Launcher, neighbours: Sequence[Rung]) -> list[str]:
    records = (_last_word(launcher, rung) for rung in neighbours)
    nearest = list(islice((record for record in records if record and record.passed), _NEIGHBOURS))
    width = max((len(record.label) for record in nearest), default=0)
    rows = [f"  {record.label:<{width}}  {figures(record)}".rstrip() for record in nearest]
    return ["Nearest measured rungs:", *rows] if rows else ["No other rung has passed yet."]


def _outlook(launcher: Launcher, asked: Rung, neighbours: Sequence[Rung]) -> list[str]:
    """Whether it is likely to fit, where a neighbour's record settles that. Asking the planner would take seconds."""
    for rung in neighbours[:_OUTLOOK_NEIGHBOURS]:
        lighter, heavier = asked.needs_no_more_than(rung), rung.needs_no_more_than(asked)
        record = _last_word(launcher, rung) if lighter or heavier else None
        if record and record.overlay:
            continue
        if record and lighter and record.passed:
            return [f"It is likely to fit: it needs no more than {rung}, which did."]
        if record and heavier and record.failure and record.failure.cause in ALLOCATION_CAUSES:
            return [f"It is unlikely to fit: it needs no less than {rung}, which ran out of memory."]
    return []
