"""Tell which kind of launch file a text is, and name the kinds that are none."""

import re
from pathlib import Path

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import router
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Format, Place

FORMATS = "a command, shell script, systemd unit, Quadlet, llama-swap config, router preset, compose file or Dockerfile"

_WINDOWS_SUFFIXES = (".bat", ".cmd", ".ps1")
# A program, a drive, a path to a model, a continued line, a variable, and how a batch file starts.
_WINDOWS = re.compile(
    r"""\w\.exe\b|(?:^|[\s=])["']?[A-Z]:\\\w\w|\w\\[\w.-]{1,200}\.gguf"""
    r"|\s[\^`][ \t]*$|\s%[A-Z_]\w+%|\$env:|^@echo off",
    re.IGNORECASE,
)


def detect(text: str, source: str, path: Path | None, context: Context) -> Format:
    suffix = path.suffix.lower() if path else ""
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", ";", "---"))), "")
    if suffix in _WINDOWS_SUFFIXES:
        raise windows_refusal(Place(source))
    if text.lstrip().startswith("#!") or suffix in (".sh", ".bash"):
        return "shell"
    if re.match(r"(?i)(FROM|ARG)\s", first) and re.search(r"(?mi)^[ \t]*FROM\s", text):
        return "dockerfile"
    starts_as_ini = bool(re.match(r"\[[^]\s[][^]]*\]\s*($|[;#])|version *=|[\w-]+ += ", first))
    if suffix == ".container" or (starts_as_ini and _has_section(text, "Container")):
        return "quadlet"
    if suffix == ".service" or (starts_as_ini and _has_section(text, "Service")):
        return "systemd"
    if suffix in (".yaml", ".yml", ".json") or re.match(r"""["']?[\w.-]+["']? *:(\s|$)|\{\s*("|$)""", first):
        keys = re.findall(r"""(?m)(?:^ *+|[{,] ?)["']?(services|include|models)["']? *:[\s{&]""", text)
        if keys or suffix in (".yaml", ".yml"):
            return "compose" if "services" in keys or keys == ["include"] else "llama-swap"
    if starts_as_ini or suffix in (".ini", ".toml"):
        _require_preset(text, source, suffix, context)
        return "router"
    for number, line in enumerate(text.split("\n"), 1):
        if _WINDOWS.search(line.partition("#")[0]):
            raise windows_refusal(Place(source, number))
    return "shell"


def windows_refusal(place: Place) -> BadInput:
    return BadInput(
        f"{place}: this is a Windows command, and glmlaunch runs on Linux.",
        "Write it on one line with this machine's program and paths, and import that.",
    )


def _has_section(text: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^[ \t]*\[{name}\]", text))


def _require_preset(text: str, source: str, suffix: str, context: Context) -> None:
    if re.search(r"""(?mi)^[ \t]*binary[ \t]*=[ \t]*["']""", text):
        raise BadInput(
            f"{source} is a glmlaunch profile already.",
            "Put it in the home's profiles folder. For a second profile like it: glmlaunch profile copy OLD NEW",
        )
    if suffix == ".toml" or not router.is_preset(text, context):
        raise BadInput(
            f"{source} holds settings but is no router preset (an INI file whose keys are llama-server flags).",
            f"Give {FORMATS}, or a running server with --pid.",
        )
