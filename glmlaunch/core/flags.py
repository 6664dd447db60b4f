"""A server's flags: one as it is passed, what it is to a launcher, and the table that a build's `--help` gives."""

import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from glmlaunch.errors import BadInput, ErrorKind, did_you_mean

_SERVERS_WORDS = dict.fromkeys(("1", "true", "on", "enabled"), True)
_SERVERS_WORDS |= dict.fromkeys(("0", "false", "off", "disabled"), False)
_PEOPLES_WORDS = _SERVERS_WORDS | {"yes": True, "no": False}


def switch_value(word: str, *, strictly: bool = False) -> bool | None:
    """Whether a word switches something on or off; None for any other. `strictly` reads it as the server does."""
    return _SERVERS_WORDS.get(word) if strictly else _PEOPLES_WORDS.get(word.lower())


def is_on(value: str | None) -> bool:
    """Of a flag's value, which is empty for a bare flag and None for one that is not set."""
    return value is not None and switch_value(value) is not False


class Setting(enum.StrEnum):
    """A flag that glmlaunch reads or sets, by its meaning. A table takes one wherever it takes a spelling."""

    MODEL = enum.auto()
    DRAFT_MODEL = enum.auto()
    PROJECTOR = enum.auto()
    PROJECTOR_ON_CPU = enum.auto()
    NO_PROJECTOR = enum.auto()
    HOST = enum.auto()
    PORT = enum.auto()
    ALIAS = enum.auto()
    API_PREFIX = enum.auto()
    API_KEY = enum.auto()
    API_KEY_FILE = enum.auto()
    CERTIFICATE = enum.auto()
    VERBOSITY = enum.auto()
    LOG_FILE = enum.auto()
    CONTEXT = enum.auto()
    SLOTS = enum.auto()
    UNIFIED_KV = enum.auto()
    WINDOW_LIMIT = enum.auto()
    PROMPT_CACHE = enum.auto()
    REUSE_PROMPT = enum.auto()
    SLOT_FOLDER = enum.auto()
    JINJA = enum.auto()
    TEMPLATE_FILE = enum.auto()
    NO_PARSING = enum.auto()
    BATCH = enum.auto()
    UBATCH = enum.auto()
    FLASH_ATTENTION = enum.auto()
    FIT = enum.auto()
    DEVICE = enum.auto()
    DRAFT_DEVICE = enum.auto()
    WORKERS = enum.auto()
    GRAMMAR = enum.auto()
    GRAMMAR_FILE = enum.auto()
    GPU_LAYERS = enum.auto()
    TENSOR_SPLIT = enum.auto()
    OVERRIDE_TENSOR = enum.auto()
    LOAD_MODE = enum.auto()
    NO_MMAP = enum.auto()
    HUGE_PAGES = enum.auto()
    RUN_TIME_REPACK = enum.auto()
    LOCK_MEMORY = enum.auto()
    THREADS = enum.auto()
    BATCH_THREADS = enum.auto()
    EXPERT_CACHE = enum.auto()
    EXPERT_CACHE_CPU_SHARE = enum.auto()
    DRAFT_THRESHOLD = enum.auto()
    DRAFT_K_TYPE = enum.auto()
    DRAFT_V_TYPE = enum.auto()
    NGRAM_MATCH = enum.auto()
    NGRAM_SHORTEST_DRAFT = enum.auto()
    NGRAM_LONGEST_DRAFT = enum.auto()
    FIT_HEADROOM = enum.auto()
    SPLIT_MODE = enum.auto()
    MAIN_GPU = enum.auto()
    IDLE_SLEEP = enum.auto()
    METRICS = enum.auto()
    NO_SLOTS_ROUTE = enum.auto()
    PRIORITY = enum.auto()
    BATCH_PRIORITY = enum.auto()
    CHECKPOINTS = enum.auto()
    EMBEDDINGS = enum.auto()
    RERANKING = enum.auto()
    POOLING = enum.auto()
    ROUTER_PRESET = enum.auto()
    ROUTER_LIMIT = enum.auto()


