"""Follow a script's control flow. A test that can't be answered is followed both ways."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count

from tree_sitter import Node

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.shell.arithmetic import calculate
from glmlaunch.importer.read.shell.builtins import is_nonzero
from glmlaunch.importer.read.shell.commands import Command, Follow
from glmlaunch.importer.read.shell.conditions import evaluate_test
from glmlaunch.importer.read.shell.patterns import matches
from glmlaunch.importer.read.shell.state import State, Status, join, split
from glmlaunch.importer.read.shell.subjects import CaseSeen, parses_options, seen
from glmlaunch.importer.read.shell.variables import Surroundings, Variables
from glmlaunch.importer.read.shell.words import Words
from glmlaunch.importer.read.shell_syntax import Script
from glmlaunch.importer.read.unknowns import first_marker
from glmlaunch.importer.read.wrappers import split_quoted

# `export $(grep -v '^#' .env | xargs)` and its kin.
_SETTINGS_FILE = re.compile(r"""(?:(?:cat|grep -v ['"]?\^?#['"]?) (\S+) ?\| ?xargs|grep -v ['"]\^#['"] (\S+))""")
# After two rounds that hang on an unknown, all that the loop changes is unknown too.
_UNDECIDED_ROUNDS = 2


class Interpreter:
    def __init__(self, surroundings: Surroundings, follow: Follow, cases: dict[tuple[Place, str], CaseSeen]) -> None:
        self.surroundings = surroundings
        self.context = surroundings.context
        self.follow = follow
        self.cases = cases
        self.testing = 0
        self.capturing = 0
        self._open_case: Place | None = None

    def launches(self, text: str, start: Place, state: State) -> list[Invocation]:
        launching = [end for end in self.run_text(text, start, state) if end.launches]
        return list(join(launching, self.context).launches) if launching else []

    def words(self, state: State, place: Place) -> Words:
        return Words(Variables(self.surroundings, state, place), self._substitute)

    def run_text(self, text: str, start: Place, state: State) -> list[State]:
        script = self.context.parsed(text, start)
        with self.context.nested(start):
            return self._sequence(script, script.root.children, [state])

    def run(self, script: Script, node: Node, state: State) -> list[State]:
        place = script.token(node).place
        self.context.spend(place, len(state.variables) + len(state.decisions))
        if node.type == "command":
            return self._stopping_on_error(self._command(script, node, state), place)
        if node.type == "list":
            return self._list(script, node, state)
        compound: dict[str, Callable[[Script, Node, State], list[State]]] = {
            "compound_statement": lambda script, node, state: self._sequence(script, node.children, [state]),
            "subshell": lambda script, node, state: self._apart(script, node.children, state),
            "pipeline": self._pipeline,
            "negated_command": self._negated,
            "function_definition": self._define,
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "while_statement": self._while,
        }
        if node.type not in compound:
            raise BadInput(f"{place}: this shell construct is not supported.", "Import the running server with --pid.")
        with self.context.nested(place):
            return compound[node.type](script, node, state)

    def _sequence(self, script: Script, nodes: list[Node], states: list[State]) -> list[State]:
        leaving: list[State] = []
        for at, node in enumerate(nodes):
            if not node.is_named:
                continue
            leaving += [state for state in states if state.flow != "on"]
            if not (going := [state for state in states if state.flow == "on"]):
                return leaving
            state = join(going, self.context)
            in_background = at + 1 < len(nodes) and nodes[at + 1].type == "&"
            states = self._apart(script, [node], state) if in_background else self.run(script, node, state)
        return leaving + states

    def _apart(self, script: Script, nodes: list[Node], state: State) -> list[State]:
        """In a subshell: only launches, output and status come back."""
        return self._come_back(self._sequence(script, nodes, [state.copy()]), state)

    def _come_back(self, ends: list[State], state: State) -> list[State]:
        end = join([end for end in ends if end.flow == "on" or end.status is not False] or ends, self.context)
        state.launches, state.output, state.status, state.negated = end.launches, end.output, end.status, end.negated
        return [state]

    def _substitute(self, commands: str, variables: Variables) -> str:
        commands = re.sub(r"^\s*<(?![<(])", "cat ", commands)
        if idiom := _SETTINGS_FILE.fullmatch(commands.strip()):
            name = self.words(variables.state, variables.place).text(idiom[1] or idiom[2])
            text = re.sub(r"(?m)^#.*", "", variables.settings_file(name, optional=False) or "")
            return " ".join(split_quoted(text, variables.path(name))) if idiom[1] else text
        inner, output = variables.state.copy(), variables.state.output
        inner.output = ""
        self.capturing += 1
        self._come_back(self.run_text(commands, variables.place, inner), variables.state)
        self.capturing -= 1
        captured, variables.state.output = variables.state.output, output
        return captured.rstrip("\n")

    @contextmanager
    def _as_condition(self) -> Iterator[None]:
        self.testing += 1
        yield
        self.testing -= 1

    def _stopping_on_error(self, states: list[State], place: Place) -> list[State]:
        """`set -e`. A command that may or may not fail is taken to work."""
        for state in states if not (self.testing or self.capturing) else ():
            if state.stops_on_error and state.status is False and state.flow == "on":
                state.flow = "exit"
                if not (state.decisions or state.launches):
                    self.context.warn(place, "This command fails, and set -e ends the script there.")
        return states

    def _command(self, script: Script, node: Node, state: State) -> list[State]:
        tokens = script.tokens(node)
        words = self.words(state, tokens[0].place)
        if tokens[0].kind == "test":
            return state.finish(evaluate_test(tokens[0].parts, words, extended=True))
        if tokens[0].kind == "arithmetic":
            return state.finish(self._arithmetic(tokens[0].text, words))
        return Command(tokens, state, self).run()

    def _arithmetic(self, expression: str, words: Words) -> Status:
        result = calculate(self.context.unknowns.without_unset(words.text(expression, "string")), words.variables)
        return is_nonzero(self.context.unknowns.without_unset(result) or "0")

    def _list(self, script: Script, node: Node, state: State) -> list[State]:
        links = []
        while node.type == "list":
            links.append((node.children[1].type, node.children[2]))
            node = node.children[0]
        with self._as_condition():
            states = self.run(script, node, state)
        for left, (symbol, following) in reversed(list(enumerate(links))):
            succeeded, failed, leaving = split(states)
            going, skipping = (succeeded, failed) if symbol == "&&" else (failed, succeeded)
            with self._as_condition() if left else nullcontext():
                states = leaving + skipping + self._sequence(script, [following], going)
        return states

    def _pipeline(self, script: Script, node: Node, state: State) -> list[State]:
        output, launched = state.output, len(state.launches)
        # Of a `$(...)` only the output counts, and that is the last stage's.
        for stage in node.named_children[-1 if self.capturing else 0 :]:
            state.output = output
            self._apart(script, [stage], state)
        return state.finish(True) if len(state.launches) > launched else [state]

    def _negated(self, script: Script, node: Node, state: State) -> list[State]:
        with self._as_condition():
            states = self.run(script, node.named_children[0], state)
        for end in states:
            if isinstance(end.status, bool):
                end.status = not end.status
            else:
                end.negated = not end.negated
        return states

    def _define(self, script: Script, node: Node, state: State) -> list[State]:
        state.functions[script.token(node).text] = (script, node.named_children[-1])
        return state.finish(True)

    def _if(self, script: Script, node: Node, state: State) -> list[State]:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        done: list[State] = []
        untaken = [state]
        for nodes in ([child for child in node.children if child not in clauses], *(c.children for c in clauses)):
            then = next((at for at, child in enumerate(nodes) if child.type == "then"), None)
            if then is None:
                return done + self._sequence(script, nodes, untaken)
            with self._as_condition():
                taken, untaken, leaving = split(self._sequence(script, nodes[:then], untaken))
            done += leaving + self._sequence(script, nodes[then:], taken)
        return done + [end for state in untaken for end in state.finish(True)]

    def _case(self, script: Script, node: Node, state: State) -> list[State]:
        subject_node, *arms = node.named_children
        token = script.token(subject_node)
        subject = self.context.unknowns.without_unset(self.words(state, token.place).text(token.text))
        typed = [[script.token(value).text for value in arm.children_by_field_name("value")] for arm in arms]
        outer, self._open_case = self._open_case, token.place
        if not parses_options(typed, [word.text for word in script.tokens(node)]):
            self.cases.setdefault((token.place, token.text), seen(token.place, token.text, typed, outer, state))
        done: list[State] = []
        untaken, falling = state.finish(True), list[State]()
        for arm, patterns in zip(arms, typed, strict=True):
            if not (untaken or falling):
                break
            for way in untaken:
                way.finish(self._matches(subject, patterns, self.words(way, script.token(arm).place)))
            taken, untaken, _ = split(untaken)
            start = next(at for at, child in enumerate(arm.children) if child.type == ")")
            ends = self._sequence(script, arm.children[start:], taken + falling)
            done += [end for end in ends if end.flow != "on"]
            going, falling = [end for end in ends if end.flow == "on"], []
            {";&": falling, ";;&": untaken}.get(arm.children[-1].type, done).extend(going)
        self._open_case = outer
        return done + falling + [end for way in untaken for end in way.finish(True)]

    def _matches(self, subject: str, typed: list[str], words: Words) -> Status:
        patterns = [self.context.unknowns.without_unset(words.pattern(word)) for word in typed]
        if "*" in patterns:
            return True
        self.context.spend(words.place, len(subject) * len(patterns))
        if marker := first_marker(subject, *patterns):
            return marker
        results = [matches(subject, pattern) for pattern in patterns]
        if None in results and not any(results):
            return words.variables.unknown_status("|".join(typed), "its extended pattern is too involved")
        return any(results)

    def _for(self, script: Script, node: Node, state: State) -> list[State]:
        head, *values, body = node.named_children
        token = script.token(head)
        if token.kind == "arithmetic":
            start, test, step = [*token.text.split(";"), "", ""][:3]

            def advance(way: State, round_number: int) -> list[State]:
                words = self.words(way, token.place)
                self._arithmetic(step if round_number else start, words)
                return way.finish(self._arithmetic(test.strip() or "1", words))

            return self._loop(script, body, state, advance, open_ended=True)
        words = self.words(state, token.place)
        items = [field for value in values for field in words.fields(script.token(value).text)]
        if script.token(node).text == "select":
            items = [self.context.unknown(token.text, token.place, "it is chosen from a menu")]
        elif not any(child.type == "in" for child in node.children):
            items = list(state.arguments)
        items = [item for item in items if not item or self.context.unknowns.without_unset(item)]

        def take_next(way: State, round_number: int) -> list[State]:
            if round_number < len(items):
                self.words(way, token.place).variables.assign(token.text, items[round_number])
            return way.finish(round_number < len(items))

        return self._loop(script, body, state, take_next, open_ended=False)

    def _while(self, script: Script, node: Node, state: State) -> list[State]:
        def test(way: State, _: int) -> list[State]:
            with self._as_condition():
                ends = self._sequence(script, node.children[:-1], [way])
            if node.children[0].type == "while":
                return ends
            succeeded, failed, leaving = split(ends)
            return leaving + [end for way in succeeded + failed for end in way.finish(not way.status)]

        return self._loop(script, node.children[-1], state, test, open_ended=True)

    def _loop(
        self, script: Script, body: Node, state: State, test: Callable[[State, int], list[State]], *, open_ended: bool
    ) -> list[State]:
        place = script.token(body).place
        done: list[State] = []
        undecided = 0
        for round_number in count():
            limits.LOOP_ROUNDS.check(round_number, place)
            before = state.copy()
            entering, finished, leaving = split(test(state, round_number))
            ends = self._sequence(script, body.children, entering)
            again = list(_after_round(ends, leaving))
            done += leaving + [end for way in finished for end in way.finish(True)]
            if not again:
                break
            state = join(again, self.context)
            undecided += bool(finished or leaving)
            # A loop that restarts the server, or only waits, has shown all that it will do.
            idle = (state.variables, state.arguments) == (before.variables, before.arguments)
            if open_ended and (state.launches != before.launches or idle or undecided >= _UNDECIDED_ROUNDS):
                return [*done, state]
        return done


def _after_round(ends: Iterable[State], leaving: list[State]) -> Iterator[State]:
    """Yield the ways that go round again, and add the others to `leaving`."""
    for end in ends:
        if end.flow in ("break", "continue"):
            end.loops_to_leave -= 1
            if end.loops_to_leave <= 0:
                broke, end.flow = end.flow == "break", "on"
                if broke:
                    leaving.append(end)
                    continue
        if end.flow == "on":
            yield end
        else:
            leaving.append(end)
