"""`stop`: do a stop string, an end token and `max_tokens` end the text in the middle of an accepted draft?"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.ending import end_bias, natural_ending
from glmlaunch.audit.checks.trial import Trial
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.meter import Work
from glmlaunch.audit.reply import Reply, shared_length
from glmlaunch.audit.result import Check, no_draft, plain_does_too

STOP_STRING, END_TOKEN, MAX_TOKENS = "stop_string", "end_token", "max_tokens"
_WORDS = {STOP_STRING: "a stop string", END_TOKEN: "an end token", MAX_TOKENS: "max_tokens"}
EXACT, OVERRUN, EARLY, ELSEWHERE = "exact", "overrun", "early", "another text"
_FIRST_PLACE, _PLACES, _TRAIL = 4, 2, 16
# Starting the answer a token later moves the end token to another place in its draft.
_SHIFTS = 3


@dataclass
class Trace:
    """A streamed answer. `ends` has its text's length after each count of tokens, `inside` the counts that are kept
    drafts, and `reach` the count that the last draft with a kept token stretched to.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)
    inside: set[int] = field(default_factory=set)
    drafted: int | None = None
    reach: int = 0


@dataclass
class Case:
    """One way for an answer to end.

    `request` should end with `text`, if known, after `count` tokens; unhindered, it would go on as `whole`.
    """

    kind: str
    request: Request
    text: str | None
    count: int
    whole: str
    inside: bool
    outcome: str = ""
    plain_outcome: str | None = None


def trace(server: Endpoint, request: Request, *, to_the_end: bool = False) -> Trace:
    """The count of accepted tokens jumps at the first token of each draft, by as many as were kept."""
    found, accepted, count = Trace(), 0, 0
    with server.streaming(request) as pieces:
        for piece in pieces:
            found.inside.update(range(count + 1, count + 1 + piece.accepted - accepted))
            if (drafted := (piece.drafted or 0) - (found.drafted or 0)) > 0:
                found.reach = count + drafted if piece.accepted > accepted else 0
            accepted, count = max(piece.accepted, accepted), piece.count or count + bool(piece.text)
            found.text += piece.text
            found.tokens += piece.tokens or []
            found.ends[count] = len(found.text)
            found.drafted = piece.drafted if piece.drafted is not None else found.drafted
            places = sorted(at for at in found.inside if at >= _FIRST_PLACE)
            if not to_the_end and len(places) >= _PLACES and count >= places[_PLACES - 1] + _TRAIL:
                break
    return found


