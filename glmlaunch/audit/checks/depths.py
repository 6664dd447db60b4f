"""`long_prompt`: does it still draft, and take a large `max_tokens`, deep in the window, and stay sound after?"""

from dataclasses import dataclass, field
from typing import Any

from glmlaunch.audit.agenda import SPARE_TOKENS, Agenda
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import CERTAIN, Endpoint, Native, Prompt, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.prompts import PASSAGES, Question
from glmlaunch.audit.reply import Reply
from glmlaunch.audit.result import Check, no_draft, plain_does_too
from glmlaunch.core.measurement import Fidelity
from glmlaunch.core.passage import fidelity
from glmlaunch.engine.client import RequestFailed
from glmlaunch.probe.forcing import asking, follow
from glmlaunch.probe.output import LEFT_BEHIND, QUESTION, short_passage
from glmlaunch.probe.prompts import PROSE

_DEPTHS = (2304, 12544, 32768)
_SHALLOW = 128
_RUNS, _RUN_TOKENS = 3, 48
_DRILL_TOKENS = 96
_ROOM = _RUNS * _RUN_TOKENS + 2 * _DRILL_TOKENS + 2 * SPARE_TOKENS
_SHORTEST_LONG_PROMPT = 512
# A large max_tokens only has to be accepted, so the answer is ended at its first word.
_ANY_TEXT = (" ", "\n", "e", ".")


def depths_for(window: int | None) -> list[int]:
    """Past 2,048 and past 12,000 tokens, and as near the end of the window as leaves room for the answers."""
    if window is None:
        return list(_DEPTHS[:2])
    last = window - _ROOM
    return [depth for depth in _DEPTHS if depth + _ROOM <= last] + ([last] if last >= _SHORTEST_LONG_PROMPT else [])


@dataclass
class Level:
    """What happened at one depth. `refused` is about the large `max_tokens`, `broke` about the prompt itself."""

    depth: int
    max_tokens: int = 0
    refused: str | None = None
    broke: str | None = None
    runs: list[Reply] = field(default_factory=list)
    drill: Reply | None = None

    @property
    def drafted(self) -> int | None:
        counts = [reply.drafted for reply in (*self.runs, self.drill) if reply and reply.drafted is not None]
        return sum(counts) if counts else None

    @property
    def error(self) -> str | None:
        return self.broke or self.refused


