"""Print docs/reference/cli.md from the commands' own definitions."""

import inspect

import typer

from glmlaunch.cli import help as pages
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
    label, text = pages.option_row(option)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{label}`", text)) + " |"


def section(name, command):
    if inner := getattr(command, "commands", None):
        return "\n\n".join(section(f"{name} {word}", each) for word, each in inner.items())
    rows = [option_row(option) for option in pages.options(command) if option.opts[0] not in COMMON]
    parts = [f"### {name}", f"`{pages.usage(name, command, name in TAKES_SERVER_FLAGS)}`"]
    parts.append(inspect.cleandoc(command.help))
    if rows:
        parts.append("\n".join(["| option | |", "| --- | --- |", *rows]))
    parts.append("\n".join(["```sh", *pages.examples(name), "```"]))
    return "\n\n".join(parts)


if __name__ == "__main__":
    commands = typer.main.get_command(build_app()).commands
    parts = [INTRODUCTION]
    for group, names in GROUPS.items():
        parts += [f"## {group}", *(section(name, commands[name]) for name in names)]
    print("\n\n".join(parts))
