"""What a launch of ik_llama.cpp says of speculation, beyond its rung."""

from collections.abc import Sequence

from glmlaunch.core.flags import Flag
from glmlaunch.engine.ik.flags import STAGE_KEYS
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place

_FLAGS = {key: flag for flag, key in STAGE_KEYS.items()}
_THRESHOLD, _ITS_THRESHOLD = _FLAGS["p_min"], "0.75"


def stage_flags(stages: Sequence[str], place: Place, context: Context) -> list[Flag]:
    """The keys in values of --spec-type such as `mtp:n_max=2,p_min=0`, as the flags that a profile has for them."""
    flags = []
    for stage in stages:
        name, _, settings = context.unknowns.require(stage).partition(":")
        for key, _, value in (setting.partition("=") for setting in filter(None, settings.split(","))):
            is_ngram = name.startswith("ngram-")
            if key in _FLAGS and key.startswith("ngram_") == is_ngram:
                flags.append(Flag(_FLAGS[key], (value,)))
            elif key != "n_max" or is_ngram:
                context.leave_out(place, f"{key} of --spec-type {name}, which a profile can't set")
    return flags


def default_threshold(flags: Sequence[Flag]) -> list[Flag]:
    """A rung drafts its full length unless told otherwise, and the fork does not."""
    return [] if any(flag.name == _THRESHOLD for flag in flags) else [Flag(_THRESHOLD, (_ITS_THRESHOLD,))]
