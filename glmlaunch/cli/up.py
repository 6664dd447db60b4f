"""`up`."""

from dataclasses import asdict
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import GoalOption, HomeOption, JsonOption
from glmlaunch.cli.progress import showing_progress
from glmlaunch.cli.serve import Notes
from glmlaunch.cli.tune import BudgetOption
from glmlaunch.core.flags import Setting
from glmlaunch.core.rung import parse_ctx
from glmlaunch.home import Home
from glmlaunch.host import ports
from glmlaunch.launch.admission import Launch
from glmlaunch.launch.launcher import Launcher
from glmlaunch.service.runs import serving
from glmlaunch.text import parse_duration
from glmlaunch.tune import first_run
from glmlaunch.tune.results import Speedup, speedup_of


def up(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, or ORG/REPO[:QUANT] on Hugging Face.")],
    binary: Annotated[
        str | None, typer.Option(metavar="B", help="llama-server: a path, or a name on PATH. Default: llama-server.")
    ] = None,
    ctx: Annotated[
        str | None, typer.Option(metavar="N", help="The context in tokens. Default: 32k, or the model's own if less.")
    ] = None,
    goal: GoalOption = None,
    budget: BudgetOption = "30m",
    port: Annotated[int | None, typer.Option(metavar="P", help="Listen here. Default: 8080.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The profile's name. Default: from the model's.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the fastest launch of a model on this machine, test it, and serve it.

    Ctrl-C keeps what was measured. Run again, it resumes, or tests again after a rebuild, or serves at once.
    """
    place = Home(home)
    request = first_run.Request(None if ctx is None else parse_ctx(ctx), goal, parse_duration(budget))
    with showing_progress() as progress:
        name = first_run.profile_for(place, name or first_run.default_name(model), model, binary, port, progress)
        first_run.select_tested(Launcher(place, name, port=port), request, progress)
    launcher = Launcher(place, name, port=port)
    launch = serving.await_launch(lambda: (launcher, None), progress=Notes())
    speedup = speedup_of(launcher, launch.target)
    serving.announce(launch, Notes())
    _show(launch, speedup, as_json)
    serving.become(place, launch)


def _show(launch: Launch, speedup: Speedup | None, as_json: bool) -> None:
    value = launch.command.value
    host, port = value(Setting.HOST) or "", value(Setting.PORT) or ""
    url = ports.url(host, port, bool(value(Setting.CERTIFICATE)), value(Setting.API_PREFIX)) + "/v1"
    alias = (value(Setting.ALIAS) or launch.profile).split(",")[0]
    if as_json:
        ratio = asdict(speedup.ratio) if speedup else None
        facts = {"profile": launch.profile, "rung": str(launch.rung), "target": launch.target.typed}
        output.document(
            facts | {"args": launch.target.overlay.words, "speedup": ratio, "base_url": url, "model": alias}
        )
        return
    for line in speedup.lines if speedup else ():
        output.say(line)
    output.say(f"Base URL for clients: {url}  Model: {alias}")
