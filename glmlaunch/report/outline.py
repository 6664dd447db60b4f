"""A report's sections as plain text and tables, which Markdown and HTML each dress in their own way."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from glmlaunch.core.measurement import kld_text
from glmlaunch.gate.speed import Goal
from glmlaunch.launch.ladder import Row
from glmlaunch.report.answer import questions
from glmlaunch.report.facts import Facts, public_settings
from glmlaunch.text import counted
from glmlaunch.version import __version__

_MOST_LOGS = 5
_FIGURES = re.compile(r"(?:[\d.,%+? \u2265]|to)*")


@dataclass(frozen=True)
class Table:
    """Cells can hold anyone's text. `numeric` names the columns to align right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()


@dataclass(frozen=True)
class Block:
    """Text that is shown as it is, such as a command or a log."""

    caption: str
    text: str


# A `str` is a paragraph in glmlaunch's own words.
Part = str | Table | Block


def lead(facts: Facts) -> str:
    admitted = sum(row.admitted for row in facts.rows)
    return (
        f"{counted(len(facts.rows), 'rung')}, {admitted:,} admitted on this machine now, "
        f"from {counted(len(facts.launcher.records.summaries()), 'record')}. "
        f"Written by glmlaunch {__version__} on {datetime.now(UTC):%Y-%m-%d}."
    )


def sections(facts: Facts) -> dict[str, list[Part]]:
    """By title. One with nothing to say is left out."""
    found = {
        "Which launch to run": _answer(facts),
        "Warnings": _reasons(facts, ((row, why) for row in facts.standing_rows for why in facts.warnings(row))),
        "Ladder": _ladder(facts),
        "Speed-up over the baseline": _speedups(facts),
        "Fidelity": _fidelities(facts),
        "Decode speed by depth": _depths(facts),
        "Not admitted": _refusals(facts),
        "Audits": _audits(facts),
        "Variants that lost": _beaten(facts),
        "Setup": _setups(facts),
        "Method": method(facts),
    }
    return {title: parts for title, each in found.items() if (parts := list[Part](each))}


def label(row: Row) -> str:
    return str(row.target) if row.target.needs_name else row.target.label


def divergence(facts: Facts, row: Row) -> dict[str, Any]:
    """What the rung's audit found when it compared tokens; empty if it compared none."""
    whole = facts.whole(row.audit) if row.audit else None
    check = whole.audit.checks.get("divergence", {}) if whole and whole.audit else {}
    return check if check.get("positions") else {}


def _table(facts: Facts, rows: Iterable[Mapping[str, str]]) -> Table:
    """Each row has its cells by their header. A column with nothing in it is left out."""
    body = list(rows)
    headers = [header for header in body[0] if any(row[header] for row in body)]
    numeric = [header for header in headers if all(_FIGURES.fullmatch(row[header]) for row in body)]
    return Table(headers, [[facts.redact(row[header]) for header in headers] for row in body], numeric)


def _number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def _speed(value: float | None) -> str:
    return _number(value, 2 if (value or 0) < 100 else 0)


def _answer(facts: Facts) -> Iterator[Part]:
    if not facts.rows:
        yield "No rung is measured yet. Run glmlaunch probe, then write this report again."
    elif not facts.pick:
        yield "No launch can be recommended on this machine now. Run glmlaunch tune, then write this report again."
    else:
        yield f"This is the fastest launch for {facts.pick.goal.work.name} that glmlaunch may choose on this machine."
        yield _table(facts, ({"question": asked, "answer": answer} for asked, answer in questions(facts, facts.pick)))
        yield Block("This command makes it the launch that serve starts", facts.redact(facts.pick.command))


def _ladder(facts: Facts) -> Iterator[str | Table]:
    if facts.rows:
        yield (
            "A rung is the context size, the layers whose experts stay on the CPU, the KV cache type, and the "
            "speculation. One with a tag is a variant, whose settings go over those of the setup. "
            "Depth is the number of tokens in the window."
        )
        yield from _ladder_tables(facts, facts.standing_rows)


