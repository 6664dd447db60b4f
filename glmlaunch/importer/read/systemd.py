"""A systemd service or a Podman Quadlet, with its drop-ins and environment files."""

import glob
import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from glmlaunch.core.flags import is_on
from glmlaunch.errors import BadInput
from glmlaunch.host.unitsyntax import parse_environment_file
from glmlaunch.importer.read import quadlet
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.shell.patterns import unescape

_LISTS = ("ExecStart", "Environment", "EnvironmentFile", "UnsetEnvironment")
_CARRIED = (*_LISTS, "WorkingDirectory", "CPUAffinity", "Nice", "NUMAPolicy", "NUMAMask")
_CARRIED_BY_SECTION = {"Service": _CARRIED, "Container": quadlet.CARRIED}
_NETWORK_LIMITS = (
    "IPAddressDeny", "IPIngressFilterPath", "PrivateNetwork", "NetworkNamespacePath", "JoinsNamespaceOf",
    "RestrictNetworkInterfaces", "BindNetworkInterface",
)  # fmt: skip
_SYSTEM_QUADLETS = ("/etc/containers/systemd", "/usr/share/containers/systemd")
_SYSTEM_FOLDERS = ("/etc/systemd/system", "/run/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s"'\\]|\\.?)++|(["'])""", re.DOTALL)
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|((?:[^"'\\]|\\.?)+)""", re.DOTALL)
_NUMA_OPTIONS = {"interleave": "--interleave", "bind": "--membind", "preferred": "--preferred"}


class Setting(NamedTuple):
    value: str
    place: Place


def _assignments(text: str, file: str) -> Iterator[tuple[str, str, Setting]]:
    section, pending, start = "", "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.strip()
        if line.startswith(("#", ";")):
            continue
        start = start if pending else number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1] + " "
            continue
        line, pending = (pending + line).strip(), ""
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1]
        elif line:
            yield section, key.strip() if equals else "", Setting(value.strip(), Place(file, start))


def _drop_ins(path: Path) -> list[Path]:
    """In the order of their names. Of two with one name, the more specific folder's counts."""
    prefix, at, _ = path.stem.partition("@")
    dashed = [prefix[: cut + 1] for cut in range(len(prefix) - 1, 0, -1) if prefix[cut] == "-"]
    kind = "container" if path.suffix == ".container" else "service"
    names = [f"{stem}.{kind}.d" for stem in (path.stem, prefix + at, *dashed)] + [f"{kind}.d"]
    folders = _SYSTEM_FOLDERS if str(path.parent) in _SYSTEM_FOLDERS else (str(path.parent),)
    found: dict[str, Path] = {}
    for folder in folders:
        for name in names:
            for file in glob.glob(glob.escape(f"{folder}/{name}") + "/*.conf"):
                found.setdefault(os.path.basename(file), Path(file))
    return [found[name] for name in sorted(found) if found[name].is_file()]


def _split(setting: Setting, *, escapes: bool = True) -> list[str]:
    def unquote(part: re.Match[str]) -> str:
        text = part[1] or part[2] or part[3] or ""
        return unescape(text, "\\'\"s ;") if escapes else re.sub(r"\\(.)", r"\1", text)

    words = []
    for word in _WORD.finditer(setting.value):
        if word[1]:
            raise BadInput(f"{setting.place}: a quote is not closed.", "Close it, or put a backslash before it.")
        words.append(_QUOTED.sub(unquote, word[0]))
    return words


