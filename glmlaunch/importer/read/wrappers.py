"""See through the programs that stand before the real one."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glmlaunch.errors import BadInput
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.invocation import Container, Invocation, Mount, located
from glmlaunch.importer.read.unknowns import first_marker


class _Wrapper(NamedTuple):
    """How a wrapper program takes its arguments.

    `valued` lists the options that take the next word; `operands` counts the words before the command.
    """

    valued: str = ""
    operands: int = 0
    kept: bool = False


_WRAPPERS = {
    "numactl": _Wrapper(
        "-i -m -N -C -p -P -w --interleave --membind --cpunodebind --physcpubind --preferred --preferred-many",
        kept=True,
    ),
    "taskset": _Wrapper(operands=1, kept=True),
    "nice": _Wrapper("-n --adjustment", kept=True),
    "ionice": _Wrapper("-c -n --class --classdata", kept=True),
    "chrt": _Wrapper("-T -P -D", operands=1, kept=True),
    "prlimit": _Wrapper(kept=True),
    "env": _Wrapper("-u -C -S --unset --chdir --split-string"),
    "sudo": _Wrapper("-u -g -h -p -C -D -R -T -U --user --group --chdir"),
    "doas": _Wrapper("-u"),
    "runuser": _Wrapper("-u -g"),
    "exec": _Wrapper("-a"),
    "time": _Wrapper("-f -o --format --output"),
    "stdbuf": _Wrapper("-i -o -e"),
    "timeout": _Wrapper("-k -s --kill-after --signal", operands=1),
    "flock": _Wrapper("-w -E --timeout", operands=1),
    "screen": _Wrapper("-S -dmS -dmLS -LdmS -Logfile -c -t"),
    **dict.fromkeys(("nohup", "setsid", "command", "unbuffer", "tini", "dumb-init", "systemd-inhibit"), _Wrapper()),
}
_TOOLBOXES = (("toolbox", "run"), ("distrobox", "enter"))
_TOOLBOX_OPTIONS = "-c -d -r --container --distro --release --preserve-fds"
_SERVER = re.compile(r"(ik[-_])?llama[-_]server([-_.](?!.*(sh|log|pid|service|conf|env)$)[\w.-]+)?")
_MODEL_FLAGS = frozenset(("-m", "--model", "-hf", "--hf-repo"))
_ONLY_PRINTS = frozenset(("--version", "--help", "-h", "--usage", "--list-devices", "--cache-list", "-cl"))
_TALKS_ABOUT_PROGRAMS = frozenset(("echo", "printf", "logger", "pgrep", "pkill", "grep", "ssh", "docker", "podman"))


def starts_server(invocation: Invocation) -> bool:
    """By its name, or by a model where the name is unusual or unknown."""
    program, *arguments = invocation.words
    name = os.path.basename(program)
    if _ONLY_PRINTS.intersection(arguments):
        return False
    if not program or _SERVER.fullmatch(name):
        return True
    named_model = _MODEL_FLAGS.intersection(arguments) and any(word.endswith(".gguf") for word in arguments)
    has_model = bool(named_model or "-hf" in arguments or "LLAMA_ARG_MODEL" in invocation.env)
    return has_model and bool(first_marker(name) or ("server" in name and not name.endswith(".sh")))


def unwrap(invocation: Invocation, context: Context) -> Invocation:
    """Wrappers that can move speed go to `wrapper`; the others are dropped. `words` may end up empty."""
    while invocation.words:
        context.spend(invocation.place, 8 * len(invocation.words))
        name = os.path.basename(invocation.words[0])
        if name == "tmux" and {"new", "new-session", "new-window"}.intersection(invocation.words[1:2]):
            invocation = _enter_tmux(invocation)
        elif (name, *invocation.words[1:2]) in _TOOLBOXES or name == "distrobox-enter":
            invocation = _enter_toolbox(name, invocation)
        elif name in _WRAPPERS:
            invocation = _peel(name, invocation, context)
        else:
            return _peel_unfamiliar(invocation, context)
    return invocation


def split_options(words: Sequence[str], valued: Sequence[str]) -> tuple[list[tuple[str, str]], tuple[str, ...]]:
    """The leading options with their values, and the words after them."""
    options = []
    at = 0
    while at < len(words) and words[at].startswith("-"):
        name, equals, value = words[at].partition("=")
        at += 1
        if name == "--":
            break
        if not equals and name in valued and at < len(words):
            value = words[at]
            at += 1
        options.append((name, value))
    return options, tuple(words[at:])


def _peel(name: str, invocation: Invocation, context: Context) -> Invocation:
    wrapper = _WRAPPERS[name]
    options, rest = split_options(invocation.words[1:], wrapper.valued.split())
    rest = rest[wrapper.operands :]
    if wrapper.kept:
        own = invocation.words[: len(invocation.words) - len(rest)]
        return replace(invocation, words=rest, wrapper=invocation.wrapper + own)
    if name not in ("env", "exec", "command"):
        context.leave_out(invocation.place, f"the wrapper {name}")
    if name not in ("env", "sudo"):
        return replace(invocation, words=rest)
    env, folder = dict(invocation.env), invocation.folder
    if name == "sudo" and not any(option in ("-E", "--preserve-env") for option, _ in options):
        if env:
            context.warn(invocation.place, f"sudo without -E does not pass on {', '.join(env)}.")
        env = {}
    for option, value in options:
        if option in ("--chdir", "-C" if name == "env" else "-D"):
            folder = located(value, folder)
        elif name == "env" and option in ("-", "-i", "--ignore-environment"):
            env = {}
        elif name == "env" and option in ("-u", "--unset"):
            env.pop(value, None)
        elif name == "env" and option in ("-S", "--split-string"):
            rest = (*split_quoted(value, invocation.place), *rest)
    assignments = next((at for at, word in enumerate(rest) if not re.match(r"\w+=", word)), len(rest))
    env.update(word.partition("=")[::2] for word in rest[:assignments])
    return replace(invocation, words=rest[assignments:], env=env, folder=folder)


def _enter_tmux(invocation: Invocation) -> Invocation:
    options, rest = split_options(invocation.words[2:], ["-s", "-ds", "-n", "-c", "-t", "-e", "-x", "-y"])
    env = {**invocation.env, **dict(value.partition("=")[::2] for name, value in options if name == "-e")}
    folder = located(dict(options).get("-c", ""), invocation.folder) or invocation.folder
    return replace(invocation, words=("sh", "-c", *rest) if len(rest) == 1 else rest, env=env, folder=folder)


def _enter_toolbox(name: str, invocation: Invocation) -> Invocation:
    """Such a container has its own programs, and the host's files and network. toolbox passes on no variables."""
    words = invocation.words[1 if name == "distrobox-enter" else 2 :]
    if name == "toolbox":
        words, env = split_options(words, _TOOLBOX_OPTIONS.split())[1], {}
    else:
        start = next((at + 1 for at, word in enumerate(words) if word in ("--", "-e")), len(words))
        words, env = words[start:], dict(invocation.env)
    container = Container(name, (Mount("/", "/"),), host_network=True)
    return replace(invocation, words=words, env=env, container=container)


def _peel_unfamiliar(invocation: Invocation, context: Context) -> Invocation:
    """Any other program counts as a wrapper when llama-server and a model follow it."""
    words = invocation.words
    at = next((at for at, word in enumerate(words) if _SERVER.fullmatch(os.path.basename(word))), 0)
    name = os.path.basename(words[0])
    if not at or name in _TALKS_ABOUT_PROGRAMS or not _MODEL_FLAGS.intersection(words[at:]):
        return invocation
    # An unset variable in front, such as $SUDO, leaves no word behind.
    before = tuple(filter(context.unknowns.without_unset, words[:at]))
    if before:
        context.warn(invocation.place, f"{name} is kept as a wrapper. Check that it ends by executing the server.")
    return replace(invocation, words=words[at:], wrapper=invocation.wrapper + before)


def split_quoted(text: str, where: object) -> tuple[str, ...]:
    """Words by POSIX quoting alone, as tools do that start no shell."""
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise BadInput(f"{where}: a quote is not closed.", "Close it, or put a backslash before it.") from None
