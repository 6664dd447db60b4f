"""A point in the server's words."""

from collections.abc import Collection

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagTable, Setting
from glmlaunch.core.rung import DEFAULT_DRAFT_LENGTH, Spec
from glmlaunch.engine.expert_memory import OFFLOAD_VARIABLE
from glmlaunch.errors import BadInput, did_you_mean
from glmlaunch.tune.axes import AXES
from glmlaunch.tune.point import Point, Rig

EVERY_AXIS = "all"
# It follows the micro-batch, so it is no axis, but `--vary` can release it.
BATCH = "batch"
VARIABLE = [*dict.fromkeys(axis.name for axis in AXES if axis.settings), BATCH]

# The fields that are the value of a setting.
_VALUES: dict[str, tuple[str, ...]] = {
    "cpu_share": (Setting.EXPERT_CACHE_CPU_SHARE,),
    "ubatch": (Setting.UBATCH,),
    "threads": (Setting.THREADS,),
    "batch_threads": (Setting.BATCH_THREADS,),
    "p_min": (Setting.DRAFT_THRESHOLD,),
    "draft_kv": (Setting.DRAFT_K_TYPE, Setting.DRAFT_V_TYPE),
    "ngram_length": (Setting.NGRAM_LONGEST_DRAFT,),
    "ngram_match": (Setting.NGRAM_MATCH,),
    "offload": (OFFLOAD_VARIABLE,),
}
# The one n-gram type that keeps what it has learned from request to request.
NGRAM = "ngram-mod"
# The server's default would drop every draft that is shorter than 48 tokens.
_SHORTEST_NGRAM_DRAFT = 4


def varied(names: Collection[str], table: FlagTable) -> frozenset[str]:
    """What `--vary` names: axes, or their flags."""
    by_word = {name: name for name in VARIABLE} | {word.lstrip("-"): BATCH for word in table.names(Setting.BATCH)}
    for axis in AXES:
        by_word |= {word.lstrip("-").lower(): axis.name for each in axis.settings for word in table.names(each)}
    words = {name.lstrip("-").lower() for name in names}
    for word in sorted(words - {*by_word, EVERY_AXIS}):
        hint = f"{did_you_mean(word, VARIABLE)}It takes {', '.join(VARIABLE)}, or {EVERY_AXIS}."
        raise BadInput(f"--vary has no '{word}'.", hint)
    return frozenset(VARIABLE if EVERY_AXIS in words else (by_word[word] for word in words))


def open_axes(command: Command, vary: Collection[str]) -> frozenset[str]:
    """Those that the build has, and that the profile, whose launch with a draft is `command`, leaves open."""
    found = set()
    for axis in AXES:
        had = [name for name in axis.settings if name == OFFLOAD_VARIABLE or command.table.get(name)]
        is_stated = any(name in command.env or command.value(name) is not None for name in had)
        if axis.combines and (had or not axis.settings) and (axis.name in vary or not is_stated):
            found.add(axis.name)
    return frozenset(found)


def spec_of(point: Point, rig: Rig) -> Spec:
    types = [rig.draft_type if point.draft else None, NGRAM if point.ngram else None]
    return Spec(tuple(filter(None, types)), point.draft or DEFAULT_DRAFT_LENGTH)


def flags_of(point: Point, rig: Rig, command: Command) -> list[Flag]:
    """All but the placement and the cache's size, which the planner works out. `command` has the profile's flags."""
    values = {name: getattr(point, field) for field, names in _VALUES.items() for name in names}
    if point.ubatch and point.ubatch > command.batch:
        values[Setting.BATCH] = point.ubatch
    if point.cache is not None and command.number(Setting.EXPERT_CACHE, 0):
        values[Setting.EXPERT_CACHE] = 0
    table = command.table
    if point.ngram_length and table.get(Setting.NGRAM_SHORTEST_DRAFT):
        values[Setting.NGRAM_SHORTEST_DRAFT] = _SHORTEST_NGRAM_DRAFT
    flags = [Flag(_name(name, table), (str(value),)) for name, value in values.items() if value is not None]
    if point.load_mode and table.get(Setting.LOAD_MODE):
        flags.append(Flag(table.spelling(Setting.LOAD_MODE), (point.load_mode,)))
    elif point.load_mode:
        flags.append(Flag(table.spelling(Setting.NO_MMAP)))
    return flags + [lever.flag for lever in rig.levers if lever.name in point.lever_names]


def _name(name: str, table: FlagTable) -> str:
    return name if name == OFFLOAD_VARIABLE else table.spelling(name)
