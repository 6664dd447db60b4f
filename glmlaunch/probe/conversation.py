"""Hold a conversation as a client would, to see what the server reads twice and whether it can call tools."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from glmlaunch.core.conversation import Conversation, Reuse, Tools
from glmlaunch.core.flags import Setting
from glmlaunch.engine.client import GREEDY, Client, RequestFailed, well_formed
from glmlaunch.launch.conversation import template_files
from glmlaunch.launch.launcher import Prepared
from glmlaunch.probe import prompts

Message = dict[str, Any]

_SHORTEST_WINDOW = 256
_OPENING_TOKENS, _REPLY_TOKENS, _CALL_TOKENS = 320, 4, 48
_TOOL, _HARBOUR, _TIDE = "look_up_tide", "Skarsvik", "High water is at 14:07."
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL,
            "description": "Give the time of the next high water.",
            "parameters": {
                "type": "object",
                "properties": {"harbour": {"type": "string", "enum": [_HARBOUR]}},
                "required": ["harbour"],
            },
        },
    }
]
_ASK_FOR_A_CALL = {"role": "user", "content": "When is high water? Use the tool."}
# Mistral's templates take only ids of nine letters and digits.
_CALL_ID = "call00001"
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": _CALL_ID,
            "type": "function",
            "function": {"name": _TOOL, "arguments": json.dumps({"harbour": _HARBOUR})},
        }
    ],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": _TIDE}
_SIDE_REQUEST = [{"role": "user", "content": "Give a short title for a chat about tides."}]
# Once the server has read this much of a long prompt again, it has lost it, and the rest would only cost time.
_PROOF_OF_LOSS = 2048
_SLOT_ACTION_S = 5


class Conversing:
    """The conversation of one probe. `found` grows as it goes. A server that ends is raised as RequestFailed."""

    def __init__(self, prepared: Prepared, show: Callable[[str], None], *, can_save: bool) -> None:
        self.command, self.show, self.can_save = prepared.command, show, can_save
        self.found: Conversation | None = None

    def run(self, client: Client, held: list[int]) -> None:
        """`held` are the tokens of the long conversation that the server has just had, if any."""
        if self.command.window < _SHORTEST_WINDOW:
            self.found = Conversation()
            return
        self.client = client
        self.show("a conversation")
        at_depth = self._reuse_of_the_whole_window(held) if held else None
        try:
            messages, asked = self._open(seed=1)
            next_turn = self._turn(messages, asked)
            self._ask(_SIDE_REQUEST)
            after_side = self._turn(messages, asked)
        except RequestFailed as error:
            _raise_unless_refused(error)
            self.found = Conversation(tools="error", template_files=template_files(self.command))
            return
        self.show("a tool call")
        self.found = Conversation(
            tools=self._tools(),
            takes_late_system_message=self._takes_late_system_message(),
            reuse=Reuse(
                next_turn=next_turn,
                after_side_request=after_side if at_depth is None else min(after_side, at_depth),
                after_restart=self._reuse_after_a_restore() if self.can_save else None,
            ),
            template_files=template_files(self.command),
        )

    def _ask(self, messages: list[Message], tokens: int = _REPLY_TOKENS, **options: Any) -> dict[str, Any]:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, **options}
        return dict(self.client.post("/v1/chat/completions", body))

    def _open(self, seed: int, **options: Any) -> tuple[list[Message], list[int]]:
        """The messages of a new conversation after its first turn, and the length of each prompt so far."""
        tokens = self.client.tokenize(prompts.filler(_OPENING_TOKENS, seed))
        opening = tokens[: min(_OPENING_TOKENS, self.command.window // 8)]
        with well_formed():
            text = self.client.post("/detokenize", {"tokens": opening})["content"]
        messages, asked = list[Message](), list[int]()
        self._turn(messages, asked, text, **options)
        return messages, asked

    def _turn(self, messages: list[Message], asked: list[int], text: str = "Go on.", **options: Any) -> float:
        """Add a turn to both lists. Returns the share of the earlier prompt that was not read again."""
        messages.append({"role": "user", "content": text})
        answer = self._ask(messages, **options)
        with well_formed():
            total = answer["usage"]["prompt_tokens"]
            reused = _share(total - answer["timings"]["prompt_n"], asked[-1]) if asked else 0
        # Clients drop an answer's reasoning or trim it, so the server must be able to go back to before the answer.
        messages.append({"role": "assistant", "content": "Noted."})
        asked.append(total)
        return reused

    def _reuse_of_the_whole_window(self, held: list[int]) -> float:
        """A prompt cache that keeps a short conversation can be too small for a long one."""
        self.client.complete(self.client.tokenize(_SIDE_REQUEST[0]["content"]), 1, cache_prompt=True)
        body = GREEDY | {"prompt": [*held, held[0]], "n_predict": 1, "cache_prompt": True, "return_progress": True}
        with contextlib.closing(self.client.stream("/completion", body)) as events, well_formed():
            for event in events:
                if event.get("stop"):
                    return _share(len(held) + 1 - event["timings"]["prompt_n"], len(held))
                progress = event.get("prompt_progress")
                if progress and progress["processed"] - progress["cache"] >= _PROOF_OF_LOSS:
                    return _share(progress["cache"], len(held))
        raise RequestFailed("/completion broke off")

    def _tools(self) -> Tools | None:
        """None where the window is too small to tell."""
        with well_formed():
            # Some models have a second template for tools. The stand-in for a missing one does not mention them.
            props = self.client.get("/props")
            if "tool" not in (props.get("chat_template_tool_use") or props.get("chat_template", "")):
                return "unsupported"
        whole: list[Message] = [_ASK_FOR_A_CALL, _CALL, _RESULT]
        try:
            offered, answered = self._prompt([_ASK_FOR_A_CALL]), self._prompt(whole)
            if _TOOL not in offered:
                return "unsupported"
            if len(self.client.tokenize(answered)) + _CALL_TOKENS >= self.command.window:
                return None
            no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
            answer = self._ask([_ASK_FOR_A_CALL], _CALL_TOKENS, tools=_TOOLS, tool_choice="required", **no_thinking)
            self._ask(whole, 1, tools=_TOOLS)
        except RequestFailed as error:
            _raise_unless_refused(error)
            return "error"
        with well_formed():
            choice = answer["choices"][0]
            if choice["message"].get("tool_calls"):
                return "ok"
            wrote_a_call = _HARBOUR in (choice["message"].get("content") or "") and choice["finish_reason"] != "length"
        # The model did not get to a call. The server parses calls in the form in which the template writes them.
        writes_calls = answered.count(_HARBOUR) > offered.count(_HARBOUR) and _TIDE in answered
        return "ok" if writes_calls and not (wrote_a_call or self.command.is_on(Setting.NO_PARSING)) else "unparsed"

    def _prompt(self, messages: list[Message]) -> str:
        with well_formed():
            return str(self.client.post("/apply-template", {"messages": messages, "tools": _TOOLS})["prompt"])

    def _takes_late_system_message(self) -> bool:
        later = [{"role": "assistant", "content": "Tides"}, {"role": "system", "content": "Be brief."}, *_SIDE_REQUEST]
        try:
            self._ask([*_SIDE_REQUEST, *later], 1)
        except RequestFailed as error:
            _raise_unless_refused(error)
            return False
        return True

    def _reuse_after_a_restore(self) -> float | None:
        """Another prompt takes the slot and its checkpoints, as a restart would. None if the slot can't be saved."""
        try:
            messages, asked = self._open(seed=2, id_slot=0)
            self.client.slot_action(0, "save", "conversation", _SLOT_ACTION_S)
            self.client.complete("~", 1, id_slot=0)
            self.client.slot_action(0, "restore", "conversation", _SLOT_ACTION_S)
            return self._turn(messages, asked, id_slot=0)
        except RequestFailed as error:
            if not error.timed_out:
                _raise_unless_refused(error)
            return None


def _share(reused: int, earlier: int) -> float:
    return round(min(max(reused / earlier, 0), 1), 3)


def _raise_unless_refused(error: RequestFailed) -> None:
    """A server that answers with an error is still well. One that gives no answer fails the probe."""
    if error.status is None:
        raise error
