"""`up`."""

from dataclasses import asdict
from typing import Annotated

import typer

from glmlaunch.cli import output, render
from glmlaunch.cli.options import GoalOption, HomeOption, JsonOption, server_flags
from glmlaunch.cli.output import Notes
from glmlaunch.cli.progress import showing_progress
from glmlaunch.cli.tune import BudgetOption
from glmlaunch.connect.connection import running_launch, url_and_model
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.rung import parse_ctx, parse_kv
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.gate.speed import Goal
from glmlaunch.home import Home
from glmlaunch.launch.admission import Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess_exactly
from glmlaunch.service.runs import serving
from glmlaunch.service.unit import lifecycle
from glmlaunch.service.unit.install import install_user_unit
from glmlaunch.service.unit.managed import Service, running_server
from glmlaunch.text import duration, parse_duration
from glmlaunch.tune import first_run
from glmlaunch.tune.first_profile import profile_for, provide_key
from glmlaunch.tune.first_search import Request
from glmlaunch.tune.results import speedup_of


def up(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A GGUF file, ORG/REPO[:QUANT] on Hugging Face, or a profile's name.")
    ],
    binary: Annotated[
        str | None, typer.Option(metavar="B", help="llama-server: a path, or a name on PATH. Default: llama-server.")
    ] = None,
    ctx: Annotated[
        str | None, typer.Option(metavar="N", help="The context in tokens. Default: 32k, or up to 128k for an agent.")
    ] = None,
    kv: Annotated[str | None, typer.Option(metavar="TYPE", help="The KV cache's type. Default: by the VRAM.")] = None,
    goal: GoalOption = None,
    budget: BudgetOption = "30m",
    host: Annotated[str | None, typer.Option(metavar="H", help="Listen on this address. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(metavar="P", help="Listen on this port. Default: 8080.")] = None,
    service: Annotated[
        bool, typer.Option("--service", help="Install and start a user unit, which restarts the server if it fails.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The profile's name. Default: from the model's.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the fastest launch of a model on this machine, test it, pin its build, and serve it.

    Flags after `--` go into a new profile. Ctrl-C keeps what was measured. Run again, it resumes, or tests a rebuilt
    server, or serves at once.
    """
    place = Home(home)
    request = Request(
        None if ctx is None else parse_ctx(ctx), parse_kv(kv) if kv else None, goal, parse_duration(budget)
    )
    address = {each: value for each, value in ((Setting.HOST, host), (Setting.PORT, port)) if value is not None}
    flags = [Flag(BY_NAME.spelling(each), (str(value),)) for each, value in address.items()]
    with showing_progress() as progress:
        name = profile_for(place, model, name, binary, [*server_flags(context), *flags], progress)

        def look() -> Launcher:
            return Launcher(place, name, host=host, port=port)

        if service:
            first_run.require_unit_possible(look())
        if running := running_server(place, name, Service.find(place, name)):
            first_run.require_nothing_to_do(look(), request, running, address.keys(), progress)
        else:
            provide_key(look(), progress, for_unit=service)
            first_run.select_tested(look, request, progress)
        if service:
            install_user_unit(place, name, progress)
            if not running:
                serving.announce(admit(look()), progress, "Starting")
                lifecycle.start(place, name, progress)
    if running or service:
        _show(look(), None, as_json, was_running=bool(running))
        return
    launch = serving.await_launch(lambda: (look(), None), progress=Notes())
    serving.announce(launch, Notes())
    output.note("Nothing will restart the server if it fails or hangs. For that, run this again with --service.")
    _show(look(), launch, as_json, was_running=False)
    serving.become(place, launch)


def _show(launcher: Launcher, launch: Launch | None, as_json: bool, *, was_running: bool) -> None:
    """Without a `launch` that is about to start, it is about the server that runs."""
    home, name = launcher.home, launcher.profile.name
    target, url, model = (launch.target, *url_and_model(launch.command, name)) if launch else running_launch(home, name)
    standing = assess_exactly(launcher, target) if target else None
    admitted = standing if standing and standing.admitted else None
    speedup = admitted and speedup_of(launcher, admitted.target)
    session = admitted and admitted.contender.times(Goal.AGENT)
    if as_json:
        facts: dict[str, object] = {
            "profile": name,
            "rung": target and str(target.rung),
            "target": target and target.typed,
        }
        facts |= {"args": target and target.overlay.words, "speedup": speedup and asdict(speedup.ratio)}
        output.document(facts | {"session_s": session and session.total_s, "base_url": f"{url}/v1", "model": model})
        return
    if was_running:
        output.say(f"{name} is already running.")
    for line in speedup.lines if speedup else ():
        output.say(line)
    if session:
        output.say(
            f"With {session.depth:,} tokens in the window it writes {render.speed(session.decode_tps)} tok/s. An agent "
            f"waits {duration(session.first_prompt_s)} for its first prompt to be read, and then "
            f"{session.mean_append_s:.1f}s on average in each step."
        )
    output.say(f"Base URL for clients: {url}/v1  Model: {model}")
    if admitted and admitted.record.only_reads:
        return
    if standing and standing.conversation and "tools" in standing.conversation.lacks:
        why = home.command_line("show", name)
        output.say(
            f"This launch can't call tools, so a coding agent can't work with it yet. See what mends that: {why}"
        )
        output.say(f"For a chat client's settings: {home.command_line('connect', name, 'openai')}")
    else:
        output.say(
            f"To set up a coding agent, such as opencode: {home.command_line('connect', name, 'opencode', '--write')}"
        )
