"""`concurrency`: do requests that join, leave and reuse a slot get their own text?"""

import threading
from dataclasses import dataclass, replace
from functools import partial

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.texts import teacher_force
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.prompts import PASSAGES
from glmlaunch.audit.reply import Reply, made_no_draft, shared_length
from glmlaunch.audit.result import Check, no_draft, plain_does_too
from glmlaunch.host.background import in_background

_MOST_SLOTS = 4
_FIRST, _LEAVER = 0, 1
_LONG_TOKENS, _SHORT_TOKENS, _LEAVES_AFTER = 160, 48, 8
# So many characters in common are no chance.
_TELLING = 24


@dataclass
class Answer:
    """One request's replies, alone and in company. `gap` is the worst of the latter under plain decode."""

    request: Request
    alone: Reply
    together: Reply
    leaves: bool
    gap: float | None = None

    @property
    def differs(self) -> bool:
        alone, together = self.alone.text, self.together.text
        return not alone.startswith(together) if self.leaves else alone != together


class Concurrency(Trial):
    label = "concurrency"
    serves = ("concurrency",)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.slots = agenda.slots and min(agenda.slots, _MOST_SLOTS)
        self.requests: list[Request] = []
        self.answers: list[Answer] = []
        self.references: list[Answer] = []

    @property
    def work(self) -> Work:
        return Work(800, 1000) if (self.slots or 1) > 1 else Work()

    def speculative(self, server: Endpoint) -> None:
        if not self.slots or self.slots < 2:
            return
        for index, passage in enumerate(PASSAGES[: self.slots + 2]):
            # Text to copy gives every kind of speculation a draft, and leaves no near ties for batching to flip.
            start = " ".join(passage.split()[:4])
            tokens = self.agenda.capped(_LONG_TOKENS if index <= _LEAVER else _SHORT_TOKENS + 7 * index)
            prompt = self.agenda.fitted(server.raw(f"{passage}\n{passage}\n{start}"), tokens)
            # The first keeps its slot throughout; the others take turns in the rest.
            self.requests.append(Request(prompt, tokens, slot=index and 1 + (index - 1) % (self.slots - 1)))
        self.answers = self._run(server)

    def plain(self, server: Endpoint) -> None:
        if not any(answer.differs for answer in self.answers):
            return
        if self.slots and (server.slots or 0) >= self.slots:
            self.references = self._run(server)
        for answer in (*self.answers, *self.references):
            prompt, reply = answer.request.prompt, answer.together
            if answer.differs and isinstance(server, Native) and isinstance(prompt, list) and reply.tokens:
                # A stream leaves out tokens that are part of a character.
                misses = teacher_force(server, prompt, reply.tokens) if len(reply.tokens) == reply.count else []
                answer.gap = max((miss.gap for miss in misses), default=0)

    def _run(self, server: Endpoint) -> list[Answer]:
        alone = [server.ask(replace(request, slot=0)) for request in self.requests]
        under_way = [threading.Event() for _ in self.requests]

        def join(index: int) -> Reply:
            try:
                if index != _FIRST:
                    under_way[_FIRST if index == _LEAVER else _LEAVER].wait()
                if index > _LEAVER:
                    return server.ask(self.requests[index])
                return _streamed(server, self.requests[index], under_way[index], leaves=index == _LEAVER)
            finally:
                under_way[index].set()

        # A pool's threads are awaited at exit, so Ctrl-C would have to wait for a slow server's answers.
        pending = [in_background(partial(join, index)) for index in range(len(self.requests))]
        together = [each.result() for each in pending]
        triples = enumerate(zip(self.requests, alone, together, strict=True))
        return [Answer(request, one, other, leaves=index == _LEAVER) for index, (request, one, other) in triples]

    def judge(self) -> Check:
        if not self.answers:
            unknown = "the server does not say how many slots it has; give them with --slots"
            return Check("skipped", "the server has one slot" if self.slots else unknown)
        differing = sum(answer.differs for answer in self.answers)
        figures = {"slots": self.slots, "requests": len(self.answers), "differing": differing}
        if fault := self._fault(self.answers):
            return plain_does_too(fault, figures) if self._fault(self.references) else Check("fail", fault, figures)
        if differing:
            drift = f"{differing} of {len(self.answers)} answers change when requests run together"
            if any(answer.differs for answer in self.references):
                return Check("pass", f"each request got its own text; {drift}, also without speculation", figures)
            return Check("warn", f"{drift}, but none got another request's text", figures)
        if made_no_draft(answer.together for answer in self.answers):
            return no_draft(figures)
        if len({answer.alone.text[:_TELLING] for answer in self.answers}) < 2:
            return Check("skipped", "the model answers all prompts alike, so a mix-up would not show", figures)
        return Check("pass", f"{len(self.answers)} requests in {self.slots} slots got their own text", figures)

    def _fault(self, answers: list[Answer]) -> str | None:
        for number, answer in enumerate(answers, start=1):
            if not answer.differs:
                continue
            text, own = answer.together.text, answer.alone.text
            shared = shared_length(text, own)
            for other_number, other in enumerate(answers, start=1):
                if shared < min(_TELLING, len(text)) <= shared_length(text, other.alone.text):
                    return f"request {number} got the text of request {other_number}"
            if shared == len(text) and not answer.leaves:
                return f"request {number} is cut short when it runs beside others"
            if answer.gap is not None and answer.gap > self.agenda.options.fail_gap:
                return f"beside others, request {number} strays from its own text by {answer.gap:.2f} nats"
        return None


def _streamed(server: Endpoint, request: Request, under_way: threading.Event, *, leaves: bool) -> Reply:
    pieces: list[Reply] = []
    with server.streaming(request) as stream:
        for piece in stream:
            pieces.append(piece)
            under_way.set()
            if leaves and len(pieces) >= _LEAVES_AFTER:
                break
    tokens = [token for piece in pieces for token in piece.tokens or []]
    return replace(pieces[-1] if pieces else Reply(), text="".join(piece.text for piece in pieces), tokens=tokens)
