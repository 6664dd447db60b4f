"""Find a launch's binary, model and other files on this machine."""

import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.flags import Flag, FlagSpec, Role
from glmlaunch.core.rung import Spec
from glmlaunch.engine.build import Build
from glmlaunch.engine.command import server_environment
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.engine.llamacpp import config
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host.cache import xdg_folder
from glmlaunch.importer.notes import Notes
from glmlaunch.importer.read import FoundLaunch
from glmlaunch.launch.new_profile import find_binary
from glmlaunch.models.download import local_copy
from glmlaunch.models.hub import HEADS, PROJECTOR, HubReference, cached_sidecar, find_in_cache
from glmlaunch.models.weights import Weights, open_weights
from glmlaunch.progress import Progress

NEEDS_BINARY = "Name this machine's llama-server with --binary."
NEEDS_MODEL = "Name the GGUF file on this machine with --model."


@dataclass(frozen=True)
class Places:
    """A path that the file names may be absent, as on a disk that is not mounted. One that was typed may not.

    A model is downloaded only where there are `downloads` to report it to.
    """

    home: Home
    launch: FoundLaunch
    notes: Notes
    downloads: Progress | None = None

    def binary(self, typed: str | None) -> str:
        launch = self.launch
        if typed:
            return _existing(find_binary(typed, self.home), "binary")
        if launch.binary is None:
            why = "It names no binary" if launch.image is None else "Its binary is inside a container"
            raise _needs("binary", f"{why}, and a profile needs one on this machine.")
        if "/" in launch.binary:
            return self._anchored(launch.binary, "binary")
        if found := shutil.which(launch.binary, path=launch.search_path or self.home.environ.get("PATH")):
            return os.path.abspath(found)
        raise _needs("binary", f"{launch.binary} is not on the PATH here.")

    def model(self, typed: str | None) -> str:
        launch = self.launch
        if typed and (named := HubReference.parse(typed, self.home.environ)):
            return self.downloaded(named, "")
        if typed:
            return _existing(os.path.abspath(os.path.expanduser(typed)), "model")
        if launch.hub:
            return self.downloaded(launch.hub, "Or name its GGUF file with --model.", _sidecar_marks(launch).values())
        if launch.host_model is None:
            why = f"{launch.model} is inside a container" if launch.model else "It names no local model"
            raise _needs("model", f"{why}, and a profile needs a file on this machine.")
        return self._anchored(launch.host_model, "model")

    def downloaded(self, reference: HubReference, hint: str, sidecars: Collection[str] = ()) -> str:
        environ = self.home.environ
        if self.downloads:
            found: Path | None = local_copy(reference, environ, self.downloads, sidecars)
        elif (found := find_in_cache(reference, environ)) and not find_in_cache(reference.without_guess(), environ):
            self.notes.warn(f"{reference} names no quant, and llama-server may pick another than the cached one.")
        if found is None:
            raise BadInput(
                f"{reference} is not downloaded yet.",
                f"To download it, import this launch alone and without --dry-run. {hint}".strip(),
                kind=ErrorKind.NEEDS_MODEL,
            )
        self.notes.fill(f"{reference} is {found}.")
        return str(found)

    def sidecars(self, reference: HubReference, model: str) -> list[Flag]:
        """The flags for the files that `-hf` loads along with the model."""
        flags = []
        for name, mark in _sidecar_marks(self.launch).items():
            if found := cached_sidecar(reference, Path(model), mark):
                self.notes.fill(f"-hf also loads {found}, as {name}.")
                flags.append(Flag(name, (str(found),)))
            else:
                self.notes.fill(f"The cache has no {mark} file for it. If the repository has one, add it as {name}.")
        return flags

    def path(self, path: str) -> str:
        """A relative path starts where the launch would have: its own folder, else its file's, else this one."""
        if os.path.isabs(path):
            return path
        file = self.launch.place.file
        folders = [os.path.dirname(file)] if os.path.isabs(file) else []
        folders = [self.launch.folder] if self.launch.folder else [*folders, os.getcwd()]
        tried = [os.path.abspath(os.path.join(folder, path)) for folder in folders]
        found = next(filter(os.path.exists, tried), tried[0]) + ("/" if path.endswith("/") else "")
        self.notes.fill(f"{path} is taken to be {found}.")
        return found

    def with_full_paths(self, flag: Flag, spec: FlagSpec) -> Flag:
        if not flag.values or not flag.values[0] or not spec.has(Role.PATH):
            return flag
        paths = (self.path(path) + scale for path, scale in spec.paths(flag.values[0]))
        return Flag(flag.name, (",".join(paths), *flag.values[1:]))

    def build(self, binary: str, env: Mapping[str, str]) -> Build | None:
        """It is only ever asked for its help and version, and with no variable of the file's but the library path."""
        own = {name: env[name] for name in ("LD_LIBRARY_PATH",) if name in env}
        build = Build(binary, server_environment(own, self.home.environ), self.home.cache)
        try:
            return build if build.table else None
        except NotNow as error:
            self.notes.warn(f"{error.message} The flags were not checked. Name another binary with --binary.")
        except BadInput as error:
            raise BadInput(error.message, f"{error.hint} {NEEDS_BINARY}", kind=error.kind) from None
        return None

    def name_config_files(self) -> None:
        """Their keys reach every plain llama-server on this machine, and no launch through glmlaunch."""
        own = xdg_folder(self.home.environ, "XDG_CONFIG_HOME", ".config") / "llama.cpp" / "config.ini"
        for path in (LLAMA_CPP.system_config, own) if self.launch.image is None else ():
            if path and (keys := ", ".join(config.applied_keys(path))):
                self.notes.leave_out(f"what {path} adds to this launch: {keys}. Put it in the profile")

    def weights(self, model: str) -> Weights | None:
        try:
            return open_weights(model, "model", self.home.cache)
        except NotNow as error:
            self.notes.warn(f"{error.message} Name another model with --model.")
        return None

    def _anchored(self, path: str, what: str) -> str:
        found = self.path(path)
        if found != path and not os.path.exists(found):
            raise _needs(what, f"The {what} {path} is relative, and there is no {found}.")
        return found


def _sidecar_marks(launch: FoundLaunch) -> dict[str, str]:
    """By flag. `-hf` brings a projector and the draft type's head along, unless the launch says otherwise."""
    given = {name for flag in launch.flags for name in LLAMA_CPP.known_flags().names(flag.name)}
    marks = {}
    if given.isdisjoint(("--mmproj", "--mmproj-url", "--no-mmproj")):
        marks["--mmproj"] = PROJECTOR
    heads = [HEADS[name] for name in Spec.parse(launch.spec_type or "none").types if name in HEADS]
    if heads and given.isdisjoint(("--model-draft", "--hf-repo-draft")):
        marks["--model-draft"] = heads[0]
    return marks


def _existing(path: str, what: str) -> str:
    if not os.path.exists(path):
        raise _needs(what, f"The {what} {path} is absent.")
    return path


def _needs(what: str, message: str) -> BadInput:
    return BadInput(message, NEEDS_BINARY if what == "binary" else NEEDS_MODEL, kind=ErrorKind(f"needs-{what}"))
