"""What differs between the servers that glmlaunch launches."""

import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Lever
from glmlaunch.core.rung import Rung
from glmlaunch.engine.projection import Projection
from glmlaunch.engine.rungflags import RungFlags
from glmlaunch.models.weights import Weights


class Listed(NamedTuple):
    """A GPU as a build lists it."""

    device: str
    name: str
    total_mib: int
    free_mib: int


class Binary(Protocol):
    """What an engine needs of a `Build`."""

    executable: str

    @property
    def paths(self) -> list[tuple[str, str]]: ...

    def ask(self, *arguments: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]: ...


class Engine(Protocol):
    """One family of `llama-server` builds. `Build.engine` is the one that a binary belongs to.

    Whether a build has a `Setting`, and how it spells it, is in its table: `table.get` and `table.spelling`.
    """

    name: str
    # If not, its projection is asked for on the CPU, and the planner estimates each GPU's share of that.
    projects_gpus: bool
    # The value of --device that keeps a launch off every GPU; None where there is no such value.
    no_device: str | None
    # What it sets on its listening socket, which decides whether connections that have ended keep it from its port.
    socket_option: int
    # A file of settings that its newer builds read, and that no flag switches off.
    system_config: Path | None
    # Whether, with layers split over several GPUs, --n-cpu-moe takes each one's share from the end of its layers.
    spreads_cpu_layers: bool
    # What an operator does so that experts which it would lock are paged in from disk.
    paging_advice: str

    def read_flags(self, build: Binary, help_text: str) -> Iterable[FlagSpec]:
        """The flags that the build takes. Asked once for each build."""

    def flag_table(self, specs: Iterable[FlagSpec]) -> FlagTable:
        """Those flags, each with its role."""

    def known_flags(self) -> FlagTable:
        """The table for when no binary is at hand."""

    def mtp_architectures(self, code: Sequence[str]) -> list[str] | None:
        """The architectures for which these files have an MTP graph; None where they don't tell."""

    def with_rung(self, command: Command, rung: Rung, *, on_gpu: bool) -> Command:
        """The operator's command, with the rung's flags and those that keep the server from changing the rung."""

    def require_host(self, host: str) -> None:
        """Refuse a kind of address that no build listens on. A probe would not notice, since it has its own."""

    def read_rung(self, values: Callable[[str], Sequence[str]]) -> RungFlags:
        """What a command line says of a rung. `values` gives a word for each time that a flag is passed."""

    def list_devices(self, build: Binary, env: Mapping[str, str]) -> list[Listed]:
        """The GPUs that the build finds now."""

    def fitted_flags(
        self, command: Command, devices: Sequence[str], free_mib: Sequence[int], timeout_s: float
    ) -> list[Flag] | None:
        """The flags for the placement that the server would choose by itself. None if it chooses none."""

    def locks_experts(self, command: Command) -> bool:
        """Whether experts that a rung leaves on the CPU are copied into RAM, and not mapped from their file."""

    def levers(self, command: Command, model: Weights, *, on_gpu: bool) -> list[Lever]:
        """Its own settings that could speed this launch up, for `tune` to try, the likeliest gain first."""

    def projection_log(self, command: Command, timeout_s: float) -> str:
        """The lines in which the build forecasts its memory, without reading a weight."""

    def parse_projection(self, log: str, devices: Sequence[str], *, shares_model: bool) -> Projection:
        """`log` comes from `projection_log`. `shares_model` says that the draft is a head of the model."""
