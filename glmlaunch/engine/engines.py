"""Which engine a binary or a table belongs to. The operator never says."""

from glmlaunch.core.flags import FlagTable
from glmlaunch.engine.llamacpp.engine import LlamaCpp
from glmlaunch.engine.protocol import Engine

LLAMA_CPP: Engine = LlamaCpp()
ENGINES = {engine.name: engine for engine in (LLAMA_CPP,)}


def engine_of(table: FlagTable) -> Engine:
    return ENGINES[table.dialect.engine]