class Stop(Trial):
    label = "stop"
    serves = ("stop",)
    work = Work(3000, 300)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.cases: list[Case] = []
        self.traces: list[Trace] = []
        self.end_tokens: set[int] = set()
        self.ending: tuple[Case, Reply] | None = None

    def speculative(self, server: Endpoint) -> None:
        for text in (self.agenda.texts[-1], self.agenda.texts[0]):
            request = self.agenda.request(server, text, 256)
            self.traces.append(trace(server, request))
            self.cases += _cuts(request, self.traces[-1])
        for case in self.cases:
            case.outcome = self._outcome(case, server.ask(case.request))
        self._end_token(server)

    def _end_token(self, server: Endpoint) -> None:
        request, reply = natural_ending(server, self.agenda)
        self.end_tokens = set(bias := end_bias(server))
        if bias:
            pushed = Case(END_TOKEN, Request(request.prompt, _TRAIL, may_end=True, bias=bias), "", 1, "", inside=False)
            pushed.outcome = EXACT if server.ask(pushed.request).count <= 1 else OVERRUN
            self.cases.append(pushed)
        case = Case(END_TOKEN, request, reply.text, reply.count, reply.text, inside=False)
        case.outcome = self._outcome(case, reply)
        self.cases.append(case)
        self.ending = case, reply
        for shift in range(min(_SHIFTS, reply.count - 1) if reply.ended else 0):
            if shift and not (isinstance(request.prompt, list) and reply.tokens):
                break
            start = Reply(tokens=(reply.tokens or [])[:shift])
            later = replace(request, prompt=server.continued(request.prompt, start), tokens=request.tokens - shift)
            seen = trace(server, later, to_the_end=True)
            count = max(seen.ends, default=0)
            overran = not self.end_tokens.isdisjoint(seen.tokens[:-1])
            # Newer builds stop keeping a draft at its end token, and don't count that one as kept.
            if overran or (count <= seen.reach and count < later.tokens):
                outcome = OVERRUN if overran else EXACT
                self.cases.append(Case(END_TOKEN, later, seen.text, count, seen.text, inside=True, outcome=outcome))
                break

    def plain(self, server: Endpoint) -> None:
        if self.ending:
            self._compare_endings(server, *self.ending)
        for case in self.cases:
            if case.plain_outcome is None:
                case.plain_outcome = self._outcome(case, server.ask(case.request))

    def _compare_endings(self, server: Endpoint, case: Case, reply: Reply) -> None:
        """Plain decode shows an end token that speculation swallowed, or one that this audit did not know."""
        reference = server.ask(case.request)
        case.plain_outcome = self._outcome(case, reference)
        mine, theirs = reply.tokens or [], reference.tokens or []
        if not (reference.ended and theirs and len(mine) >= len(theirs) and mine != theirs):
            return
        shared = shared_length(mine, theirs)
        if shared == len(theirs) - 1 and isinstance(server, Native) and isinstance(case.request.prompt, list):
            top = server.ask(Request(case.request.prompt + theirs[:-1], 1, may_end=True, top=20)).top or [{}]
            lead = top[0].get(theirs[-1], 0) - top[0].get(mine[shared], min(top[0].values(), default=0))
            shared += lead > self.agenda.options.fail_gap
        if shared == len(theirs):
            case.outcome, case.count = OVERRUN, len(theirs)

    def _outcome(self, case: Case, reply: Reply) -> str:
        if case.kind == END_TOKEN:
            if not self.end_tokens.isdisjoint((reply.tokens or [])[:-1]) or (case.request.bias and reply.count > 1):
                return OVERRUN
            return EXACT if reply.ended else ELSEWHERE
        if case.kind == MAX_TOKENS and reply.count > case.count:
            return OVERRUN
        if case.text is None:
            return EXACT
        text, expected = reply.text.rstrip(), case.text.rstrip()
        on_course = case.whole.startswith(text) or text.startswith(case.whole.rstrip())
        if any(stop in reply.text for stop in case.request.stop) or (on_course and len(text) > len(expected)):
            return OVERRUN
        if text == expected:
            return OVERRUN if len(reply.tokens or []) > case.count else EXACT
        return EARLY if on_course else ELSEWHERE

    def judge(self) -> Check:
        faults = [case for case in self.cases if case.outcome in (OVERRUN, EARLY)]
        excused = {(case.kind, case.plain_outcome) for case in self.cases}
        blamed = [case for case in faults if (case.kind, case.outcome) not in excused]
        exercised = [k for k in _WORDS if any(c.kind == k and c.inside and c.outcome == EXACT for c in self.cases)]
        figures = {
            kind: "fail" if any(c.kind == kind for c in blamed) else "pass" if kind in exercised else "skipped"
            for kind in _WORDS
        }
        if faults:
            case = (blamed or faults)[0]
            verb = "runs past" if case.outcome == OVERRUN else "ends short of"
            fault = f"the text {verb} {_WORDS[case.kind]}" + "".join(f" ({stop[-40:]!r})" for stop in case.request.stop)
            return Check("fail", fault, figures) if blamed else plain_does_too(fault, figures)
        if exercised:
            kinds = ", ".join(_WORDS[kind] for kind in exercised)
            missing = [_WORDS[kind] for kind in _WORDS if kind not in exercised]
            rest = f"; no draft contained {' or '.join(missing)}" if missing else ""
            return Check("pass", f"it stops correctly inside a draft at {kinds}{rest}", figures)
        if all(found.drafted == 0 for found in self.traces):
            return no_draft(figures)
        unknown = any(found.drafted is None for found in self.traces)
        why = "the server does not say which tokens were drafted" if unknown else "no end fell inside an accepted draft"
        return Check("skipped", f"no text ran past its end, but {why}", figures, tried=True)


def _cuts(request: Request, found: Trace) -> Iterator[Case]:
    """Ends inside accepted drafts; where none is known, at neighbouring tokens, one of which a draft would hold."""
    ends, whole = found.ends, found.text
    counts = [at for at in sorted(ends) if at >= _FIRST_PLACE and whole[ends.get(at - 1, ends[at]) : ends[at]].strip()]
    for count in [at for at in counts if at in found.inside][:_PLACES] or counts[: _PLACES + 1]:
        end, inside = ends[count], count in found.inside
        # Without counts from the server, a piece of the stream can be several tokens.
        cut = whole[:end] if found.drafted is not None else None
        yield Case(MAX_TOKENS, replace(request, tokens=count), cut, count, whole, inside)
        starts = [ends[at] for at in sorted(ends, reverse=True) if at < count - 1] + [0]
        start = next(start for start in starts if whole.find(whole[start:end]) == start)
        stopping = replace(request, stop=(whole[start:end],), tokens=min(request.tokens, max(ends) + 4 * _TRAIL))
        yield Case(STOP_STRING, stopping, whole[:start], count, whole, inside)
