"""A profile: what people write, with its variables expanded and its paths made absolute."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glmlaunch.core import secrets
from glmlaunch.core.flags import Flag, FlagTable, Role, Setting, spelled
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import FORMAT, Model, first_problem, parse_toml
from glmlaunch.core.variables import is_setting
from glmlaunch.errors import BadInput, ErrorKind, did_you_mean

# A flag's name with each time that it is passed; never, where it is switched off.
Args = dict[str, tuple[Flag, ...]]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%[\w.-]+)?|.*\.sock")
_VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{({_VARIABLE_NAME})(?:(:?-)((?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}")


class _RungTable(Model):
    rung: str
    args: dict[str, Any] = {}


class _ProfileFile(Model):
    format: int = FORMAT
    binary: str
    model: str
    host: str = DEFAULT_HOST
    port: Any = DEFAULT_PORT
    default: str | None = None
    env_prefix: str | None = None
    wrapper: list[str] = []
    workers: list[str] | str = []
    trust_reported: bool = False
    check_output: bool = True
    fallback: list[str] = []
    args: dict[str, Any] = {}
    env: dict[str, Any] = {}
    rungs: dict[str, _RungTable] = {}


@dataclass(frozen=True)
class NamedRung:
    rung: Rung
    args: Args = field(repr=False)


@dataclass(frozen=True)
class Profile:
    """One model on one build, with the flags and variables that all its rungs share.

    `variables` are those that it refers to, and `private_variables` those among them whose value is never shown.
    `unset_secrets` are those that a secret lacks, each with its place.
    """

    name: str
    path: Path
    binary: Path
    model: Path
    host: str
    port: int
    default: str | None
    env_prefix: str | None
    wrapper: tuple[str, ...]
    workers: tuple[str, ...]
    trust_reported: bool
    check_output: bool
    fallback: tuple[str, ...]
    args: Args = field(repr=False)
    env: dict[str, str] = field(repr=False)
    rungs: dict[str, NamedRung]
    variables: frozenset[str]
    private_variables: frozenset[str]
    unset_secrets: dict[str, str]

    @classmethod
    def from_toml(cls, raw: bytes, path: Path, home: Path, environ: Mapping[str, str], table: FlagTable) -> "Profile":
        data = parse_toml(raw, path, 'Mend that line. Text needs straight quotes, as in: model = "/srv/m.gguf"')
        try:
            return _Reader(home, environ, table).profile(data, path)
        except BadInput as error:
            raise BadInput(f"{path}: {error.message}", error.hint, kind=ErrorKind.BAD_PROFILE) from None

    def rung_name(self, typed: str) -> str | None:
        return match_name(typed, self.rungs)


def match_name(typed: str, names: Iterable[str]) -> str | None:
    """The name that was typed, in any letter case where that is unambiguous."""
    alike = [name for name in names if name.lower() == typed.lower()]
    return typed if typed in alike else alike[0] if len(alike) == 1 else None


def escape(text: str) -> str:
    """`text` as a profile value that expands to itself."""
    return text.replace("${", "$${")


def parse_port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value).strip()) or not 0 < int(str(value)) < 65536:
        raise BadInput(f"port {value} is not a port.", "Use a number from 1 to 65535.")
    return int(str(value))


def parse_host(text: str, base: Path, environ: Mapping[str, str]) -> str:
    """A Unix socket, or one or more names and addresses with commas between them."""
    host = text.strip() or DEFAULT_HOST
    if host.endswith(".sock"):
        return absolute(host, base.absolute(), environ)
    if not all(_HOST.fullmatch(part.strip()) for part in host.split(",")):
        raise BadInput(f"host {host} is not an address.", "Write it without port or brackets, as in 0.0.0.0 or ::1.")
    return host


def parse_workers(text: str) -> tuple[str, ...]:
    """HOST:PORT entries with commas between them. llama.cpp's RPC has no IPv6."""
    workers = []
    for entry in filter(None, map(str.strip, text.split(","))):
        found = re.fullmatch(r"([A-Za-z0-9_.-]{1,253}):([0-9]+)", entry)
        if not found:
            shown = secrets.scrubbed(entry)
            raise BadInput(
                f"workers has {shown}, which is not HOST:PORT.", "Use a name or an IPv4 address, and a port."
            )
        worker = f"{found[1].lower()}:{parse_port(found[2])}"
        if worker in workers:
            raise BadInput(f"workers has {worker} twice.", "Keep one: a worker offers all its devices at one address.")
        workers.append(worker)
    return tuple(workers)


