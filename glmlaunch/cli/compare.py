"""`compare`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.text import Text

from glmlaunch.audit import comparison
from glmlaunch.cli import output, render
from glmlaunch.cli.options import HomeOption, JsonOption, complete_words
from glmlaunch.core.conversation import SITUATIONS
from glmlaunch.core.measurement import kld_text
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home

Figures = Mapping[str, Any]
# Two builds differ in dozens of files, which must not crowd out a flag.
_SHOWN_FILES = 4


def compare(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[PROFILE] A [PROFILE] B",
            help="A and B are each a rung, a rung's name, or a measurement's id or file.",
            autocompletion=complete_words,
        ),
    ],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set two rungs or two measurements side by side.

    It shows how their builds and flags differ, then their memory, speed and audit results. Nothing is loaded.
    """
    place = Home(home)
    a, b = (comparison.find_subject(place, profile, typed) for profile, typed in _sides(words))
    result = comparison.compare(a, b, comparison.flag_table(place, [a, b]))
    if as_json:
        output.document(result)
        return
    render.show(*(line for side in "ab" for line in _heading(side.upper(), result[side])), "")
    _show_differences(result["differences"])
    render.show("", render.table((" ", "A", "B", "B against A"), _rows(result), numeric=("A", "B")))
    if any(row["ratio"] and not row["depth"] for row in result["decode_tps"]):
        render.show(
            "The speeds are medians. Their 95% intervals cover the runs within one load, and two loads can differ by "
            "more. The session's interval allows for that."
        )
    for side, figures in result["fidelity"].items():
        if figures and figures["kld_mean"] is not None:
            render.show(f"{side.upper()}'s KL divergence is from {figures['against']}, at {figures['depth']:,} tokens.")
    if not result["comparable"]:
        render.show("The two ran different prompts, and speculation's speed depends on the prompt.")


def _sides(words: Sequence[str]) -> list[tuple[str | None, str]]:
    match words:
        case [a, b]:
            return [(None, a), (None, b)]
        case [profile, a, b]:
            return [(profile, a), (profile, b)]
        case [profile, a, other_profile, b]:
            return [(profile, a), (other_profile, b)]
    raise BadInput(
        "compare takes two rungs or two measurements.",
        "For example: glmlaunch compare PROFILE 32k/92/q5_1+none 32k/92/q5_1+mtp",
        kind=ErrorKind.USAGE,
    )


def _heading(letter: str, side: Figures) -> Iterator[str | Text]:
    name = side["name"] and f"({side['name']})"
    title = " ".join(filter(None, [f"{letter}:", side["profile"], side["target"], name]))
    yield Text.assemble((output.printable(title), "bold"), output.printable(f", {side['measurement']}"))
    if side["reported"]:
        yield "   figures that someone reported, without the single runs"
    if side["failure"]:
        yield f"   failed: {side['failure']}"
    elif side["audit"]:
        yield Text.assemble("   audit: ", render.status(side["verdict"]), f", {side['audit']}")


def _show_differences(differences: Sequence[Figures]) -> None:
    if not differences:
        render.show("The setups are the same.")
        return
    seen: Counter[str] = Counter()
    rows = []
    for each in differences:
        part, subject = each["part"], each["subject"]
        seen[part] += 1
        if part not in ("build", "model", "system"):
            rows.append([subject, each["a"], each["b"]])
        elif seen[part] <= _SHOWN_FILES:
            rows.append([_brief(text) for text in (subject, each["a"], each["b"])])
    render.show(render.table(("what differs", "A", "B"), rows))
    if len(differences) > len(rows):
        render.show(f"and {len(differences) - len(rows)} more, which --json lists")


def _brief(text: str) -> str:
    """Without a file's folders, and with only the start of a hash."""
    return re.sub(r"(?<!\S)/\S*/", "", re.sub(r"\b([0-9a-f]{12})[0-9a-f]+\b", r"\1", text))


def _rows(result: Figures) -> Iterator[tuple[str, str, str, str]]:
    vram, kept, divergence = result["vram_mib"], result["acceptance"], result["divergence"]
    why = "" if result["comparable"] else " (other prompts)"
    change = f"{(vram['b'] or 0) - (vram['a'] or 0):+,}"
    yield "VRAM, MiB", render.number(vram["a"]), render.number(vram["b"]), _judged(vram, change)
    yield "RAM, MiB", render.number(result["ram_mib"]["a"]), render.number(result["ram_mib"]["b"]), ""
    for row in result["decode_tps"]:
        where = f"at {row['depth']:,}" if row["depth"] else "short prompts"
        yield _speed_row(f"tok/s, {where}", row, "" if row["depth"] else why)
    yield _speed_row("tok/s, prefill", result["prefill_tps"])
    if session := result["session_s"]:
        yield _speed_row(f"agent's session at {session['depth']:,}, s", session)
    if any(tools := [result["tools"][side] for side in "ab"]):
        yield "tool calls", tools[0] or render.UNKNOWN, tools[1] or render.UNKNOWN, ""
    for name, situation in SITUATIONS.items():
        if (shares := [(result["reuse"][side] or {}).get(name) for side in "ab"]) != [None, None]:
            yield f"prompt reused {situation}", render.percent(shares[0]), render.percent(shares[1]), ""
    figures = [result["fidelity"][side] or {} for side in "ab"]
    if any(each.get("kld_mean") is not None for each in figures):
        nats = [render.UNKNOWN if each.get("kld_mean") is None else kld_text(each["kld_mean"]) for each in figures]
        same = [f"{each['top1_agreement']:.1%}" if each.get("against") else render.UNKNOWN for each in figures]
        yield "KL divergence", nats[0], nats[1], ""
        yield "same top token", same[0], same[1], ""
    yield "acceptance", render.percent(kept["a"]), render.percent(kept["b"]), _judged(kept, _points(kept, 0), why)
    rates = [_no_divergence(result[side]) if divergence[side] is None else f"{divergence[side]:.2%}" for side in "ab"]
    yield "divergence", rates[0], rates[1], _judged(divergence, _points(divergence, 2))
    if any(gaps := [divergence["worst_gap"][side] for side in "ab"]):
        yield "worst gap", render.number(gaps[0], 2), render.number(gaps[1], 2), ""


def _speed_row(title: str, row: Figures, why: str = "") -> tuple[str, str, str, str]:
    interval = " ({:.2f} to {:.2f})".format(*row["interval"]) if row["interval"] else ""
    change = _judged(row, f"{row['ratio'] or 0:.2f}x{interval}", why)
    return title, render.speed(row["a"]), render.speed(row["b"]), change


def _no_divergence(side: Figures) -> str:
    return render.UNKNOWN if side["audit"] or side["rung"].endswith("+none") else "no audit"


def _points(pair: Figures, digits: int) -> str:
    return f"{((pair['b'] or 0) - (pair['a'] or 0)) * 100:+.{digits}f} points"


def _judged(pair: Figures, change: str, why: str = "") -> str:
    if pair["significant"] is None:
        return ""
    return change if pair["significant"] else f"{change}, not significant{why}"