class Depths(Trial):
    label = "long prompts"
    serves = ("long_prompt", "payoff")

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.window = agenda.own_window
        self.depths = depths_for(self.window)
        self.shallow = Level(_SHALLOW)
        self.levels: list[Level] = []
        self.references: dict[int, Level] = {}
        self.afterwards: Fidelity | None = None

    @property
    def work(self) -> Work:
        return Work(max(self.depths, default=0), len(self.depths) * _RUNS * _RUN_TOKENS)

    def speculative(self, server: Endpoint) -> None:
        if not self.depths:
            return
        if self.agenda.speculates:
            prompt = server.lengthened(None, _SHALLOW, Question.of("", PROSE))
            self.shallow.drill = server.ask(drill(server, prompt))
        ask, before = asking(server.client, **server.named), None
        if isinstance(server, Native):
            before = short_passage(ask, self.agenda.window, server.chat(Question.of("", QUESTION)))
        self.levels = self._descend(server, self.depths, drills=self.agenda.speculates)
        if before:
            self.afterwards = fidelity(before, follow(ask, before), "itself")

    def plain(self, server: Endpoint) -> None:
        if "payoff" not in self.agenda.options.checks and not any(level.error for level in self.levels):
            return
        depths = [depth for depth in self.depths if server.window is None or depth + _ROOM <= server.window]
        self.references = {level.depth: level for level in self._descend(server, depths, drills=False)}

    def _descend(self, server: Endpoint, depths: list[int], *, drills: bool) -> list[Level]:
        """Each prompt extends the last, so that no token is prefilled twice."""
        levels = []
        context: Prompt | None = None
        for depth in depths:
            server.meter.say(f"depth {depth:,}")
            window = min(filter(None, (self.window, server.window)), default=depth + 2048)
            levels.append(level := Level(depth, max_tokens=window - depth - SPARE_TOKENS))
            context = server.lengthened(context, depth, Question.of("", PROSE))
            try:
                context = self._open(server, level, context)
                for _ in range(_RUNS):
                    level.runs.append(server.timed(Request(context, _RUN_TOKENS, cached=True)))
                    context = server.continued(context, level.runs[-1])
                if drills and level.drafted == 0:
                    level.drill = server.ask(request := drill(server, context))
                    context = server.continued(request.prompt, level.drill)
            except RequestFailed as error:
                if error.status is None:
                    raise
                level.broke = error.message
        return levels

    @staticmethod
    def _open(server: Endpoint, level: Level, prompt: Prompt) -> Prompt:
        """Prefill `prompt` under the largest `max_tokens` that fits beside it."""
        tokens: list[int] = []
        try:
            with server.streaming(Request(prompt, level.max_tokens, cached=True, stop=_ANY_TEXT)) as pieces:
                for _, piece in zip(range(SPARE_TOKENS), pieces, strict=False):
                    tokens += piece.tokens or []
        except RequestFailed as error:
            if error.status is None:
                raise
            level.refused = error.message
        return server.continued(prompt, Reply(tokens=tokens))

    def judge(self, always_drafts: bool) -> Check:
        """`always_drafts`: whether every short prompt was drafted on."""
        if not self.levels:
            return Check("skipped", f"a context of {self.window:,} tokens has no room for a long prompt")
        figures: dict[str, Any] = {"window": self.window, "depths": [_figures(level) for level in self.levels]}
        if self.afterwards and self.afterwards.failed:
            return Check("fail", f"{LEFT_BEHIND} ({self.afterwards.describe()})", figures)
        # Where the window is unknown, a refusal may only mean that it is smaller.
        errors = [level for level in self.levels if level.error and (self.window or self._plain_took(level))]
        for level in errors:
            if level.depth not in self.references or self._plain_took(level):
                return Check("fail", _refusal(level), figures)
        reached = [level for level in self.levels if not level.broke]
        depths = ", ".join(f"{level.depth:,}" for level in reached)
        if not self.agenda.speculates:
            return Check("pass", f"it answers and takes a large max_tokens at {depths} tokens", figures)
        silent = [level for level in reached if level.drafted == 0]
        # Without token ids the drill can't be forced, and n-gram speculation may rightly have found nothing.
        forced = self.shallow.drafted and self.shallow.drill and self.shallow.drill.tokens is not None
        if silent and (forced or always_drafts):
            return Check("fail", f"it drafts on a short prompt, and not on one of {silent[0].depth:,} tokens", figures)
        if errors:
            return plain_does_too(_refusal(errors[0]), figures)
        if not reached:
            return Check("skipped", f"{_refusal(self.levels[0])}; give its context size with --window", figures)
        if any(level.drafted is None for level in reached):
            return Check(
                "skipped", f"it answers at {depths} tokens, but does not count its drafts", figures, tried=True
            )
        if silent:
            return no_draft(figures)
        beyond = [f"{edge:,}" for edge in (2048, 12000) if reached[-1].depth <= edge]
        rest = f"; the context is too small to test past {beyond[0]}" if beyond and self.window else ""
        return Check("pass", f"it drafts and takes a large max_tokens at {depths} tokens{rest}", figures)

    def _plain_took(self, level: Level) -> bool:
        return level.depth in self.references and not self.references[level.depth].error


def drill(server: Endpoint, context: Prompt) -> Request:
    """A request that every kind of speculation can draft, whatever the model would say.

    The prompt breaks off in the repeat of a passage, and the answer is that passage's next token over and over.
    The repeated token alone would not do: ngram-simple drafts nothing from a match that lies so close.
    """
    if isinstance(server, Native) and isinstance(context, list):
        token, third = server.common_token(), _DRILL_TOKENS // 3
        words = server.tokenize(" ".join(PASSAGES))
        start, rest = words[:third], words[third : 2 * third - 1]
        return Request([*context, *start, token, *rest, *start], _DRILL_TOKENS, cached=True, bias={token: CERTAIN})
    text = context.text if isinstance(context, Question) else context
    return Request(server.raw(f"{text}\n{PASSAGES[0]}\n{PASSAGES[0][:40]}"), _RUN_TOKENS, cached=True)


def _refusal(level: Level) -> str:
    asked = "" if level.broke else f" with max_tokens {level.max_tokens:,}"
    return f"a prompt of {level.depth:,} tokens{asked} is refused: {level.error}"


def _figures(level: Level) -> dict[str, Any]:
    return {"depth": level.depth, "max_tokens": level.max_tokens, "drafted": level.drafted, "error": level.error}
