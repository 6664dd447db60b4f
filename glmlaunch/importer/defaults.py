"""What a launch left to llama-server. A profile must spell it out, since a measurement is of one exact launch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from glmlaunch.core.flags import Flag, FlagTable
from glmlaunch.core.profile import DEFAULT_PORT
from glmlaunch.core.rung import Rung, Spec
from glmlaunch.engine.build import Build
from glmlaunch.engine.engines import IK, engine_of
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.importer.notes import Notes
from glmlaunch.importer.places import NEEDS_BINARY, NEEDS_MODEL
from glmlaunch.importer.read import FoundLaunch
from glmlaunch.models.weights import Weights

# What `--parallel -1` turns into, which --help does not say.
_AUTOMATIC_SLOTS = 4


@dataclass
class ServerDefaults:
    build: Build | None
    weights: Weights | None
    table: FlagTable
    notes: Notes

    def rung(self, launch: FoundLaunch, flags: Sequence[Flag]) -> Rung:
        """`flags` are the launch's, with the slots filled in."""
        rung = (launch if launch.rung else replace(launch, ctx=self._context(launch, flags))).rung
        assert rung, "a launch with a context size has a rung"
        return rung if launch.spec_draft_n_max is not None else self.with_draft_length(rung)

    def with_draft_length(self, rung: Rung) -> Rung:
        if not rung.speculation.has_draft:
            return rung
        length = self._default("--spec-draft-n-max")
        if not length:
            message = "It gives no draft length, and builds differ: current ones draft 3 tokens, older ones 16."
            raise BadInput(message, NEEDS_BINARY, kind=ErrorKind.NEEDS_BINARY)
        self.notes.fill(f"No draft length is given, so it is this build's default, {length}.")
        return rung.with_spec(Spec(rung.speculation.types, length))

    def with_slots(self, flags: Sequence[Flag]) -> list[Flag]:
        given = self.value(flags, "--parallel")
        # ik_llama.cpp has one slot unless told otherwise.
        if engine_of(self.table) is IK or int(given or self._default("--parallel") or -1) > 0:
            return list(flags)
        self.notes.fill(
            f"No number of slots is given, so it is llama-server's {_AUTOMATIC_SLOTS}, which share the context. "
            "For one, remove --parallel and --kv-unified from the profile."
        )
        replaced = {self.table.canonical(name) for name in ("--parallel", "--kv-unified", "--no-kv-unified")}
        kept = [flag for flag in flags if self.table.canonical(flag.name) not in replaced]
        return [*kept, Flag("--parallel", (str(_AUTOMATIC_SLOTS),)), Flag("--kv-unified")]

    def port(self, launch: FoundLaunch, *, assigned: bool) -> int:
        """An `assigned` port was picked at each start by llama-swap or a router."""
        if launch.host_port:
            return launch.host_port
        own = None if assigned or launch.image is not None else self._default("--port")
        whose = "this build's" if own else "glmlaunch's"
        self.notes.fill(f"No port on this machine is given, so it is {whose} default, {own or DEFAULT_PORT}.")
        return own or DEFAULT_PORT

    def value(self, flags: Sequence[Flag], name: str) -> str | None:
        return next((" ".join(flag.values) for flag in reversed(flags) if flag.name in self.table.names(name)), None)

    def _context(self, launch: FoundLaunch, flags: Sequence[Flag]) -> int:
        per_slot = self.value(flags, "--kv-unified-per-slot") or ""
        if launch.ctx is None and per_slot.isdecimal() and int(per_slot):
            ctx = int(per_slot) * int(self.value(flags, "--parallel") or 1)
            self.notes.fill(f"No context size is given, so it is --kv-unified-per-slot for each slot, {ctx}.")
            return ctx
        if not (self.weights and self.weights.training_ctx):
            message = "It gives no context size, and none can be read from its model on this machine."
            raise BadInput(message, f"{NEEDS_MODEL} Or add -c to the launch.", kind=ErrorKind.NEEDS_MODEL)
        self.notes.fill(
            f"No context size is given, so it is the model's {self.weights.training_ctx}. "
            "llama-server may have shrunk that to fit, which glmlaunch never does."
        )
        return self.weights.training_ctx

    def _default(self, flag: str) -> int | None:
        entry = re.search(rf"(?m)^(?:-[\w-]+, +)*{flag}[ ,].*(?:\n .*)*", self._help)
        found = re.search(r"\(default:\s+(-?\d+)", entry[0]) if entry else None
        return int(found[1]) if found else None

    @cached_property
    def _help(self) -> str:
        build = self.build
        return str(build.remember("help", lambda: build.ask("--help").stdout)) if build else ""
