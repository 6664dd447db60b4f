"""One profile on this machine: its build, weights, GPUs, commands and setups, each found out once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from glmlaunch.core import secrets, variables
from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Role, Setting
from glmlaunch.core.measurement import Summary
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.profile import Profile, parse_host, parse_port
from glmlaunch.core.rung import PLAIN, Rung
from glmlaunch.core.selection import Selection
from glmlaunch.core.setup import Gpu, Setup
from glmlaunch.core.target import Target
from glmlaunch.engine import rpc
from glmlaunch.engine.arguments import checked_settings, chosen_flags, chosen_variables
from glmlaunch.engine.build import Build
from glmlaunch.engine.command import build_command, server_environment
from glmlaunch.engine.devices import local_gpus
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.engine.mtp import mtp_problem
from glmlaunch.errors import BadInput, ErrorKind, Mismatch, NotNow
from glmlaunch.gate.decision import Decision, History, decide
from glmlaunch.gate.differences import describe_gpu, device_choice
from glmlaunch.home import Home
from glmlaunch.host import machine
from glmlaunch.host.hashes import known_hash
from glmlaunch.launch import gpus as choice
from glmlaunch.launch import inputs
from glmlaunch.launch.workers import PATIENCE_BEFORE_A_LOAD_S, first_obstacle, in_use, worker_gpus
from glmlaunch.models.weights import EXTRA_SHARD, Weights, open_weights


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
        self._weights: dict[tuple[str, ...], Weights | BadInput] = {}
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
        pin = self.home.command_line("pin", self.profile.name)
        if_absent = f"A clone of a home has no pinned copy. Make it again: {pin}" if self.pinned else None
        return Build(self.binary, self.env, self.home.cache, if_absent)

    @property
    def model(self) -> Weights:
        """With the shards that the profile or the call names. It needs no build."""
        own = (flag for repeats in self.profile.args.values() for flag in repeats)
        shards = inputs.named_shards(own, self.home.path, self.home.environ)
        shards = inputs.named_shards(self.flags, Path(), self.home.environ) or shards
        return self._open(str(self.profile.model), "model", shards)

    @cached_property
    def workers(self) -> list[rpc.Worker]:
        """The profile's, as they were when first asked. That takes a few seconds at most."""
        return rpc.ask_all(self.profile.workers)

    @property
    def workers_are_free(self) -> bool:
        """Asked afresh. A server that is started while one is not, for a projection too, waits for ever."""
        return all(worker.is_free for worker in rpc.ask_all(self.profile.workers))

    @cached_property
    def local_gpus(self) -> tuple[Gpu, ...]:
        return local_gpus(self.build, fresh=self._fresh_devices)

    @cached_property
    def _worker_gpus(self) -> tuple[Gpu, ...]:
        return worker_gpus(self.build, self.workers, self.records) if self.build.table.get(Setting.WORKERS) else ()

    def variant(self, target: Target, settings: Sequence[Flag] | None = None) -> Target:
        """`target` with `settings` in its overlay, or else this launcher's flags."""
        if not (settings := self.flags if settings is None else settings):
            return target
        from glmlaunch.engine.overlays import extended

        checked = checked_settings(settings, self.build.table, self.home.environ)
        return target.with_overlay(extended(target.overlay, checked, target.rung, self.build.table))

    @cached_property
    def bare_command(self) -> Command:
        """The profile's command on a rung of no account, for what all its launches share. It opens no model."""
        target, table = Target(Rung(4096, 0, "f16", "f16", PLAIN)), self.build.table
        flags = chosen_flags(self.profile, target, self.flags, table, self.home.environ)
        return build_command(
            self.profile, target.rung, flags, binary=self.binary, table=table, devices=(), env=self.env
        )

    def history(self, target: Target) -> History:
        """With the records of every variant of its rung, any of which can be the same launch."""
        return self.records.history(target.rung)

    def passes(self, target: Target) -> list[Summary]:
        """The records that could admit its rung in this profile, under some setup."""
        return self.history(target).passes(self.profile.trust_reported)

    def prepare(self, target: Target) -> Prepared:
        """Build the command and the setup of a rung, without judging them."""
        if target not in self._prepared:
            prepared = self._prepare(target)
            if self._lost_gpus(prepared, self.profile.trust_reported) and self._look_again():
                prepared = self._prepare(target)
            self._prepared[target] = prepared
        return replace(self._prepared[target], target=target)

    def _look_again(self) -> bool:
        """Once only. The remembered list of devices can be older than the driver's start."""
        if self._fresh_devices:
            return False
        self._fresh_devices, self._prepared = True, {}
        self.__dict__.pop("local_gpus", None)
        return True

    def decide(self, target: Target) -> Decision:
        prepared = self.prepare(target)
        setup, trust = prepared.setup, self.profile.trust_reported
        history = self.history(prepared.target)
        if trust and history.has_reported_pass:
            setup = setup.model_copy(update={"build": self.build.files(md5=True)})
        return decide(history, setup, self.build.table, trust_reported=trust, overlay=prepared.target.overlay)

    def mtp_problem(self, target: Target) -> Mismatch | None:
        return mtp_problem(self.build, self.prepare(target).head) if target.rung.speculation.has_mtp else None

    def loadable(self, target: Target, *, to_measure: bool = False) -> Prepared:
        """`prepare`, and every refusal that does not depend on a measurement: what `probe` needs before a load."""
        # An absent build or model is named before any flag that it would have judged.
        self.build.files()
        if not os.path.isfile(self.profile.model):
            _ = self.model
        prepared = self.prepare(target)
        self.build.require_no_system_config()
        self.require_gpus(target, to_measure=to_measure)
        if problem := self.mtp_problem(target):
            raise problem
        return prepared

    def measurable(self, target: Target) -> Prepared:
        """`loadable`, with its files looked at afresh. Its workers must be free."""
        self._prepared.pop(target, None)
        if not all(worker.is_free for worker in self.workers):
            # The server that had one may have been stopped for this measurement.
            self.workers, self._prepared = rpc.ask_all(self.profile.workers, PATIENCE_BEFORE_A_LOAD_S), {}
            self.__dict__.pop("_worker_gpus", None)
        prepared = self.loadable(target, to_measure=True)
        if blocked := first_obstacle(in_use(prepared.command, self.workers)):
            raise blocked.refusal
        return prepared

    def require_gpus(self, target: Target, *, to_measure: bool = False) -> None:
        """A GPU that the last pass had and that is gone is a fault to wait out, never a reason to run on the CPU.

        A reported pass may be of another machine, so it keeps nobody from measuring this one.
        """
        prepared = self.prepare(target)
        if then := self._lost_gpus(prepared, self.profile.trust_reported and not to_measure):
            now = prepared.setup.gpus
            seen = ", ".join(map(describe_gpu, now)) or "no GPU"
            is_listed = [gpu.name for gpu in now] == [gpu.name for gpu in then]
            why = "NVML does not answer" if is_listed else f"the build now finds {seen}"
            raise NotNow(
                f"{target.rung} was measured on {', '.join(map(describe_gpu, then))}, and {why}.",
                "Check the driver. If the card is gone for good, name the others with --device in [args], and probe.",
                kind=ErrorKind.ABSENT,
            )

    def _lost_gpus(self, prepared: Prepared, trust_reported: bool) -> Sequence[Gpu]:
        """The GPUs of the last pass that chose its devices alike, if one of them is gone."""
        chosen, now = device_choice(prepared.setup, self.build.table), prepared.setup.gpus
        for record in reversed(self.history(prepared.target).passes(trust_reported)):
            if device_choice(record.setup, self.build.table) == chosen:
                unused = [gpu for gpu in self.local_gpus if gpu.integrated and gpu not in now] if now else []
                return record.setup.gpus if choice.is_one_gone(record.setup.gpus, now, unused) else ()
        return ()

    def dropped_warning(self) -> str | None:
        """Names the variables in glmlaunch's environment that would have changed the launch."""
        known = {*self.profile.env, *self.profile.variables}
        dropped = sorted(name for name in self.home.environ if variables.is_influential(name) and name not in known)
        if not dropped:
            return None
        return f"Not passed to the server: {', '.join(dropped)}. To use one of these, set it in the profile's [env]."

    def command_line(self, command: str, target: Target, *options: str) -> str:
        """The glmlaunch command that does `command` for this very launch."""
        binary = ["--binary", self.other_binary] if self.other_binary and command == "probe" else []
        typed, plain = list(self.flags), target.with_overlay(Overlay())
        # A tag can be typed only once a record has it. It then stands for the flags in its overlay.
        is_recorded = bool(self.history(target).of(target.overlay).records)
        if is_recorded and target != plain and self.variant(target) == target:
            typed = [flag for flag in typed if self.variant(plain, [flag]) == plain]
        flags = [word for flag in typed for word in secrets.shown_flag(flag, BY_NAME).words]
        if not is_recorded:
            flags, target = flags or target.overlay.words, plain
        extra = ["--", *flags] if flags else []
        return self.home.command_line(command, self.profile.name, target.typed, *options, *binary, *extra)

    def _open(self, path: str, role: str, shards: Sequence[str] = ()) -> Weights:
        """A refusal is kept too: `verify` asks once for each check, and the ladder for each rung."""
        if (key := (path, role, *shards)) not in self._weights:
            try:
                self._weights[key] = open_weights(path, role, self.home.cache, shards)
            except BadInput as error:
                self._weights[key] = error
        if isinstance(opened := self._weights[key], BadInput):
            raise opened
        return opened

    def _gpus(self, named: str | None) -> tuple[Gpu, ...]:
        """Those in `--device`, or else the workers' and then this machine's."""
        if named == "none":
            return ()
        if named is None:
            return (*self._worker_gpus, *choice.default_gpus(self.local_gpus))
        remote = self._worker_gpus if rpc.BACKEND in named else ()
        if not set(named.split(",")) <= {gpu.device for gpu in (*remote, *self.local_gpus)}:
            self._look_again()
        return choice.named_gpus(named, (*remote, *self.local_gpus))

    def _prepare(self, target: Target) -> Prepared:
        table = self.build.table
        flags = chosen_flags(self.profile, target, self.flags, table, self.home.environ)
        varied = chosen_variables(target, self.flags, table)
        profile = replace(self.profile, wrapper=inputs.find_wrapper(self.profile.wrapper, self.home, self.env))
        named = Command((), self.binary, tuple(flags), self.env, table).value(Setting.DEVICE)
        if named is not None and not any(rpc.BACKEND in value for flag in flags for value in flag.values):
            profile = replace(profile, workers=())
        gpus = self._gpus(named)
        command = build_command(
            profile,
            target.rung,
            flags,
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
        scripts, programs = inputs.wrapper_hashes(command, self.home)
        files = (file for each in weights for file in each.files)
        setup = Setup(
            version=self.build.version,
            architecture=weights[0].architecture,
            wrapper=command.wrapper,
            scripts=scripts,
            programs=programs if command.wrapper else None,
            flags=tuple(flag.words for flag in recorded.flags),
            env={name: value for name, value in command.env.items() if name in self.profile.env or name in varied},
            system=inputs.system_facts(self.build, gpus),
            machine=machine.identity(),
            build=self.build.files(),
            weights=tuple(file.model_copy(update={"sha256": known_hash(file.path, self.home.cache)}) for file in files),
            gpus=gpus,
            check_output=self.profile.check_output,
        )
        return Prepared(target, command, setup.sealed(self.home.salt, table, profile.private_words), weights)

    def _weights_of(self, command: Command, target: Target) -> tuple[Weights, ...]:
        """Open every GGUF that the command names."""
        shards = inputs.named_shards(command.all_flags, Path(command.cwd), self.home.environ)
        weights = [self._open(str(self.profile.model), "model", shards)]
        for flag in command.all_flags:
            spec = command.table.spec(flag.name)
            if spec.has(Role.WEIGHTS) and not spec.has(Role.OWNED) and spec.detail != EXTRA_SHARD:
                paths = (os.path.join(command.cwd, path) for path, _ in spec.paths(flag.values[0]))
                weights += [self._open(path, spec.detail) for path in paths]
        needy = [name for name in target.rung.speculation.types if name.startswith("draft-")]
        if needy and command.value(Setting.DRAFT_MODEL) is None:
            raise BadInput(f"+{needy[0]} needs a draft model.", "Name one with --model-draft in the profile's [args].")
        return tuple(weights)
