"""ik_llama.cpp's flag table for when no binary is at hand."""

from functools import cache

from glmlaunch.core.flags import FlagTable
from glmlaunch.engine.ik.flags import flag_table
from glmlaunch.engine.known import known_specs


@cache
def known_flags() -> FlagTable:
    return flag_table(known_specs("glmlaunch.engine.ik"))
