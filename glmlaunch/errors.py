"""Every way glmlaunch says no. Each class carries its exit code."""

from collections.abc import Iterable
from enum import StrEnum


class ErrorKind(StrEnum):
    """Which case an error is. The values are the `kind` in JSON, and never change."""

    ABSENT = "absent"
    API_KEY = "api-key"
    AUDIT_FAILED = "audit-failed"
    BAD_FLAG = "bad-flag"
    BAD_INPUT = "bad-input"
    BAD_MODEL = "bad-model"
    BAD_PROFILE = "bad-profile"
    BROKEN_BUILD = "broken-build"
    BUG = "bug"
    BUSY = "busy"
    CHANGED = "changed"
    CONFIG = "config"
    CONVERSATION = "conversation"
    DAMAGED = "damaged"
    DENIED = "denied"
    DISK_FULL = "disk-full"
    DOWNLOAD = "download"
    ERROR = "error"
    EXISTS = "exists"
    FAILED = "failed"
    FILE = "file"
    HUNG = "hung"
    INTERRUPTED = "interrupted"
    KEY = "key"
    KNOWN_FAILURE = "known-failure"
    MISSING_EXTRA = "missing-extra"
    MTP_GRAPH = "mtp-graph"
    MTP_HEAD = "mtp-head"
    NEEDS_BINARY = "needs-binary"
    NEEDS_MODEL = "needs-model"
    NEWER_FORMAT = "newer-format"
    NO_PREVIOUS = "no-previous"
    NO_PROFILE = "no-profile"
    NO_RUNG = "no-rung"
    NO_UNIT = "no-unit"
    NOT_PINNED = "not-pinned"
    NOT_RELOCATABLE = "not-relocatable"
    OUTPUT = "output"
    OVERRIDDEN = "overridden"
    PORT = "port"
    PROBE_RUNNING = "probe-running"
    RAM = "ram"
    REQUEST = "request"
    ROLLBACK_FAILED = "rollback-failed"
    ROLLED_BACK = "rolled-back"
    SERVER_ENDED = "server-ended"
    SETUP_DIFFERS = "setup-differs"
    SLOWER = "slower"
    SYSTEMD = "systemd"
    TIMEOUT = "timeout"
    TOO_LARGE = "too-large"
    UNAVAILABLE = "unavailable"
    UNKNOWN_VALUE = "unknown-value"
    UNMEASURED = "unmeasured"
    USAGE = "usage"
    VRAM = "vram"
    WORKER = "worker"


class GlmlaunchError(Exception):
    """A refusal or failure. `message` says what was asked and why not, and `hint` what to do next."""

    exit_code = 1
    kind = ErrorKind.ERROR

    def __init__(self, message: str, hint: str = "", *, kind: ErrorKind | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        if kind:
            self.kind = kind


class BadInput(GlmlaunchError):
    """A profile, file or call that can't be used as it is."""

    exit_code = 2
    kind = ErrorKind.BAD_INPUT


class UnsetVariable(BadInput):
    """A value is missing from this process's environment. The service, or another shell, may well have it."""


class Refused(GlmlaunchError):
    """The launch was never measured, or is known to fail."""

    exit_code = 2
    kind = ErrorKind.UNMEASURED


class Mismatch(GlmlaunchError):
    """The build or model is not the measured one, or lacks what MTP needs."""

    exit_code = 3
    kind = ErrorKind.CHANGED


class RunFailed(GlmlaunchError):
    """A server was started or asked, and did not do its job."""

    exit_code = 4
    kind = ErrorKind.FAILED


class RolledBack(GlmlaunchError):
    """The new rung did not come up, and the previous one runs again."""

    exit_code = 5
    kind = ErrorKind.ROLLED_BACK


class RollbackFailed(GlmlaunchError):
    """Neither the new rung nor the previous one came up."""

    exit_code = 6
    kind = ErrorKind.ROLLBACK_FAILED


class NotNow(GlmlaunchError):
    """Something is absent or taken. The same call may work later."""

    exit_code = 75
    kind = ErrorKind.UNAVAILABLE


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the closest known word, with a trailing space, or nothing."""
    from difflib import get_close_matches

    by_lower = {word.lower(): word for word in known}
    close = get_close_matches(typed.lower(), by_lower, n=1)
    close = close or [word for word in by_lower if sorted(word) == sorted(typed.lower())]
    return f"Did you mean {by_lower[close[0]]}? " if close else ""
