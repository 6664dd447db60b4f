"""Turn a command into what a profile needs."""

import re
from dataclasses import asdict, replace

from glmlaunch.core.flags import Flag, Role
from glmlaunch.core.rung import Spec
from glmlaunch.core.secrets import hidden_in, looks_secret
from glmlaunch.core.variables import is_setting
from glmlaunch.engine.engines import IK
from glmlaunch.engine.llamacpp.flags import SECRET_FLAGS
from glmlaunch.engine.rungflags import SERVER_DRAFT_LENGTH, RungFlags
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.importer.read import ik
from glmlaunch.importer.read.arguments import Arguments
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.environment import kept_variables, path_list
from glmlaunch.importer.read.formats import windows_refusal
from glmlaunch.importer.read.found import FoundLaunch, SecretReference
from glmlaunch.importer.read.invocation import Invocation, located
from glmlaunch.importer.read.unknowns import first_marker
from glmlaunch.models.hub import CACHE_VARIABLES, HubReference, mirror

_ROUTER_PATH_FLAGS = ("--models-dir", "--models-preset")
_DEFAULT_PORTS = (8080, 9931)


def interpret(invocation: Invocation, context: Context) -> FoundLaunch:
    if invocation.words[0].lower().endswith(".exe"):
        raise windows_refusal(invocation.place)
    return _Interpretation(invocation, context).launch()


