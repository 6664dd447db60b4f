"""A profile: what people write, with its variables expanded and its paths made absolute."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glmlaunch.core import secrets
from glmlaunch.core.flags import Flag, FlagTable, Role, Setting, spelled
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import PROFILE_FORMAT, Model, first_problem, parse_toml
from glmlaunch.core.variables import API_KEY_FILE, is_setting
from glmlaunch.errors import BadInput, ErrorKind, UnsetVariable, did_you_mean

# A flag's name with each time that it is passed; never, where it is switched off.
Args = dict[str, tuple[Flag, ...]]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
_MOST_NAMED_RUNGS = 500
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%[\w.-]+)?|.*\.sock")
_VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{({_VARIABLE_NAME})(?:(:?-)((?:[^{{}}]|\{{[^{{}}]*\}})*))?\}}")


class _RungTable(Model):
    rung: str
    args: dict[str, Any] = {}


class _ProfileFile(Model):
    format: int = PROFILE_FORMAT
    binary: str
    model: str
    host: str = DEFAULT_HOST
    port: Any = DEFAULT_PORT
    open_to_network: bool = False
    keep_conversations: bool = False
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
    `unset_secrets` are those that a secret lacks, each with its place. `parts_with_variables` says which of binary,
    model, args and env can differ from one shell to another. `private_words` are the wrapper's that hold a secret.
    """

    name: str
    path: Path
    binary: Path
    model: Path
    host: str
    port: int
    open_to_network: bool
    keep_conversations: bool
    default: str | None
    env_prefix: str | None
    wrapper: tuple[str, ...] = field(repr=False)
    private_words: frozenset[str] = field(repr=False)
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
    parts_with_variables: frozenset[str]

    @classmethod
    def from_toml(cls, raw: bytes, path: Path, home: Path, environ: Mapping[str, str], table: FlagTable) -> "Profile":
        hint = 'Correct that line. Text needs straight quotes, as in: model = "/srv/m.gguf"'
        data = parse_toml(raw, path, hint, PROFILE_FORMAT)
        try:
            return _Reader(home, environ, table).profile(data, path)
        except BadInput as error:
            error.message, error.kind = f"{path}: {error.message}", ErrorKind.BAD_PROFILE
            raise

    def names_of(self, rung: Rung) -> dict[str, NamedRung]:
        """The named rungs with this one's context, placement and KV type."""
        return self._by_triple.get(rung.triple, {})

    @cached_property
    def _by_triple(self) -> dict[Rung, dict[str, NamedRung]]:
        found: dict[Rung, dict[str, NamedRung]] = {}
        for name, named in self.rungs.items():
            found.setdefault(named.rung.triple, {})[name] = named
        return found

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


class _UnsetVariable(UnsetVariable):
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
        if len(file.rungs) > _MOST_NAMED_RUNGS:
            raise BadInput(
                f"it names {len(file.rungs):,} rungs, and a profile can name {_MOST_NAMED_RUNGS}.",
                "Remove those that you don't use. A rung needs no name to be probed or served.",
            )
        rungs = {name: self.named_rung(name, table) for name, table in file.rungs.items()}
        wrapper, private_words = self.wrapper(file.wrapper)
        if file.env_prefix and not re.fullmatch(_VARIABLE_NAME, file.env_prefix):
            raise BadInput("env_prefix is not valid in a variable's name.", "Use letters, digits and _, as in GLM47.")
        return Profile(
            name=path.stem,
            path=path,
            binary=self.path(file.binary, "binary"),
            model=self.path(file.model, "model"),
            host=parse_host(self.text(file.host, "host"), self.home, self.environ),
            port=parse_port(self.text(file.port, "port")),
            open_to_network=file.open_to_network,
            keep_conversations=file.keep_conversations,
            default=_checked_rung(self.text(file.default or "", "default"), "default", rungs),
            env_prefix=file.env_prefix,
            wrapper=wrapper,
            private_words=private_words,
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
            parts_with_variables=self.parts_with_variables(file),
        )

    def parts_with_variables(self, file: _ProfileFile) -> frozenset[str]:
        """A secret is left out, since it changes no launch."""
        only_secret = self.in_secrets - self.in_settings
        args = [file.args, *(table.args for table in file.rungs.values())]
        parts = {"binary": file.binary, "model": file.model, "args": args, "env": file.env}
        return frozenset(part for part, value in parts.items() if _referred_to(value) - only_secret)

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
        return self.unless_blank(value, text, place).strip()

    def key_file(self, value: object, place: str) -> str:
        return self.unless_blank(value, self.text(value, place), place)

    def unless_blank(self, value: object, text: str, place: str) -> str:
        """Only "" and a default of "" say that there is to be no secret. Any other blank counts as an unset one."""
        if not text.strip() and (text or re.search(rf"\$\{{{_VARIABLE_NAME}\}}", str(value))):
            self.unset_secrets[min(_referred_to(value), default=place)] = spelled(place)
        return text

    def path(self, value: str, place: str) -> Path:
        text = self.text(value, place)
        if not text.strip():
            raise BadInput(f"{place} is empty.", "Give the path of the file.")
        return Path(absolute(text, self.home, self.environ))

    def wrapper(self, values: list[str]) -> tuple[tuple[str, ...], frozenset[str]]:
        """Its words, and those among them that come from a variable with a secret's name."""
        words, private = [], set()
        for value, shown in zip(values, secrets.shown_words(values), strict=True):
            words.append(word := (self.text if shown == value else self.hidden)(value, "wrapper"))
            name, equals, _ = word.partition("=")
            if equals and secrets.is_key_name(name):
                raise BadInput(f"wrapper sets {name}, which every user could read there.", "Set it under [env].")
            if any(map(secrets.is_secret, _referred_to(value))) and not word.startswith("/"):
                private.add(word)
        return tuple(words), frozenset(private)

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
            read = self.key_file if name in self.flags.names(Setting.API_KEY_FILE) else read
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
            read = self.key_file if name == API_KEY_FILE else read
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
            f"{first_problem(error)}.", "Correct that key. A profile from `glmlaunch init` has an example of each."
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
    return BadInput(f"'{word}' is not a flag: each key under [args] is one flag.", f"Did you mean {example} = VALUE?")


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
