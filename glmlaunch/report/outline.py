"""A report's sections as plain text and tables, which Markdown and HTML each dress in their own way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.measurement import Fidelity, kld_text
from glmlaunch.gate.speed import Goal, Scale
from glmlaunch.launch.ladder import Row
from glmlaunch.report.facts import Facts, Gain, public_settings
from glmlaunch.text import counted
from glmlaunch.version import __version__

LONGEST_LABEL = 34
_MOST_LOGS = 5
_FIGURES = (
    "VRAM MiB",
    "RAM MiB",
    "decode tok/s",
    "runs tok/s",
    "prefill tok/s",
    "drafts kept",
    "deepest prompt",
    "load s",
)


@dataclass(frozen=True)
class Table:
    """Cells can hold anyone's text. `numeric` names the columns to align right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()


@dataclass(frozen=True)
class Log:
    rung: str
    text: str


@dataclass(frozen=True)
class Section:
    """A `str` among the parts is a paragraph in glmlaunch's own words."""

    title: str
    parts: Sequence[str | Table | Log]


def lead(facts: Facts) -> str:
    admitted = sum(row.admitted for row in facts.rows)
    return (
        f"{counted(len(facts.rows), 'rung')}, {admitted:,} admitted on this machine now, "
        f"from {counted(facts.record_count, 'record')}. "
        f"Written by glmlaunch {__version__} on {facts.written:%Y-%m-%d}."
    )


def sections(facts: Facts) -> list[Section]:
    found = {
        "Ladder": _ladder(facts),
        "Speed-up over the baseline": _speedups(facts),
        "Fidelity": _fidelities(facts),
        "Speed by depth": _depths(facts),
        "Not admitted": _refusals(facts),
        "Audits": _audits(facts),
        "Variants that lost": _beaten(facts),
        "Setup": _setups(facts),
        "Method": method(facts),
    }
    return [Section(title, parts) for title, each in found.items() if (parts := list(each))]


def label(row: Row) -> str:
    return str(row.target) if row.target.needs_name else row.target.label


def short_label(row: Row) -> str:
    text = label(row)
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "\u2026"


def standing(row: Row) -> str:
    record = row.record
    if record and record.reported and row.status != "reported":
        return f"{row.status} (reported)"
    return f"{row.status} (quick)" if record and record.passed and record.quick else row.status


def divergence(facts: Facts, row: Row) -> dict[str, Any]:
    """What the rung's audit found when it compared tokens; empty if it compared none."""
    whole = facts.whole(row.audit) if row.audit else None
    check = whole.audit.checks.get("divergence", {}) if whole and whole.audit else {}
    return check if check.get("positions") else {}


