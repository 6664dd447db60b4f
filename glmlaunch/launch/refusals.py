"""The words of a refusal: what was asked, why not, what is available, and what to type next.

One fits in ten lines of a terminal. `verify` and `show` have the rest.
"""

import contextlib
import os
import textwrap
from collections.abc import Sequence

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Summary
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.target import Target, targets_for
from glmlaunch.errors import ErrorKind, GlmlaunchError, Mismatch, Refused
from glmlaunch.gate.decision import Decision, rung_distance
from glmlaunch.gate.differences import Difference, build_differences, is_same_gpu
from glmlaunch.launch.launcher import Launcher
from glmlaunch.text import mib

_NEIGHBOURS = 4
_MOST_LOOKED_AT = 24
_MOST_LINES = 10
# Of 80 columns, what a label such as `error:` leaves.
_COLUMNS = 73
_NAMED_FILES = 2


def figures(record: Summary) -> str:
    vram, speed = record.memory.vram_mib, record.speed.prefill_tps if record.only_reads else record.speed.decode_tps
    parts = [
        mib(vram) if vram else "",
        f"{speed:.2f} tok/s on a short prompt" if speed else "",
        "reported" if record.reported else "",
    ]
    return ", ".join(filter(None, parts))


def describe_failure(record: Summary, lines: int = 3) -> str:
    """In about that many lines."""
    how = "is reported to fail" if record.reported else f"failed its {record.kind} {record.id}"
    text = f"{record.label} {how}: {record.failure.message if record.failure else 'no cause recorded'}."
    return " ".join(textwrap.wrap(text, _COLUMNS, break_on_hyphens=False, max_lines=lines, placeholder=" ..."))


def unmeasured(launcher: Launcher, target: Target) -> Refused:
    """This one holds whatever state the build and the model are in."""
    histories = [launcher.records.history(rung).of(target.overlay) for rung in launcher.records.rungs(target.rung)]
    failures = [history.last_failure for history in histories if history.last_failure]
    asked = f"{target.label} ({target.why})" if target.why else target.label
    lines = [f"{asked} has no passing measurement in {launcher.profile.name}."]
    lines += [describe_failure(record, 4 if len(failures) == 1 else 2) for record in failures[-2:]]
    lines += [damaged.problem for history in histories for damaged in history.damaged[-1:]]
    if not launcher.profile.trust_reported and any(history.passes(True) for history in histories):
        lines.append("It has reported figures, which count only with trust_reported = true in the profile.")
    neighbours = _by_distance(launcher, target.rung)
    if not failures:
        lines += _outlook(launcher, target.rung, neighbours)
    kind = ErrorKind.DAMAGED if any(history.damaged for history in histories) else ErrorKind.UNMEASURED
    if failures:
        kind = ErrorKind.KNOWN_FAILURE
    hint = _probe(launcher, target, failure=failures[-1] if failures else None)
    return Refused(_with_available(launcher, lines, neighbours, hint), hint, kind=kind)


def known_failure(launcher: Launcher, target: Target, record: Summary) -> Refused:
    lines = [describe_failure(record), *_log(launcher, record)]
    hint = _probe(launcher, target, "Once the cause is gone, measure", record)
    message = _with_available(launcher, lines, _by_distance(launcher, target.rung), hint)
    return Refused(message, hint, kind=ErrorKind.KNOWN_FAILURE)


def vetoed(launcher: Launcher, target: Target, audit: Summary) -> Refused:
    again = f"A passing audit lifts this: {launcher.command_line('audit', target)}"
    if not target.rung.speculation.types or (audit.fidelity and audit.fidelity.failed):
        return Refused(describe_failure(audit), again, kind=ErrorKind.AUDIT_FAILED)
    plain = targets_for(launcher.profile, target.rung.with_spec(PLAIN))[0]
    measured = launcher.passes(plain)
    offer = f"{'Serve' if measured else 'Measure'} the plain rung: "
    offer += launcher.command_line("serve" if measured else "probe", plain)
    return Refused(describe_failure(audit), f"{offer}\n{again}", kind=ErrorKind.AUDIT_FAILED)


