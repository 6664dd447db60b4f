"""The secrets that a file holds, traced through its text."""

from glmlaunch.core.secrets import SHORTEST_TRACED, holds_credentials, looks_secret, without


class Secrets:
    """The values seen under a secret's name, so that they are caught wherever else they turn up."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, value: str) -> None:
        self._values.update(part for part in (value, *value.split(",")) if len(part) >= SHORTEST_TRACED)

    def watch(self, name: str, value: str) -> None:
        # SSL_KEY=/etc/ssl/llm.key says where a secret is.
        if looks_secret(name) and not value.startswith("/"):
            self.add(value)

    def found_in(self, text: str) -> bool:
        return holds_credentials(text) or any(value in text for value in self._values)

    def mask(self, text: str) -> str:
        return without(self._values, text)
