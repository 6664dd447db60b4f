"""What must not leave the machine: secrets, and paths that name a user."""

import os
import re
from collections.abc import Iterator, Mapping

from glmlaunch.core import roles
from glmlaunch.core.flags import MASK, spelled
from glmlaunch.core.profile import Profile
from glmlaunch.home import Home

# Shorter values, such as `none` or `1234`, turn up in innocent text.
_SHORTEST_SECRET = 8
_ANY_USER = r"(?:/var|/usr|/export)?/(?:home|Users)/[^/\s:,'\"]+|/root"


def secret_values(
    profile: Profile, environ: Mapping[str, str], *, referred_to: bool = False
) -> Iterator[tuple[str, str]]:
    """Each secret with its flag or variable. `referred_to` looks only at the variables that the profile names."""
    outside = {name: value for name, value in environ.items() if name in profile.variables or not referred_to}
    # SSL_KEY=/etc/ssl/llm.key says where a secret is.
    found = [pair for pair in outside.items() if roles.is_secret_variable(pair[0]) and not pair[1].startswith("/")]
    if not referred_to:
        found += [pair for pair in profile.env.items() if roles.is_secret_variable(pair[0])]
        for args in (profile.args, *(named.args for named in profile.rungs.values())):
            flags = [flag for name, flags in args.items() if spelled(name) in roles.SECRET_FLAGS for flag in flags]
            found += [(flag.name, value) for flag in flags for value in flag.values]
    for name, value in found:
        yield from ((name, part) for part in value.split(",") if len(part) >= _SHORTEST_SECRET)


class Redactor:
    """Makes text fit to publish."""

    def __init__(self, home: Home, profile: Profile) -> None:
        self._secrets = sorted({value for _, value in secret_values(profile, home.environ)}, key=len, reverse=True)
        folders = {str(home.path): "$GLMLAUNCH_HOME", home.environ.get("HOME", "").rstrip("/"): "~"}
        self._folders = {real: short for path, short in folders.items() for real in _spellings(path)}
        known = map(re.escape, sorted(self._folders, key=len, reverse=True))
        self._folder = re.compile(rf"(?<![\w.~-])(?:{'|'.join([*known, _ANY_USER])})(?![\w-]|\.\w)")

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        text = self._folder.sub(lambda found: self._folders.get(found[0], "~"), roles.URL_PASSWORD.sub(MASK, text))
        return "".join(char if char.isprintable() or char == "\n" else " " if char.isspace() else "?" for char in text)


def _spellings(path: str) -> set[str]:
    return {path, os.path.realpath(path)} - {"/"} if path else set()
