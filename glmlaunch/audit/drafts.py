"""Which draft length is fastest."""

from collections.abc import Mapping
from typing import Any

from glmlaunch.audit.agenda import Text
from glmlaunch.audit.checks.speed import by_name, gain, speeds
from glmlaunch.audit.reply import Reply, first_difference
from glmlaunch.core.rung import Rung
from glmlaunch.core.stats import speed_ratio
from glmlaunch.gate.speed import is_clear

Replies = Mapping[Text, Reply]


def compare_lengths(results: Mapping[Rung, Replies | str], plain: Replies) -> dict[str, Any]:
    """A rung's result is its replies, or why it has none. `best_draft_significant` is against the runner-up."""
    rows = []
    ranked: list[tuple[float, int, Replies]] = []
    for rung, replies in results.items():
        row: dict[str, Any] = {"draft": rung.speculation.draft_length, "rung": str(rung)}
        if isinstance(replies, str):
            row["error"] = replies
        elif figures := gain(by_name(replies), by_name(plain)):
            same = all(first_difference(replies[text], plain[text]) is None for text in replies)
            row |= figures | {"identical": same}
            ranked.append((figures["ratio"], row["draft"], replies))
        else:
            row["error"] = "its answers were too short to time"
        rows.append(row)
    ranked.sort(key=lambda entry: -entry[0])
    lead = speed_ratio(*(speeds(by_name(replies)) for _, _, replies in ranked[:2])) if len(ranked) > 1 else None
    return {
        "draft_lengths": rows,
        "best_draft": ranked[0][1] if ranked else None,
        "best_draft_significant": bool(lead and lead.significant and is_clear(lead)),
    }
