"""Find a script's table of allowed combinations, by trying each row of each `case` that it reached."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from glmlaunch.core.flags import Flag
from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import FoundLaunch, TableRung
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.launch import interpret
from glmlaunch.importer.read.shell.subjects import VARIABLE, CaseSeen

_IN_NO_TABLE = "7654321"
_EXPORTED_SUBJECT = "$asked"
_MOST_VARIABLES = 6
_LONGEST_ROW = 80
_AXES = ("ctx", "n_cpu_moe", "cache_type_k", "cache_type_v", "spec_type", "spec_draft_n_max")


class Run(NamedTuple):
    """One way through the file. `error` is what cut it short."""

    launches: list[Invocation]
    cases: list[CaseSeen]
    error: BadInput | None = None


# Follows the file again with some variables held at given values.
Rerun = Callable[[Mapping[str, str]], Run]


class _Row(NamedTuple):
    """What a script's `case` allows. `joint` is set where one `case` tests several variables at once."""

    held: Mapping[str, str]
    launch: FoundLaunch | None
    joint: bool
    error: BadInput | None


def with_table(launch: FoundLaunch | None, cases: list[CaseSeen], rerun: Rerun, context: Context) -> FoundLaunch | None:
    """`launch` is what the file starts as it stands. Without one, the table alone can still make a profile."""
    for case in cases:
        for subject in case.subjects:
            with context.quietly():
                rows = dict(_rows(case, subject, {}, rerun, context))
            if not _is_table(case, rows):
                continue
            if error := next((row.error for row in rows.values() if row.error), None):
                raise error
            if launch:
                return _tabulated(launch, case, rows, context, is_started=True)
            context.warn(case.place, "By default the script picks no branch of this `case`, so no rung is the default.")
            # Run it once more with the notes kept, for what follows the table.
            first = next(row for row in rows.values() if row.launch and row.launch.rung)
            launch = interpret(rerun(first.held).launches[0], context)
            return _tabulated(launch, case, rows, context, is_started=False)
    return launch


def _rows(
    case: CaseSeen, subject: str, outer: Mapping[str, str], rerun: Rerun, context: Context
) -> Iterator[tuple[str, _Row]]:
    """Nothing unless the `case` refuses what it does not list. An arm with such a `case` of its own gives its rows."""
    parts = VARIABLE.split(subject)
    names, separators = [braced or bare for braced, bare in zip(parts[1::3], parts[2::3], strict=True)], parts[::3]
    if not 0 < len(names) <= _MOST_VARIABLES or not all(separators[1:-1]) or outer.keys() >= set(names):
        return
    limits.LAUNCHES.check(sum(map(len, case.arms)), case.place)
    other = rerun({**dict.fromkeys(names, _IN_NO_TABLE), **outer})
    if other.launches or other.error:
        return
    spelled: dict[tuple[int, str], _Row] = {}
    for arm, label in _labels(case):
        # `long | 131072/93/q5_1)` is one row, and needs one try.
        if (arm, label) in spelled:
            yield label, spelled[arm, label]
            continue
        values = _values(label, separators)
        held = {**outer, **dict(zip(names, values, strict=False))}
        run = rerun(held) if values else Run([], [])
        nested = (
            dict(_rows(inner, text, held, rerun, context))
            for inner in run.cases
            if inner.within == case.place
            for text in inner.subjects
        )
        if rows := next(filter(None, nested), None):
            yield from ((f"{label}/{rest}", row) for rest, row in rows.items())
        else:
            row = _row(run, held, len(names) > 1, context)
            if row.launch and (rung := row.launch.rung):
                spelled |= {(arm, str(rung)): row, (arm, str(rung.triple)): row}
            yield label, row


def _labels(case: CaseSeen) -> Iterator[tuple[int, str]]:
    for arm, patterns in enumerate(case.arms):
        yield from ((arm, re.sub(r"""["'\\]""", "", pattern)) for pattern in patterns if pattern != "*")


