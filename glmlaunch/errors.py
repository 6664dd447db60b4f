"""Every way glmlaunch says no. Each class carries its exit code."""

from collections.abc import Iterable


class GlmlaunchError(Exception):
    """`message` says what was asked and why not, `hint` what to do next, `kind` which case it is."""

    exit_code = 1
    kind = "error"

    def __init__(self, message: str, hint: str = "", *, kind: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        if kind:
            self.kind = kind


class BadInput(GlmlaunchError):
    """A profile, file or call that can't be used as it is."""

    exit_code = 2
    kind = "bad-input"


class Refused(GlmlaunchError):
    """The launch was never measured, or is known to fail."""

    exit_code = 2
    kind = "unmeasured"


class Mismatch(GlmlaunchError):
    """The build or model is not the measured one, or lacks what MTP needs."""

    exit_code = 3
    kind = "changed"


class RunFailed(GlmlaunchError):
    """A server was started or asked, and did not do its job."""

    exit_code = 4
    kind = "failed"


class RolledBack(GlmlaunchError):
    """The new rung did not come up, and the previous one runs again."""

    exit_code = 5
    kind = "rolled-back"


class RollbackFailed(GlmlaunchError):
    """Neither the new rung nor the previous one came up."""

    exit_code = 6
    kind = "rollback-failed"


class NotNow(GlmlaunchError):
    """Something is absent or taken. The same call may work later."""

    exit_code = 75
    kind = "unavailable"


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the closest known word, with a trailing space, or nothing."""
    from difflib import get_close_matches

    by_lower = {word.lower(): word for word in known}
    close = get_close_matches(typed.lower(), by_lower, n=1)
    close = close or [word for word in by_lower if sorted(word) == sorted(typed.lower())]
    return f"Did you mean {by_lower[close[0]]}? " if close else ""
