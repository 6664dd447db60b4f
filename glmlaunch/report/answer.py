"""What a report opens with: which launch to run, how fast it is, and what it passed."""

from collections.abc import Iterator

from glmlaunch.core.conversation import Conversation
from glmlaunch.gate.speed import Goal, Scale
from glmlaunch.launch.ladder import Row
from glmlaunch.report.facts import Facts, Pick, public_settings


def questions(facts: Facts, pick: Pick) -> Iterator[tuple[str, str]]:
    row, found = pick.row, pick.row.conversation or Conversation()
    yield "Which launch?", "\n".join([str(row.target), *public_settings(row.target.overlay)])
    if all(record.quick for record in pick.own.passes):
        yield "Was its whole window tested?", "No, it has had only quick probes. Run glmlaunch probe on it first."
    if pick.goal is Goal.CHAT:
        yield "How fast is a chat?", _speed(facts, pick, Goal.CHAT)
    yield "How long is a session?", _speed(facts, pick, Goal.AGENT) if row.session else "No probe has timed one."
    yield "Are its answers right?", _answers(row)
    tools = {None: "No probe has tested them.", "ok": "Yes, they passed."}
    yield "Do tool calls work?", tools.get(found.tools, f"No ({found.tools}). The warnings below say what would help.")
    reuse = f"{'No' if 'reuse' in found.lacks else 'Yes'}, it reused {found.reuse.describe()}."
    yield "Is the prompt reused?", "No probe has tested that." if found.reuse.next_turn is None else reuse


def _speed(facts: Facts, pick: Pick, goal: Goal) -> str:
    gain = next((gain for gain in facts.gains if gain.row is pick.row and gain.goal is goal), None)
    if gain is None or gain.own.target == gain.baseline.target:
        why = f"It is {gain.baseline.baseline_name}" if gain else "Run glmlaunch tune to compare it with the default"
        return f"{Scale.of([pick.own], goal).describe(pick.own)}. {why}."
    doubt = "" if gain.ratio.significant else " Two loads of one launch can differ by that much."
    return f"{gain.describe()}: {gain.ratio.value:.2f} times as fast.{doubt}"


def _answers(row: Row) -> str:
    checked = row.record and row.record.setup.check_output and not row.record.reported
    probe = "They passed the probe's checks." if checked else "No probe has checked them."
    return f"{probe} The audit's verdict is {row.audit.verdict}." if row.audit else f"{probe} No audit has been run."