def _row(run: Run, held: Mapping[str, str], joint: bool, context: Context) -> _Row:
    """A row's error waits until its `case` proves to be a table."""
    try:
        return _Row(held, interpret(run.launches[0], context) if len(run.launches) == 1 else None, joint, run.error)
    except BadInput as error:
        return _Row(held, None, joint, error)


def _values(label: str, separators: list[str]) -> tuple[str, ...]:
    """What the subject's variables hold where it equals `label`."""
    if len(label) > _LONGEST_ROW or re.search(r"[*?[$(]", label):
        return ()
    fields = [f"([^{re.escape(after[0])}]*)" if after else "(.*)" for after in separators[1:]]
    shape = "".join(re.escape(before) + field for before, field in zip(separators, [*fields, ""], strict=True))
    return found.groups() if (found := re.fullmatch(shape, label)) else ()


def _is_table(case: CaseSeen, rows: Mapping[str, _Row]) -> bool:
    """A `case` that checks one setting alone is no table of combinations."""
    found = {label: row.launch for label, row in rows.items() if row.launch and row.launch.rung}
    # The script that `export shell` writes lists rungs, however few they are. Where names share a rung, it lists
    # only the names.
    if any(label == str(launch.rung) or _EXPORTED_SUBJECT in case.subjects for label, launch in found.items()):
        return True
    axes = [(one.ctx, one.n_cpu_moe, (one.cache_type_k, one.cache_type_v), one.spec_type) for one in found.values()]
    varying = [len(set(values)) > 1 for values in zip(*axes, strict=True)]
    # Holding a function's own copies moves the guard and not the launch.
    if case.has_locals and len(found) > 1 and not any(varying[:3]):
        return False
    return sum(varying) > 1 or any(rows[label].joint for label in found)


def _repeats(launch: FoundLaunch, name: str) -> list[Flag]:
    return [flag for flag in launch.flags if flag.name == name]


def _tabulated(
    launch: FoundLaunch, case: CaseSeen, rows: Mapping[str, _Row], context: Context, *, is_started: bool
) -> FoundLaunch:
    usable = {}
    for label, (_, row, _, _) in rows.items():
        if row and (row.binary, row.model, row.hub) != (launch.binary, launch.model, launch.hub):
            context.leave_out(case.place, f"the row {label}, which has another model or binary; import it with --set")
        elif row and row.rung:
            usable[label] = row
            if (row.wrapper, row.host, row.port) != (launch.wrapper, launch.host, launch.port):
                context.leave_out(case.place, f"the wrapper or address of the row {label}, since a profile has one")
        else:
            context.leave_out(case.place, f"the row {label[:_LONGEST_ROW]}, which does not give one combination")
    started = (launch.rung, launch.flags, launch.env)
    if launch.rung and all((row.rung, row.flags, row.env) != started for row in usable.values()):
        usable[str(launch.rung.triple)] = launch
    # The repeats of a flag stay together, since their order counts.
    flags = tuple(
        flag
        for flag in launch.flags
        if all(_repeats(row, flag.name) == _repeats(launch, flag.name) for row in usable.values())
    )
    env = {name: value for name, value in launch.env.items() if all(r.env.get(name) == value for r in usable.values())}
    rungs: dict[object, TableRung] = {}
    for label, row in usable.items():
        assert row.rung
        own_flags = tuple(flag for flag in row.flags if flag not in flags)
        own_env = tuple((name, value) for name, value in row.env.items() if name not in env)
        is_default = is_started and (row.rung, row.flags, row.env) == started
        entry = TableRung(label, row.rung, own_flags, own_env, is_default, row.spec_draft_n_max is not None)
        rungs.setdefault((row.rung, own_flags, own_env), entry)
    unsaid: dict[str, Any] = {} if is_started else dict.fromkeys(_AXES)
    return replace(launch, flags=flags, env=env, rungs=tuple(rungs.values()), **unsaid)
