"""The help pages, in plain text. The command reference is made from the same pieces."""

import inspect
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from glmlaunch.cli.examples import EXAMPLES

Row = tuple[str, str]
_WIDEST_PAGE = 100
_WIDEST_LABEL = 22


def usage(name: str, command: Any, takes_server_flags: bool) -> str:
    words = ["glmlaunch", name, *(label for label, _ in arguments(command))]
    if hasattr(command, "commands"):
        words.append("COMMAND")
    words.append("[OPTIONS]")
    if takes_server_flags:
        words.append("[-- FLAGS]")
    return " ".join(filter(None, words))


def arguments(command: Any) -> list[Row]:
    params = [param for param in command.params if param.param_type_name == "argument"]
    return [(param.metavar or param.name.upper(), param.help or "") for param in params]


def options(command: Any) -> list[Any]:
    return [param for param in command.params if param.param_type_name == "option" and not param.hidden]


def option_row(option: Any) -> Row:
    label = ", ".join((*option.opts, *option.secondary_opts))
    if option.is_flag:
        return label, option.help or ""
    default = getattr(option.default, "value", option.default)
    shown = f"{default:g}" if isinstance(default, float) else default
    text = f"{option.help or ''} Default: {shown}." if default else option.help or ""
    return f"{label} {option.metavar or 'VALUE'}", text.strip()


def examples(name: str) -> list[str]:
    """Of a command with commands of its own, the first of each."""
    inner = [lines[0] for command, lines in EXAMPLES.items() if command.startswith(f"{name} ")]
    return [f"glmlaunch {words}" for words in EXAMPLES.get(name, inner)]


def page(name: str, command: Any, takes_server_flags: bool, order: Sequence[str] = ()) -> str:
    """`name` is the command's words after `glmlaunch`: none for the program itself. `order` is that of its commands."""
    width = min(shutil.get_terminal_size().columns, _WIDEST_PAGE) - 1
    parts = [_folded(f"Usage: {usage(name, command, takes_server_flags)}", width, " " * len("Usage: "))]
    parts += [_folded(paragraph, width) for paragraph in inspect.cleandoc(command.help).split("\n\n")]
    sections = _sections(command, order)
    parts += ["\n".join([f"{title}:", *_table(rows, width)]) for title, rows in sections.items() if rows]
    if lines := examples(name):
        parts.append("\n  ".join(["Examples:" if len(lines) > 1 else "Example:", *lines]))
    return "\n\n".join(parts)


def _sections(command: Any, order: Sequence[str]) -> dict[str, list[Row]]:
    sections = {"Arguments": arguments(command)}
    commands = getattr(command, "commands", {})
    # typer puts commands with commands of their own last.
    for name in order or commands:
        inner = commands[name]
        title = inner.rich_help_panel if isinstance(inner.rich_help_panel, str) else "Commands"
        sections.setdefault(title, []).append((name, inspect.cleandoc(inner.help).partition("\n\n")[0]))
    for option in options(command):
        sections.setdefault(option.rich_help_panel or "Options", []).append(option_row(option))
    return sections


def _table(rows: Sequence[Row], width: int) -> Iterator[str]:
    column = max((len(label) for label, _ in rows if len(label) <= _WIDEST_LABEL), default=0)
    indent = " " * (column + 4)
    for label, text in rows:
        if len(label) > column:
            yield f"  {label}"
            yield _folded(indent + text, width, indent)
        else:
            yield _folded(f"  {label:<{column}}  {text}", width, indent)


def _folded(text: str, width: int, indent: str = "") -> str:
    plain = text.replace("`", "")
    return textwrap.fill(plain, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
