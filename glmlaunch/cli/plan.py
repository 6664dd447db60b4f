"""`plan`."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from glmlaunch.cli import output, render
from glmlaunch.cli.options import (
    HomeOption,
    JsonOption,
    ProfileArgument,
    RungsArgument,
    profile_and_rungs,
    server_flags,
)
from glmlaunch.cli.progress import showing_progress
from glmlaunch.core.rung import parse_ctx, parse_kv
from glmlaunch.errors import BadInput
from glmlaunch.home import Home
from glmlaunch.launch.ladder import Row, ladder
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly
from glmlaunch.launch.targets import measurable
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.conversations import side_request_warning
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB, Planner
from glmlaunch.planner.recommend import auto_placed, first_choice, is_auto
from glmlaunch.text import mib

_PARTS = {
    "weights": "weights",
    "kv": "KV",
    "cache": "expert\ncache",
    "compute": "compute",
    "mtp": "MTP",
    "overhead": "over-\nhead",
}

HeadroomOption = Annotated[int, typer.Option(metavar="MIB", min=0, help="Memory to keep free on each GPU.")]
VramOption = Annotated[
    str | None, typer.Option(metavar="MIB", help="Plan for this much VRAM on each GPU; or a list, one for each.")
]
ContextsOption = Annotated[
    str | None, typer.Option("--ctx", metavar="LIST", help="Contexts for one request, as in 32k,64k.")
]
KvOption = Annotated[str | None, typer.Option("--kv", metavar="LIST", help="KV types, as in f16,q8_0,q8_0:q4_0.")]


def items(text: str | None) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text or "") if item]


def numbers(text: str | None, option: str) -> list[int]:
    # 32,100 is how glmlaunch itself prints one figure.
    is_one_figure = option == "--vram" and re.fullmatch(r"\d{1,2},\d{3}", text or "")
    typed = [str(text).replace(",", "")] if is_one_figure else items(text)
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", item) for item in typed):
        raise BadInput(f"{option} {text} is not a list of whole numbers above 0.", "Write it as in 1024,2048.")
    return [int(item) for item in typed]


def axes(launcher: Launcher, contexts: str | None, kv_types: str | None) -> tuple[list[int], list[Kv]]:
    """A context that is asked for is what one request gets, so the rungs' is that of all slots together."""
    windows, types = [parse_ctx(item) for item in items(contexts)], [parse_kv(item) for item in items(kv_types)]
    return [launcher.bare_command.context_for(window) for window in windows], types


