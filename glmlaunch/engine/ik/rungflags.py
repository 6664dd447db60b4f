"""A rung as ik_llama.cpp's flags, and the rung that some flags come to.

Older builds spell MTP `-mtp --draft-max 2`. Newer ones reject that, for `--spec-type mtp:n_max=2`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.engine.ik.flags import NAME, NGRAM_LENGTH_KEYS, STAGE_KEYS
from glmlaunch.engine.rungflags import RungFlags, memory_flags
from glmlaunch.errors import BadInput, ErrorKind

# What it drafts when it is not told.
SERVER_DRAFT_LENGTH = 16
_MTP = "--multi-token-prediction"
# A rung's type by the fork's name for it, where they differ.
_TYPES = {"draft": "draft-simple", "dflash": "draft-dflash", "dspark": "draft-dspark"}
_OWN_TYPES = {name: own for own, name in _TYPES.items()}
# Older builds run one type at a time, and have one pair of flags for the length of any draft.
_SHARED_LENGTHS = {"n_min": "--draft-min", "n_max": "--draft-max"}


def with_rung(command: Command, rung: Rung) -> Command:
    flags = memory_flags(rung, command.table)
    if rung.speculation.has_draft and command.value(Setting.DRAFT_THRESHOLD) is None:
        # Its default of 0.75 cuts drafts short, and +mtp2 is to mean the same on both engines.
        command = command.with_values({Setting.DRAFT_THRESHOLD: "0"})
    bare = command.without(NGRAM_LENGTH_KEYS)
    if has_stages(command):
        return bare.without(STAGE_KEYS).with_flags([*flags, *_stages(command, rung)])
    return bare.with_flags([*flags, *_separate_flags(command, rung)])


def _ngram_lengths(command: Command) -> dict[str, str]:
    return {key: value for flag, key in NGRAM_LENGTH_KEYS.items() if (value := command.value(flag)) is not None}


def has_stages(command: Command) -> bool:
    return ":" in command.table.spec("--spec-type").value_hint


def _stages(command: Command, rung: Rung) -> list[Flag]:
    """The fork wants the n-gram stage first."""
    spec, stages = rung.speculation, []
    for name in sorted(spec.types, key=lambda name: not name.startswith("ngram-")):
        own = _OWN_TYPES.get(name, name)
        if own not in command.table.spec("--spec-type").choices:
            raise _lacks(name)
        is_ngram = name.startswith("ngram-")
        keys = _ngram_lengths(command) if is_ngram else {"n_max": str(spec.draft_length)}
        for flag, key in STAGE_KEYS.items():
            if (value := command.value(flag)) is not None and key.startswith("ngram_") == is_ngram:
                keys[key] = value
        settings = ",".join(f"{key}={value}" for key, value in keys.items())
        stages.append(Flag("--spec-type", (f"{own}:{settings}" if settings else own,)))
    return stages


def _separate_flags(command: Command, rung: Rung) -> list[Flag]:
    spec, table = rung.speculation, command.table
    if len(spec.types) > 1:
        # It would take the flags, and run only one of the types.
        raise _lacks(str(spec))
    if not spec.types:
        return []
    length = Flag("--draft-max", (str(spec.draft_length),))
    if spec.has_mtp and table.get(_MTP):
        return [Flag("-mtp"), length]
    if spec.types == ("draft-simple",):
        # The first flag changes nothing. It tells `status` whose command line this is.
        return [Flag("-no-mtp"), length]
    if spec.types[0] in table.spec("--spec-type").choices:
        lengths = (Flag(_SHARED_LENGTHS[key], (value,)) for key, value in _ngram_lengths(command).items())
        return [Flag("--spec-type", spec.types), *lengths]
    raise _lacks(str(spec))


def _lacks(spec: str) -> BadInput:
    return BadInput(
        f"This build of {NAME} has no +{spec}.", "Use another type, or a newer build.", kind=ErrorKind.BAD_FLAG
    )


def read_rung(values: Callable[[str], Sequence[str]]) -> RungFlags:
    stages = [stage.partition(":") for stage in values("--spec-type")]
    types = [_TYPES.get(name, name) for name, _, _ in stages if name != "none"]
    if values(_MTP) and not values("--no-multi-token-prediction"):
        types = ["mtp"]
    elif values("--model-draft") and all(name.startswith("ngram-") for name in types):
        types.append("draft-simple")
    drafting = ",".join(keys for name, _, keys in stages if not name.startswith("ngram-"))
    lengths = [*values("--draft-max"), *re.findall(r"n_max=(\d+)", drafting)]
    drafts = any(not name.startswith("ngram-") for name in types)
    # Unlike llama.cpp, it keeps the last --n-cpu-moe too.
    memory = RungFlags.read(lambda name: () if name.startswith("--spec-") else values(name)[-1:])
    return replace(
        memory,
        spec_type=",".join(types) or None,
        spec_draft_n_max=int(lengths[-1] if lengths else SERVER_DRAFT_LENGTH) if drafts else None,
    )