class Role(enum.Flag):
    """What a flag is to a launcher. One with no role needs a new probe when it changes, so a new flag is safe."""

    NONE = 0
    OWNED = enum.auto()  # glmlaunch sets or forbids it
    ASSEMBLED = enum.auto()  # glmlaunch makes its value from the rung and other flags, so unlike an owned one it binds
    HARMLESS = enum.auto()  # it can change without a new probe
    SECRET = enum.auto()  # it travels in a variable, since every user can read a command line
    FREE_TEXT = enum.auto()  # its value can hold anything, a key too
    ACCESS = enum.auto()  # where the server listens, and whom it lets in
    UNPUBLISHED = enum.auto()  # nobody else's business, so no report has it
    LOG = enum.auto()
    CONSTRAINT = enum.auto()  # a default that ends an answer early, and that no request can switch off
    DRAFT = enum.auto()  # it applies only where a head or model drafts
    SPECULATION = enum.auto()
    STRETCHES = enum.auto()  # it can take the window past the model's training context
    SPEED_ONLY = enum.auto()  # it leaves the model's output alone but for rounding
    CHANGES_MODEL = enum.auto()  # it is meant to change the model's output
    ORDERED = enum.auto()  # it sets what another flag sets too, so their order counts
    TOOLS = enum.auto()  # it lets a request run commands or reach other hosts
    TEMPLATE = enum.auto()  # it changes how a conversation becomes a prompt, or how tool calls are parsed
    PROMPT_CACHE = enum.auto()  # it changes how much of an earlier prompt is reused
    JSON_FILE = enum.auto()
    WEIGHTS = enum.auto()
    INPUT_FILE = enum.auto()
    INPUT_FOLDER = enum.auto()
    OUTPUT_FILE = enum.auto()
    OUTPUT_FOLDER = enum.auto()
    PATH_LIST = enum.auto()
    COMMA_LIST = enum.auto()  # its repeats can also be given as one list
    SCALED = enum.auto()  # each path ends in :SCALE
    INPUT = INPUT_FILE | INPUT_FOLDER
    OUTPUT = OUTPUT_FILE | OUTPUT_FOLDER
    PATH = WEIGHTS | INPUT | OUTPUT


class Flag(NamedTuple):
    """A flag with its values. A name without a dash is a variable, which is typed as NAME=VALUE."""

    name: str
    values: tuple[str, ...] = ()

    @property
    def is_variable(self) -> bool:
        return not self.name.startswith("-")

    @property
    def words(self) -> tuple[str, ...]:
        return (f"{self.name}={''.join(self.values)}",) if self.is_variable else (self.name, *self.values)


class FlagSpec(NamedTuple):
    """One flag with all its spellings. `--x` and `--no-x` are two flags, each the other's `opposite`.

    `detail` is what to do instead of an owned flag, the variable of a secret one, what a flag's weights are, or
    what an ordered one sets.
    """

    names: tuple[str, ...]
    value_count: int = 0
    value_hint: str = ""
    env: str = ""
    opposite: str = ""
    choices: tuple[str, ...] = ()
    role: Role = Role.NONE
    detail: str = ""

    @property
    def name(self) -> str:
        """The first long spelling."""
        return next((name for name in self.names if name.startswith("--")), self.names[0])

    def has(self, role: Role) -> bool:
        """Whether it has any of the roles in `role`."""
        return bool(self.role & role)

    def paths(self, value: str) -> list[tuple[str, str]]:
        """Each path in a value, with its `:SCALE` suffix or its second value, if any."""
        if self.value_count == 2 and (scaled := re.fullmatch(r"(.*)( [-+.0-9eE]+)", value, re.DOTALL)):
            return [(scaled[1], scaled[2])]
        items = value.split(",") if self.has(Role.PATH_LIST) else [value]
        if not self.has(Role.SCALED):
            return [(item, "") for item in items]
        parts = (item.rpartition(":") for item in items)
        return [(path, colon + scale) if colon else (scale, "") for path, colon, scale in parts]

    def normal(self, value: str) -> str:
        """One spelling for each value that the server reads alike, such as `on` for 1, and 2 for 2.0."""
        if "on|off" in self.value_hint:
            return {True: "on", False: "off", None: "auto" if value == "-1" else value}[switch_value(value)]
        number = re.fullmatch(r"\+?([0-9]{0,18})(?:\.([0-9]*?)0*)?", value)
        if number is None or self.has(Role.PATH) or not any(map(str.isdigit, value)):
            return value
        return f"{int(number[1] or 0)}.{number[2]}" if number[2] else str(int(number[1] or 0))

    def refuse_if_owned(self, shown: str) -> None:
        if self.has(Role.OWNED | Role.ASSEMBLED):
            message = f"{shown} is not for args: glmlaunch sets or forbids it."
            raise BadInput(message, self.detail, kind=ErrorKind.BAD_FLAG)


