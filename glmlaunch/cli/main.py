"""The entry point: load the one command that was asked for, and turn every error into words and an exit code."""

import errno
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from glmlaunch.cli import output
from glmlaunch.core.flags import is_on, split_words
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, did_you_mean
from glmlaunch.version import __version__

# Each group's commands, with the module of glmlaunch.cli that has the function of that name, or its own COMMANDS.
GROUPS = {
    "Start": {"up": "up", "init": "init", "import": "importing", "demo": "demo"},
    "Measure": {"plan": "plan", "probe": "probe", "tune": "tune", "audit": "audit"},
    "Look": {"rungs": "rungs", "show": "rungs", "compare": "compare", "verify": "serve"},
    "Run": {"serve": "serve", "connect": "connect", "use": "use", "pin": "pin", "unit": "unit", "wait": "wait"},
    "Control": {"start": "control", "stop": "control", "restart": "control"},
    "Monitor": {"status": "status", "logs": "logs", "watch": "watch"},
    "Keep": {"profile": "profile"},
    "Share": {"export": "export", "report": "report"},
}
COMMANDS = {name: (module, group) for group, modules in GROUPS.items() for name, module in modules.items()}
TAKES_SERVER_FLAGS = ("up", "init", "probe", "serve", "verify", "show", "plan", "audit", "use")
_OUTPUT_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Stopped(KeyboardInterrupt):
    """SIGTERM or SIGHUP, unwinding like Ctrl-C so that servers are stopped and services restarted."""

    signal_number: int = signal.SIGINT


class _Helped:
    """A command whose help is ours: typer's shows Python's types, and has no place for examples."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from glmlaunch.cli.help import page

        name = ctx.command_path.partition(" ")[2]
        formatter.write(page(name, self, name in TAKES_SERVER_FLAGS, () if name else list(COMMANDS)))


class Command(_Helped, TyperCommand):
    """A command."""


class Group(_Helped, TyperGroup):
    """The program, or a command with commands of its own."""


def _stop(number: int, _frame: object) -> None:
    Stopped.signal_number = number
    raise Stopped


def _version(asked: bool) -> None:
    if asked:
        print(f"glmlaunch {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """Launch llama-server only in configurations that were measured on this machine.

    One configuration is called a rung, and is written like 131072/93/q5_1+mtp: the context size, the number of
    layers whose experts stay on the CPU, the KV cache type, and the speculation. A profile names a model and a build.
    The home is the folder of all profiles. PROFILE can be left out when there is only one.
    """


def build_app(names: Iterable[str] = COMMANDS, *, completion: bool = True) -> typer.Typer:
    app = typer.Typer(
        name="glmlaunch",
        add_completion=completion,
        pretty_exceptions_enable=False,
        cls=Group,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module_name, group = COMMANDS[name]
        module = import_module(f"glmlaunch.cli.{module_name}")
        if hasattr(module, "COMMANDS"):
            app.add_typer(inner := typer.Typer(cls=Group, help=module.HELP), name=name, rich_help_panel=group)
            for word, function in module.COMMANDS.items():
                inner.command(word, cls=Command)(function)
        else:
            function = getattr(module, "import_" if name == "import" else name)
            app.command(name, cls=Command, rich_help_panel=group)(function)
    return app


def _run(words: list[str], server_words: list[str]) -> int:
    # Options that every command takes may also stand before it.
    while len(words) > 1 and (count := {"--json": 1, "--home": 2}.get(words[0].partition("=")[0])):
        count -= "=" in words[0] and count > 1
        if not any(word in COMMANDS for word in words[count:]):
            break
        words = [*words[count:], *words[:count]]
    name = words[0] if words else "--help"
    is_known = name in COMMANDS
    if not is_known and not name.startswith("-"):
        raise BadInput(f"There is no command '{name}'.", f"{did_you_mean(name, COMMANDS)}See glmlaunch --help.")
    if words == ["profile"]:
        words = ["profile", "--help"]
    if server_words and name not in TAKES_SERVER_FLAGS:
        raise BadInput(f"{name} takes no llama-server flags after --.", "Put them in the profile's [args].")
    app = build_app([name], completion=False) if is_known else build_app()
    try:
        status = app(
            words or ["--help"], prog_name="glmlaunch", standalone_mode=False, obj=split_words(server_words, BY_NAME)
        )
    except typer.TyperException as error:
        message = error.format_message()
        stray = "No such option" in message and name in TAKES_SERVER_FLAGS
        after = "Flags for llama-server go after --. " if stray else ""
        see = f"glmlaunch {name} --help" if name in COMMANDS else "glmlaunch --help"
        raise BadInput(message, f"{after}See {see}.", kind=ErrorKind.USAGE) from None
    return status if isinstance(status, int) else 0


def main() -> None:
    words = sys.argv[1:]
    at = words.index("--") if "--" in words else len(words)
    output.prepare_streams()
    if is_on(os.environ.get("GLMLAUNCH_DEBUG") or None):
        output.start_debug_log()
    if os.environ.get("_GLMLAUNCH_COMPLETE") == "complete_bash":
        from glmlaunch.cli.bash_words import rejoined

        with rejoined():
            sys.exit(_answer([], []))
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        status = _answer(words[:at], words[at + 1 :])
        sys.stdout.flush()
    except OSError as error:
        status = _lost_output(error)
    gc.freeze()
    sys.exit(status)


def _answer(words: list[str], server_words: list[str]) -> int:
    """Run the command, and say what went wrong. Only a failure of stdout itself is raised."""
    as_json = "--json" in words
    try:
        status = _run(words, server_words)
        if status == 128 + signal.SIGINT:  # typer's way of passing on a KeyboardInterrupt
            raise KeyboardInterrupt
        return status
    except (KeyboardInterrupt, typer.Abort):
        output.error(
            GlmlaunchError("Interrupted.", "What was recorded before is kept.", kind=ErrorKind.INTERRUPTED), as_json
        )
        return 128 + Stopped.signal_number
    except SystemExit as leaving:
        # typer and rich both answer a closed pipe with exit 1.
        if isinstance(leaving.__context__, BrokenPipeError):
            raise leaving.__context__ from None
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _OUTPUT_ERRORS and not error.filename:
            raise
        if not isinstance(error, GlmlaunchError):
            logging.getLogger(__name__).debug("an error that was not expected", exc_info=True)
        known = _as_known(error)
        output.error(known, as_json)
        return known.exit_code


def _lost_output(error: OSError) -> int:
    from glmlaunch.host.files import file_error

    # Python would try the rest again as it ends.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    known = file_error("write", "the output", error)
    output.error(known, as_json=False)
    return known.exit_code


def _as_known(error: Exception) -> GlmlaunchError:
    from glmlaunch.host.files import file_error

    if isinstance(error, GlmlaunchError):
        return error
    if isinstance(error, OSError):
        return file_error("use", error.filename or "a file", error)
    return GlmlaunchError(
        f"glmlaunch has a bug ({type(error).__name__}).",
        "Run it with GLMLAUNCH_DEBUG=1 and report that.",
        kind=ErrorKind.BUG,
    )
