"""llama.cpp as an `Engine`. What only a probe or a plan needs is imported late, to keep `serve` quick."""

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from glmlaunch.core.command import Command
from glmlaunch.core.flags import FlagSpec, FlagTable, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.engine.llamacpp.flags import flag_table
from glmlaunch.engine.llamacpp.helptext import parse_help
from glmlaunch.engine.llamacpp.rungflags import RungFlags, flags_for
from glmlaunch.engine.strings import search

if TYPE_CHECKING:
    from glmlaunch.engine.build import Build
    from glmlaunch.engine.llamacpp.devices import Listed
    from glmlaunch.engine.llamacpp.projection import Projection

# A class's RTTI name survives stripping. It has no final E where the class is a template.
_MTP_GRAPH = re.compile(rb"llama_model_(\w{1,40}?)9graph_mtp[EI]")


class LlamaCpp:
    """ggml-org/llama.cpp."""

    name = "llama.cpp"
    projects_gpus = True
    no_device: str | None = "none"
    socket_option: int = socket.SO_REUSEADDR

    def read_flags(self, build: "Build", help_text: str) -> Iterable[FlagSpec]:
        return parse_help(help_text)

    def flag_table(self, specs: Iterable[FlagSpec]) -> FlagTable:
        return flag_table(specs)

    def known_flags(self) -> FlagTable:
        from glmlaunch.engine.llamacpp.known import known_flags

        return known_flags()

    def mtp_architectures(self, code: Sequence[str]) -> list[str]:
        return sorted({name.decode() for path in code for name in search(path, _MTP_GRAPH)})

    def with_rung(self, command: Command, rung: Rung, *, on_gpu: bool) -> Command:
        fixed = {Setting.SLOTS: str(command.slots)}
        if command.table.get(Setting.FIT):
            fixed[Setting.FIT] = "off"
        return command.with_flags(flags_for(rung, command.table)).with_values(fixed)

    def require_host(self, host: str) -> None:
        """Whether a build takes a socket or a list is left to it."""

    def read_rung(self, values: Callable[[str], Sequence[str]]) -> RungFlags:
        return RungFlags.read(values)

    def list_devices(self, build: "Build", env: Mapping[str, str]) -> list["Listed"]:
        from glmlaunch.engine.llamacpp.devices import parse_devices

        return parse_devices(build.ask("--list-devices", env=env).stdout)

    def projection_log(self, command: Command, timeout_s: float) -> str:
        from glmlaunch.engine.llamacpp.projection import projection_log

        return projection_log(command, timeout_s)

    def parse_projection(self, log: str, devices: Sequence[str], *, shares_model: bool) -> "Projection":
        from glmlaunch.engine.llamacpp.projection import parse_projection

        return parse_projection(log, devices, shares_model=shares_model)
