"""What may be shown or stored. A value is, only where it is known to be a setting.

A known secret is masked and never compared. Any other value is stored as a salted digest, so that it stays
unreadable and still can't change a launch unnoticed.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping

from glmlaunch.core import variables
from glmlaunch.core.flags import Flag, FlagTable, Role

MASK = "***"
# Shorter values, such as `none` or `1234`, turn up in innocent text.
SHORTEST_TRACED = 8
_SHORTEST_MASKED = 4

_KEY_NAME = re.compile(
    r"(.*_)?((API)?KEYS?|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|CONNECT_CODE|MCP_SERVERS_JSON)|(HTTPS?|ALL)_PROXY",
    re.IGNORECASE,
)
_SECRET_WORD = re.compile(
    r"(^|[_.-])((API|AUTH)?KEYS?|\w*TOKEN|\w*SECRETS?|\w*PASSWORD|PASS(WD|PHRASE)?|(?<!CORS[_-])CREDENTIALS?"
    r"|CONNECT[_-]CODE|AUTHORIZATION|COOKIES?)($|[_.-])"
)
_LOCATION_NAME = re.compile(r"[_-](FILE|PATH|DIR)$")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,256}(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]{1,2048}\?)[^\s'\"]+")
_JSON_CREDENTIALS = re.compile(r'(?:(?i:api[_-]?key|secret|password|authorization|access_token)|TOKEN)"\s*:')
_DIGEST = re.compile(r"\*\*\*([0-9a-f]*):([0-9a-f]{32})")


def is_key_name(name: str) -> bool:
    """Whether the name leaves no doubt. A profile may refer to such a variable where it is not set."""
    return bool(_KEY_NAME.fullmatch(name))


def looks_secret(name: str) -> bool:
    """Of a variable or a flag. A name that ends in FILE says where a secret is."""
    upper = name[-128:].upper()
    return bool(_SECRET_WORD.search(upper)) and not _LOCATION_NAME.search(upper)


def is_secret(name: str) -> bool:
    """Whether a variable is known to be a secret, which can change without a new probe."""
    return is_key_name(name) or (looks_secret(name) and not variables.is_setting(name))


def holds_credentials(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_URL_LOGIN, _URL_QUERY, _JSON_CREDENTIALS, _DIGEST))


def is_shown(name: str, value: str) -> bool:
    """Whether a variable's value may be printed, stored and exported."""
    if is_key_name(name) or looks_secret(name):
        return False
    return variables.is_setting(name) and not holds_credentials(value)


def is_flag_shown(flag: Flag, table: FlagTable) -> bool:
    if flag.is_variable:
        return is_shown(flag.name, "".join(flag.values))
    return not (table.spec(flag.name).has(Role.SECRET | Role.FREE_TEXT) or any(map(holds_credentials, flag.values)))


def shown_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value if is_shown(name, value) else MASK for name, value in env.items()}


def shown_flag(flag: Flag, table: FlagTable) -> Flag:
    return flag if is_flag_shown(flag, table) else Flag(flag.name, (MASK,))


def shown_word(word: str) -> str:
    """A wrapper's word, which can set a variable, as `env` does."""
    name, equals, value = word.partition("=")
    if equals and name.isidentifier():
        return word if is_shown(name, value) else f"{name}={MASK}"
    return scrubbed(word)


def scrubbed(text: str) -> str:
    """Without the login and the query of any URL."""
    return _URL_QUERY.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, text))


def without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_MASKED:
            text = text.replace(secret, MASK)
    return text


def digest(value: str, salt: str) -> str:
    """What a record has in place of a value. It carries its salt, so it can be checked in any home."""
    if is_digest(value):
        return value
    # A URL's login is a known secret.
    hashed = hashlib.sha256(os.fsencode(salt + _URL_LOGIN.sub(MASK, value))).hexdigest()
    return f"{MASK}{salt}:{hashed[:32]}"


def is_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def is_digest_of(stored: str, value: str) -> bool:
    found = _DIGEST.fullmatch(stored)
    return found is not None and digest(value, found[1]) == stored


def without_digests(text: str) -> str:
    return _DIGEST.sub(MASK, text)


def keys_in(text: str) -> list[str]:
    """The API keys of a key file: every line that is neither blank nor a comment."""
    return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
