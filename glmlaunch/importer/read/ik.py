"""What a launch of ik_llama.cpp says of speculation, beyond its rung."""

from collections.abc import Sequence

from glmlaunch.core.flags import Flag
from glmlaunch.engine.ik.flags import NGRAM_LENGTH_KEYS, STAGE_KEYS
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place

_FLAGS = {key: flag for flag, key in STAGE_KEYS.items()}
_NGRAM_LENGTHS = {key: flag for flag, key in NGRAM_LENGTH_KEYS.items()}
_THRESHOLD, _ITS_THRESHOLD = _FLAGS["p_min"], "0.75"


def stage_flags(stages: Sequence[str], place: Place, context: Context) -> list[Flag]:
    """The keys in values of --spec-type such as `mtp:n_max=2,p_min=0`, as the flags that a profile has for them."""
    flags = []
    for stage in stages:
        name, _, settings = context.unknowns.require(stage).partition(":")
        for key, _, value in (setting.partition("=") for setting in filter(None, settings.split(","))):
            is_ngram = name.startswith("ngram-")
            if is_ngram and key in _NGRAM_LENGTHS:
                flags.append(Flag(_NGRAM_LENGTHS[key], (value,)))
            elif key in _FLAGS and key.startswith("ngram_") == is_ngram:
                flags.append(Flag(_FLAGS[key], (value,)))
            elif key != "n_max":
                context.leave_out(place, f"{key} of --spec-type {name}, which a profile can't set")
    return flags


def with_ngram_lengths(flags: Sequence[Flag], longest: Sequence[str]) -> list[Flag]:
    """Where only n-grams draft, --draft-min and the values of --draft-max are the lengths of their drafts."""
    renamed = [flag._replace(name=_NGRAM_LENGTHS["n_min"]) if flag.name == _FLAGS["n_min"] else flag for flag in flags]
    return renamed + [Flag(_NGRAM_LENGTHS["n_max"], (value,)) for value in longest[-1:]]


def default_threshold(flags: Sequence[Flag]) -> list[Flag]:
    """A rung drafts its full length unless told otherwise, and the fork does not."""
    return [] if any(flag.name == _THRESHOLD for flag in flags) else [Flag(_THRESHOLD, (_ITS_THRESHOLD,))]
