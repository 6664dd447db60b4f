"""How long-running work tells its caller where it stands."""


class Progress:
    """Reports nothing. The command line passes a subclass that draws."""

    def update(self, label: str, fraction: float | None = None, eta_s: float | None = None) -> None:
        """The current step, the share of the whole that is done, and the seconds left, where known."""

    def note(self, text: str) -> None:
        """A line that stays on the screen."""

    def warn(self, text: str) -> None:
        """A line that the operator should not miss."""


SILENT = Progress()
