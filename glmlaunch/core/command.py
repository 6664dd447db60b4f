"""The one function that builds a llama-server command, for `probe` and `serve` alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from glmlaunch.core import roles
from glmlaunch.core.flags import MASK, Flag, FlagSpec, FlagTable
from glmlaunch.core.profile import Args, Profile, absolute, refuse_owned
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Target
from glmlaunch.errors import BadInput, did_you_mean

# llama.cpp loads back ends from its working folder, so that must be one that nobody builds in.
WORKING_FOLDER = "/"
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


@dataclass(frozen=True)
class Command:
    wrapper: tuple[str, ...]
    binary: str
    flags: tuple[Flag, ...]
    env: dict[str, str] = field(repr=False)
    table: FlagTable = field(repr=False, compare=False)
    cwd: str = WORKING_FOLDER

    @property
    def argv(self) -> list[str]:
        return [*self.wrapper, self.binary, *(word for flag in self.flags for word in flag.words)]

    @property
    def masked_env(self) -> dict[str, str]:
        return masked(self.env)

    @property
    def secrets(self) -> list[str]:
        return [key for name, value in self.env.items() if roles.is_secret_variable(name) for key in value.split(",")]

    def value(self, name: str) -> str | None:
        """What the server will take for a flag in any spelling: empty for a bare flag, None when it is not set."""
        names = self.table.names(name)
        for flag in reversed(self.flags):
            if flag.name in names:
                return " ".join(flag.values)
        spec = self.table.get(name)
        if spec is None or any(self.table.canonical(flag.name) == spec.opposite for flag in self.flags):
            return None
        return self.env.get(spec.env)

    @property
    def all_flags(self) -> list[Flag]:
        """The flags, then those that are set through their variables."""
        from_env = (Flag(spec.name, (self.env[spec.env],)) for spec in self.table if spec.env in self.env)
        return [*self.flags, *from_env]

    def number(self, name: str, default: int) -> int:
        value = self.value(name) or ""
        return int(value) if re.fullmatch(r"-?[0-9]+", value) else default

    def without(self, names: Iterable[str]) -> "Command":
        """This command with those flags gone, from its environment too."""
        specs = [self.table.get(name) or FlagSpec((name,)) for name in names]
        spellings, variables = {name for spec in specs for name in spec.names}, {spec.env for spec in specs}
        return replace(
            self,
            flags=tuple(flag for flag in self.flags if flag.name not in spellings),
            env={name: value for name, value in self.env.items() if name not in variables},
        )

    def with_values(self, values: Mapping[str, str]) -> "Command":
        """This command with those flags set, each where it stood or else at the end."""
        flags = list(self.flags)
        for name, value in values.items():
            places = [index for index, flag in enumerate(flags) if flag.name in self.table.names(name)]
            at = places[-1] if places else len(flags)
            flags[at : at + 1] = [Flag(name, (value,))]
        return replace(self, flags=tuple(flags))

    @property
    def slots(self) -> int:
        return self.number("--parallel", 1)

    @property
    def window(self) -> int:
        """The tokens that one slot can hold."""
        ctx = self.number("--ctx-size", 0)
        if limit := self.number("--kv-unified-per-slot", 0):
            return min(limit, ctx if self.unified else ctx // self.slots)
        return ctx if self.unified else ctx // self.slots

    @property
    def unified(self) -> bool:
        return self.value("--kv-unified") in ("", *_ON)


def masked(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if roles.is_secret_variable(name) else roles.URL_PASSWORD.sub(MASK, value)
        for name, value in env.items()
    }


def server_environment(profile_env: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """The allow-listed part of `environ`, plus the profile's [env]."""
    inherited = {name: value for name, value in environ.items() if value and roles.is_inherited(name)}
    # llama.cpp looks for config.ini below this folder, and there is nothing below /dev/null.
    return {**inherited, **profile_env, "XDG_CONFIG_HOME": "/dev/null"}