def absolute(text: str, base: Path, environ: Mapping[str, str]) -> str:
    """Expand `~` and anchor a relative path, keeping symlinks and a trailing slash."""
    if (text == "~" or text.startswith("~/")) and environ.get("HOME"):
        text = environ["HOME"] + text[1:]
    return os.path.join(base, os.path.expanduser(text))


class _UnsetVariable(BadInput):
    def __init__(self, variable: str, place: str) -> None:
        super().__init__(
            f"{place} needs ${{{variable}}}, which is not set.", f"Set it, or give a default: ${{{variable}:-VALUE}}."
        )
        self.variable = variable


class _Reader:
    def __init__(self, home: Path, environ: Mapping[str, str], flags: FlagTable) -> None:
        self.flags = flags
        self.home = home
        self.environ = environ
        self.variables: set[str] = set()
        self.in_settings: set[str] = set()
        self.in_secrets: set[str] = set()
        self.unset_secrets: dict[str, str] = {}

    def profile(self, data: dict[str, Any], path: Path) -> Profile:
        file = _validated(data)
        rungs = {name: self.named_rung(name, table) for name, table in file.rungs.items()}
        if file.env_prefix and not re.fullmatch(_VARIABLE_NAME, file.env_prefix):
            raise BadInput("env_prefix can't start a variable's name.", "Use letters, digits and _, as in GLM47.")
        return Profile(
            name=path.stem,
            path=path,
            binary=self.path(file.binary, "binary"),
            model=self.path(file.model, "model"),
            host=parse_host(self.text(file.host, "host"), self.home, self.environ),
            port=parse_port(self.text(file.port, "port")),
            default=_checked_rung(self.text(file.default or "", "default"), "default", rungs),
            env_prefix=file.env_prefix,
            wrapper=tuple(map(self.wrapper_word, file.wrapper)),
            workers=self.workers(file.workers),
            trust_reported=file.trust_reported,
            check_output=file.check_output,
            fallback=tuple(
                filter(None, (_checked_rung(self.text(one, "fallback"), "fallback", rungs) for one in file.fallback))
            ),
            args=self.args(file.args),
            env=self.env(file.env),
            rungs=rungs,
            variables=frozenset(self.variables),
            private_variables=frozenset(filter(self.is_private, self.variables)),
            unset_secrets=self.unset_secrets,
        )

    def is_private(self, name: str) -> bool:
        if name in self.in_secrets or secrets.is_secret(name) or secrets.holds_credentials(self.environ.get(name, "")):
            return True
        return not (name in self.in_settings or is_setting(name))

    def text(self, value: object, place: str) -> str:
        """A value that may be shown."""
        self.in_settings |= _referred_to(value)
        return self.hidden(value, place)

    def hidden(self, value: object, place: str) -> str:
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise BadInput(f"{place} must be text or a number.", "Put the value in quotes.")

        def substitute(match: re.Match[str]) -> str:
            name, operator, default = match.groups()
            if name is None:
                return "${"
            self.variables.add(name)
            found = self.environ.get(name)
            if found is None and not operator:
                raise _UnsetVariable(name, place)
            return self.hidden(default, place) if found is None or (not found and operator == ":-") else found

        return _REFERENCE.sub(substitute, str(value))

    def secret(self, value: object, place: str) -> str:
        """An unset secret stops only `serve`: the operator's shell need not hold the service's key."""
        self.in_secrets |= _referred_to(value)
        try:
            text = self.hidden(value, place)
        except _UnsetVariable as error:
            self.unset_secrets[error.variable] = spelled(place)
            return ""
        if not text and (bare := re.fullmatch(rf"\$\{{({_VARIABLE_NAME})\}}", str(value))):
            self.unset_secrets[bare[1]] = spelled(place)
        return text

    def path(self, value: str, place: str) -> Path:
        text = self.text(value, place)
        if not text.strip():
            raise BadInput(f"{place} is empty.", "Give the path of the file.")
        return Path(absolute(text, self.home, self.environ))

    def wrapper_word(self, value: str) -> str:
        word = (self.text if secrets.shown_word(value) == value else self.hidden)(value, "wrapper")
        name, equals, _ = word.partition("=")
        if equals and secrets.is_key_name(name):
            raise BadInput(f"wrapper sets {name}, which every user could read there.", "Set it under [env].")
        return word

    def workers(self, value: list[str] | str) -> tuple[str, ...]:
        entries = [value] if isinstance(value, str) else value
        return parse_workers(",".join(self.text(entry, "workers") for entry in entries))

    def args(self, table: dict[str, Any]) -> Args:
        args: Args = {}
        for name, value in table.items():
            if not re.fullmatch(r"--?[A-Za-z][\w.-]*", name):
                raise _not_a_flag(name)
            spec = self.flags.spec(name)
            if value == "off" and spec.name.lstrip("-") == self.flags.spelling(Setting.FIT).lstrip("-"):
                continue
            spec.refuse_if_owned(name)
            read = self.secret if spec.has(Role.SECRET) else self.hidden if spec.has(Role.FREE_TEXT) else self.text
            flags = []
            for item in value if isinstance(value, list) else [value]:
                if item is True:
                    flags.append(Flag(name))
                elif item is not False and (text := read(item, name)):
                    flags.append(Flag(name, (text,)))
            args[name] = tuple(flags)
        return args

    def env(self, table: dict[str, Any]) -> dict[str, str]:
        env = {}
        for name, value in table.items():
            if not re.fullmatch(_VARIABLE_NAME, name):
                raise BadInput(f"[env] '{name.partition('=')[0]}' is not a variable's name.", "Flags go under [args].")
            if advice := self.flags.dialect.owned_variables.get(name):
                raise BadInput(f"{name} is not for [env]: glmlaunch sets or forbids it.", advice)
            read = (
                self.secret if secrets.is_key_name(name) else self.text if secrets.is_shown(name, "") else self.hidden
            )
            # Empty means unset, since llama-server dies on a blank number. An empty device list hides every card.
            text = "1" if value is True else "" if value is False else read(value, name)
            if text and name in ("LD_LIBRARY_PATH", "GGML_BACKEND_PATH"):
                # $ORIGIN and $LIB are the loader's to expand.
                parts = filter(None, text.split(":"))
                text = ":".join(part if part[0] == "$" else absolute(part, self.home, self.environ) for part in parts)
            if text or (value == "" and name.endswith("_VISIBLE_DEVICES")):
                env[name] = text
        return env

    def named_rung(self, name: str, table: _RungTable) -> NamedRung:
        if not NAME.fullmatch(name):
            raise BadInput(f"'{name}' can't name a rung.", "Use letters, digits, '.', '_' and '-'.")
        if "@" in table.rung:
            raise BadInput(f"rungs.{name} names a variant.", "Give it the rung, and the variant's flags as its args.")
        return NamedRung(Rung.parse(self.text(table.rung, f"rungs.{name}.rung")), self.args(table.args))


