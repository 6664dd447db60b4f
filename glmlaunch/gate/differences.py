"""How the setup of a record differs from the one at hand."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from glmlaunch.core import secrets, variables
from glmlaunch.core.flags import FlagTable, Role, Setting
from glmlaunch.core.setup import EXECUTABLE, BuildFile, Gpu, Setup, WeightFile
from glmlaunch.text import mib

Part = Literal["build", "model", "gpu", "flag", "variable", "wrapper", "system"]
UNSET = "not set"


@dataclass(frozen=True)
class Difference:
    """One thing that is not as it was measured."""

    part: Part
    subject: str
    recorded: str
    current: str

    def __str__(self) -> str:
        return f"{self.subject}: measured with {self.recorded}, now {self.current}"


def differences(recorded: Setup, current: Setup, table: FlagTable, *, reported: bool = False) -> list[Difference]:
    """All that binds and differs. A reported setup is partial, so only the facts that it carries count."""
    recorded = recorded.salted_like(current, table)
    found = [
        *build_differences(recorded.build, current.build, reported=reported),
        *_model_differences(recorded, current, reported),
        *_gpu_differences(recorded.gpus, current.gpus, reported),
        *_changed("flag", _binding_flags(recorded, table), _binding_flags(current, table), reported),
        *_changed("variable", _binding_variables(recorded, table), _binding_variables(current, table), reported),
    ]
    if recorded.check_output != current.check_output and not reported:
        then, now = (str(setup.check_output).lower() for setup in (recorded, current))
        found.append(Difference("flag", "check_output", then, now))
    wrappers = [_wrapper(setup) for setup in (recorded, current)]
    return [*found, *_changed("wrapper", wrappers[0], wrappers[1], reported)]


def system_differences(recorded: Setup, current: Setup) -> list[Difference]:
    """Driver, system libraries, CPU and RAM: worth a warning, never a refusal."""
    return list(_changed("system", recorded.system, current.system, partial=True))


def device_choice(setup: Setup, table: FlagTable) -> dict[str, str]:
    """The settings that pick GPUs, where the operator made them."""
    chosen = {name: value for name, value in setup.env.items() if name.endswith(("_VISIBLE_DEVICES", "_ARG_DEVICE"))}
    named = [flag for flag in setup.passed_flags if flag.name in table.names(Setting.DEVICE)]
    return chosen | ({Setting.DEVICE: " ".join(named[-1].values)} if named else {})


def build_differences(
    recorded: Sequence[BuildFile], current: Sequence[BuildFile], *, reported: bool = False
) -> Iterator[Difference]:
    def same(old: BuildFile, new: BuildFile) -> bool:
        carried = [(old.size, new.size), (old.sha256, new.sha256), (old.md5, new.md5)]
        return old.role == new.role and all(mine == theirs for mine, theirs in carried if mine is not None)

    gone = [old for old in recorded if not any(same(old, new) for new in current)]
    added = [new for new in current if not any(same(old, new) for old in recorded)]
    for old in gone:
        new = next((file for file in added if file.role == old.role), None)
        if new:
            added.remove(new)
        by_md5 = old.sha256 is None
        yield Difference("build", (new or old).path, _digest(old, by_md5), _digest(new, by_md5) if new else "gone")
    for new in [] if reported else added:
        what = "executable" if new.role == EXECUTABLE else "library or back end"
        yield Difference("build", new.path, f"no such {what}", _digest(new, by_md5=False))


def _digest(file: BuildFile, by_md5: bool) -> str:
    return f"MD5 {file.md5}" if by_md5 else f"SHA-256 {file.sha256}"


def _model_differences(recorded: Setup, current: Setup, reported: bool) -> Iterator[Difference]:
    if reported and recorded.architecture not in ("", current.architecture):
        yield Difference("model", "the model's architecture", recorded.architecture, current.architecture)
    if reported and not recorded.weights:
        return
    for role in dict.fromkeys(file.role for file in (*recorded.weights, *current.weights)):
        sides = ([file for file in setup.weights if file.role == role] for setup in (recorded, current))
        for old, new in zip_longest(*sides):
            if _fingerprint(old) != _fingerprint(new):
                yield Difference("model", f"{role} {(new or old).path}", _fingerprint(old), _fingerprint(new))


def _fingerprint(file: WeightFile | None) -> str:
    if file is None:
        return "no such file"
    return f"{file.size:,} bytes, header {file.header_sha256[:16]}, samples {file.sample_sha256[:16]}"


def _gpu_differences(recorded: Sequence[Gpu], current: Sequence[Gpu], reported: bool) -> Iterator[Difference]:
    for index, (old, new) in enumerate(zip_longest(recorded, current) if recorded or not reported else ()):
        alike = old and new and (old.backend, old.total_mib) == (new.backend, new.total_mib)
        if not alike or old.name not in (None, new.name):
            yield Difference("gpu", f"GPU {index}", describe_gpu(old), describe_gpu(new))


def describe_gpu(gpu: Gpu | None) -> str:
    return f"{gpu.name or 'a card'} ({gpu.device}, {mib(gpu.total_mib)})" if gpu else "none"


def _binding_flags(setup: Setup, table: FlagTable) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for flag in setup.passed_flags:
        spec = table.spec(flag.name)
        # The rung and the GPUs are compared as such, so the flags that spell them out are not.
        if spec.has(Role.HARMLESS | Role.OWNED) or spec.name == table.canonical(Setting.DEVICE):
            continue
        value = " ".join(flag.values) or "set"
        if spec.has(Role.PATH):
            value = ",".join(f"a file{scale}" for _, scale in spec.paths(value))
        values.setdefault(spec.name, []).append(value)
    return {name: ", ".join(repeats) for name, repeats in values.items()}


def _binding_variables(setup: Setup, table: FlagTable) -> dict[str, str]:
    binding = {}
    for name, value in setup.env.items():
        spec = table.set_by(name)
        if variables.is_harmless(name) or secrets.is_secret(name) or (spec and spec.has(Role.HARMLESS)):
            continue
        binding[name] = "a file" if spec and spec.has(Role.PATH) else value or "empty"
    return binding


def _wrapper(setup: Setup) -> dict[str, str]:
    if not setup.wrapper:
        return {}
    scripts = {f"the wrapper's script {name}": f"SHA-256 {digest}" for name, digest in setup.scripts.items()}
    return {"wrapper": " ".join([os.path.basename(setup.wrapper[0]), *setup.wrapper[1:]]), **scripts}


def _changed(part: Part, old: Mapping[str, str], new: Mapping[str, str], partial: bool) -> Iterator[Difference]:
    for name in old if partial else {**old, **new}:
        if old.get(name) != new.get(name):
            then, now = (secrets.without_digests(side.get(name, UNSET)) for side in (old, new))
            yield Difference(part, name, then, "another value" if then == now else now)
