"""Tables. Every cell is text, never markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from glmlaunch.cli.output import printable, say
from glmlaunch.core.measurement import kld_text
from glmlaunch.core.work import AGENT_SESSION
from glmlaunch.engine.overlays import short
from glmlaunch.launch.ladder import Row

STYLES = {
    "ok": "green", "pass": "green", "failed": "red", "fail": "red", "suspect": "red",
    "stale": "yellow", "warn": "yellow",
    "reported": "cyan", "unmeasured": "dim", "skipped": "dim",
}  # fmt: skip
UNKNOWN = "-"
_GAP = 2


def _console() -> Console:
    # A pipe has no width, so nothing is folded there.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)


def show(*items: RenderableType) -> None:
    console = _console()
    for item in items:
        if isinstance(item, str):
            say(item)
            continue
        with console.capture() as captured:
            console.print(item)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def cell(value: str | Text) -> Text:
    return value if isinstance(value, Text) else Text(printable(value))


def status(word: str, suffix: str = "") -> Text:
    return Text(word + suffix, STYLES.get(word, ""))


def number(value: float | None, digits: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}"


def speed(value: float | None) -> str:
    return number(value, 2 if (value or 0) < 100 else 0)


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.0%}"


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    numeric: Iterable[str] = (),
    spare: Iterable[str] = (),
) -> Table:
    """A column with nothing in it is left out. With no header at all it is a plain grid.

    The `spare` columns go too, in that order, for as long as the table is wider than the terminal.
    """
    body, right = [[cell(value) for value in row] for row in rows], set(numeric)
    kept = [index for index in range(len(headers)) if any(row[index].plain not in ("", UNKNOWN) for row in body)]
    widths = [
        max(len(line) for text in (header, *(row[index].plain for row in body)) for line in text.split("\n")) + _GAP
        for index, header in enumerate(headers)
    ]
    room, dropped = _console().width + _GAP, []
    for index in map(headers.index, spare):
        if index in kept and sum(widths[each] for each in kept) > room:
            kept.remove(index)
            dropped.append(headers[index].partition("\n")[0])
    result = Table(
        box=box.SIMPLE_HEAD if any(headers) else None,
        show_header=any(headers),
        show_edge=False,
        pad_edge=False,
        collapse_padding=any(headers),
        caption=f"A wider terminal also shows: {', '.join(dropped)}" if dropped else None,
        caption_justify="left",
        caption_style="dim",
    )
    for index in kept:
        words = [word for row in body for word in row[index].plain.split()]
        is_short = max(len(row[index].plain) for row in body) <= 32 and bool(words)
        justify_right = headers[index] in right
        result.add_column(
            cell(headers[index]), justify="right" if justify_right else "left", overflow="fold", no_wrap=is_short
        )
    for row in body:
        result.add_row(*(row[index] for index in kept))
    return result


_LADDER = (
    "",
    "rung",
    "name",
    "status",
    "VRAM\nMiB",
    "RAM\nMiB",
    "decode\ntok/s",
    "prefill\ntok/s",
    "session\ns",
    "drafts\nkept",
    "KL",
    "audit",
    "lacks",
)


def ladder_table(rows: Sequence[Row]) -> Table:
    spare = ["drafts\nkept", "KL", "prefill\ntok/s", "audit", "name"]
    if any(row.memory and row.memory.devices for row in rows):
        spare.insert(0, "RAM\nMiB")
    return table(_LADDER, map(_ladder_cells, rows), numeric=_LADDER[4:11], spare=spare)


def _ladder_cells(row: Row) -> list[str | Text]:
    record, memory = row.record, row.memory
    from_log = bool(memory and any(device.source in ("log", "rise") for device in memory.devices))
    reported_failure = bool(record and record.reported and row.status != "reported")
    return [
        "*" if row.selected else "",
        row.target.label,
        row.target.name or "",
        status(
            row.status, " (reported)" if reported_failure else " (quick)" if memory and record and record.quick else ""
        ),
        f"{'~' if from_log else ''}{number(memory.vram_mib if memory and memory.devices else None)}",
        number(memory.ram_mib if memory else None),
        speed(row.speed.decode_tps) + _spread(row),
        speed(row.speed.prefill_tps),
        number(row.session.total_s if row.session else None, 1),
        percent(row.speed.acceptance),
        fidelity(row),
        status(row.audit.verdict) if row.audit and row.audit.verdict else "",
        Text(", ".join(row.conversation.lacks if row.conversation else ()), "yellow"),
    ]


def fidelity(row: Row) -> Text:
    if row.record and not row.record.setup.check_output and not row.fidelity:
        return Text("off", "yellow")
    if row.fidelity is None or row.fidelity.kld_mean is None:
        return Text("ref" if row.fidelity and not (row.fidelity.against or row.fidelity.failed) else "")
    return Text(kld_text(row.fidelity.kld_mean), "red" if row.fidelity.failed else "")


def _speed_notes(rows: Sequence[Row]) -> list[str]:
    notes = ["Decode and prefill are at the start of the window."] if any(row.speed.decode_tps for row in rows) else []
    if depths := sorted({row.session.depth for row in rows if row.session}):
        where = " or ".join(f"{depth:,}" for depth in depths)
        notes.append(f"{AGENT_SESSION.describe()} Its steps are timed at depth {where}, as the window allows.")
    if any(row.conversation and row.conversation.lacks for row in rows):
        notes.append("A launch that lacks tools or reuse would spoil an agent's work. `show` says how to mend that.")
    return notes


def _fidelity_notes(rows: Sequence[Row]) -> list[str]:
    against = dict.fromkeys(row.fidelity.against for row in rows if row.fidelity and row.fidelity.against)
    notes = [f"KL: divergence of its predictions from those of {', '.join(map(str, against))}"] if against else []
    if any(fidelity(row).plain == "off" for row in rows):
        notes.append("KL off: measured with check_output = false, so its answers were not looked at")
    return notes


def _spread(row: Row) -> str:
    if not (row.speed.decode_range and row.speed.decode_tps):
        return ""
    low, high = row.speed.decode_range
    return f" ±{(high - low) / 2 / row.speed.decode_tps:.0%}"


def ladder_notes(rows: Sequence[Row]) -> list[str]:
    """The legend, each variant's settings, and why each refused rung is refused; rungs with one reason share a line."""
    notes = ["* selected"] if any(row.selected for row in rows) else []
    settings = {row.target.overlay.suffix: short(row.target.overlay) for row in rows if row.target.overlay}
    notes += [f"{tag}  {words}" for tag, words in settings.items()]
    if any(device.source in ("log", "rise") for row in rows if row.memory for device in row.memory.devices):
        notes.append("~ not the server's own peak, which no driver gave; `show` says what stands in for it")
    notes += _speed_notes(rows) + _fidelity_notes(rows)
    reasons: dict[str, list[Row]] = {}
    for row in rows:
        if row.reason and row.status != "unmeasured":
            reasons.setdefault(_without_own_name(row, row.reason), []).append(row)
    return notes + [f"{_named(some, rows)}: {reason}" for reason, some in reasons.items()]


def _without_own_name(row: Row, reason: str) -> str:
    for name in (row.target.label, str(row.rung)):
        reason = reason.replace(f"{name} was ", "it was ")
    return reason


def _named(some: Sequence[Row], rows: Sequence[Row]) -> str:
    """After a rebuild every rung has the same reason, and a list of them all says nothing."""
    status = some[0].status
    if len(some) > 2 and list(some) == [row for row in rows if row.status == status]:
        return f"All {len(some)} {status} rungs"
    return ", ".join(row.target.typed for row in some)
