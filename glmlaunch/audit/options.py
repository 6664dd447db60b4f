"""What an operator can choose about an audit."""

import re
from dataclasses import dataclass

from glmlaunch.audit.prompts import Question
from glmlaunch.errors import BadInput, did_you_mean

CHECKS = (
    "identity", "divergence", "replay", "ignore_eos", "stop", "long_prompt", "concurrency", "tool_call", "acceptance",
    "payoff", "fidelity",
)  # fmt: skip
# All others judge speculation.
PLAIN_CHECKS = frozenset({"long_prompt", "tool_call", "fidelity"})
DEFAULT_FAIL_GAP = 2.0
LEAST_POSITIONS = 1024


@dataclass(frozen=True)
class Options:
    """How to audit.

    `questions` replace the built-in open-ended ones. `drafts` are the draft lengths to compare. `depth` is the
    tokens in the window where fidelity is measured.
    """

    checks: frozenset[str] = frozenset(CHECKS)
    questions: tuple[Question, ...] = ()
    positions: int = LEAST_POSITIONS
    fail_gap: float = DEFAULT_FAIL_GAP
    fail_rate: float | None = None
    drafts: tuple[int, ...] = ()
    depth: int | None = None
    timeout_s: float = 1800


def choose_checks(only: str | None, skip: str | None) -> frozenset[str]:
    chosen = (_check_names(only) if only is not None else frozenset(CHECKS)) - _check_names(skip or "")
    if not chosen:
        raise BadInput("--only and --skip leave no check to run.", f"The checks are {', '.join(CHECKS)}.")
    return chosen


def _check_names(text: str) -> frozenset[str]:
    names = [name.replace("-", "_") for name in _items(text.lower())]
    for name in names:
        if name not in CHECKS:
            raise BadInput(f"There is no check '{name}'.", f"{did_you_mean(name, CHECKS)}Checks: {', '.join(CHECKS)}.")
    return frozenset(names)


def parse_drafts(text: str) -> tuple[int, ...]:
    items = _items(text)
    if not items or not all(re.fullmatch(r"[0-9]{1,3}", item) and int(item) for item in items):
        raise BadInput(f"--draft {text} is not a list of draft lengths.", "Give numbers from 1 up: --draft 1,2,3,4")
    return tuple(sorted(set(map(int, items))))


def parse_rate(text: str) -> float:
    """A share, typed as `0.01` or `1%`."""
    match = re.fullmatch(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e-?[0-9]+)?)\s*(%?)", text.strip().lower())
    rate = float(match[1]) / (100 if match[2] else 1) if match else None
    if rate is None or rate > 1:
        raise BadInput(f"--fail-rate {text} is not a share between 0 and 1.", "Write it as 0.01 or as 1%.")
    return rate


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()
