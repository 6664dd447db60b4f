"""Which engine a binary, a table or a command line belongs to. The operator never says."""

from collections.abc import Iterable
from dataclasses import replace

from glmlaunch.core.flags import FlagSpec, FlagTable, Role
from glmlaunch.engine.ik.engine import Ik
from glmlaunch.engine.ik.flags import is_its_command
from glmlaunch.engine.llamacpp.engine import LlamaCpp
from glmlaunch.engine.protocol import Engine

LLAMA_CPP: Engine = LlamaCpp()
IK: Engine = Ik()
ENGINES = {engine.name: engine for engine in (LLAMA_CPP, IK)}

_IK_HELP = ("--run-time-repack", "--mla-use", "--attention-max-batch", "--smart-expert-reduction")


def _by_name() -> FlagTable:
    upstream, fork = (engine.flag_table(()).dialect for engine in (LLAMA_CPP, IK))

    def classify(spec: FlagSpec) -> FlagSpec:
        known = upstream.classify(spec)
        return known._replace(role=known.role | fork.classify(spec).role & Role.PATH)

    return FlagTable((), replace(upstream, classify=classify))


# For where no build is at hand. It knows by a flag's name what is secret, forbidden or a path on either engine.
BY_NAME = _by_name()


def engine_of(table: FlagTable) -> Engine:
    return ENGINES[table.dialect.engine]


def engine_with_help(text: str) -> Engine:
    return IK if sum(flag in text for flag in _IK_HELP) >= 2 else LLAMA_CPP


def engine_with_command(program: str, words: Iterable[str]) -> Engine:
    """For where no binary is at hand. A command line that both engines would take counts as llama.cpp's."""
    return IK if is_its_command(program, words) else LLAMA_CPP