def _table(facts: Facts, headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> Table:
    """A column with nothing in it is left out."""
    body = list(rows)
    kept = [at for at in range(len(headers)) if any(row[at] for row in body)]
    return Table([headers[at] for at in kept], [[facts.redact(row[at]) for at in kept] for row in body], numeric)


def _number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _speed(value: float | None) -> str:
    return _number(value, 2 if (value or 0) < 100 else 0)


def _ladder(facts: Facts) -> Iterator[str | Table]:
    if not facts.rows:
        yield "No rung is measured yet. Run glmlaunch probe, then write this report again."
        return
    yield _ladder_table(facts, facts.standing_rows)
    yield (
        "A rung is the context size, the layers whose experts stay on the CPU, the KV cache type, and the speculation."
    )
    if any(row.target.overlay for row in facts.standing_rows):
        yield "A rung with a tag is a variant: its settings go over the flags and variables of the setup."


def _beaten(facts: Facts) -> Iterator[str | Table]:
    if rows := [row for row in facts.rows if row.beaten_by and not facts.is_baseline(row)]:
        yield "tune tried these, and found a better launch with the same context and KV type."
        yield _ladder_table(facts, rows)


def _ladder_table(facts: Facts, rows: Sequence[Row]) -> Table:
    headers = ("rung", "name", "status", *_FIGURES, "audit", "setup", "settings")
    return _table(facts, headers, _ladder_rows(facts, rows), _FIGURES)


def _ladder_rows(facts: Facts, rows: Sequence[Row]) -> Iterator[list[str]]:
    for row in rows:
        record, memory, speed = row.record, row.memory, row.speed
        from_log = bool(memory and any(device.source == "log" for device in memory.devices))
        vram = " + ".join(_number(device.vram_mib) or "?" for device in memory.devices) if memory else ""
        yield [
            row.target.label,
            row.target.name or "",
            standing(row) + (", selected" if row.selected else "") + (", baseline" if facts.is_baseline(row) else ""),
            "" if vram == "?" else ("\u2265 " if from_log else "") + vram,
            _number(memory.ram_mib if memory else None),
            _speed(speed.decode_tps),
            " to ".join(map(_speed, speed.decode_range or ())),
            _speed(speed.prefill_tps),
            "" if speed.acceptance is None else f"{speed.acceptance:.0%}",
            _number(record.coverage.prompt_tokens or None) if record and memory else "",
            _number(record.load_s, 1) if record and memory else "",
            (row.audit and row.audit.verdict) or "",
            _number(facts.setup_number(row)) if len(facts.setups) > 1 else "",
            "\n".join(public_settings(row.target.overlay)),
        ]


def gains(facts: Facts) -> list[Gain]:
    """Without the baselines' own."""
    return [gain for gain in facts.gains if gain.own.target != gain.baseline.target]


def _speedups(facts: Facts) -> Iterator[str | Table]:
    if not facts.gains:
        return
    if rows := [_speedup_cells(gain) for gain in gains(facts)]:
        headers = ("rung", "measure", "this rung", "baseline", "speed-up", "95% interval", "baseline rung")
        yield _table(facts, headers, rows, headers[2:6])
    else:
        yield "No launch that tune tried is clearly faster than the baseline."
    names = " or ".join(dict.fromkeys(gain.baseline.baseline_name for gain in facts.gains))
    yield f"The baseline is {names}, at the same context and KV type."
    for goal in Goal:
        if any(gain.goal is goal and gain.own.steps(goal) for gain in gains(facts)):
            yield goal.work.describe()


def _speedup_cells(gain: Gain) -> list[str]:
    pair, ratio = (gain.own, gain.baseline), gain.ratio
    scale = Scale.of(pair, gain.goal)
    where = f"at depth {scale.depth:,}" if scale.depth else "on short prompts"
    if scale.by_steps:
        measure, figures = f"{gain.goal.work.name} {where}, s", [_number(1 / scale.score(each), 1) for each in pair]
    else:
        measure, figures = f"decode {where}, tok/s", [_speed(scale.score(each)) for each in pair]
    interval = "" if ratio.low is None else f"{ratio.low:.2f} to {ratio.high:.2f}"
    return [label(gain.row), measure, *figures, f"{ratio.value:.2f}", interval, gain.baseline.target.label]


def compared(facts: Facts) -> list[tuple[Row, Fidelity]]:
    """The rows whose predictions were set against another launch's."""
    return [(row, row.fidelity) for row in facts.standing_rows if row.fidelity and row.fidelity.against]


def _fidelities(facts: Facts) -> Iterator[str | Table]:
    rows = [
        [
            label(row),
            "" if found.kld_mean is None else kld_text(found.kld_mean),
            "" if found.kld_p99 is None else kld_text(found.kld_p99),
            "" if found.top1_agreement is None else f"{found.top1_agreement:.1%}",
            _number(found.positions),
            _number(found.depth),
            found.against or "",
        ]
        for row, found in compared(facts)
    ]
    if rows:
        headers = ("rung", "mean KL", "p99 KL", "same top token", "positions", "depth", "against")
        yield _table(facts, headers, rows, headers[1:6])
        yield (
            "KL is the divergence of a rung's predictions from another launch's on the same text, in nats: 0 is none. "
            "It is taken over the likeliest tokens, so it is a lower bound. An audit takes it deeper than a probe."
        )


def _depths(facts: Facts) -> Iterator[Table]:
    rows = [
        (label(row), _number(depth), _speed(speed))
        for row in facts.standing_rows
        for depth, speed in row.speed.depth_medians.items()
    ]
    if rows:
        headers = ("rung", "tokens in the window", "decode tok/s")
        yield _table(facts, headers, rows, headers[1:])


def _refusals(facts: Facts) -> Iterator[Table | Log]:
    by_reason: dict[tuple[str, str], list[str]] = {}
    for row in facts.rows:
        if row.reason and row.status != "unmeasured":
            by_reason.setdefault((row.status, row.reason), []).append(label(row))
    if by_reason:
        rows = [("\n".join(rungs), status, reason) for (status, reason), rungs in by_reason.items()]
        yield _table(facts, ("rung", "status", "why"), rows)
    failed = [(row, row.record) for row in facts.rows if row.record and row.record.failure]
    for row, record in failed[:_MOST_LOGS]:
        if tail := facts.log_tail(record):
            yield Log(label(row), tail)


def _audits(facts: Facts) -> Iterator[str | Table]:
    rows = []
    for row in facts.rows:
        if row.audit:
            found = divergence(facts, row)
            rate = f"{found['rate']:.2%}" if found.get("rate") is not None else ""
            counts = [_number(found.get(key)) for key in ("positions", "diverged")]
            gaps = [_number(found.get(key), 3) for key in ("mean_gap", "worst_gap")]
            in_copy = _number(found.get("copy", {}).get("diverged"))
            rows.append([label(row), row.audit.verdict or "", *counts, rate, *gaps, in_copy])
    if rows:
        headers = (
            "rung",
            "verdict",
            "tokens compared",
            "diverged",
            "rate",
            "mean gap",
            "worst gap",
            "diverged in a copy",
        )
        yield _table(facts, headers, rows, headers[2:])
        yield (
            "A token diverges where plain decode, given the same text, prefers another. "
            "The gap is by how much, in nats of log-probability: rounding gives small ones."
        )


def _setups(facts: Facts) -> Iterator[str | Table]:
    for number, setup in enumerate(facts.setups, 1):
        first = facts.setups[0]
        changed = [(name, setup.get(name, "none")) for name in first | setup if first.get(name) != setup.get(name)]
        if len(facts.setups) > 1:
            yield "Setup 1:" if number == 1 else f"Setup {number}, where it differs from setup 1:"
        yield _table(facts, ("part", "as recorded"), changed if number > 1 else setup.items())


def method(facts: Facts) -> Iterator[str]:
    """Only what bears on the records that this report shows."""
    records = [row.record for row in facts.rows if row.record]
    measured = [record for record in records if not record.reported]
    sources = {device.source for record in measured if record.passed for device in record.memory.devices}
    if measured:
        yield (
            "Each measured rung was loaded alone, with the command that serves it. The figures are those of the record "
            "that decides the rung, or for a stale one its nearest pass."
        )
        yield (
            "Decode is the median of greedy runs on a code, a prose and a copying prompt, after a warm-up, by the "
            "server's own clock and without the first token; runs gives the slowest and the fastest. Prefill is one "
            "full batch with no cache. Drafts kept is the share of drafted tokens that the model accepted. "
            "RAM is the server's peak, mapped weights included."
        )
    if "nvml" in sources:
        yield "VRAM is the server's peak on each card, as NVML attributes it, sampled from its start to its end."
    if "drm" in sources:
        yield "On cards without NVML, VRAM is the server's peak as the kernel's DRM driver attributes it."
    if "rise" in sources:
        yield "Where the driver doesn't say whose memory it is, VRAM is the rise in the card's use."
    if "log" in sources:
        yield "VRAM marked \u2265 is the sum of the buffers in the server's log, since NVML could not attribute memory."
    if any(record.passed and not record.quick for record in measured):
        yield "A full probe fills at least 90% of the window, and times decode at each depth on the way."
    if any(record.passed and record.quick for record in measured):
        yield "A quick probe runs each prompt once and does not fill the window, so its peak can be too low."
    if len(measured) < len(records):
        yield "Reported figures are someone's own, without samples or a log. glmlaunch did not measure them."
    if any(row.status == "stale" for row in facts.rows):
        yield "A stale rung passed with a build, model, GPU or flags that this machine does not have now."
