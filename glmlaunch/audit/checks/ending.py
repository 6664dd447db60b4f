"""`ignore_eos`, and finding a request that ends by itself."""

from dataclasses import replace

from glmlaunch.audit.agenda import SPARE_TOKENS, Agenda
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import CERTAIN, Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.openai import OpenAI
from glmlaunch.audit.prompts import SHORT_QUESTION
from glmlaunch.audit.reply import Reply
from glmlaunch.audit.result import Check, no_draft, plain_does_too

_LONGEST_ANSWER, _TOKENS_PAST_THE_END = 192, 48


def natural_ending(server: Endpoint, agenda: Agenda) -> tuple[Request, Reply]:
    """A request that a chat model answers briefly, and its reply, which may have run to the limit all the same."""
    tokens = agenda.capped(_LONGEST_ANSWER)
    prompt = agenda.fitted(server.chat(SHORT_QUESTION, thinking=False), tokens + _TOKENS_PAST_THE_END)
    request = Request(prompt, tokens, may_end=True)
    reply = server.ask(request)
    if reply.ended and isinstance(prompt, list) and reply.tokens:
        # With the same exchange before it, n-gram speculation too has an end token to draft.
        echo = replace(request, prompt=prompt + reply.tokens + prompt)
        fits = 2 * len(prompt) + reply.count + tokens + _TOKENS_PAST_THE_END + SPARE_TOKENS <= agenda.window
        if fits and (again := server.ask(echo)).ended:
            return echo, again
    return request, reply


def end_bias(server: Endpoint) -> dict[int, float]:
    """What makes any model end at once."""
    token = server.end_token() if isinstance(server, Native) else None
    return {} if token is None else {token: CERTAIN}


class IgnoreEos(Trial):
    label = "ignore_eos"
    serves = ("ignore_eos",)
    work = Work(400, 250)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.ends_at: int | None = None
        self.runs: list[tuple[Request, Reply]] = []
        self.references: list[Reply] = []

    def speculative(self, server: Endpoint) -> None:
        if isinstance(server, OpenAI) and not server.takes_ignore_eos:
            return
        request, reply = natural_ending(server, self.agenda)
        self.ends_at = reply.count if reply.ended else None
        requests = [replace(request, may_end=False, tokens=(self.ends_at or 0) + _TOKENS_PAST_THE_END)]
        if bias := end_bias(server):
            requests.append(Request(request.prompt, _TOKENS_PAST_THE_END, bias=bias))
        self.runs = [(request, server.ask(request)) for request in requests]

    def plain(self, server: Endpoint) -> None:
        if any(reply.count != request.tokens for request, reply in self.runs):
            self.references = [server.ask(request) for request, _ in self.runs]

    def judge(self) -> Check:
        if not self.runs:
            return Check("skipped", "the server refuses the option ignore_eos")
        if any(not reply.count and reply.text for _, reply in self.runs):
            return Check("skipped", "the server does not count the tokens of an answer")
        wrong = [index for index, (request, reply) in enumerate(self.runs) if reply.count != request.tokens]
        blamed = [i for i in wrong if not self.references or self.references[i].count == self.runs[i][0].tokens]
        request, reply = self.runs[(blamed or wrong or [0])[0]]
        figures = {"max_tokens": request.tokens, "tokens": reply.count, "would_end_at": self.ends_at}
        if wrong:
            fault = f"it gave {reply.count} tokens where ignore_eos asks for {request.tokens}"
            return Check("fail", fault, figures) if blamed else plain_does_too(fault, figures)
        if self.ends_at is None:
            pushed = ", though it rightly ignored a forced end token" if len(self.runs) > 1 else ""
            return Check("skipped", f"the model never tried to end{pushed}", figures, tried=True)
        if reply.drafted == 0:
            return no_draft(figures)
        detail = f"it gave all {request.tokens} tokens, though the answer would end after {self.ends_at}"
        return Check("pass", detail, figures)
