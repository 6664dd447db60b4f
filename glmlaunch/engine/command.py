"""The one function that builds a llama-server command, for `probe` and `serve` alike."""

import re
from collections.abc import Mapping, Sequence

from glmlaunch.core import variables
from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagTable, Role, Setting
from glmlaunch.core.profile import Profile
from glmlaunch.core.rung import Rung
from glmlaunch.core.secrets import listed_keys
from glmlaunch.engine.engines import engine_of
from glmlaunch.errors import BadInput, ErrorKind


def server_environment(profile_env: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """The allow-listed part of `environ`, plus the profile's [env]."""
    inherited = {name: value for name, value in environ.items() if value and variables.is_inherited(name)}
    # llama.cpp looks for config.ini below this folder, and there is nothing below /dev/null.
    return {**inherited, **profile_env, "XDG_CONFIG_HOME": "/dev/null"}


def build_command(
    profile: Profile,
    rung: Rung,
    flags: Sequence[Flag],
    *,
    binary: str,
    table: FlagTable,
    devices: Sequence[str],
    env: Mapping[str, str],
) -> Command:
    """`flags` come from `chosen_flags`, `env` from `server_environment`."""
    env = dict(env)
    for spec in table:
        if spec.env in env:
            spec.refuse_if_owned(spec.env)
            if spec.has(Role.DRAFT) and not rung.speculation.has_draft:
                del env[spec.env]
    public = []
    for flag in flags:
        if (spec := table.spec(flag.name)).has(Role.SECRET):
            variable = spec.detail
            known = listed_keys(env.get(variable, "")) if variable == variables.API_KEY else []
            env[variable] = ",".join(dict.fromkeys([*known, *map(str.strip, flag.values)]))
        else:
            public.append(flag)
    model = Flag(table.spelling(Setting.MODEL), (str(profile.model),))
    passed = (model, *_worker_flags(profile, table), *public)
    command = Command(profile.wrapper, binary, passed, env, table, private_words=profile.private_words)
    if not re.fullmatch(r"0*[1-9][0-9]*", slots := command.value(Setting.SLOTS) or "1"):
        raise BadInput(f"--parallel {slots} is not a number of slots.", "Use a whole number from 1 up.")
    if (prefix := command.value(Setting.API_PREFIX)) and not re.fullmatch(r"(/[^/\s?#]+)+", prefix):
        raise BadInput(f"No request would reach a server with --api-prefix {prefix}.", "Write it as in /api.")
    engine = engine_of(table)
    engine.require_host(profile.host)
    # The operator's flags go first, because an earlier -ot wins over --n-cpu-moe.
    command = engine.with_rung(command, rung, on_gpu=bool(devices))
    if command.value(Setting.DEVICE) is None and (named := ",".join(devices) or engine.no_device):
        command = command.with_values({Setting.DEVICE: named})
    return command.with_values({Setting.HOST: profile.host, Setting.PORT: str(profile.port)})


def _worker_flags(profile: Profile, table: FlagTable) -> list[Flag]:
    """They go before any flag that names a worker's device."""
    if not profile.workers:
        return []
    if not table.get(Setting.WORKERS):
        message = "This build can't use workers: they need llama.cpp with RPC."
        raise BadInput(message, "Build llama.cpp with -DGGML_RPC=ON.", kind=ErrorKind.BAD_FLAG)
    return [Flag(table.spelling(Setting.WORKERS), (",".join(profile.workers),))]
