"""What may be shown or stored. A value is, only where it is known to be a setting.

A known secret is masked and never compared. Any other value is stored as a salted digest, so that it stays
unreadable and still can't change a launch unnoticed.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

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
    r"|CONNECT[_-]CODE|AUTH(ORIZATION)?|PW|COOKIES?)($|[_.-])"
)
_LOCATION_NAME = re.compile(r"[_-](FILE|PATH|DIR)$")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]{1,256}(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]{1,2048}\?)[^\s'\"]+")
_JSON_CREDENTIALS = re.compile(r'(?:(?i:api[_-]?key|secret|password|authorization|access_token)|TOKEN)"\s*:')
# In a command's text: an option or a header, and the word that is its value.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?=(--?[A-Za-z][\w-]{0,80}+(?:=|\s++)|[A-Za-z][\w-]{0,80}+(?:=|:\s++))"""
    r"""(?:(?:Bearer|Basic)\s++)?("[^"]++"|'[^']++'|[^\s"']++))"""
)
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


def shown_arguments(words: Sequence[str], table: FlagTable) -> list[str]:
    """A server's arguments, where they are not yet grouped into flags."""
    pairs = zip(("-", *words), words, strict=False)
    return [
        word if before[:1] != "-" or is_flag_shown(Flag(before, (word,)), table) else MASK for before, word in pairs
    ]


def shown_words(words: Sequence[str], private: Collection[str] = ()) -> list[str]:
    """A wrapper's words. One can set a variable, as `env` does. `private` are words that are known to hold a secret."""
    shown = []
    for word, masked in zip(words, without_known_secrets(words), strict=True):
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            shown.append(word if is_shown(name, value) and word not in private else f"{name}={MASK}")
        else:
            shown.append(MASK if word in private and masked == word else scrubbed(masked))
    return shown


def without_known_secrets(words: Sequence[str]) -> list[str]:
    """With a mask for each value that follows a secret's name, as in `--token X` or `Authorization: Bearer X`."""
    masked = []
    for before, word in zip(("", *words), words, strict=False):
        for value in _named_secrets(before, word):
            word = word.replace(value, MASK)
        masked.append(word)
    return masked


def hidden_in(words: Sequence[str], private: Collection[str] = ()) -> list[str]:
    """The texts that `shown_words` hides."""
    named = [value for pair in zip(("", *words), words, strict=False) for value in _named_secrets(*pair)]
    hidden = [word for word, shown in zip(words, shown_words(words, private), strict=True) if word != shown]
    return [*named, *hidden, *(word.partition("=")[2] for word in hidden if "=" in word)]


def _named_secrets(before: str, word: str) -> Iterator[str]:
    # A path says where a secret is, and a word that starts with -- is the next option.
    if re.fullmatch(r"--?[\w-]+", before) and looks_secret(before) and word and not word.startswith(("/", "--")):
        yield word
    for name, value in _NAMED_VALUE.findall(word):
        if looks_secret(name.rstrip("=: \t\n")) and not value.startswith(("/", "--")):
            yield value.strip("\"'")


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


def values_in(environ: Mapping[str, str]) -> list[str]:
    """The secrets among some variables, to be kept out of any text. A path only says where a secret is."""
    values = [part for name, value in environ.items() if is_secret(name) for part in (value, *listed_keys(value))]
    return [value.strip() for value in values if len(value.strip()) >= SHORTEST_TRACED and not value.startswith("/")]


def keys_in(text: str) -> list[str]:
    """The API keys of a key file: every line that is neither blank nor a comment."""
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]


def listed_keys(value: str) -> list[str]:
    """The API keys of a variable or a flag, which has commas between them."""
    return [key for key in map(str.strip, value.split(",")) if key.strip('"')]
