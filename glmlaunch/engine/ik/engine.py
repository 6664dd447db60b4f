"""ik_llama.cpp as an `Engine`. What only a probe or a plan needs is imported late, to keep `serve` quick."""

import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Lever, Setting
from glmlaunch.core.rung import KV_TYPES, Rung
from glmlaunch.engine.ik import rungflags
from glmlaunch.engine.ik.flags import COPYING, NAME, NO_PINNING, flag_table
from glmlaunch.engine.known import known_table
from glmlaunch.engine.projection import Projection
from glmlaunch.engine.protocol import Binary, Listed
from glmlaunch.engine.rungflags import RungFlags
from glmlaunch.engine.strings import search
from glmlaunch.errors import BadInput
from glmlaunch.host import ports
from glmlaunch.models.weights import Weights

_NO_SHIFT = "--no-context-shift"
_FLAG_STRING = re.compile(rb"\0(--?[a-z][a-z0-9-]{1,40})(?=\0)")
_TYPE_STRING = re.compile(rb"(%s)\0" % "|".join(KV_TYPES).encode(), re.IGNORECASE)
# The symbols of the methods that build its graphs. A static build that is stripped has none.
_GRAPH_METHOD = re.compile(rb"17llm_build_context\d+build_([a-z0-9_]+)E")
# The methods that are not named for their architecture. DeepSeek V4 has its head inside its main graph.
_MTP_METHODS = {"mtp_tail": "glm4_moe", "deepseek2_mtp": "glm_dsa", "deepseek4": "deepseek4", "inp_embd_mtp": None}


class Ik:
    """ikawrakow/ik_llama.cpp."""

    name = NAME
    # Its dry run allocates all that it reports, which must not come out of a card that is in use.
    projects_gpus = False
    # It takes `none` for a device's name, and crashes on the empty list that is left.
    no_device: str | None = None
    socket_option: int = socket.SO_REUSEPORT
    system_config: Path | None = None
    spreads_cpu_layers = True
    paging_advice = f'set {NO_PINNING} = "1" in the profile\'s [env], and leave out --no-mmap, -rtr, -muge and -mqkv'

    def read_flags(self, build: Binary, help_text: str) -> Iterable[FlagSpec]:
        from glmlaunch.engine.ik.helptext import read_flags

        strings = (name.decode() for name in search(build.executable, _FLAG_STRING))
        specs = read_flags(help_text, strings, lambda *words: build.ask(*words).stderr)
        # Its parser takes any KV type, so they are the ones that its ggml has a name for.
        ggml = next((path for role, path in build.paths if role == "libggml"), build.executable)
        names = {name.decode() for name in search(ggml, _TYPE_STRING)}
        types = tuple(sorted(name for name in names if name[0].islower()))
        is_type = re.compile(r"--cache-type-[kv](-draft)?").fullmatch
        return [spec._replace(choices=types) if is_type(spec.name) else spec for spec in specs]

    def flag_table(self, specs: Iterable[FlagSpec]) -> FlagTable:
        return flag_table(specs)

    def known_flags(self) -> FlagTable:
        return known_table(__package__, flag_table)

    def mtp_architectures(self, code: Sequence[str]) -> list[str] | None:
        methods = {name.decode() for path in code for name in search(path, _GRAPH_METHOD)}
        named = (_MTP_METHODS.get(name, name[:-4] if name.endswith("_mtp") else None) for name in methods)
        return sorted(set(filter(None, named))) if methods else None

    def with_rung(self, command: Command, rung: Rung, *, on_gpu: bool) -> Command:
        fixed = {Setting.SLOTS: str(command.slots)}
        if on_gpu and command.value(Setting.GPU_LAYERS) is None:
            # Older builds offload nothing unless told, and a rung counts from every layer on the GPU.
            fixed[Setting.GPU_LAYERS] = "999"
        command = rungflags.with_rung(command, rung).with_values(fixed)
        if command.table.get(_NO_SHIFT) and not (command.is_on(_NO_SHIFT) or command.values("--context-shift")):
            # It would drop part of a prompt that is too long, in silence, where llama.cpp answers with an error.
            command = command.with_flags([Flag(_NO_SHIFT)])
        # Its variables win over its flags, the other way round from llama.cpp.
        passed = {command.table.spec(flag.name).env for flag in command.flags}
        return replace(command, env={name: value for name, value in command.env.items() if name not in passed})

    def require_host(self, host: str) -> None:
        if ports.is_unix_socket(host) or len(ports.hosts(host)) > 1:
            raise BadInput(f"{NAME} can't listen on {host}.", "Give it one IP address or name as `host`.")

    def read_rung(self, values: Callable[[str], Sequence[str]]) -> RungFlags:
        return rungflags.read_rung(values)

    def list_devices(self, build: Binary, env: Mapping[str, str]) -> list[Listed]:
        from glmlaunch.engine.ik.devices import list_devices

        return list_devices(build, env)

    def fitted_flags(
        self, command: Command, devices: Sequence[str], free_mib: Sequence[int], timeout_s: float
    ) -> list[Flag] | None:
        return None

    def locks_experts(self, command: Command) -> bool:
        return NO_PINNING not in command.env or any(map(command.is_on, COPYING))

    def levers(self, command: Command, model: Weights, *, on_gpu: bool) -> list[Lever]:
        from glmlaunch.engine.ik.levers import levers

        return levers(command, model, on_gpu=on_gpu, is_copied=on_gpu and self.locks_experts(command))

    def projection_log(self, command: Command, timeout_s: float) -> str:
        from glmlaunch.engine.ik.projection import projection_log

        return projection_log(command, timeout_s)

    def parse_projection(self, log: str, devices: Sequence[str], *, shares_model: bool) -> Projection:
        from glmlaunch.engine.ik.projection import parse_projection

        return parse_projection(log)
