"""`rungs` and `show`."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument, RungArgument, profile_and_rung, server_flags
from glmlaunch.core.measurement import Summary
from glmlaunch.core.stats import median
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.launch.conversation import conversation_warnings
from glmlaunch.launch.ladder import Row, ladder, row, selected_launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.refusals import figures
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import candidates, resolve
from glmlaunch.service.runs.ledger import crashes
from glmlaunch.text import counted, duration, mib

_SHOWN_RECORDS = 10


def rungs(
    profile: ProfileArgument = None,
    everything: Annotated[bool, typer.Option("--all", help="Also the variants that tune tried and that lost.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """The ladder: every rung with its figures and status.

    Without PROFILE it shows the ladder of each one in the home.
    """
    place = Home(home)
    names = place.profile_names() if profile is None and place.profile_names() else [place.profile_name(profile)]
    ladders = {name: ladder(Launcher(place, name)) for name in names}
    crashed = {name: crashes(place, name) for name in names}
    if as_json:
        pairs = [(name, row) for name, rows in ladders.items() for row in rows]
        output.document(
            [{**row.to_json(), "profile": name, "crashes": crashed[name][row.target.label]} for name, row in pairs]
        )
        return
    for name, rows in ladders.items():
        if len(ladders) > 1:
            render.show(Text(name if name == names[0] else f"\n{name}", "bold"))
        if not rows:
            output.say(f"No rung is measured yet. See what should fit: {place.command_line('plan', name)}")
            continue
        shown = [row for row in rows if everything or not row.beaten_by]
        render.show(render.ladder_table(shown), *render.ladder_notes(shown))
        for label, count in crashed[name].items():
            output.say(f"{label}: {_crashes(count)}")
        if folded := len(rows) - len(shown):
            output.say(
                f"Not shown: {counted(folded, 'beaten variant')}. See: {place.command_line('rungs', name, '--all')}"
            )
        if any(row.status == "stale" and not row.beaten_by for row in rows):
            output.say(f"Measure the stale ones again: {place.command_line('probe', name, '--stale')}")


def show(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """One rung: its figures, command and history, and why it is admitted or not."""
    place = Home(home)
    name, typed = profile_and_rung(place, profile, rung)
    launcher = Launcher(place, name, flags=server_flags(context))
    target = assess(launcher, resolve(launcher, typed)).target
    if target.rung.spec is None:
        target = next(iter(candidates(launcher, target)), target)
    with contextlib.suppress(GlmlaunchError):
        target = launcher.variant(target)
    standing, error = row(launcher, target, selected_launch(launcher)), assess(launcher, target).refusal
    history, argv = launcher.history(target).of(target.overlay), None
    with contextlib.suppress(GlmlaunchError):
        argv = launcher.prepare(target).command.masked_argv
    crashed = crashes(place, name)[target.label]
    if as_json:
        more = {
            "profile": name,
            "argv": argv,
            "crashes": crashed,
            "refusal": error and {"kind": error.kind, "message": error.message, "hint": error.hint},
            "history": [_history_entry(record) for record in history.records],
            "damaged": [damaged.model_dump() for damaged in history.damaged],
        }
        output.document(standing.to_json() | more)
        return
    render.show(Text.assemble((f"{name} {target}: ", "bold"), render.status(standing.status)))
    if error:
        render.show(f"Not admitted. {error.message}", error.hint)
    elif standing.record:
        render.show(f"Admitted by {standing.record.id}{f'; {target.why}' if target.why else ''}.")
    if crashed:
        render.show(f"It {_crashes(crashed)}.")
    if lines := list(_figure_lines(standing)):
        render.show("", render.table(("", ""), lines))
    if argv:
        for warning in conversation_warnings(standing.conversation, launcher.prepare(target).command):
            output.warn(warning)
        render.show("", Text("Command", "bold"))
        output.verbatim(shlex.join(argv))
    if history:
        entries: list[tuple[str, str | Text, str]] = [
            (r.id, render.status(r.result), r.failure.message if r.failure else figures(r)) for r in history.records
        ]
        entries += [(damaged.id, "damaged", damaged.problem) for damaged in history.damaged]
        newest = sorted(entries, key=lambda entry: entry[0])[-_SHOWN_RECORDS:]
        title = f"History, in {launcher.records.folder / target.rung.folder}{target.overlay.suffix}"
        render.show("", Text(output.printable(title), "bold"), render.table(("", "", ""), newest))


def _crashes(count: int) -> str:
    return f"crashed or hung {counted(count, 'time')} in service since the last `use`"


def _history_entry(record: Summary) -> dict[str, Any]:
    fields = record.model_dump(mode="json", exclude={"setup", "memory", "stored_speed"})
    return fields | {"vram_mib": record.memory.vram_mib, "decode_tps": record.speed.decode_tps}


def _figure_lines(standing: Row) -> Iterator[tuple[str, str]]:
    record, memory, speed = standing.record, standing.memory, standing.speed
    if standing.target.overlay:
        yield "settings", shlex.join(standing.target.overlay.words)
    if not (record and memory):
        return
    for device in memory.devices:
        sources = {"log": "from the log's buffer sizes", "rise": "the rise in the card's use", "reported": "reported"}
        away = f"; a round trip takes {device.round_trip_ms:.2f} ms" if device.round_trip_ms else ""
        yield f"VRAM {device.name}", f"{render.number(device.vram_mib)} MiB, {sources.get(device.source, 'peak')}{away}"
    if memory.ram_mib:
        held = f"; {mib(memory.ram_held_mib)} without them" if memory.ram_held_mib else ""
        yield "RAM", f"{mib(memory.ram_mib)}, peak, with the mapped weights{held}"
    if record.load_s is not None:
        yield "load", duration(record.load_s) if record.load_s >= 10 else f"{record.load_s:.1f}s"
    spread = " to ".join(map(render.speed, speed.decode_range or ()))
    yield (
        "decode",
        f"{render.speed(speed.decode_tps)} tok/s on short prompts"
        + (f", median; runs from {spread}" if spread else ""),
    )
    for kind, runs in speed.by_prompt.items():
        yield f"  {kind}", f"{render.speed(median(runs))} tok/s"
    for depth, value in speed.depth_medians.items():
        yield f"  at {depth:,}", f"{render.speed(value)} tok/s"
    if speed.prefill_tps:
        yield "prefill", f"{render.speed(speed.prefill_tps)} tok/s at the start of the window"
    if times := standing.session:
        yield "agent's session", f"{times.total_s:,.1f} s at depth {times.depth:,}"
        yield "  first prompt", f"{times.first_prompt_s:,.1f} s"
        yield "  an append", f"{times.mean_append_s:,.2f} s on average"
        yield "  answers", f"{render.speed(times.decode_tps)} tok/s"
    if conversation := standing.conversation:
        yield "tool calls", conversation.tools or "not tested"
        yield "prompt reused", conversation.reuse.describe()
    if speed.acceptance is not None:
        yield "drafts kept", render.percent(speed.acceptance)
    if record.cache_hit_rate is not None:
        yield "expert cache hits", render.percent(record.cache_hit_rate)
    if (fidelity := standing.fidelity) and fidelity.against:
        yield "fidelity", f"{fidelity.describe()}; against {fidelity.against} at depth {fidelity.depth:,}"
    elif fidelity and not fidelity.failed:
        yield "fidelity", "it became the reference for this model's output"
    if not record.reported:
        reach = record.coverage
        parts = [f"a prompt of {reach.prompt_tokens:,} tokens", counted(reach.slots, "slot")]
        if reach.image:
            parts.append("an image")
        if reach.soak_s:
            parts.append(f"a soak of {duration(reach.soak_s)}")
        if record.quick:
            parts.append("quick")
        yield "coverage", ", ".join(parts)
    if record.note:
        yield "note", record.note
    if standing.audit:
        yield "audit", f"{standing.audit.verdict} ({standing.audit.id})"
