"""A preset file for llama-server's own router, which starts the models itself and so knows no gate."""

import re
import shlex

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagTable, Role, Setting, is_on
from glmlaunch.core.secrets import is_shown
from glmlaunch.core.variables import API_KEY
from glmlaunch.errors import BadInput
from glmlaunch.export.admitted import Entry, Export, admitted, comment, own_variables, shown_command, withheld_variables
from glmlaunch.launch.launcher import Launcher

NO_GATE = "The gate does not apply here: the router starts these models even after the build, model or GPU changes."
# A comment mark or a line's end ends a value, and blanks around it are dropped.
_VALUE = re.compile(r"(?![ \t])[^;#\r\n]*(?<![ \t])")


def router_preset(launcher: Launcher) -> Export:
    if not launcher.build.table.get(Setting.ROUTER_PRESET):
        raise BadInput(f"This build of {launcher.build.engine.name} has no router.", "Export llama-swap instead.")
    found, warnings = admitted(launcher, listens=True)
    entries, sections, problems = [], [], []
    for entry in found:
        try:
            if any(setting.is_variable for setting in entry.target.overlay.settings):
                raise BadInput("A preset can't hold a variable.", "Export llama-swap or shell instead.")
            settings, notes = _settings(entry.command)
        except BadInput as error:
            problems.append(error)
            warnings.append(f"{entry.target} is left out: {error.message}")
            continue
        lines = [f"{key} = {value}" for key, value in settings.items()]
        sections.append("\n".join([comment("\n".join([entry.description, *notes])), f"[{entry.model_id}]", *lines]))
        entries.append(entry)
        warnings += notes
        warnings += [f"The preset omits {name}: set it where the router runs." for name in withheld_variables(entry)]
    if not entries:
        raise problems[0]
    return Export("\n\n".join([_header(entries[0]), *sections]) + "\n", entries, [NO_GATE, *dict.fromkeys(warnings)])


def _header(entry: Entry) -> str:
    command = entry.command
    in_sections = {spec.env for spec in command.table}
    variables = [f"{name}={value}" for name, value in own_variables(entry).items() if name not in in_sections]
    own = [flag for flag in _flags(command.without([Setting.API_KEY_FILE])) if _is_routers_own(command, flag.name)]
    own += [Flag(command.table.spelling(Setting.API_KEY_FILE), (file,)) for file in entry.access.files]
    words = [
        *("env", "-C", command.cwd, *variables, *_key_check(entry), *command.wrapper, command.binary),
        *(command.table.spelling(Setting.ROUTER_PRESET), "/path/of/this/file"),
        *(command.table.spelling(Setting.ROUTER_LIMIT), "1"),
        *(word for flag in own for word in flag.words),
    ]
    lines = [
        f"The admitted rungs of {entry.launcher.profile.name}, written by `glmlaunch export router`.",
        NO_GATE,
        "Each rung was measured alone, hence --models-max 1. Start the router with:",
        f"  {shlex.join(words)}",
        *(f"Set {name} in its environment." for name in withheld_variables(entry)),
    ]
    return comment("\n".join(lines))


def _key_check(entry: Entry) -> list[str]:
    """Words that stop the start where a key is blank, since the router would then answer everyone."""
    sources = [(f"cat {shlex.quote(file)}", "a key file") for file in entry.access.files]
    sources += [(f"printenv {API_KEY}", API_KEY)] if API_KEY in withheld_variables(entry) else []
    checks = [
        f'{read} | grep -q "^[^#]*[[:alnum:]]" || {{ echo {name} is blank >&2; exit 2; }}' for read, name in sources
    ]
    return ["sh", "-c", "; ".join([*checks, 'exec "$@"']), "sh"] if checks else []


def _flags(command: Command) -> list[Flag]:
    """With the LLAMA_ARG_* variables as flags, since the router's environment is one for all its models."""
    flags = []
    for spec in command.table:
        value = command.env.get(spec.env)
        if value is None or not is_shown(spec.env, value):
            continue
        if spec.value_count:
            flags.append(Flag(spec.name, (value,)))
        elif is_on(value) or (spec.opposite and spec.env.startswith("LLAMA_ARG_NO_")):
            flags.append(Flag(spec.name))
        elif spec.opposite:
            flags.append(Flag(spec.opposite))
    given = {command.table.canonical(flag.name) for flag in command.flags}
    replaced = {spec.name for spec in command.table if given & {spec.name, spec.opposite}}
    adding_up = set(command.table.with_role(Role.COMMA_LIST))
    return [*(flag for flag in flags if flag.name not in replaced - adding_up), *command.flags]


def _settings(command: Command) -> tuple[dict[str, str], list[str]]:
    """A section's keys, and how it falls short of the command. Raises where that would change the launch."""
    command, notes = shown_command(command)
    table = command.table
    repeats: dict[str, list[Flag]] = {}
    for flag in _flags(command):
        repeats.setdefault(table.canonical(flag.name), []).append(flag)
    settings = {}
    for name, flags in repeats.items():
        if _is_routers_own(command, name):
            continue
        value = ",".join(value for flag in flags for value in flag.values) if flags[0].values else "true"
        if problem := _problem(table, flags, value):
            if not table.spec(name).has(Role.HARMLESS):
                raise BadInput(f"A preset can't hold {name}: {problem}.", "Export llama-swap or shell instead.")
            notes.append(f"{name} is left out: {problem}.")
        else:
            settings[name.lstrip("-")] = value
    if "override-tensor" in settings and ("cpu-moe" in settings or settings.get("n-cpu-moe") != "0"):
        notes.append(
            "The router passes --override-tensor after the rung's CPU experts, not before them as measured: "
            "a tensor that both match stays on the CPU."
        )
    return settings, notes


def _is_routers_own(command: Command, name: str) -> bool:
    return command.table.spec(name).has(Role.ACCESS) or name in command.table.names(Setting.API_PREFIX)


def _problem(table: FlagTable, flags: list[Flag], value: str) -> str | None:
    names = table.names(flags[0].name)
    if names == table.names(Setting.ALIAS):
        return "the router names each model after its section"
    if len(flags[0].values) > 1:
        return "it takes two values"
    if len(set(flags)) > 1 and not table.spec(flags[0].name).has(Role.COMMA_LIST):
        return "it is given more than once"
    return None if _VALUE.fullmatch(value) else "its value has ';', '#', a line break or a space at one end"
