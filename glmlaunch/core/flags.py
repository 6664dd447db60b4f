"""llama-server's flags: one as it is passed, and the table that a build's `--help` gives."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glmlaunch.core.roles import SECRET_FLAGS
from glmlaunch.errors import BadInput, did_you_mean

MASK = "***"

# What replaced the flags that newer builds reject.
REPLACEMENTS = {
    "--no-mmap": "--load-mode none",
    "--mmap": "--load-mode mmap",
    "--mlock": "--load-mode mmap+mlock",
    "--direct-io": "--load-mode dio",
    "-dio": "--load-mode dio",
    "--draft": "the number in the rung, as in +mtp3",
    "--draft-n": "the number in the rung, as in +mtp3",
    "--draft-max": "the number in the rung, as in +mtp3",
    "--draft-min": "--spec-draft-n-min",
    "--draft-n-min": "--spec-draft-n-min",
}


class Flag(NamedTuple):
    name: str
    values: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        return (self.name, *self.values)


class FlagSpec(NamedTuple):
    """One flag with all its spellings. `--x` and `--no-x` are two flags, each the other's `opposite`."""

    names: tuple[str, ...]
    value_count: int = 0
    value_hint: str = ""
    env: str = ""
    opposite: str = ""
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The first long spelling."""
        return next((name for name in self.names if name.startswith("--")), self.names[0])


def spelled(name: str) -> str:
    """A flag as llama-server matches it: it reads `_` as `-` in long flags."""
    return name.replace("_", "-").lower() if name.startswith("--") else name


class FlagTable:
    def __init__(self, specs: Iterable[FlagSpec] = ()) -> None:
        self.specs = tuple(specs)
        self._by_name = {name: spec for spec in self.specs for name in spec.names}

    def __iter__(self) -> Iterator[FlagSpec]:
        return iter(self.specs)

    def get(self, name: str) -> FlagSpec | None:
        return self._by_name.get(name) or self._by_name.get(spelled(name))

    def names(self, name: str) -> tuple[str, ...]:
        """Every spelling of a flag; an unknown one has only its own."""
        spec = self.get(name)
        return spec.names if spec else (spelled(name),)

    def canonical(self, name: str) -> str:
        spec = self.get(name)
        return spec.name if spec else spelled(name)

    def require(self, name: str) -> FlagSpec:
        if spec := self.get(name):
            return spec
        if replacement := REPLACEMENTS.get(spelled(name)):
            raise BadInput(f"This build has dropped {name}.", f"Use {replacement}.", kind="bad-flag")
        raise BadInput(
            f"This build has no flag {name}.",
            f"{did_you_mean(name, self._by_name)}`llama-server --help` lists its flags.",
            kind="bad-flag",
        )


def split_words(words: Sequence[str]) -> list[Flag]:
    """Group typed words into flags without a build at hand: a value is whatever does not look like a flag."""
    flags: list[Flag] = []
    for word in words:
        if re.fullmatch(r"--?[A-Za-z][\w.-]*(=.*)?", word, re.DOTALL):
            if flags and not flags[-1].values and spelled(last := flags[-1].name) in SECRET_FLAGS:
                # This word may be the secret, and would be quoted as an unknown flag.
                raise BadInput(f"{last} has no value.", f"If its value starts with a dash, write {last}=VALUE.")
            name, equals, value = word.partition("=")
            flags.append(Flag(name, (value,) if equals else ()))
        elif flags:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
        else:
            raise BadInput("The first word after -- is not a flag.", "Write flags as in: -- --ubatch-size 1024")
    return flags
