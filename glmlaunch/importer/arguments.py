"""A launch's flags, variables and secrets, as a profile may hold them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glmlaunch.core.flags import Flag, FlagTable, Role, is_on
from glmlaunch.core.secrets import is_key_name
from glmlaunch.engine.engines import IK, engine_of
from glmlaunch.engine.llamacpp.flags import OWNED_VARIABLES, REPLACEMENTS, SECRET_FLAGS
from glmlaunch.home.template import ArgValue
from glmlaunch.importer.notes import Notes
from glmlaunch.importer.places import Places
from glmlaunch.models.hub import HubReference

_LOADING_FLAGS = ("--mmap", "--no-mmap", "--mlock", "--direct-io", "--no-direct-io")
_PLACEMENT_FLAGS = ("--n-gpu-layers", "--override-tensor")
_PATH_VARIABLES = ("LD_LIBRARY_PATH", "GGML_BACKEND_PATH")
_SET_BY_A_ROUTER = re.compile(r"LLAMA_SERVER_(ROUTER|CHILD)_\w+")


@dataclass(frozen=True)
class Translator:
    """One launch's settings, turned into a profile's.

    `table` is the build's, or without one every flag that any known build has. A newer build may have more.
    """

    places: Places
    table: FlagTable
    notes: Notes
    has_build: bool

    def flags(self, given: Sequence[Flag]) -> list[Flag]:
        kept = []
        for flag in self._with_load_mode(given):
            flag = self._renamed(flag)
            spec = self.table.spec(flag.name)
            if "--fit" in spec.names:
                continue
            if "--hf-repo-draft" in spec.names:
                kept.append(Flag("--model-draft", (self._draft_model(flag.values[0]),)))
            elif spec.has(Role.OWNED):
                self.notes.leave_out(f"{flag.name}, which a profile can't have. {spec.detail}")
            elif not self.table.get(flag.name) and (self.has_build or flag.name in self.table.dialect.replacements):
                self.notes.leave_out(f"{flag.name}, which the build does not have")
            elif "" in flag.values:
                self.notes.leave_out(f"{flag.name}, whose value is empty")
            else:
                kept.append(self.places.with_full_paths(flag, spec))
        return kept

    def warn_of_fit(self, given: Sequence[Flag]) -> None:
        names = {self.table.canonical(flag.name): flag.values for flag in given}
        launch = self.places.launch
        placed = any(self.table.canonical(name) in names for name in _PLACEMENT_FLAGS)
        placed = placed or bool(launch.n_cpu_moe) or any(row.rung.n_cpu_moe for row in launch.rungs or ())
        fits_by_default = is_on("".join(names.get("--fit", ()))) and not placed
        if "--fit" in names if engine_of(self.table) is IK else fits_by_default:
            self.notes.warn(
                "It relies on --fit to place its layers. glmlaunch turns --fit off, so the GPU gets all of them. "
                "If they don't fit, `glmlaunch plan` finds a rung that does."
            )

    def secrets(self) -> tuple[dict[str, ArgValue], dict[str, str], list[Flag]]:
        """References for [args] and for [env], and the flags that name a key's file."""
        keys: dict[str, dict[bool | int | str, None]] = {}
        env, files = {}, []
        for flag, variable, file in self.places.launch.secrets:
            if flag == "--api-key" and file:
                files.append(Flag("--api-key-file", (self.places.path(file),)))
                continue
            if variable == "HF_TOKEN" or SECRET_FLAGS.get(flag or "") == "HF_TOKEN":
                self.notes.leave_out("the Hugging Face token, since a profile downloads nothing")
                continue
            if flag is None and is_key_name(variable):
                env[variable] = f"${{{variable}}}"
            elif flag in SECRET_FLAGS and self.table.get(flag):
                keys.setdefault(flag, {})[f"${{{variable}}}"] = None
            else:
                self.notes.leave_out(f"{flag or variable}, a secret that the build has no use for")
                continue
            self.notes.warn(f"The secret is not stored: set {variable} wherever `glmlaunch serve` runs.")
        args: dict[str, ArgValue] = {flag: list(v) if len(v) > 1 else next(iter(v)) for flag, v in keys.items()}
        return args, env, files

    def _draft_model(self, named: str) -> str:
        repo, _, tag = named.partition(":")
        hub = self.places.launch.hub
        reference = HubReference(repo, tag or None, None, hub.cache_env if hub else ())
        return self.places.downloaded(reference, "Or name its file with -md in the launch.")

    def _renamed(self, flag: Flag) -> Flag:
        """Under a name that this build has for it."""
        if self.table.get(flag.name):
            return flag
        for alias in engine_of(self.table).known_flags().names(flag.name):
            if self.table.get(alias):
                return Flag(alias, flag.values)
        if (successor := REPLACEMENTS.get(flag.name, "")) and self.table.get(successor):
            self.notes.warn(f"The profile has {successor} in place of {flag.name}.")
            return Flag(successor, flag.values)
        return flag

    def _with_load_mode(self, given: Sequence[Flag]) -> list[Flag]:
        """Newer builds have one flag for what these said together."""
        old = [flag.name for flag in given if flag.name in _LOADING_FLAGS and not self.table.get(flag.name)]
        if not old or not self.table.get("--load-mode") or any(flag.name == "--load-mode" for flag in given):
            return list(given)
        parts = (["mmap"] if "--no-mmap" not in old else []) + (["mlock"] if "--mlock" in old else [])
        mode = "dio" if "--direct-io" in old else "+".join(parts) or "none"
        self.notes.warn(f"The profile has --load-mode {mode} in place of {' and '.join(old)}.")
        return [*(flag for flag in given if flag.name not in old), Flag("--load-mode", (mode,))]


def variables(given: Mapping[str, str], places: Places) -> dict[str, str]:
    kept = {}
    for name, value in given.items():
        if name in OWNED_VARIABLES or _SET_BY_A_ROUTER.fullmatch(name):
            places.notes.leave_out(f"the variable {name}, which a profile can't have")
        elif name in _PATH_VARIABLES and value:
            kept[name] = ":".join(path if "$" in path else places.path(path) for path in value.split(":") if path)
        elif value or name.endswith("_VISIBLE_DEVICES"):
            kept[name] = value
        else:
            places.notes.leave_out(f"the variable {name}, whose value is empty")
    return kept
