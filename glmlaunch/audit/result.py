"""What a check found, and what an audit found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from glmlaunch.core.measurement import Verdict

Status = Literal["pass", "warn", "fail", "skipped"]
NOT_ASKED, NO_SPECULATION = "not asked for", "the rung has no speculation"


@dataclass(frozen=True)
class Check:
    """The result of one check.

    `tried` marks a skipped check that ran and could have failed; one that did not lifts no veto.
    """

    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    tried: bool = False

    def to_json(self) -> dict[str, Any]:
        skipped = {"reason": self.detail, "tried": self.tried} if self.status == "skipped" else {}
        return {"status": self.status, "detail": self.detail, **skipped, **self.figures}


def no_draft(figures: dict[str, Any] | None = None) -> Check:
    return Check("skipped", "no draft was made", figures or {})


def plain_does_too(fault: str, figures: dict[str, Any] | None = None) -> Check:
    return Check("skipped", f"{fault}, but the same happens with plain decode", figures or {}, tried=True)


@dataclass
class Report:
    """The result of an audit.

    `doubts` are reasons why the audit says less than it should. `standing` are earlier failures not lifted.
    """

    subject: str
    checks: dict[str, Check]
    doubts: list[str] = field(default_factory=list)
    standing: list[str] = field(default_factory=list)
    measurement: str | None = None

    @property
    def failures(self) -> list[str]:
        failed = [f"{name}: {check.detail}" for name, check in self.checks.items() if check.status == "fail"]
        return failed + self.standing

    @property
    def verdict(self) -> Verdict:
        statuses = {check.status for check in self.checks.values()}
        if self.failures:
            return "fail"
        return "warn" if "warn" in statuses or "pass" not in statuses or self.doubts else "pass"

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "checks": {name: check.to_json() for name, check in self.checks.items()},
            "subject": self.subject,
            "failures": self.failures,
            "warnings": self.doubts,
            "measurement": self.measurement,
        }