class _Interpretation:
    def __init__(self, invocation: Invocation, context: Context) -> None:
        self.invocation = invocation
        self.context = context
        self.place = invocation.place
        self.require = context.unknowns.require
        for name, value in invocation.env.items():
            context.secrets.watch(name, value)
        for word, following in zip(invocation.words, invocation.words[1:], strict=False):
            if word.startswith("-") and looks_secret(word):
                context.secrets.add(following)
        self.arguments = Arguments(invocation, context)

    def launch(self) -> FoundLaunch:
        invocation, take = self.invocation, self.arguments.take_last
        secrets = self._secrets()
        model = take("--model") or None
        if re.match(r"[A-Za-z]:", model or ""):
            raise windows_refusal(self.place)
        hub = self._hub()
        if hub and model:
            self._warn("Both -m and -hf are given, and llama-server loads what -hf names.")
            model = None
        if not (model or hub):
            self._warn("This launch names no local model.")
        launch = FoundLaunch(
            self.place,
            name=invocation.name and self.context.secrets.mask(self.require(invocation.name)),
            binary=self._binary(),
            model=model and self.require(located(model, invocation.folder)),
            host_model=model and self._host_path(model, "--model"),
            **asdict(self._rung_flags()),
            host=take("--host"),
            port=self._port(),
            workers=self._workers(),
            flags=self._remaining_flags(),
            env=kept_variables(invocation, self.arguments.used_variables, self.context),
            wrapper=self._wrapper(),
            folder=None if invocation.container or first_marker(invocation.folder or "") else invocation.folder,
            search_path=self._search_path(),
            secrets=secrets,
            hub=hub,
            engine=self.arguments.engine.name,
        )
        if launch.spec_draft_n_max is None and Spec.parse(launch.spec_type or "none").has_draft:
            self._warn(f"No draft length is given: current builds use {SERVER_DRAFT_LENGTH}, older ones 16.")
        return self._as_seen_from_host(launch)

    def _warn(self, text: str) -> None:
        self.context.warn(self.place, text)

    def _secrets(self) -> tuple[SecretReference, ...]:
        references = []
        for name in dict.fromkeys(flag.name for flag in self.arguments.flags):
            spec = self.arguments.spec(name)
            if name in SECRET_FLAGS or (spec is None and looks_secret(name)):
                variable = SECRET_FLAGS.get(name) or re.sub(r"\W", "_", name.lstrip("-")).upper()
                references += [self._reference(name, variable, value) for value in self.arguments.take(name) if value]
        flags = {variable: flag for flag, variable in SECRET_FLAGS.items()}
        for name, value in self.invocation.env.items():
            if value and looks_secret(name) and (name in flags or is_setting(name)):
                references.append(self._reference(flags.get(name), name, value))
        return tuple(dict.fromkeys(references))

    def _reference(self, flag: str | None, variable: str, value: str) -> SecretReference:
        self.context.secrets.add(value)
        unknown = self.context.unknowns.first(value) if len(value) == 1 else None
        if unknown and not unknown.anonymous and not unknown.file and unknown.name.isidentifier():
            variable = unknown.name
        file = unknown.file if unknown else None
        what = f"the value of {flag or variable}, a secret; it belongs in {file or variable}"
        self.context.leave_out(self.place, what)
        return SecretReference(flag, variable, file)

    def _binary(self) -> str | None:
        if self.invocation.container or not self.invocation.words[0]:
            return None
        program = self.require(self.invocation.words[0])
        return self._host_path(program, "the program") if "/" in program else program

    def _host_path(self, path: str, what: str) -> str | None:
        path = self.require(located(path, self.invocation.folder))
        container = self.invocation.container
        if container is None:
            if path and not path.startswith("/"):
                self._warn(f"The path of {what} is relative, and the file does not say where it starts.")
            return path
        if (outside := container.host_path(path)) is None:
            self._warn(f"The path of {what} is inside the container, and no mount leads to this machine.")
        return outside and self.require(outside)

    def _hub(self) -> HubReference | None:
        named, file = self.arguments.take_last("--hf-repo"), self.arguments.take_last("--hf-file")
        if not named:
            return None
        repo, _, tag = named.partition(":")
        env, container = dict(self.invocation.env), self.invocation.container
        # Following it would send the operator's token to an address that the file chose.
        if mirror(env) not in (None, mirror(self.context.environ)):
            self._warn("This launch downloads from a mirror. For import to do so too, export it as MODEL_ENDPOINT.")
        cache = {name: env[name] for name in CACHE_VARIABLES if env.get(name)}
        if container:
            home = cache.get("HOME", "/root")
            inside = {"XDG_CACHE_HOME": f"{home}/.cache", "HF_HOME": f"{home}/.cache/huggingface"}
            inside |= {"HF_HUB_CACHE": f"{home}/.cache/huggingface/hub", "LLAMA_CACHE": f"{home}/.cache/llama.cpp"}
            mapped = {name: container.host_path(path) for name, path in (cache or inside).items()}
            cache = {name: path for name, path in mapped.items() if path}
            if container.host_path(f"{home}/.cache") and "LLAMA_CACHE" not in env:
                cache.pop("LLAMA_CACHE", None)
        folders = tuple((name, self.require(path)) for name, path in cache.items())
        return HubReference(repo, tag or None, file, folders)

    def _number(self, name: str) -> int | None:
        return max(map(int, self.arguments.take(name)), default=None)

    def _port(self) -> int | None:
        port = self._number("--port")
        if port is not None and not 0 <= port < 2**16:
            raise BadInput(f"{self.place}: {port} is not a port.", "Give --port a number up to 65535.")
        return port or None

    def _workers(self) -> tuple[str, ...]:
        listed = ",".join(map(self.require, self.arguments.take("--rpc")))
        if listed and self.arguments.engine is IK:
            self._warn(f"Workers need llama.cpp: a profile with them is refused on {IK.name}.")
        return tuple(dict.fromkeys(filter(None, listed.split(","))))

    def _rung_flags(self) -> RungFlags:
        self._warn_of_repeats()
        engine = self.arguments.engine
        if engine is IK:
            self.arguments.flags += ik.stage_flags(self.arguments.values("--spec-type"), self.place, self.context)
        lengths = self.arguments.values("--draft-max")
        try:
            found = engine.read_rung(self._rung_values)
            Spec.parse(found.spec_type or "none")
        except BadInput as error:
            if error.kind == ErrorKind.UNKNOWN_VALUE:
                raise
            raise BadInput(f"{self.place}: {error.message}", error.hint) from None
        if engine is IK and found.spec_draft_n_max:
            self.arguments.flags += ik.default_threshold(self.arguments.flags)
        elif engine is IK and found.spec_type:
            self.arguments.flags = ik.with_ngram_lengths(self.arguments.flags, lengths)
        elif lengths:
            self.context.leave_out(self.place, "--draft-max, since a rung has a length only for MTP or a draft model")
        if found.spec_type is None and any(self.arguments.values(name) for name in ("-md", "-hfd")):
            self._warn("A draft model turns speculation on. It is read as draft-simple; an MTP head needs +mtp.")
            return replace(found, spec_type="draft-simple")
        return found

    def _rung_values(self, name: str) -> list[str]:
        """A draft model can tell the speculation, and stays a flag."""
        values = self.arguments.values(name) if name == "--model-draft" else self.arguments.take(name)
        return list(map(self.require, values))

    def _warn_of_repeats(self) -> None:
        layers_at, overrides_at = self.arguments.position("--n-cpu-moe"), self.arguments.position("-ot")
        if layers_at is not None and overrides_at is not None and layers_at < overrides_at:
            self._warn("--n-cpu-moe comes before -ot here. A profile passes -ot first, so -ot wins where both match.")
        counts = set(map(int, self.arguments.values("--n-cpu-moe")))
        if min(counts, default=0) < 0:
            raise BadInput(f"{self.place}: --n-cpu-moe is negative.", "Give it 0 or more.")
        if len(counts) > 1:
            self._warn(f"--n-cpu-moe is given more than once, and llama-server keeps the largest, {max(counts)}.")
        if len({"none" in value.split(",") for value in self.arguments.values("--spec-type")}) > 1:
            self._warn("--spec-type none does not undo another --spec-type, so speculation stays on.")

    def _remaining_flags(self) -> tuple[Flag, ...]:
        flags = []
        for name, values in self.arguments.flags:
            spec = self.arguments.engine.known_flags().spec(name)
            if any(self.context.secrets.found_in(self.require(value)) for value in values):
                self.context.leave_out(self.place, f"{name}, whose value holds a secret")
            elif values and (spec.has(Role.PATH) or name in _ROUTER_PATH_FLAGS):
                paths = values[0].split(",") if spec.has(Role.PATH_LIST) else values[:1]
                flags.append(Flag(name, (",".join(self._host_path(path, name) or path for path in paths), *values[1:])))
            else:
                flags.append(Flag(name, values))
        return tuple(flags)

    def _search_path(self) -> str | None:
        path = self.invocation.env.get("PATH")
        if self.invocation.container or "/" in self.invocation.words[0]:
            return None
        return self.context.environ.get("PATH") if path is None else path_list(path, self.context)

    def _wrapper(self) -> tuple[str, ...]:
        words = tuple(map(self.require, self.invocation.wrapper))
        arguments = [word for word in words if not re.match(r"\w+=", word)]
        if hidden_in(arguments) or any(map(self.context.secrets.found_in, words)):
            self.context.leave_out(self.place, "the wrapper, whose words hold a secret")
            return ()
        return words

    def _as_seen_from_host(self, launch: FoundLaunch) -> FoundLaunch:
        container = self.invocation.container
        if container:
            launch = replace(launch, image="?" if first_marker(container.image) else container.image)
        if container is None or container.host_network:
            return replace(launch, host_address=launch.host, host_port=launch.port)
        wanted = (launch.port,) if launch.port else _DEFAULT_PORTS
        for address, host_port, container_port in container.ports:
            inside = _port_range(self.require(container_port))
            if own := next((port for port in wanted if port in inside), None):
                outside = _port_range(self.require(host_port))
                # From a longer range on the host, the engine picks any that is free.
                port = outside[inside.index(own)] if len(outside) == len(inside) else None
                return replace(launch, host_address=self.require(address) or "0.0.0.0", host_port=port or None)
        return launch


def _port_range(text: str) -> range:
    found = re.fullmatch("([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
