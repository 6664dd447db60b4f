"""Find a script's table of allowed combinations, by trying each row of each `case` that it reached."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from glmlaunch.convert.read import limits
from glmlaunch.convert.read.context import Context
from glmlaunch.convert.read.found import FoundLaunch, TableRung
from glmlaunch.convert.read.invocation import Invocation
from glmlaunch.convert.read.launch import interpret
from glmlaunch.convert.read.shell.interpreter import CaseSeen
from glmlaunch.errors import BadInput
from glmlaunch.flags import Flag

# Follows the file again with some variables held at given values.
Rerun = Callable[[Mapping[str, str]], list[Invocation]]

_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=?][^{}]*|,,)?\}|(\w+))")
_IN_NO_TABLE = "7654321"
_MOST_VARIABLES = 6
_LONGEST_ROW = 80


def with_table(launch: FoundLaunch, cases: list[CaseSeen], rerun: Rerun, context: Context) -> FoundLaunch:
    for case in cases:
        names, separators = _subject(case)
        if not 0 < len(names) <= _MOST_VARIABLES or not all(separators[1:-1]):
            continue
        limits.LAUNCHES.check(len(case.patterns), case.place)
        with context.quietly():
            if not _refuses_others(names, rerun):
                continue
            rows = {label: _try_row(label, names, separators, rerun, context) for label in _labels(case)}
        found = {label: row for label, row in rows.items() if row and row.rung}
        if found and (len(names) > 1 or _axes_that_vary(list(found.values())) > 1 or _lists_rungs(found)):
            return _tabulated(launch, case, rows, context)
    return launch


def _subject(case: CaseSeen) -> tuple[list[str], list[str]]:
    """The subject's variables and the text around them. One that only joins others stands for those."""
    template = case.subject.replace('"', "")
    if alone := _VARIABLE.fullmatch(template):
        source = dict(case.sources).get(alone[1] or alone[2], "").replace('"', "")
        template = source if len(_VARIABLE.findall(source)) > 1 else template
    parts = _VARIABLE.split(template)
    return [braced or bare for braced, bare in zip(parts[1::3], parts[2::3], strict=True)], parts[::3]


def _labels(case: CaseSeen) -> list[str]:
    return [re.sub(r"""["'\\]""", "", pattern) for pattern in case.patterns if pattern != "*"]


def _refuses_others(names: list[str], rerun: Rerun) -> bool:
    try:
        return not rerun(dict.fromkeys(names, _IN_NO_TABLE))
    except BadInput as error:
        if error.kind == "too-large":
            raise
        return False


def _try_row(label: str, names: list[str], separators: list[str], rerun: Rerun, context: Context) -> FoundLaunch | None:
    if len(label) > _LONGEST_ROW or re.search(r"[*?[$]", label):
        return None
    fields = [f"([^{re.escape(after[0])}]*)" if after else "(.*)" for after in separators[1:]]
    shape = "".join(re.escape(before) + field for before, field in zip(separators, [*fields, ""], strict=True))
    values = re.fullmatch(shape, label)
    launches = rerun(dict(zip(names, values.groups(), strict=True))) if values else []
    return interpret(launches[0], context) if len(launches) == 1 else None


def _axes_that_vary(rows: list[FoundLaunch]) -> int:
    """A `case` that checks one setting alone is no table of combinations."""
    axes = [(row.ctx, row.n_cpu_moe, (row.cache_type_k, row.cache_type_v), row.spec_type) for row in rows]
    return sum(len(set(values)) > 1 for values in zip(*axes, strict=True))


def _lists_rungs(rows: Mapping[str, FoundLaunch]) -> bool:
    """As the script that `export shell` writes does, however few they are."""
    return any(label == str(row.rung) for label, row in rows.items())


def _repeats(launch: FoundLaunch, name: str) -> list[Flag]:
    return [flag for flag in launch.flags if flag.name == name]


def _tabulated(
    launch: FoundLaunch, case: CaseSeen, rows: Mapping[str, FoundLaunch | None], context: Context
) -> FoundLaunch:
    usable = {}
    for label, row in rows.items():
        if row and (row.binary, row.model, row.hub) != (launch.binary, launch.model, launch.hub):
            context.leave_out(case.place, f"the row {label}, which has another model or binary; import it with --set")
        elif row and row.rung:
            usable[label] = row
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
        is_default = (row.rung, row.flags, row.env) == started
        entry = TableRung(label, row.rung, own_flags, own_env, is_default, row.spec_draft_n_max is not None)
        rungs.setdefault((row.rung, own_flags, own_env), entry)
    return replace(launch, flags=flags, env=env, rungs=tuple(rungs.values()))
