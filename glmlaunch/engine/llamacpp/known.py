"""llama.cpp's flag table for when no binary is at hand."""

from functools import cache

from glmlaunch.core.flags import FlagTable
from glmlaunch.engine.known import known_specs
from glmlaunch.engine.llamacpp.flags import flag_table


@cache
def known_flags() -> FlagTable:
    return flag_table(known_specs("glmlaunch.engine.llamacpp"))
