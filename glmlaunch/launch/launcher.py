"""One profile on this machine: its build, weights, GPUs, commands and setups, each found out once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from glmlaunch.core import secrets, variables
from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Role, Setting
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.profile import Profile, parse_host, parse_port
from glmlaunch.core.selection import Selection
from glmlaunch.core.setup import Gpu, Setup
from glmlaunch.core.target import Target
from glmlaunch.engine.arguments import checked_settings, chosen_flags, chosen_variables
from glmlaunch.engine.build import Build
from glmlaunch.engine.command import build_command, server_environment
from glmlaunch.engine.llamacpp import config
from glmlaunch.engine.llamacpp.devices import find_gpus
from glmlaunch.engine.llamacpp.flags import BY_NAME
from glmlaunch.engine.mtp import mtp_problem
from glmlaunch.errors import BadInput, ErrorKind, Mismatch, NotNow
from glmlaunch.gate.decision import Decision, History, decide
from glmlaunch.gate.differences import describe_gpu, device_choice
from glmlaunch.home import Home
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine
from glmlaunch.launch import inputs
from glmlaunch.models.weights import Weights, open_weights

CREDENTIAL = "api-key"


@dataclass(frozen=True)
class Prepared:
    """A launch that is known in full, and not yet judged. `weights` starts with the model."""

    target: Target
    command: Command
    setup: Setup
    weights: tuple[Weights, ...]

    @property
    def head(self) -> Weights:
        """Where an MTP head would come from."""
        return next((weights for weights in self.weights if weights.files[0].role == "draft model"), self.weights[0])


class Launcher:
    """One profile on this machine: its build, model and GPUs.

    `flags` go over the profile's. `binary` replaces the profile's and any pin; `selection` the saved choice.
    It keeps what it has seen of the machine, so make a new one to look again.
    """

    def __init__(
        self,
        home: Home,
        profile: str | Profile | None = None,
        *,
        flags: Sequence[Flag] = (),
        host: str | None = None,
        port: int | None = None,
        binary: str | Path | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.home = home
        self.profile = profile if isinstance(profile, Profile) else home.profile(profile)
        if host:
            self.profile = replace(self.profile, host=parse_host(host, Path(), home.environ))
        if port is not None:
            self.profile = replace(self.profile, port=parse_port(port))
        for flag in flags:
            BY_NAME.spec(flag.name).refuse_if_owned(flag.name)
        self.flags = tuple(flags)
        self.other_binary = os.path.abspath(binary) if binary else None
        self.records = home.records(self.profile.name)
        self._selection = selection
        self._weights: dict[tuple[str, str], Weights | BadInput] = {}
        self._gpus: dict[str | None, tuple[Gpu, ...]] = {}
        self._fresh_devices = False
        self._prepared: dict[Target, Prepared] = {}

    @cached_property
    def selection(self) -> Selection:
        return self._selection or self.home.selection(self.profile.name)

    @property
    def pinned(self) -> str | None:
        """The pinned build in use, if any."""
        return None if self.other_binary else self.selection.build

    @cached_property
    def binary(self) -> str:
        if self.pinned:
            return str(self.home.pinned_binary(self.pinned))
        return self.other_binary or str(self.profile.binary)

    @cached_property
    def env(self) -> dict[str, str]:
        env = server_environment(self.profile.env, self.home.environ)
        if self.binary == str(self.profile.binary):
            return env
        # The profile's library path serves the profile's binary; another build must not load from there.
        old, new = (Path(os.path.realpath(path)).parent for path in (self.profile.binary, self.binary))
        moved = {old: new, old.parent / "lib": new.parent / "lib"}
        folders = [str(moved.get(Path(os.path.realpath(f)), f)) for f in env.get("LD_LIBRARY_PATH", "").split(":") if f]
        if self.pinned:
            folders[:0] = [str(new), str(new.parent / "lib")]
            env.pop("GGML_BACKEND_PATH", None)
        return {**env, "LD_LIBRARY_PATH": ":".join(dict.fromkeys(folders))} if folders else env

    @cached_property
    def build(self) -> Build:
        return Build(self.binary, self.env, self.home.cache)

    @property
    def model(self) -> Weights:
        return self._open(str(self.profile.model), "model")

    def variant(self, target: Target, settings: Sequence[Flag] | None = None) -> Target:
        """`target` with `settings` in its overlay, or else this launcher's flags."""
        if not (settings := self.flags if settings is None else settings):
            return target
        from glmlaunch.engine.overlays import extended

        checked = checked_settings(settings, self.build.table, self.home.environ)
        return target.with_overlay(extended(target.overlay, checked, target.rung, self.build.table))

    def history(self, target: Target) -> History:
        """With the records of every variant of its rung, any of which can be the same launch."""
        return self.records.history(target.rung)

    def prepare(self, target: Target) -> Prepared:
        """Build the command and the setup of a rung, without judging them."""
        if target not in self._prepared:
            prepared = self._prepare(target)
            if not self._fresh_devices and self._lost_gpus(prepared):
                # The remembered list of devices can be older than the driver's start.
                self._fresh_devices, self._gpus, self._prepared = True, {}, {}
                prepared = self._prepare(target)
            self._prepared[target] = prepared
        return replace(self._prepared[target], target=target)

    def decide(self, target: Target) -> Decision:
        setup, trust = self.prepare(target).setup, self.profile.trust_reported
        history = self.history(target)
        if any(record.reported for record in history.passes(trust)):
            setup = setup.model_copy(update={"build": self.build.files(md5=True)})
        return decide(history, setup, self.build.table, trust_reported=trust)

    def mtp_problem(self, target: Target) -> Mismatch | None:
        return mtp_problem(self.build, self.prepare(target).head) if target.rung.speculation.has_mtp else None

    def loadable(self, target: Target) -> Prepared:
        """`prepare`, and every refusal that does not depend on a measurement: what `probe` needs before a load."""
        # An absent build or model is named before any flag that it would have judged.
        _ = self.build.files(), self.model
        prepared = self.prepare(target)
        self.require_no_system_config()
        self.require_gpus(target)
        if problem := self.mtp_problem(target):
            raise problem
        return prepared

    def require_no_system_config(self) -> None:
        if self.build.reads_config and (keys := config.applied_keys(config.SYSTEM_CONFIG)):
            raise BadInput(
                f"{config.SYSTEM_CONFIG} would change this launch: it sets {', '.join(keys)}.",
                "llama.cpp has no switch to ignore it. Move those settings into the profile's [args].",
                kind=ErrorKind.CONFIG,
            )

    def require_gpus(self, target: Target) -> None:
        """A GPU that the last pass had and that is gone is a fault to wait out, never a reason to run on the CPU."""
        prepared = self.prepare(target)
        if then := self._lost_gpus(prepared):
            now = prepared.setup.gpus
            seen = ", ".join(map(describe_gpu, now)) or "no GPU"
            why = f"the build now finds {seen}" if len(now) < len(then) else "NVML does not answer"
            raise NotNow(
                f"{target.rung} was measured on {', '.join(map(describe_gpu, then))}, and {why}.",
                "Check the driver. If the card is gone for good, name what is left with --device in [args], and probe.",
                kind=ErrorKind.ABSENT,
            )

    def _lost_gpus(self, prepared: Prepared) -> Sequence[Gpu]:
        """The GPUs of the last pass that chose its devices alike, if one of them is gone."""
        choice = device_choice(prepared.setup, self.build.table)
        for record in reversed(self.history(prepared.target).passes(self.profile.trust_reported)):
            if device_choice(record.setup, self.build.table) == choice:
                return record.setup.gpus if _is_one_gone(record.setup.gpus, prepared.setup.gpus) else ()
        return ()

    def dropped_warning(self) -> str | None:
        """Names the variables in glmlaunch's environment that would have changed the launch."""
        known = {*self.profile.env, *self.profile.variables}
        dropped = sorted(name for name in self.home.environ if variables.is_influential(name) and name not in known)
        if not dropped:
            return None
        return f"Not passed to the server: {', '.join(dropped)}. If it is needed, set it in the profile's [env]."

    def command_line(self, command: str, target: Target, *options: str) -> str:
        """The glmlaunch command that does `command` for this very launch."""
        binary = ["--binary", self.other_binary] if self.other_binary and command == "probe" else []
        flags = [word for flag in self.flags for word in secrets.shown_flag(flag, BY_NAME).words]
        if target.overlay not in self.history(target).overlays:
            # A tag can be typed only once a record has it.
            flags, target = flags or target.overlay.words, target.with_overlay(Overlay())
        extra = ["--", *flags] if flags else []
        return self.home.command_line(command, self.profile.name, target.typed, *options, *binary, *extra)

    def _open(self, path: str, role: str) -> Weights:
        """A refusal is kept too: `verify` asks once for each check, and the ladder for each rung."""
        if (path, role) not in self._weights:
            try:
                self._weights[path, role] = open_weights(path, role, self.home.cache)
            except BadInput as error:
                self._weights[path, role] = error
        if isinstance(opened := self._weights[path, role], BadInput):
            raise opened
        return opened

    def _prepare(self, target: Target) -> Prepared:
        table = self.build.table
        flags = chosen_flags(self.profile, target, self.flags, table, self.home.environ)
        varied = chosen_variables(target, self.flags, table)
        profile = replace(self.profile, wrapper=inputs.find_wrapper(self.profile.wrapper, self.home, self.env))
        named = Command((), self.binary, tuple(flags), self.env, table).value(Setting.DEVICE)
        if named not in self._gpus:
            self._gpus[named] = find_gpus(self.build, named, fresh=self._fresh_devices)
        gpus = self._gpus[named]
        command = build_command(
            profile,
            target.rung,
            [*flags, *self._credential()],
            binary=self.binary,
            table=table,
            devices=[gpu.device for gpu in gpus],
            env=self.env | varied,
        )
        weights = self._weights_of(command, target)
        inputs.require_paths(command)
        inputs.require_values(self.build, command)
        # A --device that glmlaunch added is no choice of the operator's; the GPUs stand for it.
        recorded = command if named is not None else command.without([Setting.DEVICE])
        setup = Setup(
            version=self.build.version,
            architecture=weights[0].architecture,
            wrapper=command.wrapper,
            scripts=inputs.script_hashes(command, self.home),
            flags=tuple(flag.words for flag in recorded.flags),
            env={name: value for name, value in command.env.items() if name in self.profile.env or name in varied},
            system=self._system(gpus),
            build=self.build.files(),
            weights=tuple(file for each in weights for file in each.files),
            gpus=gpus,
            check_output=self.profile.check_output,
        )
        return Prepared(target, command, setup.sealed(self.home.salt, table), weights)

    def _weights_of(self, command: Command, target: Target) -> tuple[Weights, ...]:
        """Open every GGUF that the command names."""
        weights = [self.model]
        for flag in command.all_flags:
            spec = command.table.spec(flag.name)
            if spec.has(Role.WEIGHTS) and not spec.has(Role.OWNED):
                paths = (os.path.join(command.cwd, path) for path, _ in spec.paths(flag.values[0]))
                weights += [self._open(path, spec.detail) for path in paths]
        needy = [name for name in target.rung.speculation.types if name.startswith("draft-")]
        if needy and command.value(Setting.DRAFT_MODEL) is None:
            raise BadInput(f"+{needy[0]} needs a draft model.", "Name one with --model-draft in the profile's [args].")
        return tuple(weights)

    def _credential(self) -> list[Flag]:
        """The key file that a unit's LoadCredential provides."""
        folder = self.home.environ.get("CREDENTIALS_DIRECTORY")
        path = os.path.join(folder, CREDENTIAL) if folder else ""
        provided = os.path.isfile(path) and Path(path).read_bytes().strip()
        return [Flag(self.build.table.spelling(Setting.API_KEY_FILE), (path,))] if provided else []

    def _system(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        driver = host_gpu.driver_version(gpus)
        return {
            "CPU": machine.cpu_name(),
            "RAM": f"{round(machine.total_ram_mib() / 1024)} GiB",
            **({"driver": driver} if driver else {}),
            **{name: _library_version(path) for name, path in sorted(self.build.system_libraries.items())},
        }


def _library_version(path: str) -> str:
    """Its versioned file name and its size, since glibc's names carry no version."""
    return f"{os.path.basename(path)} ({os.path.getsize(path):,} bytes)" if os.path.exists(path) else "absent"


def _is_one_gone(then: Sequence[Gpu], now: Sequence[Gpu]) -> bool:
    unanswered = any(
        old.uuid and not new.uuid and "NVIDIA" in (new.name or "") for old, new in zip(then, now, strict=False)
    )
    return len(now) < len(then) or unanswered
