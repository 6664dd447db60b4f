"""Which names hold secrets, and how their values are kept out of text."""

import re

from glmlaunch.core.flags import MASK

_SECRET_NAME = re.compile(
    r"(^|[_.-])((API)?KEYS?|\w*TOKEN|\w*SECRETS?|\w*PASSWORD|PASS(WD|PHRASE)?|(?<!CORS[_-])CREDENTIALS?|CONNECT[_-]CODE)($|[_.-])"
)
_LOCATION_NAME = re.compile(r"[_-](FILE|PATH|DIR)$")
_URL_CREDENTIALS = re.compile(r"://[^/\s@]{1,256}@|[?&][\w-]{0,32}(token|key|secret|signature)=", re.IGNORECASE)
_JSON_CREDENTIALS = re.compile(r'(?:(?i:api[_-]?key|secret|password|authorization|access_token)|TOKEN)"\s*:')
# Shorter values, such as `none` or `1234`, turn up in innocent text.
_SHORTEST_TRACKED = 8


def is_secret_name(name: str) -> bool:
    upper = name[-128:].upper()
    return bool(_SECRET_NAME.search(upper)) and not _LOCATION_NAME.search(upper)


class Secrets:
    """The values seen under a secret's name, so that they are caught wherever else they turn up."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, value: str) -> None:
        self._values.update(part for part in (value, *value.split(",")) if len(part) >= _SHORTEST_TRACKED)

    def watch(self, name: str, value: str) -> None:
        # SSL_KEY=/etc/ssl/llm.key says where a secret is.
        if is_secret_name(name) and not value.startswith("/"):
            self.add(value)

    def found_in(self, text: str) -> bool:
        embedded = _URL_CREDENTIALS.search(text) or _JSON_CREDENTIALS.search(text)
        return bool(embedded) or any(value in text for value in self._values)

    def mask(self, text: str) -> str:
        for value in sorted((value for value in self._values if value in text), key=len, reverse=True):
            text = text.replace(value, MASK)
        return text