def chosen_flags(
    profile: Profile, target: Target, extra: Sequence[Flag], table: FlagTable, environ: Mapping[str, str]
) -> list[Flag]:
    """The operator's flags: [args], the named rung's over those, `extra` over both; checked against the build."""
    typed: Args = {}
    for flag in extra:
        name = table.canonical(flag.name)
        typed[name] = (*typed.get(name, ()), flag)
    home = profile.path.parent.parent
    named = profile.rungs[target.name].args if target.name else {}
    merged: Args = {}
    for layer, base in ((profile.args, home), (named, home), (typed, None)):
        for spec, flags in _by_spec(layer, table).items():
            merged.pop(spec.opposite, None)
            checked = (_checked(flag, spec, base, environ) for flag in flags)
            merged[spec.name] = tuple(flag for flag in checked if flag)
    drafts = target.rung.speculation.has_draft
    return [
        flag for name, flags in merged.items() if drafts or not roles.is_draft_flag(table.names(name)) for flag in flags
    ]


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
            refuse_owned(spec.names, spec.env)
            if roles.is_draft_flag(spec.names) and not rung.speculation.has_draft:
                del env[spec.env]
    public = []
    for flag in flags:
        if variable := next((roles.SECRET_FLAGS[n] for n in table.names(flag.name) if n in roles.SECRET_FLAGS), None):
            known = env[variable].split(",") if variable == "LLAMA_API_KEY" and variable in env else []
            env[variable] = ",".join(dict.fromkeys([*known, *flag.values]))
        else:
            public.append(flag)
    # The operator's flags go first, because an earlier -ot wins over --n-cpu-moe.
    ordered = (Flag("--model", (str(profile.model),)), *public, *_rung_flags(rung, table))
    command = Command(profile.wrapper, binary, ordered, env, table)
    if not re.fullmatch(r"0*[1-9][0-9]*", slots := command.value("--parallel") or "1"):
        raise BadInput(f"--parallel {slots} is not a number of slots.", "Use a whole number from 1 up.")
    if (prefix := command.value("--api-prefix")) and not re.fullmatch(r"(/[^/\s?#]+)+", prefix):
        raise BadInput(f"No request would reach a server with --api-prefix {prefix}.", "Write it as in /api.")
    fixed = {"--parallel": str(command.slots)}
    if table.get("--fit"):
        fixed["--fit"] = "off"
    if command.value("--device") is None:
        fixed["--device"] = ",".join(devices) or "none"
    return command.with_values({**fixed, "--host": profile.host, "--port": str(profile.port)})


def _by_spec(args: Args, table: FlagTable) -> dict[FlagSpec, tuple[Flag, ...]]:
    found: dict[FlagSpec, tuple[Flag, ...]] = {}
    for name, flags in args.items():
        if not flags and not table.get(name):
            continue
        refuse_owned(table.names(name), name)
        spec = table.require(name)
        if spec in found:
            raise BadInput(f"{' and '.join(spec.names)} are one flag, and it is set twice.", "Keep one, or use a list.")
        found[spec] = flags
    return found


def _checked(flag: Flag, spec: FlagSpec, base: Path | None, environ: Mapping[str, str]) -> Flag | None:
    name = flag.name if flag.name in spec.names else spec.name
    values = flag.values
    if spec.value_count == 0 and len(values) == 1 and values[0].lower() in (*_ON, *_OFF):
        return Flag(name) if values[0].lower() in _ON else None
    if spec.value_count == 2 and len(values) == 1:
        values = tuple(values[0].split())
    if len(values) != spec.value_count:
        wanted = f"takes {spec.value_hint}" if spec.value_count else "takes no value"
        fix = "Give it that value, in quotes if it has spaces." if spec.value_count else "In a profile, set it to true."
        raise BadInput(f"{name} {wanted}.", fix, kind="bad-flag")
    if spec.value_hint == "N" and (lossy := re.fullmatch(r"([0-9]+)([A-Za-z]+|,[0-9]{3})", values[0])):
        raise BadInput(f"llama-server would read {name} {values[0]} as {lossy[1]}.", "Write the number in full.")
    if spec.choices:
        _require_choice(spec, values[0])
    if not roles.PATH_FLAGS.isdisjoint(spec.names):
        parts = roles.split_paths(spec.names, values[0])
        values = (",".join(absolute(path, base or Path.cwd(), environ) + scale for path, scale in parts),)
    return Flag(name, values)


def _require_choice(spec: FlagSpec, value: str) -> None:
    if spec.choices and value not in spec.choices:
        raise BadInput(
            f"This build has no {spec.name} {value}.",
            f"{did_you_mean(value, spec.choices)}It has {', '.join(spec.choices)}.",
            kind="bad-flag",
        )


def _rung_flags(rung: Rung, table: FlagTable) -> list[Flag]:
    spec = rung.speculation
    flags = [
        Flag("--ctx-size", (str(rung.ctx),)),
        Flag("--cpu-moe") if rung.n_cpu_moe == "all" else Flag("--n-cpu-moe", (str(rung.n_cpu_moe),)),
        Flag("--cache-type-k", (rung.cache_type_k,)),
        Flag("--cache-type-v", (rung.cache_type_v,)),
    ]
    if spec.types:
        flags.append(Flag("--spec-type", (",".join(spec.server_types),)))
    if spec.has_draft:
        flags.append(Flag("--spec-draft-n-max", (str(spec.draft_length),)))
    for flag in flags:
        if (known := table.get(flag.name)) is None:
            raise BadInput(f"This build is too old for {rung}: it has no {flag.name}.", "Update llama.cpp.")
        for value in ",".join(flag.values).split(","):
            _require_choice(known, value)
    return flags
