"""How long-running work tells its caller where it stands."""


class Progress:
    """Reports nothing. The command line passes a subclass that draws."""

    _warned: frozenset[str] = frozenset()

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        """The current step, the share of the whole that is done, and the seconds left, where known."""

    def note(self, text: str) -> None:
        """A line that stays on the screen."""

    def warn(self, text: str) -> None:
        """A line that the operator should not miss."""

    def warn_once(self, text: str) -> None:
        """For what each of several loads would say again."""
        if text not in self._warned:
            self._warned = self._warned | {text}
            self.warn(text)


SILENT = Progress()