class Lever(NamedTuple):
    """A speed setting that only one engine has, and that leaves the answers alone. `name` is for `tune --vary`."""

    name: str
    flag: Flag


@dataclass(frozen=True)
class Dialect:
    """What an engine knows of its flags without a build.

    `classify` gives a flag its role. `replacements` and `owned_variables` say what to use instead of each.
    `key_shim` goes before a binary that does not read the API key from its variable.
    """

    engine: str
    spellings: Mapping[str, str]
    classify: Callable[[FlagSpec], FlagSpec]
    replacements: Mapping[str, str]
    owned_variables: Mapping[str, str]
    key_shim: tuple[str, ...] = ()


def spelled(name: str) -> str:
    """A flag as llama-server matches it: it reads `_` as `-` in long flags."""
    return name.replace("_", "-").lower() if name.startswith("--") else name


class FlagTable:
    """The flags of one build. A flag that it lacks still has the role that its name tells."""

    def __init__(self, specs: Iterable[FlagSpec], dialect: Dialect) -> None:
        self.dialect = dialect
        self.specs = tuple(map(dialect.classify, specs))
        self._by_name = {name: spec for spec in self.specs for name in spec.names}
        self._by_variable = {spec.env: spec for spec in reversed(self.specs) if spec.env}

    def __iter__(self) -> Iterator[FlagSpec]:
        return iter(self.specs)

    def spelling(self, name: str) -> str:
        """What to pass for a setting. A spelling stays as it is."""
        return self.dialect.spellings.get(name, name)

    def get(self, name: str) -> FlagSpec | None:
        name = self.spelling(name)
        return self._by_name.get(name) or self._by_name.get(spelled(name))

    def spec(self, name: str) -> FlagSpec:
        return self.get(name) or self.dialect.classify(FlagSpec((spelled(self.spelling(name)),)))

    def set_by(self, variable: str) -> FlagSpec | None:
        return self._by_variable.get(variable)

    def names(self, name: str) -> tuple[str, ...]:
        """Every spelling of a flag; an unknown one has only its own."""
        return self.spec(name).names

    def canonical(self, name: str) -> str:
        return self.spec(name).name

    def with_role(self, role: Role) -> list[str]:
        return [spec.name for spec in self.specs if spec.has(role)]

    def require(self, name: str) -> FlagSpec:
        if spec := self.get(name):
            return spec
        if replacement := self.dialect.replacements.get(spelled(name)):
            raise BadInput(f"This build has dropped {name}.", f"Use {replacement}.", kind=ErrorKind.BAD_FLAG)
        raise BadInput(
            f"This build has no flag {name}.",
            f"{did_you_mean(name, self._by_name)}`llama-server --help` lists its flags.",
            kind=ErrorKind.BAD_FLAG,
        )


def split_words(words: Sequence[str], table: FlagTable) -> list[Flag]:
    """Group typed words into flags without a build at hand: a value is whatever does not look like a flag."""
    flags: list[Flag] = []
    for word in words:
        if re.fullmatch(r"--?[A-Za-z][\w.-]*(=.*)?", word, re.DOTALL):
            if flags and not flags[-1].values and table.spec(last := flags[-1].name).has(Role.SECRET):
                # This word may be the secret, and would be quoted as an unknown flag.
                raise BadInput(f"{last} has no value.", f"If its value starts with a dash, write {last}=VALUE.")
            name, equals, value = word.partition("=")
            flags.append(Flag(name, (value,) if equals else ()))
        elif all(flag.is_variable for flag in flags) and re.match(r"[A-Z_][A-Z0-9_]*=", word):
            name, _, value = word.partition("=")
            flags.append(Flag(name, (value,)))
        elif flags and not flags[-1].is_variable:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
        else:
            raise BadInput("The first word after -- is not a flag.", "Write flags as in: -- --ubatch-size 1024")
    return flags