def _beaten(facts: Facts) -> Iterator[str | Table]:
    if rows := [row for row in facts.rows if row.beaten_by and not facts.is_baseline(row)]:
        yield "tune tried these, and chose another launch with the same context and KV type."
        yield from _ladder_tables(facts, rows)


def _ladder_tables(facts: Facts, rows: Sequence[Row]) -> Iterator[Table]:
    """Two, so that each fits on a page."""
    yield _table(facts, (_main_cells(facts, row) for row in rows))
    if details := [{"rung": label(row), **cells} for row in rows if any((cells := _detail_cells(row)).values())]:
        yield _table(facts, details)


def _main_cells(facts: Facts, row: Row) -> dict[str, str]:
    memory, session, found = row.memory, row.session, row.conversation
    from_log = bool(memory and any(device.source == "log" for device in memory.devices))
    vram = " + ".join(_number(device.vram_mib) or "?" for device in memory.devices) if memory else ""
    marks = {
        " (reported)": row.record and row.record.reported and row.status != "reported",
        " (quick)": memory and row.record and row.record.quick,
        ", selected": row.selected,
        ", baseline": facts.is_baseline(row),
    }
    return {
        "rung": row.target.label,
        "name": row.target.name or "",
        "status": row.status + "".join(mark for mark, applies in marks.items() if applies),
        "VRAM MiB": "" if vram == "?" else ("\u2265 " if from_log else "") + vram,
        "RAM MiB": _number(memory.ram_mib if memory else None),
        "session s": _number(session.total_s if session else None, 1),
        "session depth": _number(session.depth if session else None),
        "short prompt tok/s": _speed(row.speed.decode_tps),
        "reuse": ("poor" if "reuse" in found.lacks else "ok") if found and found.reuse.next_turn is not None else "",
        "tools": (found and found.tools) or "",
        "audit": (row.audit and row.audit.verdict) or "",
        "setup": _number(facts.setup_number(row)) if len(facts.setups) > 1 else "",
    }


def _detail_cells(row: Row) -> dict[str, str]:
    record, speed = row.record if row.memory else None, row.speed
    return {
        "short prompt runs tok/s": " to ".join(map(_speed, speed.decode_range or ())),
        "prefill tok/s at depth 0": _speed(speed.prefill_tps),
        "drafts kept": "" if speed.acceptance is None else f"{speed.acceptance:.0%}",
        "deepest prompt": _number(record.coverage.prompt_tokens or None) if record else "",
        "load s": _number(record.load_s, 1) if record else "",
        "settings": "\n".join(public_settings(row.target.overlay)),
    }


def _reasons(facts: Facts, found: Iterable[tuple[Row, str]]) -> Iterator[Table]:
    """Each reason once, with the rungs that it is about."""
    about: dict[tuple[str, str], list[str]] = {}
    for row, why in found:
        about.setdefault((row.status, why), []).append(label(row))
    if rows := [{"rung": "\n".join(rungs), "status": status, "why": why} for (status, why), rungs in about.items()]:
        yield _table(facts, rows)


def _speedups(facts: Facts) -> Iterator[str | Table]:
    rows = [
        {
            "rung": label(gain.row),
            "speed-up": f"{gain.ratio.value:.2f}",
            "95% interval": f"{gain.ratio.low:.2f} to {gain.ratio.high:.2f}",
            "measured": gain.describe(),
            "baseline rung": gain.baseline.target.label,
        }
        for gain in facts.gains
        if gain.own.target != gain.baseline.target
    ]
    if facts.gains:
        yield _table(facts, rows) if rows else "No launch that tune tried is clearly faster than the baseline."


def _fidelities(facts: Facts) -> Iterator[str | Table]:
    rows = [
        {
            "rung": label(row),
            "mean KL": "" if found.kld_mean is None else kld_text(found.kld_mean),
            "p99 KL": "" if found.kld_p99 is None else kld_text(found.kld_p99),
            "same top token": "" if found.top1_agreement is None else f"{found.top1_agreement:.1%}",
            "positions": _number(found.positions),
            "depth": _number(found.depth),
            "against": found.against,
        }
        for row in facts.standing_rows
        if (found := row.fidelity) and found.against
    ]
    if rows:
        yield _table(facts, rows)
        yield (
            "KL is the divergence of a rung's predictions from another launch's on the same text, in nats: 0 is none. "
            "It is taken over the likeliest tokens, so it is a lower bound. An audit takes it deeper than a probe."
        )