def wrong_answers(target: Target, decision: Decision) -> str:
    assert decision.fidelity
    found = decision.fidelity
    how = f": far from those of {found.against} ({found.describe()})" if found.against else ""
    return f"An audit found that the answers of {target.label} are wrong{how}."


def suspect(launcher: Launcher, target: Target, decision: Decision) -> Refused:
    hint = f"Choose another rung. Only its exact name starts this one: {launcher.command_line('serve', target)}"
    return Refused(wrong_answers(target, decision), hint, kind=ErrorKind.AUDIT_FAILED)


def changed(
    launcher: Launcher, target: Target, nearest: Summary, found: Sequence[Difference], *, whole: bool = False
) -> GlmlaunchError:
    """With `whole` it lists every difference, however long that gets."""
    files = [part for part in ("build", "model") if any(difference.part == part for difference in found)]
    what = f"The {' and the '.join(files)} changed since" if files else "The setup differs from the one in which"
    head = [f"{what} {nearest.label} was {'reported' if nearest.reported else 'measured'}:"]
    if "build" in files:
        head += _versions(nearest.setup.version, launcher.build.version)
    damage = [damaged.problem for damaged in launcher.history(target).damaged[-1:]]
    hint = _keep_devices(launcher, target, nearest, found) or _probe(launcher, target, "Go back to that, or measure")
    lines = [*head, *(f"  {difference}" for difference in found), *damage]
    if not whole and len(found) > 1 and _height([*lines, hint]) > _MOST_LINES:
        see = f"All {len(found)} differences: {launcher.command_line('verify', target)}"
        rows = _fitting([*head, *damage, see, hint], [f"  {row}" for row in _in_brief(found)])
        lines = [*head, *rows, *damage, see]
    return Mismatch("\n".join(lines), hint) if files else Refused("\n".join(lines), hint, kind=ErrorKind.SETUP_DIFFERS)


def _keep_devices(launcher: Launcher, target: Target, nearest: Summary, found: Sequence[Difference]) -> str | None:
    """The hint for a launch that was measured on GPUs which are all here, and are not the ones that it gets now."""
    then = nearest.setup.gpus
    if not then or any(difference.part != "gpu" for difference in found):
        return None
    here = {gpu.device: gpu for gpu in launcher.local_gpus}
    if not all(is_same_gpu(gpu, here.get(gpu.device)) for gpu in then):
        return None
    line = f'{launcher.build.table.spelling(Setting.DEVICE)} = "{",".join(gpu.device for gpu in then)}"'
    now = " and ".join(gpu.device for gpu in launcher.prepare(target).setup.gpus) or "the CPU"
    probe = launcher.command_line("probe", target)
    return f"To keep that launch, put this line under [args] in the profile: {line}\nOr try it on {now} alone: {probe}"


def _versions(then: str, now: str) -> list[str]:
    if then == now:
        return [f"  version: still {now}"] if now else []
    return [f"  version: measured with {then or 'an unknown one'}, now {now or 'an unknown one'}"]


def _in_brief(found: Sequence[Difference]) -> list[str]:
    """The files of the build and of the model by name, without their hashes."""
    rows = []
    for part in ("build", "model"):
        if names := [os.path.basename(difference.subject) for difference in found if difference.part == part]:
            more = f" and {len(names) - _NAMED_FILES} more" if len(names) > _NAMED_FILES else ""
            rows.append(f"{part} files: {', '.join(names[:_NAMED_FILES])}{more}")
    return rows + [str(difference) for difference in found if difference.part not in ("build", "model")]


