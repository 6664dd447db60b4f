"""Print docs/cli.md from the commands' own definitions."""

import inspect

import typer

from glmlaunch.cli.main import GROUPS, TAKES_SERVER_FLAGS, build_app

COMMON = ("--home", "--json", "--help")
INTRODUCTION = """\
# Command reference

Generated from the code by `make docs`.

Every command takes `--home DIR` and `--json`. With `--json`, stdout is one JSON document; progress and warnings
go to stderr. PROFILE can be left out when the home has only one. A lone word is a profile if one has that name,
else a rung. `glmlaunch --install-completion` sets up completion of commands, profiles and rungs.
[Exit codes and JSON keys](scripting.md) have their own page."""


def option_row(option):
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))

    value = "" if option.is_flag else option.metavar or "VALUE"
    default = getattr(option.default, "value", option.default)
    default = f" Default: {default}." if default and not option.is_flag else ""
    cells = (f"{names.removesuffix('`')} {value}`" if value else names, f"{option.help or ''}{default}")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def section(name, command):
    arguments = [param.metavar or param.name.upper() for param in command.params if param.param_type_name == "argument"]
    options = [param for param in command.params if param.param_type_name == "option" and param.opts[0] not in COMMON]
    options = [option for option in options if not option.hidden]
    usage = [
        "glmlaunch",
        name,
        *arguments,
        *["[OPTIONS]"] * bool(options),
        *["[-- FLAGS]"] * (name in TAKES_SERVER_FLAGS),
    ]
    table = ["", "| option | |", "| --- | --- |", *map(option_row, options)] if options else []
    return "\n".join([f"### {name}", "", f"`{' '.join(usage)}`", "", inspect.cleandoc(command.help), *table])


if __name__ == "__main__":
    commands = typer.main.get_command(build_app()).commands
    parts = [INTRODUCTION]
    for group, names in GROUPS.items():
        parts += [f"## {group}", *(section(name, commands[name]) for name in names)]
    print("\n\n".join(parts))
