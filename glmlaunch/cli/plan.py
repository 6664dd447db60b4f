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
from glmlaunch.launch.targets import measurable
from glmlaunch.planner.arithmetic import CAUTIOUS_DRAFT_MIB, CAUTIOUS_RAM_MIB, CAUTIOUS_VRAM_MIB, Prediction
from glmlaunch.planner.frontier import Frontier, Kv
from glmlaunch.planner.predict import DEFAULT_HEADROOM_MIB, Planner
from glmlaunch.text import mib

HeadroomOption = Annotated[int, typer.Option(metavar="MIB", min=0, help="Memory to keep free on each GPU.")]
VramOption = Annotated[
    str | None, typer.Option(metavar="MIB", help="Plan for this much VRAM on each GPU; or a list, one for each.")
]
ContextsOption = Annotated[str | None, typer.Option("--ctx", metavar="LIST", help="Contexts, as in 32k,64k.")]
KvOption = Annotated[str | None, typer.Option("--kv", metavar="LIST", help="KV types, as in f16,q8_0,q8_0:q4_0.")]


def items(text: str | None) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text or "") if item]


def numbers(text: str | None, option: str) -> list[int]:
    # 32,100 is how glmlaunch itself prints one figure.
    typed = (
        [str(text).replace(",", "")]
        if re.fullmatch(r"\d{1,2},\d{3}", text or "") and option == "--vram"
        else items(text)
    )
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", item) for item in typed):
        raise BadInput(f"{option} {text} is not a list of whole numbers above 0.", "Write it as in 1024,2048.")
    return [int(item) for item in typed]


def axes(contexts: str | None, kv_types: str | None) -> tuple[list[int], list[Kv]]:
    return [parse_ctx(item) for item in items(contexts)], [parse_kv(item) for item in items(kv_types)]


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

    Without a rung it shows the frontier: for each context and KV type, the smallest --n-cpu-moe that fits.
    A prediction never admits a launch; only a probe does.
    """
    place = Home(home)
    name, typed = profile_and_rungs(place, [profile, *(rungs or [])])
    if typed and (contexts or kv_types):
        raise BadInput("--ctx and --kv shape the frontier, and rungs were named.", "Give one or the other.")
    launcher = Launcher(place, name, flags=server_flags(context))
    with showing_progress() as progress:
        planner = Planner(launcher, headroom_mib=headroom, vram_mib=numbers(vram, "--vram"), progress=progress)
        forecasts = [planner.predict(target) for text in typed for target in measurable(launcher, text)]
        forecasts = forecasts or Frontier(planner, *axes(contexts, kv_types)).all()
    rows = [row for row in ladder(launcher) if row.record]
    beside = [[row for row in rows if _is_beside(row, forecast, exactly=bool(typed))] for forecast in forecasts]
    if as_json:
        pairs = zip(forecasts, beside, strict=True)
        output.document([f.to_json() | {"measured": [row.to_json() for row in found]} for f, found in pairs])
        for line in warning_lines(forecasts):
            output.warn(line)
    else:
        _show(launcher, forecasts, beside, split=bool(typed))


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
    parts = ("weights", "KV", "compute", "MTP", "over-\nhead") if split else ()
    headers = ("rung", "fits", "VRAM\nMiB", "RAM\nMiB", *parts, "measured")
    rows: list[list[str | Text]] = [
        [
            str(forecast.rung),
            Text("yes", "green") if forecast.fits else Text("no", "red"),
            _figure(forecast.vram_mib, forecast) if on_gpu else "",
            render.number(forecast.ram_mib) if on_gpu else _figure(forecast.ram_mib, forecast),
            *(render.number(size or None) for size in (forecast.split.values() if split else ())),
            "\n".join(_measured(row, forecast) for row in found),
        ]
        for forecast, found in zip(forecasts, beside, strict=True)
    ]
    render.show(room_line(forecasts[0]), render.table(headers, rows, numeric=headers[2:-1]))
    for forecast in forecasts if split and len(forecasts[0].room.devices) > 1 else ():
        sizes = zip(forecast.room.devices, forecast.device_mib, strict=True)
        output.say(f"{forecast.rung}: {', '.join(f'{mib(size)} on {name}' for name, size in sizes)}")
    if not all(forecast.calibrated for forecast in forecasts):
        margin = (
            f"{mib(CAUTIOUS_VRAM_MIB)} a GPU, {CAUTIOUS_DRAFT_MIB} more with a draft"
            if on_gpu
            else mib(CAUTIOUS_RAM_MIB)
        )
        output.say(f"? calibrated: false. Until a like rung is probed here, a cautious margin stands in ({margin}).")
    for line in warning_lines(forecasts):
        output.warn(line)
    unmeasured = [
        f for f, found in zip(forecasts, beside, strict=True) if f.fits and not any(r.admitted for r in found)
    ]
    if unmeasured:
        output.say(f"Measure one: {launcher.command_line('probe', unmeasured[0].target)}")
    if unmeasured and not split:
        output.say(f"Or all that pay: {launcher.home.command_line('tune', launcher.profile.name)}")


def _figure(size: int, forecast: Prediction) -> str:
    return f"{'' if forecast.calibrated else '?'}{size:,}"


def _measured(row: Row, forecast: Prediction) -> str:
    memory = row.memory and (row.memory.vram_mib if row.memory.devices else row.memory.ram_mib)
    which = "" if row.rung == forecast.rung else f"{row.rung.n_cpu_moe}+{row.rung.spec}: "
    figures = [mib(memory) if memory else "", "" if row.status == "ok" else row.status]
    speed = (
        [f"{render.speed(row.speed.decode_tps)} tok/s"] if row.speed.decode_tps and row.rung != forecast.rung else []
    )
    return which + ", ".join(filter(None, [*figures[:1], *speed, *figures[1:]]))
