"""The prompts and lengths of one audit, fitted to the window."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from glmlaunch.audit import prompts
from glmlaunch.audit.endpoint import Endpoint, Prompt, Request
from glmlaunch.audit.options import PLAIN_CHECKS, Options
from glmlaunch.audit.prompts import COPY, Question
from glmlaunch.errors import BadInput

SMALLEST_WINDOW = 256
SPARE_TOKENS = 8
MOST_OWN_PROMPTS = 64
_USUAL_TOKENS, _FEWEST_TOKENS = 256, 64
_ASSUMED_WINDOW = 4096


@dataclass(frozen=True)
class Text:
    """One prompt whose answer is compared. `name` is its kind and its number among those."""

    name: str
    question: Question
    tokens: int

    @property
    def kind(self) -> str:
        return self.question.kind


class Agenda:
    """What one audit asks.

    `own_window` and `slots` are the speculating server's, if known. What both must answer fits in `window`.
    """

    def __init__(
        self,
        options: Options,
        window: int | None,
        slots: int | None,
        plain_window: int | None = None,
        *,
        speculates: bool = True,
    ) -> None:
        self.options = options
        self.speculates = speculates
        self.checks = options.checks if speculates else options.checks & PLAIN_CHECKS
        self.own_window = window
        self.slots = slots
        self.window = min(filter(None, (window, plain_window)), default=_ASSUMED_WINDOW)
        if self.window < SMALLEST_WINDOW:
            raise BadInput(
                f"Each request gets a context of {self.window} tokens, which is too small for an audit.",
                f"It needs {SMALLEST_WINDOW} or more: raise the context, or lower --parallel.",
            )
        self.warnings: list[str] = []
        self.texts = self._texts()
        self._prompts: dict[Text, Prompt] = {}

    def capped(self, tokens: int) -> int:
        return min(tokens, self.window // 2)

    def fitted(self, prompt: Prompt, tokens: int) -> Prompt:
        """The end of `prompt`, where all of it would leave no room for the answer."""
        room = self.window - tokens - SPARE_TOKENS
        # Without a tokenizer, only one character to a token is safe.
        return prompt if isinstance(prompt, Question) else prompt[-room:]

    def request(self, server: Endpoint, text: Text, tokens: int | None = None) -> Request:
        """Both servers get the first one's tokens, so that a template with the date in it changes nothing."""
        if text not in self._prompts:
            whole = server.chat(text.question)
            self._prompts[text] = self.fitted(whole, text.tokens)
            if self._prompts[text] != whole and text.question in self.options.questions:
                self.warnings.append(f"Prompt {text.name} is too long for the context, so only its end was used.")
        return Request(self._prompts[text], min(tokens or text.tokens, text.tokens))

    @property
    def digest(self) -> str:
        """Equal for two audits that asked the same."""
        asked = [(text.question.messages, text.tokens) for text in self.texts]
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:12]

    def _texts(self) -> list[Text]:
        own, wanted = self._sampled(self.options.questions), self.options.positions
        open_count = sum(question.kind != COPY for question in own)
        length = self.capped(max(math.ceil(wanted / open_count), _FEWEST_TOKENS) if open_count else _USUAL_TOKENS)
        chosen: list[Question] = []
        for question in chain(own, prompts.open_ended()):
            if len(chosen) >= len(own) and length * sum(each.kind != COPY for each in chosen) >= wanted:
                break
            chosen.append(question)
        seen: Counter[str] = Counter()
        texts = []
        for question in (*chosen, prompts.COPY_QUESTION):
            seen[question.kind] += 1
            tokens = self.capped(_USUAL_TOKENS) if question.kind == COPY else length
            texts.append(Text(f"{question.kind} {seen[question.kind]}", question, tokens))
        return texts

    def _sampled(self, questions: Sequence[Question]) -> list[Question]:
        distinct = list(dict.fromkeys(questions))
        if len(distinct) <= MOST_OWN_PROMPTS:
            return distinct
        self.warnings.append(f"Only {MOST_OWN_PROMPTS} of the {len(distinct):,} prompts are used, picked evenly.")
        return [distinct[index * len(distinct) // MOST_OWN_PROMPTS] for index in range(MOST_OWN_PROMPTS)]
