"""`serve`: resolve a target, assess it, check this moment, and become the server."""

import logging
import os
import shlex
import signal
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import NoReturn

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput
from glmlaunch.host import ports
from glmlaunch.launch.access import access_of
from glmlaunch.launch.checks import circumstances
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve


@dataclass(frozen=True)
class Fallback:
    """Why a launch starts in place of the selected one: for its memory, or else for its crashes."""

    instead_of: Target
    why: str
    for_memory: bool


@dataclass(frozen=True)
class Launch:
    """A launch that the gate admits, with the measurement that admits it.

    `quick_tokens` is the longest prompt that was tested, if only by quick probes. The prompt cache holds a
    conversation of `cache_tokens`.
    """

    profile: str
    target: Target
    command: Command
    measurement: Summary
    warnings: tuple[str, ...]
    quick_tokens: int | None = None
    fallback: Fallback | None = None
    cache_tokens: int = 0

    @property
    def rung(self) -> Rung:
        return self.target.rung

    @property
    def argv(self) -> list[str]:
        return self.command.argv

    def exec(self) -> NoReturn:
        """Replace this process with the server."""
        logging.getLogger(__name__).debug("become %s", shlex.join(self.command.masked_argv))
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            for host in ports.hosts(self.command.value(Setting.HOST) or ""):
                ports.remove_dead_socket(host)
            # Python ignores these, and exec would hand that on.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(self.command.cwd)
            os.execve(self.argv[0], self.argv, self.command.env)
        except OSError as error:
            raise BadInput(f"Can't start {self.argv[0]}: {error}.", "Check its permissions and its disk.") from None


def admit(
    launcher: Launcher, rung: str | Rung | Target | None = None, *, strict: bool = True, leaving: Collection[int] = ()
) -> Launch:
    """The launch for `rung`, or for the selected one; raises the gate's refusal.

    Without `strict`, a taken port or VRAM is a warning. `leaving` are the PIDs of a server that is stopped first.
    """
    standing = assess(launcher, resolve(launcher, rung))
    if standing.refusal:
        raise standing.refusal
    audit = standing.decision.audit
    warnings = [f"The audit {audit.id} has warnings."] if audit and audit.verdict == "warn" else []
    for check in circumstances(standing, strict=strict, leaving=leaving):
        if check.error:
            raise check.error
        if check.status == "warn":
            warnings.append(check.detail)
    passes = standing.decision.passes
    only_quick = all(record.quick for record in passes)
    cache = standing.prompt_cache(leaving)
    return Launch(
        launcher.profile.name,
        launcher.variant(standing.target),
        access_of(launcher.home, launcher.profile, cache.sized_command).command,
        standing.record,
        tuple(warnings),
        max(record.coverage.prompt_tokens for record in passes) if only_quick else None,
        cache_tokens=cache.held_tokens,
    )
