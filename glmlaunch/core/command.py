"""A server's command line and environment."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from glmlaunch.core import secrets, variables
from glmlaunch.core.flags import Flag, FlagTable, Setting, is_on

# llama.cpp loads back ends from its working folder, so that must be one that nobody builds in.
WORKING_FOLDER = "/"
DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512
_DEFAULT_PROMPT_CACHE_MIB = 8192
# The server rounds a window up to a multiple of this.
_WINDOW_STEP = 256


def is_same_window(asked: int, ran: int) -> bool:
    """Whether a server that reports `ran` tokens for a slot has the window that it was `asked` for."""
    return 0 <= ran - asked < _WINDOW_STEP


def prompt_cache_mib(value: str | None) -> int:
    """The RAM that the prompt cache may grow to. One without a limit counts as one of the default size."""
    return int(value) if value and value.isdecimal() else _DEFAULT_PROMPT_CACHE_MIB


@dataclass(frozen=True)
class Command:
    """One launch, word for word. Its methods take a flag in any spelling, or as a `Setting`."""

    wrapper: tuple[str, ...]
    binary: str
    flags: tuple[Flag, ...]
    env: dict[str, str] = field(repr=False)
    table: FlagTable = field(repr=False, compare=False)
    cwd: str = WORKING_FOLDER
    # The wrapper's words that the profile takes from a secret variable.
    private_words: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def argv(self) -> list[str]:
        return [*self.wrapper, *self._program, *(word for flag in self.flags for word in flag.words)]

    @property
    def masked_argv(self) -> list[str]:
        words = (word for flag in self.flags for word in secrets.shown_flag(flag, self.table).words)
        return [*secrets.shown_words(self.wrapper, self.private_words), *self._program, *words]

    @property
    def _program(self) -> tuple[str, ...]:
        shim = self.table.dialect.key_shim if self.env.get(variables.API_KEY) else ()
        return (*shim, self.binary)

    @property
    def masked_env(self) -> dict[str, str]:
        return secrets.shown_env(self.env)

    @property
    def secrets(self) -> list[str]:
        """The values to keep out of its log."""
        keys = [key for name, value in self.env.items() if secrets.is_secret(name) for key in value.split(",")]
        hidden = secrets.hidden_in(self.wrapper, self.private_words)
        return [*keys, *(text for text in hidden if len(text) >= secrets.SHORTEST_TRACED)]

    def value(self, name: str) -> str | None:
        """What the server will take for a flag in any spelling: empty for a bare flag, None when it is not set."""
        names = self.table.names(name)
        for flag in reversed(self.flags):
            if flag.name in names:
                return " ".join(flag.values)
        spec = self.table.get(name)
        if spec is None or any(self.table.canonical(flag.name) == spec.opposite for flag in self.flags):
            return None
        return self.env.get(spec.env)

    @property
    def all_flags(self) -> list[Flag]:
        """The flags, then those that are set through their variables."""
        from_env = (Flag(spec.name, (self.env[spec.env],)) for spec in self.table if spec.env in self.env)
        return [*self.flags, *from_env]

    def values(self, name: str) -> list[str]:
        """Of each time that a flag is set."""
        return [" ".join(flag.values) for flag in self.all_flags if flag.name in self.table.names(name)]

    def is_on(self, name: str) -> bool:
        """Whether a flag is set, and not to a word for off."""
        return is_on(self.value(name))

    def is_off(self, name: str) -> bool:
        """Whether a flag is switched off, by its value or by its opposite. One that is not set is neither."""
        if (value := self.value(name)) is not None:
            return not is_on(value)
        return bool(opposite := self.table.spec(name).opposite) and self.is_on(opposite)

    def number(self, name: str, default: int) -> int:
        value = self.value(name) or ""
        return int(value) if re.fullmatch(r"-?[0-9]+", value) else default

    def without(self, names: Iterable[str]) -> "Command":
        """This command with those flags gone, from its environment too."""
        specs = [self.table.spec(name) for name in names]
        spellings, unset = {name for spec in specs for name in spec.names}, {spec.env for spec in specs}
        return replace(
            self,
            flags=tuple(flag for flag in self.flags if flag.name not in spellings),
            env={name: value for name, value in self.env.items() if name not in unset},
        )

    def with_flags(self, flags: Iterable[Flag]) -> "Command":
        """This command with those flags at its end."""
        return replace(self, flags=(*self.flags, *flags))

    def with_values(self, values: Mapping[str, str] | Mapping[Setting, str]) -> "Command":
        """This command with those flags set, each where it stood or else at the end."""
        flags = list(self.flags)
        for name, value in values.items():
            places = [index for index, flag in enumerate(flags) if flag.name in self.table.names(name)]
            at = places[-1] if places else len(flags)
            flags[at : at + 1] = [Flag(self.table.spelling(name), (value,))]
        return replace(self, flags=tuple(flags))

    @property
    def batch(self) -> int:
        return max(self.number(Setting.BATCH, DEFAULT_BATCH), 1)

    @property
    def ubatch(self) -> int:
        """The server caps a micro-batch at the batch."""
        return min(max(self.number(Setting.UBATCH, DEFAULT_UBATCH), 0) or self.batch, self.batch)

    @property
    def slots(self) -> int:
        return self.number(Setting.SLOTS, 1)

    @property
    def window(self) -> int:
        """The tokens that one slot can hold."""
        ctx = self.number(Setting.CONTEXT, 0)
        share = ctx if self.unified else ctx // self.slots
        return min(self.number(Setting.WINDOW_LIMIT, 0) or share, share)

    @property
    def sure_window(self) -> int:
        """The tokens that a slot can hold while all others are as full."""
        return min(self.window, self.number(Setting.CONTEXT, 0) // self.slots)

    def context_for(self, window: int) -> int:
        """The rung's context that gives each of this command's slots that window."""
        return window if self.unified else window * self.slots

    @property
    def prompt_cache_mib(self) -> int:
        return prompt_cache_mib(self.value(Setting.PROMPT_CACHE)) if self.table.get(Setting.PROMPT_CACHE) else 0

    @property
    def unified(self) -> bool:
        return self.is_on(Setting.UNIFIED_KV)
