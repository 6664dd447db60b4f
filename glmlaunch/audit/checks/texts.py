"""The long answers that identity, divergence, acceptance and payoff are read from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glmlaunch.audit.agenda import Agenda, Text
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.prompts import Question
from glmlaunch.audit.reply import Reply, first_difference
from glmlaunch.probe.prompts import WARM_UP

_WARM_UP_TOKENS = 16
_TOKENS_BEFORE, _TOKENS_AFTER = 24, 8


@dataclass(frozen=True)
class Miss:
    """A committed token that is not plain decode's argmax, and the nats between the two."""

    position: int
    committed: int
    argmax: int
    gap: float


@dataclass(frozen=True)
class Excerpt:
    """The text around a position, with what each side has there."""

    before: str
    speculative: str
    plain: str
    after: str


def answer_texts(server: Endpoint, agenda: Agenda) -> dict[Text, Reply]:
    server.ask(Request(agenda.fitted(server.chat(Question.of("", WARM_UP)), _WARM_UP_TOKENS), _WARM_UP_TOKENS))
    replies = {}
    for number, text in enumerate(agenda.texts, start=1):
        server.meter.say(f"text {number} of {len(agenda.texts)}")
        replies[text] = server.timed(agenda.request(server, text))
    return replies


def teacher_force(server: Native, prompt: list[int], committed: list[int]) -> list[Miss]:
    """One token a request, so that each position is computed as plain decode would, and not in a batch."""
    misses = []
    for position, token in enumerate(committed):
        argmax, gap = server.choice(prompt + committed[:position], token, cached=position > 0)
        if argmax != token:
            misses.append(Miss(position, token, argmax, gap))
    return misses


class Texts(Trial):
    """The texts that both servers write.

    `noise` holds the misses of plain decode's own texts; it is measured once plain decode is seen to waver.
    """

    label = "texts"
    serves = ("identity", "divergence", "acceptance", "payoff")

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.replies: dict[Text, Reply] = {}
        self.references: dict[Text, Reply] = {}
        self.partings: dict[Text, tuple[int, Excerpt]] = {}
        self.wavers = False
        self.misses: dict[Text, list[Miss]] | None = None
        self.worst: dict[Text, Excerpt] = {}
        self.noise: dict[Text, list[Miss]] = {}

    @property
    def work(self) -> Work:
        return Work.total(Work(len(text.question.text) // 3, text.tokens) for text in self.agenda.texts)

    def speculative(self, server: Endpoint) -> None:
        self.replies = answer_texts(server, self.agenda)

    def plain(self, server: Endpoint) -> None:
        self.references = answer_texts(server, self.agenda)
        checks = self.agenda.options.checks
        if checks.isdisjoint({"identity", "divergence"}):
            return
        for text, reply in self.replies.items():
            if (at := first_difference(reply, self.references[text])) is not None:
                self.partings[text] = at, _excerpt(server, reply, at, self.references[text].units[at : at + 1])
        for text in self.partings:
            if not self.wavers:
                server.meter.expect(f"{text.name} again", text.tokens)
                again = server.timed(self.agenda.request(server, text))
                self.wavers = first_difference(again, self.references[text]) is not None
        if isinstance(server, Native) and "divergence" in checks:
            self._force(server)

    def _force(self, server: Native) -> None:
        """A text that plain decode gave too is its argmax at every position, so only the others are forced."""
        misses: dict[Text, list[Miss]] = {text: [] for text in self.replies}
        if self.partings:
            server.meter.expect("teacher forcing", sum(text.tokens for text in self.partings))
        for text, (parted_at, _) in self.partings.items():
            misses[text] = self._forced(server, text, self.replies[text])
            if not misses[text]:
                self.wavers |= parted_at < min(self.replies[text].count, self.references[text].count)
                continue
            self.wavers |= misses[text][0].position != parted_at
            worst = max(misses[text], key=lambda miss: miss.gap)
            self.worst[text] = _excerpt(server, self.replies[text], worst.position, [worst.argmax])
        if self.wavers:
            server.meter.expect("its own noise", self.work.decode)
            self.noise = {text: self._forced(server, text, reply) for text, reply in self.references.items()}
        self.misses = misses

    def _forced(self, server: Native, text: Text, reply: Reply) -> list[Miss]:
        prompt = self.agenda.request(server, text).prompt
        assert isinstance(prompt, list)
        return teacher_force(server, prompt, reply.tokens or [])


def _excerpt(server: Endpoint, reply: Reply, at: int, instead: Sequence[Any]) -> Excerpt:
    units: Sequence[Any] = reply.units
    parts = units[max(at - _TOKENS_BEFORE, 0) : at], units[at : at + 1], instead, units[at + 1 : at + 1 + _TOKENS_AFTER]
    return Excerpt(*(server.detokenize(part) if isinstance(server, Native) else "".join(part) for part in parts))
