"""The operator's flags, merged and checked against the build."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from glmlaunch.core import secrets, variables
from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Role, switch_value
from glmlaunch.core.profile import Args, Profile, absolute
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind, did_you_mean


def chosen_flags(
    profile: Profile, target: Target, extra: Sequence[Flag], table: FlagTable, environ: Mapping[str, str]
) -> list[Flag]:
    """The operator's flags: [args], the named rung's over those, then the variant's, then `extra`; checked."""
    overlay, typed = _grouped(target.overlay.settings, table), _grouped(extra, table)
    home = profile.path.parent.parent
    named = profile.rungs[target.name].args if target.name else {}
    merged: Args = {}
    for layer, base in ((profile.args, home), (named, home), (overlay, home), (typed, None)):
        for spec, flags in _by_spec(layer, table).items():
            merged.pop(spec.opposite, None)
            checked = (_checked(flag, spec, base, environ) for flag in flags)
            merged[spec.name] = tuple(flag for flag in checked if flag)
    drafts = target.rung.speculation.has_draft
    return [flag for name, flags in merged.items() if drafts or not table.spec(name).has(Role.DRAFT) for flag in flags]


def checked_settings(typed: Sequence[Flag], table: FlagTable, environ: Mapping[str, str]) -> list[Flag]:
    """What was typed after `--`, as the server gets it."""
    by_spec = _by_spec(_grouped(typed, table), table)
    flags = (_checked(flag, spec, None, environ) for spec, repeats in by_spec.items() for flag in repeats)
    return [*(setting for setting in typed if setting.is_variable), *filter(None, flags)]


def chosen_variables(target: Target, extra: Sequence[Flag], table: FlagTable) -> dict[str, str]:
    """The variant's variables, with those in `extra` over them."""
    chosen = {each.name: "".join(each.values) for each in (*target.overlay.settings, *extra) if each.is_variable}
    for name, value in chosen.items():
        owned = name in table.dialect.owned_variables
        if owned or not (value and variables.can_vary(name) and secrets.is_shown(name, value)):
            raise BadInput(f"{name} can't be set for one launch.", "Set it in the profile's [env], or use its flag.")
    return chosen


def _grouped(settings: Sequence[Flag], table: FlagTable) -> Args:
    grouped: Args = {}
    for flag in settings:
        if not flag.is_variable:
            name = table.canonical(flag.name)
            grouped[name] = (*grouped.get(name, ()), flag)
    return grouped


def _by_spec(args: Args, table: FlagTable) -> dict[FlagSpec, tuple[Flag, ...]]:
    found: dict[FlagSpec, tuple[Flag, ...]] = {}
    for name, flags in args.items():
        if not flags and not table.get(name):
            continue
        table.spec(name).refuse_if_owned(name)
        spec = table.require(name)
        if spec in found:
            raise BadInput(f"{' and '.join(spec.names)} are one flag, and it is set twice.", "Keep one, or use a list.")
        found[spec] = flags
    return found


def _checked(flag: Flag, spec: FlagSpec, base: Path | None, environ: Mapping[str, str]) -> Flag | None:
    name = flag.name if flag.name in spec.names else spec.name
    values = flag.values
    if spec.value_count == 0 and len(values) == 1 and switch_value(values[0]) is not None:
        return Flag(name) if switch_value(values[0]) else None
    if spec.value_count == 2 and len(values) == 1:
        values = tuple(values[0].split())
    if len(values) != spec.value_count:
        wanted = f"takes {spec.value_hint}" if spec.value_count else "takes no value"
        fix = "Give it that value, in quotes if it has spaces." if spec.value_count else "In a profile, set it to true."
        raise BadInput(f"{name} {wanted}.", fix, kind=ErrorKind.BAD_FLAG)
    if spec.value_hint == "N" and (lossy := re.fullmatch(r"([0-9]+)([A-Za-z]+|,[0-9]{3})", values[0])):
        raise BadInput(f"llama-server would read {name} {values[0]} as {lossy[1]}.", "Write the number in full.")
    if spec.choices:
        require_choice(spec, values[0])
    if spec.has(Role.PATH):
        parts = spec.paths(values[0])
        values = (",".join(absolute(path, base or Path.cwd(), environ) + scale for path, scale in parts), *values[1:])
    return Flag(name, values)


def require_choice(spec: FlagSpec, value: str) -> None:
    if spec.choices and value not in spec.choices:
        raise BadInput(
            f"This build has no {spec.name} {value}.",
            f"{did_you_mean(value, spec.choices)}It has {', '.join(spec.choices)}.",
            kind=ErrorKind.BAD_FLAG,
        )
