"""An overlay: the flags and variables that make a rung a variant."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from glmlaunch.core.flags import Flag

# As records and choices store it: each setting as its name and its values.
Stored = tuple[tuple[str, ...], ...]
TAG_DIGITS = 6


@dataclass(frozen=True)
class Overlay:
    """Settings that go over a profile's, each in its one spelling. An empty overlay is the rung itself."""

    settings: tuple[Flag, ...] = ()

    @classmethod
    def of(cls, settings: Iterable[Flag]) -> "Overlay":
        """Variables come first, as they are typed. Repeats of one flag keep their order, which can matter."""
        return cls(tuple(sorted(settings, key=lambda setting: (not setting.is_variable, setting.name))))

    @classmethod
    def from_stored(cls, stored: Iterable[Sequence[str]]) -> "Overlay":
        return cls(tuple(Flag(words[0], tuple(words[1:])) for words in stored if words))

    def __bool__(self) -> bool:
        return bool(self.settings)

    @property
    def stored(self) -> Stored:
        return tuple((setting.name, *setting.values) for setting in self.settings)

    @cached_property
    def tag(self) -> str:
        return hashlib.sha256(json.dumps(self.stored).encode()).hexdigest()[:TAG_DIGITS] if self else ""

    @property
    def suffix(self) -> str:
        """What follows the rung where it is typed, and in its folder's name."""
        return f"@{self.tag}" if self else ""

    @property
    def words(self) -> list[str]:
        """As they are typed after `--`."""
        return [word for setting in self.settings for word in setting.words]
