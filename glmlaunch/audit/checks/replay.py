"""`replay`: does one request get one answer, sent twice, from the prompt cache and without it?"""

from dataclasses import dataclass, replace
from typing import Any

from glmlaunch.audit.agenda import Agenda, Text
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.reply import Reply, first_difference, made_no_draft, shared_length
from glmlaunch.audit.result import Check, no_draft, plain_does_too

TWICE, CACHED = "sent twice", "from the prompt cache"
_TOKENS = 96
# Before speculation is blamed, plain decode gets this many rounds to show the same fault.
_PLAIN_ROUNDS = 3


@dataclass(frozen=True)
class Repeat:
    text: Text
    way: str
    first: Reply
    again: Reply

    @property
    def parts_at(self) -> int | None:
        return first_difference(self.first, self.again)

    @property
    def wobble(self) -> float:
        """The most that one token's log-probability moved between the two runs."""
        shared = shared_length(self.first.units, self.again.units)
        pairs = list(zip(self.first.top, self.again.top, strict=False))[:shared]
        return max((abs(one[token] - other[token]) for one, other in pairs for token in one.keys() & other), default=0)


class Replay(Trial):
    label = "replay"
    serves = ("replay",)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.texts = list(dict.fromkeys([*agenda.texts[:2], agenda.texts[-1]]))
        self.repeats: list[Repeat] = []
        self.references: list[Repeat] | None = None
        self.gaps: dict[tuple[Text, str], float] = {}

    @property
    def work(self) -> Work:
        return Work.total(Work(2 * len(text.question.text) // 3, 3 * _TOKENS) for text in self.texts)

    @property
    def _splits(self) -> list[Repeat]:
        return [repeat for repeat in self.repeats if repeat.parts_at is not None]

    def speculative(self, server: Endpoint) -> None:
        self.repeats = self._round(server, top=0)

    def plain(self, server: Endpoint) -> None:
        references: list[Repeat] = []
        for _ in range(_PLAIN_ROUNDS if self._splits else 0):
            if all(repeat.parts_at is None for repeat in references):
                references += self._round(server, top=2)
        for split in self._splits:
            prompt, at = self.agenda.request(server, split.text).prompt, split.parts_at or 0
            one, other = split.first.tokens or [], split.again.tokens or []
            if isinstance(server, Native) and isinstance(prompt, list) and at < min(len(one), len(other)):
                gaps = [server.choice(prompt + one[:at], tokens[at], cached=False)[1] for tokens in (one, other)]
                self.gaps[split.text, split.way] = max(gaps)
        self.references = references

    def _round(self, server: Endpoint, top: int) -> list[Repeat]:
        repeats = []
        for text in self.texts:
            request: Request = replace(self.agenda.request(server, text, _TOKENS), top=top)
            first = server.ask(request)
            repeats.append(Repeat(text, TWICE, first, server.ask(request)))
            repeats.append(Repeat(text, CACHED, first, server.ask(replace(request, cached=True))))
        return repeats

    def judge(self) -> Check:
        figures: dict[str, Any] = {
            "repeats": len(self.repeats),
            "differences": [{"prompt": s.text.name, "way": s.way, "position": s.parts_at} for s in self._splits],
        }
        if not self._splits:
            if made_no_draft(repeat.again for repeat in self.repeats):
                return no_draft(figures)
            return Check("pass", f"{len(self.texts)} requests got the same answer, {TWICE} and {CACHED}", figures)
        blamed = [split for split in self._splits if not self._is_noise(split)]
        split = (blamed or self._splits)[0]
        fault = f"{split.text.name}, {split.way}, got another answer from position {split.parts_at} on"
        if self.references is None:
            return Check("warn", f"{fault}; plain decode was not asked, so speculation may not be the cause", figures)
        if blamed:
            return Check("fail", f"{fault}, where plain decode repeats itself", figures)
        if any(repeat.parts_at is not None for repeat in self.references):
            return plain_does_too(f"a request {split.way} can get another answer", figures)
        return Check("pass", f"{fault}, but both tokens there are about equally likely", figures)

    def _is_noise(self, split: Repeat) -> bool:
        """The cache changes how the prompt is batched. That moves plain decode too, if not always across a tie."""
        alike = [repeat for repeat in self.references or [] if repeat.way in (split.way, TWICE)]
        if any(repeat.parts_at is not None for repeat in alike):
            return True
        gap = self.gaps.get((split.text, split.way))
        return gap is not None and gap < 2 * max((repeat.wobble for repeat in alike), default=0)
