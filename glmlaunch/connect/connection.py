"""What a client must know about a launch: its address, its key's name, its window and how long it can take."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting, split_words
from glmlaunch.core.measurement import Task
from glmlaunch.core.profile import DEFAULT_HOST, DEFAULT_PORT
from glmlaunch.core.secrets import listed_keys
from glmlaunch.core.target import Target
from glmlaunch.core.variables import API_KEY
from glmlaunch.engine.engines import engine_with_command
from glmlaunch.engine.process import Server
from glmlaunch.errors import BadInput, ErrorKind, Refused, RunFailed
from glmlaunch.home import Home
from glmlaunch.host import ports
from glmlaunch.host.processes import family
from glmlaunch.launch.access import Access, access_of, expects_key, key_variables
from glmlaunch.launch.conversation import conversation_warnings, shared_pool_warning
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve
from glmlaunch.service.monitor.expected import Curve, decode_curve, prefill_curve
from glmlaunch.service.monitor.stall import batch_s
from glmlaunch.service.monitor.status import status_of
from glmlaunch.service.unit.managed import Service, running_server

_LONGEST_ANSWER = 16_384
# JavaScript's timers overflow after 24 days, and then fire at once.
_SHORTEST_TIMEOUT_S, _UNMEASURED_TIMEOUT_S, _LONGEST_TIMEOUT_S = 600, 7200, 7 * 86_400


@dataclass(frozen=True)
class Connection:
    """`name` is our entry's in a client's file, `url` has no /v1, and `key_export` fills the key's variable."""

    name: str
    is_running: bool
    url: str
    model: str
    window: int
    max_output: int
    timeout_s: int
    inputs: list[str]
    key_variable: str | None
    key_export: str | None
    warnings: tuple[str, ...]


def url_and_model(command: Command, profile: str) -> tuple[str, str]:
    """How a client on this machine reaches a launch, without the /v1, and what it calls the model."""
    value = command.value
    host = min(_hosts(command), key=ports.is_unix_socket)
    is_secure = bool(value(Setting.CERTIFICATE))
    url = ports.url(host, value(Setting.PORT) or DEFAULT_PORT, is_secure, value(Setting.API_PREFIX))
    return url, (value(Setting.ALIAS) or "").split(",")[0].strip() or profile


def running_launch(home: Home, profile: str) -> tuple[Target | None, str, str]:
    """The target of the profile's running server, where that is known, then its URL and its model's name."""
    server = running_server(home, profile, Service.find(home, profile))
    if server is None or (running := status_of(home, profile).running) is None:
        raise RunFailed(f"The server of {profile} has just ended.", f"See why: {home.command_line('status', profile)}")
    return running.target, *url_and_model(_command_of(server), profile)


def connection_to(home: Home, profile: str, url: str | None = None) -> Connection:
    """Of the launch that runs, or else the selected one. `url` replaces the server's own address."""
    service = Service.find(home, profile)
    launcher = Launcher(service.seen_home if service else home, profile)
    server = running_server(home, profile, service)
    if server and (running := status_of(home, profile).running):
        command, record = _command_of(server), running.record
        standing = assess(launcher, running.target) if running.target else None
    else:
        standing = assess(launcher, resolve(launcher, service.fixed_rung if service else None))
        if standing.refusal:
            raise standing.refusal
        command, record = standing.prepared.command, standing.record
    if record is None or command.window <= 0:
        raise Refused(
            f"The server of {profile} runs with settings that were never measured, so its limits are unknown.",
            f"Stop it, and start a measured one: {home.command_line('serve', profile)}",
        )
    if record.task is not Task.TEXT:
        raise BadInput(f"{profile} is set up for the {record.task} task, and writes no text.", "Name another profile.")
    if url is None and all(map(ports.is_unix_socket, _hosts(command))):
        raise BadInput(
            f"{profile} listens only on a Unix socket, and these clients need an HTTP address.",
            f'Set host = "127.0.0.1" in {launcher.profile.path}, or give the address of a proxy with --url.',
            kind=ErrorKind.PORT,
        )
    own_url, model = url_and_model(command, profile)
    conversation = standing.conversation if standing and standing.admitted else record.conversation
    warnings = [*conversation_warnings(conversation, command), *filter(None, [shared_pool_warning(command)])]
    if standing and standing.admitted and (conversation is None or "reuse" not in conversation.lacks):
        cache = standing.prompt_cache(family(server.pid) if server else ())
        warnings += filter(None, [cache.warning(record.speed.prefill_tps)])
    if standing and standing.has_untested_template:
        test = launcher.command_line("probe", standing.target, "--quick")
        warnings.append(f"The chat template has changed since tool calls were tested. Test them again: {test}")
    max_output = min(command.window // 4, _LONGEST_ANSWER)
    access = access_of(launcher.home, launcher.profile, launcher.bare_command)
    has_key = expects_key(launcher.profile, access) or (server is not None and server.has_key)
    variable = _key_variable(launcher) if has_key else None
    return Connection(
        name=f"glmlaunch-{profile}",
        is_running=server is not None,
        url=url or own_url,
        model=model,
        window=command.window,
        max_output=max_output,
        timeout_s=timeout_s(prefill_curve(launcher.records, record), decode_curve(record), command, max_output),
        inputs=["text", "image"] if command.value(Setting.PROJECTOR) else ["text"],
        key_variable=variable,
        key_export=_key_export(variable, access) if variable else None,
        warnings=tuple(warnings),
    )


def timeout_s(prefill: Curve, decode: Curve, command: Command, max_output: int) -> int:
    """A cold read of the whole window and the longest answer, for this request and for one ahead of it in each slot."""
    window, batch = command.window, command.batch
    read_s = sum(batch_s(prefill, min(batch, window - at), min(at + batch, window)) for at in range(0, window, batch))
    if not read_s:
        return _UNMEASURED_TIMEOUT_S
    decode_tps = decode.at(window)
    seconds = (command.slots + 1) * (read_s + (max_output / decode_tps if decode_tps else 0))
    return min(max(math.ceil(seconds / 60) * 60, _SHORTEST_TIMEOUT_S), _LONGEST_TIMEOUT_S)


def _hosts(command: Command) -> list[str]:
    return ports.hosts(command.value(Setting.HOST) or DEFAULT_HOST)


def _command_of(server: Server) -> Command:
    """From the process itself: it may have been given another address, and its profile may have changed since."""
    table = engine_with_command("", server.argv).known_flags()
    first = next(at for at, word in enumerate(server.argv) if word.startswith("-"))
    return Command((), server.argv[0], tuple(split_words(server.argv[first:], table)), server.environ, table)


def _key_variable(launcher: Launcher) -> str:
    """The variable from which the profile takes its key, or else the server's own."""
    profile, command, environ = launcher.profile, launcher.bare_command, launcher.home.environ
    keys = listed_keys(command.env.get(API_KEY, ""))
    holding = [name for name in sorted(profile.variables) if environ.get(name, "").strip() in keys]
    return next(iter(holding + key_variables(profile, command)), API_KEY)


def _key_export(variable: str, access: Access) -> str | None:
    file = next((file for file in access.files if not Path(file).is_fifo()), None)
    if file is None:
        return None
    is_readable = os.access(file, os.R_OK)
    read = f"{'' if is_readable else 'sudo '}cat {shlex.quote(file)}"
    if not (is_readable and all(32 < byte < 127 for byte in Path(file).read_bytes().rstrip(b"\n"))):
        # The first key, without the comments, the BOM or the CR that the file may also hold.
        read += r" | tr -cd '\n!-~' | grep -m1 '^[^#]'"
    return f'export {variable}="$({read})"'
