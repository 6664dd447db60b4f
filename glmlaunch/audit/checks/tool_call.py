"""`tool_call`: does a streamed chat request with a tool give a well-formed call, as plain decode does?"""

import json
from dataclasses import dataclass, field
from typing import Any

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint
from glmlaunch.audit.meter import Work
from glmlaunch.audit.openai import CHAT, OpenAI
from glmlaunch.audit.reply import timing_fields
from glmlaunch.audit.result import Check, Status, no_draft
from glmlaunch.engine.client import GREEDY, RequestFailed, well_formed

TOOL, ARGUMENT = "send_message", "text"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": "Send a text message to the harbour office.",
            "parameters": {
                "type": "object",
                "properties": {ARGUMENT: {"type": "string", "description": "The message, word for word."}},
                "required": [ARGUMENT],
            },
        },
    }
]
# The argument is long enough for n-gram speculation to draft it from the prompt.
_ASK = (
    f"Use the {TOOL} tool to send exactly this text: The ferry from the island will be forty minutes late tonight "
    "because of fog, so please keep the gate on the north pier open until we have all come ashore."
)
_TOKENS = 384
# A model that calls no tool when free to choose is told to.
_CHOICES = ("auto", "required")


@dataclass
class Attempt:
    """One streamed answer, with its calls put together from their pieces."""

    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    finish: str | None = None
    drafted: int | None = None
    error: str | None = None

    @property
    def problem(self) -> str | None:
        if self.error:
            return f"the request failed: {self.error}"
        if not self.calls:
            return "it makes no call"
        for call in self.calls.values():
            if call["name"] != TOOL:
                return f"it calls {call['name'][:40]!r}, which was not offered as a tool"
            try:
                arguments = json.loads(call["arguments"])
            except ValueError:
                return f"the arguments are not JSON: {call['arguments'][-60:]!r}"
            if not isinstance(arguments, dict) or not isinstance(arguments.get(ARGUMENT), str):
                return f"the arguments lack {ARGUMENT}: {call['arguments'][:60]!r}"
        return None if self.finish in ("tool_calls", "stop") else f"the answer ends with finish_reason {self.finish}"


class ToolCall(Trial):
    label = "tool call"
    serves = ("tool_call",)
    work = Work(400, 100)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.attempts: dict[str, Attempt] = {}
        self.references: dict[str, Attempt] = {}

    def speculative(self, server: Endpoint) -> None:
        for choice in _CHOICES:
            self.attempts[choice] = self._attempt(server, choice)
            if not self.attempts[choice].problem:
                break

    def plain(self, server: Endpoint) -> None:
        self.references = {choice: self._attempt(server, choice) for choice in self.attempts}

    def _attempt(self, server: Endpoint, choice: str) -> Attempt:
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": _ASK}],
            "tools": _TOOLS,
            "tool_choice": choice,
            "max_tokens": self.agenda.capped(_TOKENS),
            "temperature": 0,
        }
        if not isinstance(server, OpenAI) or server.has_timings:
            body |= GREEDY | {"ignore_eos": False, "chat_template_kwargs": {"enable_thinking": False}}
        attempt = Attempt()
        try:
            with well_formed():
                for event in server.events(CHAT, body):
                    _add(attempt, event)
        except RequestFailed as error:
            if error.status is None:
                raise
            attempt.error = error.message
        return attempt

    def judge(self) -> Check:
        good = [choice for choice, attempt in self.references.items() if not attempt.problem]
        if self.references and not good:
            first = next(iter(self.references.values()))
            problem = first.problem if first.error or first.calls else "it answers in text"
            return Check("skipped", f"plain decode makes no call to compare with: {problem}", tried=True)
        choice = good[0] if good else list(self.attempts)[-1]
        attempt = self.attempts[choice]
        figures = {"tool_choice": choice, "calls": list(attempt.calls.values())}
        if not attempt.problem:
            if attempt.drafted == 0 and self.agenda.speculates:
                return no_draft(figures)
            same = good and attempt.calls == self.references[choice].calls
            return Check("pass", f"a well-formed call{', the same as plain decode makes' if same else ''}", figures)
        if good:
            return Check("fail", f"{attempt.problem}, where plain decode makes a well-formed call", figures)
        status: Status = "warn" if attempt.calls and attempt.finish != "length" else "skipped"
        if not self.agenda.speculates:
            return Check(status, attempt.problem, figures, tried=True)
        return Check(status, f"{attempt.problem}; plain decode was not asked, so it may do the same", figures)


def _add(attempt: Attempt, event: dict[str, Any]) -> None:
    attempt.drafted = timing_fields(event).get("drafted", attempt.drafted)
    for choice in event.get("choices") or []:
        attempt.finish = choice.get("finish_reason") or attempt.finish
        for piece in (choice.get("delta") or {}).get("tool_calls") or []:
            call = attempt.calls.setdefault(piece.get("index", 0), {"name": "", "arguments": ""})
            for key in call:
                call[key] += (piece.get("function") or {}).get(key) or ""