def as_change(launcher: Launcher, target: Target, error: GlmlaunchError) -> GlmlaunchError:
    """A build or model that once passed and now can't even be read has changed."""
    passes = launcher.passes(target)
    if not passes or error.kind not in (ErrorKind.BROKEN_BUILD, ErrorKind.BAD_MODEL):
        return error
    if error.kind == ErrorKind.BAD_MODEL:
        return Mismatch(f"{error.message}\nThe model changed since {target.rung} was measured.", error.hint)
    lines, last = [error.message, f"The build changed since {target.rung} was measured."], passes[-1]
    with contextlib.suppress(GlmlaunchError):
        now = launcher.build.files(md5=last.reported)
        found = list(build_differences(last.setup.build, now, reported=last.reported))
        lines += [f"  {row}" for row in (found if len(found) == 1 else _in_brief(found))]
    return Mismatch("\n".join(lines), error.hint)


def _height(texts: Sequence[str]) -> int:
    lines = (line for text in texts for line in text.splitlines())
    return sum(len(textwrap.wrap(line, _COLUMNS, break_on_hyphens=False)) for line in lines)


def _fitting(fixed: Sequence[str], rows: Sequence[str]) -> list[str]:
    """The first rows, as many as there is room for beside `fixed`, and one in any case."""
    count = len(rows)
    while count > 1 and _height([*fixed, *rows[:count]]) > _MOST_LINES:
        count -= 1
    return list(rows[:count])


def _probe(launcher: Launcher, target: Target, verb: str = "Measure", failure: Summary | None = None) -> str:
    """Only a soak as long lifts a `failure` in a soak."""
    soak = ("--soak", f"{failure.coverage.soak_s}s") if failure and failure.coverage.soak_s else ()
    return f"{verb} it: {launcher.command_line('probe', target, *soak)}"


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


def _with_available(launcher: Launcher, lines: Sequence[str], neighbours: Sequence[Rung], hint: str) -> str:
    """`lines`, and then the nearest rungs that have passed: those that would start now come first."""
    usable, stale = [], []
    for rung in neighbours[:_MOST_LOOKED_AT]:
        if (newest := _last_word(launcher, rung)) is None:
            continue
        if record := _admitting(launcher, rung, newest):
            usable.append((record.label, figures(record)))
        elif newest.passed:
            stale.append((newest.label, "stale: measured in another setup"))
        if len(usable) == _NEIGHBOURS:
            break
    if not (nearest := (usable + stale)[:_NEIGHBOURS]):
        return "\n".join([*lines, "No rung near it has passed yet."])
    width, title = max(len(label) for label, _ in nearest), "Nearest measured rungs:"
    rows = [f"  {label:<{width}}  {text}".rstrip() for label, text in nearest]
    return "\n".join([*lines, title, *_fitting([*lines, title, hint], rows)])


def _admitting(launcher: Launcher, rung: Rung, newest: Summary) -> Summary | None:
    """The pass that counts in today's setup, of the rung or a variant. Where today's is unknown, the newest."""
    passes = launcher.passes(Target(rung))
    overlays = dict.fromkeys(record.variant for record in reversed(passes))
    with contextlib.suppress(GlmlaunchError):
        targets = (one.with_overlay(overlay) for overlay in overlays for one in targets_for(launcher.profile, rung))
        record = next((decision.record for decision in map(launcher.decide, targets) if decision.admitted), None)
        if record or not newest.reported:
            return record
    return newest if newest.passed else None


def _outlook(launcher: Launcher, asked: Rung, neighbours: Sequence[Rung]) -> list[str]:
    """Whether it is likely to fit, where a neighbour's record settles that. Asking the planner would take seconds."""
    for rung in neighbours[:_MOST_LOOKED_AT]:
        lighter, heavier = asked.needs_no_more_than(rung), rung.needs_no_more_than(asked)
        record = _last_word(launcher, rung) if lighter or heavier else None
        if record and record.overlay:
            continue
        if record and lighter and record.passed:
            return [f"It is likely to fit: it needs no more than {rung}, which did."]
        if record and heavier and record.failure and record.failure.cause in ALLOCATION_CAUSES:
            return [f"It is unlikely to fit: it needs no less than {rung}, which ran out of memory."]
    return []