class Unit:
    def __init__(self, text: str, source: str, path: Path | None, context: Context) -> None:
        self.context = context
        self.path = path
        self.settings: dict[str, list[Setting]] = {}
        self.container: dict[str, list[Setting]] = {}
        self._load(text, source)
        for drop_in in _drop_ins(path) if path else ():
            self._load(context.read(drop_in), str(drop_in))

    def _load(self, text: str, file: str) -> None:
        for section, key, setting in _assignments(text, file):
            self.context.spend(setting.place, len(setting.value))
            if not re.fullmatch(r"[A-Za-z][\w-]*", key):
                self.context.warn(setting.place, "systemd ignores this line; the one above may lack its \\.")
                continue
            if key not in _CARRIED_BY_SECTION.get(section, ()):
                self.context.leave_out(setting.place, f"the unit's {key}=")
            if key in _NETWORK_LIMITS and is_on(setting.value or None):
                self.context.guard = f"the unit's {key}="
            settings = {"Service": self.settings, "Container": self.container}.get(section, {})
            if setting.value:
                settings.setdefault(key, []).append(setting)
            else:
                settings.pop(key, None)

    def _last(self, key: str) -> str | None:
        return self.settings[key][-1].value if key in self.settings else None

    def commands(self) -> Iterator[Invocation]:
        env = self._environment()
        folder = None
        for value, place in self.settings.get("WorkingDirectory", [])[-1:]:
            value = value.removeprefix("-")
            folder = self._home(place) if value == "~" else self._specifiers(value, place)
        for setting in self.settings.get("ExecStart", []):
            typed = (word[0] for word in _WORD.finditer(setting.value))
            for command in (" ".join(words) for ends, words in groupby(typed, lambda word: word == ";") if not ends):
                if words := self._command(Setting(command, setting.place), env):
                    yield Invocation(words, setting.place, env, folder, self._wrapper())

    def container_command(self, whole: Place) -> Invocation:
        """Podman writes it into an ExecStart=, so specifiers and the service's variables expand in it."""
        env = self._environment()
        section = {
            key: [_split(setting) if key in quadlet.SPLIT else [setting.value] for setting in settings]
            for key, settings in self.container.items()
            if key in quadlet.CARRIED
        }
        place = self.container["Exec"][-1].place if "Exec" in self.container else whole
        words = (self._specifiers(word, place) for word in quadlet.run_words(section, whole))
        return Invocation(tuple(part for word in words for part in self._expand(word, env, place)), place, env)

    def _command(self, setting: Setting, env: dict[str, str]) -> tuple[str, ...]:
        words = [self._specifiers(word, setting.place) for word in _split(setting)]
        if not words:
            return ()
        program = words[0].lstrip("@-:+!|")
        prefixes = words[0].removesuffix(program)
        arguments = words[2:] if "@" in prefixes else words[1:]
        if "|" in prefixes:
            return ("sh", "-c", " ".join((program, *arguments)))
        if ":" not in prefixes:
            arguments = [part for word in arguments for part in self._expand(word, env, setting.place)]
        return (self._expand(program, env, setting.place)[0] if "${" in program else program or "-", *arguments)

    def _expand(self, word: str, env: dict[str, str], place: Place) -> list[str]:
        def value_of(name: str) -> str:
            self.context.expanded_by_unit.add(name)
            value = env.get(name, self.context.setting(name))
            return self.context.sized(self.context.unset(name, place) if value is None else value, place)

        if re.fullmatch(r"\$\w+", word):
            return _split(Setting(value_of(word[1:]), place), escapes=False)
        return [re.sub(r"\$\$|\$\{(\w+)\}", lambda found: value_of(found[1]) if found[1] else "$", word)]

    def _environment(self) -> dict[str, str]:
        start = Place(str(self.path or "the unit"))
        env = {"PATH": _PATH, "HOME": self._home(start)}
        for setting in self.settings.get("Environment", []):
            for word in _split(setting):
                name, equals, value = self._specifiers(word, setting.place).partition("=")
                if equals and name.isidentifier():
                    env[name] = value
                else:
                    self.context.warn(setting.place, "systemd ignores a word here: a value with spaces needs quotes.")
        for value, place in self.settings.get("EnvironmentFile", []):
            name = self.context.unknowns.require(self._specifiers(value.removeprefix("-"), place))
            name = os.path.join(self.path.parent, name) if self.path else name
            for file in (sorted(glob.glob(name)) if glob.has_magic(os.path.basename(name)) else []) or [name]:
                text = self.context.read_side_file(Path(file), place, optional=value.startswith("-"))
                env |= parse_environment_file(text or "")
        for word in (word for setting in self.settings.get("UnsetEnvironment", []) for word in _split(setting)):
            name, equals, value = word.partition("=")
            if not equals or env.get(name) == value:
                env.pop(name, None)
        for name, value in env.items():
            self.context.secrets.watch(name, value)
        return env

    def _home(self, place: Place) -> str:
        user = self._last("User")
        if user and user.isprintable():
            with suppress(KeyError):
                return self.context.setting("HOME") or pwd.getpwnam(user).pw_dir
        home = self.context.environ.get("HOME")
        if home and (user is None or os.path.basename(home) == user):
            return self.context.setting("HOME") or home
        return self.context.unknown("HOME", place, "the unit's user has no home on this machine")

    def _specifiers(self, text: str, place: Place) -> str:
        return re.sub(r"%([A-Za-z%])", lambda found: self.context.sized(self._specifier(found[1], place), place), text)

    def _specifier(self, letter: str, place: Place) -> str:
        stem = self.path.stem if self.path else ""
        prefix, _, instance = stem.partition("@")
        is_system = str(self.path.parent) in (*_SYSTEM_FOLDERS, *_SYSTEM_QUADLETS) if self.path else False
        is_system = is_system or "User" in self.settings
        if letter in "iI":
            instance = instance or self.context.unknown("INSTANCE", place, f"%{letter} is the unit's instance")
            return instance if letter == "i" else unescape(instance.replace("-", "/"))
        if letter == "h" and is_system:
            self.context.warn(place, "In a system unit, %h is root's home whatever User= says.")
            return self.context.setting("HOME") or "/root"
        known = {"%": "%", "T": "/tmp", "V": "/var/tmp", "h": self._home(place)}
        if self.path:
            known |= {"n": self.path.name, "N": stem, "p": prefix, "y": str(self.path), "Y": str(self.path.parent)}
        if is_system:
            known |= {"E": "/etc", "S": "/var/lib", "C": "/var/cache", "L": "/var/log", "t": "/run", "u": "root"}
        else:
            below = {"E": ".config", "S": ".local/state", "C": ".cache", "L": ".local/state/log"}
            known |= {key: f"{known['h']}/{folder}" for key, folder in below.items()}
        return known.get(letter) or self.context.unknown(f"SPECIFIER_{letter}", place, f"systemd fills in %{letter}")

    def _wrapper(self) -> tuple[str, ...]:
        """The settings that a profile can only express as wrappers."""
        words: list[str] = []
        for nice, place in self.settings.get("Nice", [])[-1:]:
            if nice[0] in "\"'":
                self.context.warn(place, "systemd ignores a Nice= in quotes, but the profile gets its value.")
            words += ["nice", "-n", nice]
        cpus = " ".join(setting.value for setting in self.settings.get("CPUAffinity", []))
        policy, nodes = self._last("NUMAPolicy"), ",".join((self._last("NUMAMask") or "all").replace(",", " ").split())
        if cpus == "numa":
            words += ["numactl", f"--cpunodebind={nodes}"]
        elif cpus:
            words += ["taskset", "-c", ",".join(cpus.replace(",", " ").split())]
        if policy in _NUMA_OPTIONS:
            words += ["numactl", f"{_NUMA_OPTIONS[policy]}={nodes}"]
        elif policy == "local":
            words += ["numactl", "--localalloc"]
        return tuple(re.sub("[\"']", "", word) for word in words)