def _referred_to(value: object) -> set[str]:
    return set(re.findall(rf"\$\{{({_VARIABLE_NAME})", str(value)))


def _validated(data: dict[str, Any]) -> _ProfileFile:
    data = _known_keys(data, _ProfileFile, "")
    if isinstance(tables := data.get("rungs"), dict):
        data["rungs"] = {
            name: _known_keys(table, _RungTable, f"rungs.{name}.") if isinstance(table, dict) else {"rung": table}
            for name, table in tables.items()
        }
    try:
        return _ProfileFile.model_validate(data)
    except ValidationError as error:
        raise BadInput(
            f"{first_problem(error)}.", "Mend that key. A profile from `glmlaunch init` has an example of each."
        ) from None


def _known_keys(table: dict[str, Any], model: type[Model], prefix: str) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower()
        if name in known:
            raise BadInput(f"{prefix}{name} is there twice.", "Keep one.")
        if name not in model.model_fields:
            hint = "Flags go under [args]. " if key.startswith("-") else did_you_mean(key, model.model_fields)
            raise BadInput(f"unknown key {prefix}{key}.", f"{hint}Keys: {', '.join(model.model_fields)}.")
        known[name] = value
    return known


def _not_a_flag(name: str) -> BadInput:
    word = re.split(r"[\s=]", name.strip())[0]
    if word.lower() in _ProfileFile.model_fields:
        return BadInput(f"{word} stands below [args], so it is read as a flag.", "Move it above the first [table].")
    example = word if word.startswith("-") else f"--{word}"
    return BadInput(f"'{word}' is not a flag as args needs it.", f"Did you mean {example} = VALUE?")


def _checked_rung(typed: str, key: str, rungs: dict[str, NamedRung]) -> str | None:
    untagged = typed.partition("@")[0]
    if "/" in untagged:
        Rung.parse(untagged)
    elif typed and not match_name(untagged, rungs):
        raise BadInput(
            f"{key} '{typed}' is neither a rung nor a name under [rungs].",
            f"{did_you_mean(untagged, rungs)}A rung looks like 32768/92/q5_1+mtp.",
        )
    return typed or None
