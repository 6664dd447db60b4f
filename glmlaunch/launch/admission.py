"""Gate a launch, and become the server."""

import os
import signal
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import NoReturn

from glmlaunch.core.command import Command
from glmlaunch.core.measurement import Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Target
from glmlaunch.errors import BadInput, GlmlaunchError
from glmlaunch.gate.decision import pick_variant
from glmlaunch.host import ports
from glmlaunch.launch.checks import Check, Inspection
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.targets import candidates, resolve


@dataclass(frozen=True)
class Launch:
    """A launch that the gate admits, with the measurement that admits it."""

    profile: str
    target: Target
    command: Command
    measurement: Summary
    warnings: tuple[str, ...]

    @property
    def rung(self) -> Rung:
        return self.target.rung

    @property
    def argv(self) -> list[str]:
        return self.command.argv

    def exec(self) -> NoReturn:
        """Replace this process with the server."""
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            for host in ports.hosts(self.command.value("--host") or ""):
                ports.remove_dead_socket(host)
            # Python ignores these, and exec would hand that on.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(self.command.cwd)
            os.execve(self.argv[0], self.argv, self.command.env)
        except OSError as error:
            raise BadInput(f"Can't start {self.argv[0]}: {error}.", "Check its permissions and its disk.") from None


@dataclass(frozen=True)
class Verification:
    target: Target
    checks: tuple[Check, ...]

    @property
    def error(self) -> GlmlaunchError | None:
        """What `serve` would refuse with."""
        return _first_error(self.checks)

    @property
    def verdict(self) -> str:
        return "fail" if self.error else "warn" if any(check.status == "warn" for check in self.checks) else "pass"


def admit(
    launcher: Launcher, rung: str | Rung | Target | None = None, *, strict: bool = True, leaving: Collection[int] = ()
) -> Launch:
    """The launch for `rung`, or for the selected one; raises the gate's refusal.

    Without `strict`, a taken port or VRAM is a warning. `leaving` are the PIDs of a server that is stopped first.
    """
    inspection = Inspection(launcher, settle(launcher, resolve(launcher, rung)), strict=strict, leaving=leaving)
    warnings = []
    for check in chain(inspection.admission(), inspection.circumstances()):
        if check.error:
            raise check.error
        if check.status == "warn":
            warnings.append(check.detail)
    record = inspection.decision.record
    assert record and inspection.decision.admitted, "every way not to be admitted fails a check"
    return Launch(launcher.profile.name, inspection.target, inspection.prepared.command, record, tuple(warnings))


def refusal(launcher: Launcher, target: Target) -> GlmlaunchError | None:
    """Why the gate refuses `target` even on an idle machine; None if it admits it."""
    return _first_error(Inspection(launcher, target, strict=False).admission())


def verify(launcher: Launcher, rung: str | Rung | Target | None = None, *, deep: bool = False) -> Verification:
    """Every check of `admit`, carried on past a failure. `deep` also hashes the weights whole."""
    inspection = Inspection(launcher, settle(launcher, resolve(launcher, rung)), strict=False, listing=True)
    checks: list[Check] = []
    for check in chain(inspection.admission(), inspection.circumstances(), inspection.advice(deep=deep)):
        cause = next((other for other in checks if check.error and other.error and other.detail == check.detail), None)
        checks.append(Check(check.name, "skipped", f"needs the {cause.name} check") if cause else check)
    return Verification(inspection.target, tuple(checks))


def settle(launcher: Launcher, target: Target) -> Target:
    """The variant that an open target means. If none is admitted, the one whose refusal says the most."""
    if target.rung.spec is not None:
        return target
    trust = launcher.profile.trust_reported
    options = candidates(launcher, target)
    if len(options) == 1 and options[0].name and not target.name:
        return _because(options[0], "the profile's named rung for this triple")
    measured = [option for option in options if launcher.history(option).passes(trust)]
    admitted = {str(option.rung): option for option in measured if refusal(launcher, option) is None}
    if not admitted:
        return min(measured, key=lambda option: len(option.rung.speculation.types), default=target)
    record, why = pick_variant([record for one in admitted.values() if (record := launcher.decide(one).record)])
    blocked = [launcher.history(option).damaged for option in options if option not in measured]
    return _because(admitted[record.rung], "; ".join([why, *(damaged[-1].problem for damaged in blocked if damaged)]))


def _because(target: Target, why: str) -> Target:
    return replace(target, why=f"{target.why}; {why}" if target.why else why)


def _first_error(checks: Iterable[Check]) -> GlmlaunchError | None:
    return next((check.error for check in checks if check.error), None)