def _depths(facts: Facts) -> Iterator[Table]:
    rows = [
        {"rung": label(row), "depth": _number(depth), "decode tok/s on prose": _speed(speed)}
        for row in facts.standing_rows
        for depth, speed in row.speed.depth_medians.items()
    ]
    if rows:
        yield _table(facts, rows)


def _refusals(facts: Facts) -> Iterator[Table | Block]:
    yield from _reasons(facts, ((row, row.reason) for row in facts.rows if row.reason and row.status != "unmeasured"))
    failed = [(row, row.record) for row in facts.rows if row.record and row.record.failure]
    for row, record in failed[:_MOST_LOGS]:
        if tail := facts.log_tail(record):
            yield Block(f"The end of the log of {label(row)}", tail)


def _audits(facts: Facts) -> Iterator[str | Table]:
    if rows := [_audit_cells(row, row.audit.verdict or "", divergence(facts, row)) for row in facts.rows if row.audit]:
        yield _table(facts, rows)
        yield (
            "A token diverges where plain decode, given the same text, prefers another. "
            "The gap is by how much, in nats of log-probability: rounding gives small ones."
        )


def _audit_cells(row: Row, verdict: str, found: Mapping[str, Any]) -> dict[str, str]:
    return {
        "rung": label(row),
        "verdict": verdict,
        "tokens compared": _number(found.get("positions")),
        "diverged": _number(found.get("diverged")),
        "rate": "" if found.get("rate") is None else f"{found['rate']:.2%}",
        "mean gap": _number(found.get("mean_gap"), 3),
        "worst gap": _number(found.get("worst_gap"), 3),
        "diverged in a copy": _number(found.get("copy", {}).get("diverged")),
    }


def _setups(facts: Facts) -> Iterator[str | Table]:
    for number, setup in enumerate(facts.setups, 1):
        first = facts.setups[0]
        shown = [name for name in first | setup if number == 1 or first.get(name) != setup.get(name)]
        if len(facts.setups) > 1:
            yield "Setup 1:" if number == 1 else f"Setup {number}, where it differs from setup 1:"
        yield _table(facts, ({"part": name, "as recorded": setup.get(name, "none")} for name in shown))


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
            "The speed on a short prompt is the median decode speed of runs on a code, a prose and a copying prompt, "
            "after a warm-up, by the server's own clock and without the first token. The runs are greedy, unless the "
            "launch has an expert cache. Prefill reads at least one batch into an empty window, or as much as fits. "
            "Drafts kept is the share of drafted tokens that the model accepted in those runs. "
            "RAM is the server's peak, mapped weights included."
        )
    if any(record.speed.steps for record in measured):
        yield (
            f"{Goal.AGENT.work.describe()} {Goal.CHAT.work.describe()} Neither is run whole. The probe times appends "
            "of several sizes and answers of new and of copied text at the depth that is named, and the time is "
            "worked out from those, even where the window could not hold it all. It is the mean of up to three loads."
        )
    if any(row.conversation for row in facts.rows):
        yield (
            "Reuse and tools come from a conversation that the probe holds, as a client would. Reuse is poor if the "
            "server reads over half of the prompt again in the next turn, or after a side request."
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
        yield "A full probe fills at least 90% of the window, and times decode on prose at each depth on the way."
    if any(record.passed and record.quick for record in measured):
        yield "A quick probe runs each prompt once and need not fill the window, so its peak can be too low."
    if len(measured) < len(records):
        yield "Reported figures are someone's own, with no samples, log or depth. glmlaunch did not measure them."
    if any(row.status == "stale" for row in facts.rows):
        yield "A stale rung passed with a build, model, GPU or flags that this machine does not have now."
