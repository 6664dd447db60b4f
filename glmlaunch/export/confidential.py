"""What must not leave the machine: secrets, paths that name a user, and the addresses of workers."""

import os
import re
from collections.abc import Iterator, Mapping

from glmlaunch.core import secrets
from glmlaunch.core.profile import Profile
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.home import Home

_ANY_USER = r"(?:/var|/usr|/export)?/(?:home|Users)/[^/\s:,'\"]+|/root"
# As messages and the server name one. A record can have an address that the profile no longer has.
_ANY_WORKER = r"(?:(?<=worker )|(?<=\d\[)|(?<=\d \())[\w.-]+:\d+"


def secret_values(
    profile: Profile, environ: Mapping[str, str], *, referred_to: bool = False
) -> Iterator[tuple[str, str]]:
    """Each secret with its flag or variable. `referred_to` looks only at the variables that the profile names."""
    names = {*profile.private_variables, *(() if referred_to else filter(secrets.is_secret, environ))}
    # SSL_KEY=/etc/ssl/llm.key says where a secret is.
    found = [(name, environ[name]) for name in sorted(names) if not environ.get(name, "/").startswith("/")]
    if not referred_to:
        found += [(name, value) for name, value in profile.env.items() if not secrets.is_shown(name, value)]
        found += [("wrapper", text) for text in secrets.hidden_in(profile.wrapper, profile.private_words)]
        for args in (profile.args, *(named.args for named in profile.rungs.values())):
            flags = [flag for repeats in args.values() for flag in repeats if not secrets.is_flag_shown(flag, BY_NAME)]
            found += [(flag.name, value) for flag in flags for value in flag.values]
    for name, value in found:
        yield from ((name, part) for part in secrets.listed_keys(value) if len(part) >= secrets.SHORTEST_TRACED)


class Redactor:
    """Makes text fit to publish."""

    def __init__(self, home: Home, profile: Profile) -> None:
        self._secrets = {value for _, value in secret_values(profile, home.environ)}
        folders = {str(home.path): "$GLMLAUNCH_HOME", home.environ.get("HOME", "").rstrip("/"): "~"}
        self._folders = {real: short for path, short in folders.items() for real in _spellings(path)}
        known = map(re.escape, sorted(self._folders, key=len, reverse=True))
        self._folder = re.compile(rf"(?<![\w.~-])(?:{'|'.join([*known, _ANY_USER])})(?![\w-]|\.\w)")
        self._worker = re.compile("|".join([_ANY_WORKER, *map(re.escape, profile.workers)]))

    def __call__(self, text: str) -> str:
        text = self._worker.sub(secrets.MASK, text)
        text = secrets.without_digests(secrets.scrubbed(secrets.without(self._secrets, text)))
        text = self._folder.sub(lambda found: self._folders.get(found[0], "~"), text)
        return "".join(char if char.isprintable() or char == "\n" else " " if char.isspace() else "?" for char in text)


def _spellings(path: str) -> set[str]:
    return {path, os.path.realpath(path)} - {"/"} if path else set()
