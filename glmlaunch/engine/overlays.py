"""An overlay in a server's words: made from typed flags, shown in short, and judged for what it can change."""

from collections.abc import Sequence

from glmlaunch.core import secrets, variables
from glmlaunch.core.flags import Flag, FlagTable, Role
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import Rung
from glmlaunch.engine.engines import engine_of
from glmlaunch.engine.llamacpp.flags import SHORT_NAMES

_LONGEST_SHORT_VALUE = 12


def extended(overlay: Overlay, settings: Sequence[Flag], rung: Rung, table: FlagTable) -> Overlay:
    """`overlay` with `settings` over it. What needs no new probe, or does not reach this rung, is left out."""
    added = []
    for setting in settings:
        spec = table.spec(setting.name)
        unused = spec.has(Role.DRAFT) and not rung.speculation.has_draft
        if setting.is_variable:
            added.append(setting)
        elif secrets.is_flag_shown(setting, table) and not spec.has(Role.HARMLESS) and not unused:
            # Builds differ in which spelling they list first, and a tag must not.
            name = (engine_of(table).known_flags().get(spec.name) or spec).name
            added.append(Flag(name, tuple(map(spec.normal, setting.values))))
    replaced = {name for setting in added for name in (setting.name, table.spec(setting.name).opposite)}
    return Overlay.of([*(setting for setting in overlay.settings if setting.name not in replaced), *added])


def short(overlay: Overlay) -> str:
    """For a table, as in `cache 1700, lm none, ub 2048`."""
    parts = []
    for setting in overlay.settings:
        value = " ".join(setting.values)
        if len(value) > _LONGEST_SHORT_VALUE:
            value = "..."
        parts.append(f"{SHORT_NAMES.get(setting.name, setting.name.lstrip('-'))} {value}".strip())
    return ", ".join(dict.fromkeys(parts))


def keeps_output(overlay: Overlay, table: FlagTable) -> bool:
    """Whether its settings leave the model's output alone but for rounding."""
    return all(
        variables.is_speed_only(setting.name) if setting.is_variable else table.spec(setting.name).has(Role.SPEED_ONLY)
        for setting in overlay.settings
    )
