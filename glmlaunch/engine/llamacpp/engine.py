"""llama.cpp as an `Engine`. What only a probe or a plan needs is imported late, to keep `serve` quick."""

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Lever, Setting
from glmlaunch.core.rung import Rung
from glmlaunch.engine.known import known_table
from glmlaunch.engine.llamacpp.flags import flag_table
from glmlaunch.engine.llamacpp.helptext import parse_devices, parse_help
from glmlaunch.engine.projection import Projection
from glmlaunch.engine.protocol import Binary, Listed
from glmlaunch.engine.rungflags import RungFlags, checked, memory_flags
from glmlaunch.engine.strings import search
from glmlaunch.models.weights import Weights

# A class's RTTI name survives stripping. It has no final E where the class is a template.
_MTP_GRAPH = re.compile(rb"llama_model_(\w{1,40}?)9graph_mtp[EI]")


class LlamaCpp:
    """ggml-org/llama.cpp."""

    name = "llama.cpp"
    projects_gpus = True
    no_device: str | None = "none"
    socket_option: int = socket.SO_REUSEADDR
    system_config: Path | None = Path("/etc/llama.cpp/config.ini")
    spreads_cpu_layers = False
    paging_advice = "leave --load-mode and --no-mmap out"

    def read_flags(self, build: Binary, help_text: str) -> Iterable[FlagSpec]:
        return parse_help(help_text)

    def flag_table(self, specs: Iterable[FlagSpec]) -> FlagTable:
        return flag_table(specs)

    def known_flags(self) -> FlagTable:
        return known_table(__package__, flag_table)

    def mtp_architectures(self, code: Sequence[str]) -> list[str]:
        return sorted({name.decode() for path in code for name in search(path, _MTP_GRAPH)})

    def with_rung(self, command: Command, rung: Rung, *, on_gpu: bool) -> Command:
        fixed = {Setting.SLOTS: str(command.slots)}
        if command.table.get(Setting.FIT):
            fixed[Setting.FIT] = "off"
        spec, table = rung.speculation, command.table
        flags = [Flag("--spec-type", (",".join(spec.server_types),))] if spec.types else []
        flags += [Flag("--spec-draft-n-max", (str(spec.draft_length),))] if spec.has_draft else []
        return command.with_flags([*memory_flags(rung, table), *checked(flags, rung, table)]).with_values(fixed)

    def require_host(self, host: str) -> None:
        """Whether a build takes a socket or a list is left to it."""

    def read_rung(self, values: Callable[[str], Sequence[str]]) -> RungFlags:
        return RungFlags.read(values)

    def list_devices(self, build: Binary, env: Mapping[str, str]) -> list[Listed]:
        return parse_devices(build.ask("--list-devices", env=env).stdout)

    def fitted_flags(
        self, command: Command, devices: Sequence[str], free_mib: Sequence[int], timeout_s: float
    ) -> list[Flag] | None:
        from glmlaunch.engine.llamacpp.fit import fitted_flags

        return fitted_flags(command, devices, free_mib, timeout_s)

    def locks_experts(self, command: Command) -> bool:
        return command.value(Setting.LOAD_MODE) in ("none", "mlock", "dio") or command.is_on(Setting.NO_MMAP)

    def levers(self, command: Command, model: Weights, *, on_gpu: bool) -> list[Lever]:
        return []

    def projection_log(self, command: Command, timeout_s: float) -> str:
        from glmlaunch.engine.llamacpp.projection import projection_log

        return projection_log(command, timeout_s)

    def parse_projection(self, log: str, devices: Sequence[str], *, shares_model: bool) -> Projection:
        from glmlaunch.engine.llamacpp.projection import parse_projection

        return parse_projection(log, devices, shares_model=shares_model)