def plan(
    context: typer.Context,
    profile: ProfileArgument = None,
    rungs: RungsArgument = None,
    headroom: HeadroomOption = DEFAULT_HEADROOM_MIB,
    vram: VramOption = None,
    contexts: ContextsOption = None,
    kv_types: KvOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict the memory of rungs, without reading weights.

    Without a rung it shows, for each context and KV type, the smallest --n-cpu-moe that fits. To get that for one
    context and KV type, type CTX/auto/KV. A launch that is predicted to fit still needs a probe before it can start.
    """
    place = Home(home)
    name, typed = profile_and_rungs(place, [profile, *(rungs or [])])
    if typed and (contexts or kv_types):
        raise BadInput("--ctx and --kv apply only when no rung is named.", "Leave out the options or the rungs.")
    launcher = Launcher(place, name, flags=server_flags(context))
    with showing_progress() as progress:
        planner = Planner(launcher, headroom_mib=headroom, vram_mib=numbers(vram, "--vram"), progress=progress)
        if typed:
            forecasts = [forecast for text in typed for forecast in _predicted(planner, text)]
            advice, meant = _probe_advice(launcher, forecasts), forecasts
        else:
            frontier = Frontier(planner, *axes(launcher, contexts, kv_types))
            forecasts, advice, meant = frontier.all(), _tune_advice(frontier), [*filter(None, [first_choice(frontier)])]
        for forecast in meant:
            if forecast.fits and (warning := side_request_warning(launcher, forecast)):
                progress.warn(f"{forecast.rung}: {warning}")
    rows = [row for row in ladder(launcher) if row.record]
    beside = [[row for row in rows if _is_beside(row, forecast, exactly=bool(typed))] for forecast in forecasts]
    if as_json:
        pairs = zip(forecasts, beside, strict=True)
        output.document([f.to_json() | {"measured": [row.to_json() for row in found]} for f, found in pairs])
        for line in warning_lines(forecasts):
            output.warn(line)
    else:
        _show(launcher, forecasts, beside, split=bool(typed))
        if advice:
            output.say(advice)


def _predicted(planner: Planner, typed: str) -> list[Prediction]:
    if is_auto(typed):
        return auto_placed(planner, typed)
    return [planner.predict(target) for target in measurable(planner.launcher, typed)]


def _probe_advice(launcher: Launcher, forecasts: Sequence[Prediction]) -> str | None:
    unmeasured = [each.target for each in forecasts if each.fits and not assess_exactly(launcher, each.target).admitted]
    return f"Measure it: {launcher.command_line('probe', unmeasured[0], '--quick')}" if unmeasured else None


def _tune_advice(frontier: Frontier) -> str:
    launcher = frontier.launcher
    if (choice := first_choice(frontier)) is None:
        return "Nothing fits. Try a smaller --ctx, --kv or --headroom, or a smaller quant of the model."
    rung, window = choice.rung, launcher.prepare(choice.target).command.window
    tune = launcher.home.command_line("tune", launcher.profile.name, "--ctx", window, "--kv", rung.kv, "--use")
    return f"Recommended: a context of {window:,} and the KV type {rung.kv}. Find its fastest launch: {tune}"


def _is_beside(row: Row, forecast: Prediction, *, exactly: bool) -> bool:
    mine, theirs = row.rung, forecast.rung
    alike = (mine.ctx, mine.kv, mine.speculation.has_mtp) == (theirs.ctx, theirs.kv, theirs.speculation.has_mtp)
    return mine == theirs if exactly else alike


def warning_lines(forecasts: Sequence[Prediction]) -> list[str]:
    """Each warning once, with the rungs that it is about."""
    about: dict[str, list[str]] = {}
    for forecast in forecasts:
        for warning in forecast.warnings:
            about.setdefault(warning, []).append(str(forecast.rung))
    lines = []
    for warning, (first, *others) in about.items():
        which = f"{first} and {len(others)} more" if others else first
        lines.append(warning if len(others) + 1 == len(forecasts) else f"{which}: {warning}")
    return lines


def room_line(forecast: Prediction) -> str:
    room = forecast.room
    places = ", ".join(f"{mib(size)} on {name}" for name, size in room.devices.items()) or f"{mib(room.ram_mib)} of RAM"
    return f"Planning for {places}, keeping {mib(room.headroom_mib)} free."


def _show(launcher: Launcher, forecasts: Sequence[Prediction], beside: Sequence[Sequence[Row]], *, split: bool) -> None:
    on_gpu = bool(forecasts[0].room.devices)
    # A part that none of them has gets no column.
    parts = [part for part in _PARTS if split and any(forecast.split[part] for forecast in forecasts)]
    pairs = list(zip(forecasts, beside, strict=True))
    shown = pairs if split else [(forecast, found) for forecast, found in pairs if forecast.fits or found] or pairs
    headers = ("rung", "fits", "VRAM\nMiB", "RAM\nMiB", *(_PARTS[part] for part in parts), "measured")
    rows: list[list[str | Text]] = [
        [
            forecast.target.label,
            Text("yes", "green") if forecast.fits else Text("no", "red"),
            _figure(forecast.vram_mib, forecast) if on_gpu else "",
            render.number(forecast.ram_mib) if on_gpu else _figure(forecast.ram_mib, forecast),
            *(render.number(forecast.split[part] or None) for part in parts),
            "\n".join(_measured(row, forecast) for row in found),
        ]
        for forecast, found in shown
    ]
    render.show(room_line(forecasts[0]), render.table(headers, rows, numeric=headers[2:-1]))
    if len(shown) < len(pairs):
        output.say(f"Not shown: {len(pairs) - len(shown)} that don't fit.")
    if not (split or launcher.flags) and any(forecast.target.overlay for forecast, _ in shown):
        output.say("A rung with @ spreads its experts over the GPUs. To probe it, type CTX/auto/KV.")
    for forecast in forecasts if split and len(forecasts[0].room.devices) > 1 else ():
        sizes = zip(forecast.room.devices, forecast.device_mib, strict=True)
        output.say(f"{forecast.rung}: {', '.join(f'{mib(size)} on {name}' for name, size in sizes)}")
    if not all(forecast.calibrated for forecast in forecasts):
        output.say("A figure with ? is a cautious guess, until a similar rung is probed here.")
    for line in warning_lines(forecasts):
        output.warn(line)


def _figure(size: int, forecast: Prediction) -> str:
    return f"{'' if forecast.calibrated else '?'}{size:,}"


def _measured(row: Row, forecast: Prediction) -> str:
    memory = row.memory and (row.memory.vram_mib if row.memory.devices else row.memory.ram_mib)
    which = "" if row.rung == forecast.rung else f"{row.rung.n_cpu_moe}+{row.rung.spec}: "
    speed = f"{render.speed(row.speed.decode_tps)} tok/s" if row.speed.decode_tps and which else ""
    return which + ", ".join(
        filter(None, [mib(memory) if memory else "", speed, "" if row.status == "ok" else row.status])
    )
