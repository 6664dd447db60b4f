"""One way through a script, and how ways that parted at an unknown test join again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import zip_longest
from typing import Literal, NamedTuple

from tree_sitter import Node

from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.shell_syntax import Script

# True for success, False for failure, or the marker of the unknown that decides.
Status = bool | str
Flow = Literal["on", "return", "break", "continue", "exit"]


class Variable(NamedTuple):
    """A plain variable is an array with only the key "0". `source` is the word that was assigned."""

    items: Mapping[str, str]
    exported: bool = False
    associative: bool = False
    source: str = ""


class Decision(NamedTuple):
    marker: str
    outcome: bool
    negated: bool


@dataclass
class State:
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, tuple[Script, Node]] = field(default_factory=dict)
    # For each running function, what its local variables hide.
    hidden: tuple[Mapping[str, Variable | None], ...] = ()
    arguments: tuple[str, ...] = ()
    # In a function, each argument's number with the word that its caller typed.
    passed: tuple[tuple[str, str], ...] = ()
    folder: str | None = None
    folder_stack: tuple[str | None, ...] = ()
    export_all: bool = False
    no_globs: bool = False
    stops_on_error: bool = False
    output: str = ""
    launches: tuple[Invocation, ...] = ()
    status: Status = True
    negated: bool = False
    flow: Flow = "on"
    loops_to_leave: int = 0
    decisions: tuple[Decision, ...] = ()

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), functions=dict(self.functions))

    def finish(self, status: Status) -> list["State"]:
        self.status, self.negated = status, False
        return [self]

    @property
    def env(self) -> dict[str, str]:
        return {name: held.items["0"] for name, held in self.variables.items() if held.exported and "0" in held.items}


def split(states: list[State]) -> tuple[list[State], list[State], list[State]]:
    """Those that succeeded, those that failed, and those on their way out. An unknown status goes both ways."""
    succeeded, failed, leaving = list[State](), list[State](), list[State]()
    for state in states:
        if state.flow != "on":
            leaving.append(state)
        elif isinstance(state.status, bool):
            (succeeded if state.status else failed).append(state)
        else:
            for outcome, group in ((True, succeeded), (False, failed)):
                way = state.copy()
                way.decisions += (Decision(state.status, outcome, state.negated),)
                group += way.finish(outcome)
    return succeeded, failed, leaving


def join(states: list[State], context: Context) -> State:
    """Whatever differs becomes unknown. Neighbours in the order of their decisions parted last, so join first."""
    ordered = sorted(states, key=lambda state: (len(state.decisions), state.decisions), reverse=True)
    return reduce(lambda one, other: _join_two(one, other, context), ordered)


def _join_two(one: State, other: State, context: Context) -> State:
    pairs = list(zip_longest(one.decisions, other.decisions))
    shared = next((at for at, (ours, theirs) in enumerate(pairs) if ours != theirs), None)
    if shared is None:
        return one
    if pairs[shared][0] is None:
        one, other = other, one
    decision = one.decisions[shared]
    cause = context.unknowns.first(decision.marker)
    assert cause
    context.spend(cause.place, 8 * len(one.variables) + len(pairs))
    one.decisions = other.decisions = one.decisions[:shared]
    # A test that only decides whether to launch at all is a guard, and is passed.
    fewer, more = sorted((one, other), key=lambda state: len(state.launches))
    if len(fewer.launches) < len(more.launches) and more.launches[: len(fewer.launches)] == fewer.launches:
        return more
    if cause.here is not None:
        if (one.variables, one.launches, one.folder) != (other.variables, other.launches, other.folder):
            way_around = f"For another answer, give --set {cause.name}=true (or =false)."
            context.warn(cause.place, f"This test is answered from the files on this machine. {way_around}")
        return one if (decision.outcome != decision.negated) == cause.here else other
    if one.launches != other.launches:
        raise cause.refusal()
    marker = context.unknowns.marker(replace(cause, anonymous=False, unset=False, file=None))
    for name in sorted(one.variables.keys() | other.variables.keys()):
        ours, theirs = one.variables.get(name, Variable({})), other.variables.get(name, Variable({}))
        if ours[:2] != theirs[:2]:
            one.variables[name] = Variable({"0": marker}, ours.exported or theirs.exported)
    one.functions = other.functions | one.functions
    one.arguments = one.arguments if one.arguments == other.arguments else (marker,)
    one.folder = one.folder if one.folder == other.folder else marker
    one.output = one.output if one.output == other.output else marker
    if one.status != other.status:
        one.finish(marker)
    return one
