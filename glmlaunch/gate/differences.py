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
WHOLE_HASH = "every byte of "
# A GPU's total moves a little with its driver, and an integrated one's with the kernel.
_TOTAL_DRIFT, _LEAST_TOTAL_DRIFT_MIB = 0.01, 2


@dataclass(frozen=True)
class Difference:
    """One thing that is not as it was measured."""

    part: Part
    subject: str
    recorded: str
    current: str

    def __str__(self) -> str:
        then = "without it" if self.recorded == UNSET else f"with {self.recorded}"
        return f"{self.subject}: measured {then}, now {self.current}"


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
    return [*found, *_wrapper_differences(recorded, current, reported)]


def is_same_machine(one: Setup, other: Setup) -> bool:
    """By all that both tell: the CPU, the RAM and the machine's ID."""
    facts = [(one.system.get(name), other.system.get(name)) for name in ("CPU", "RAM")]
    return all(mine == theirs for mine, theirs in (*facts, (one.machine, other.machine)) if mine and theirs)


def is_rewritten(recorded: Setup, current: Setup) -> bool:
    """Whether the weights have the same paths, sizes and headers, and other bytes. Damage looks like that."""
    then, now = ([(one.size, one.header_sha256) for one in each.own_weights] for each in (recorded, current))
    pairs = list(zip(recorded.own_weights, current.own_weights, strict=False))
    if then != now or all(old.sample_sha256 == new.sample_sha256 for old, new in pairs):
        return False
    return all(os.path.realpath(old.path) == os.path.realpath(new.path) for old, new in pairs)


def settings_key(setup: Setup, table: FlagTable) -> str:
    """Equal for setups whose flags and variables can match. Most variants of a rung differ in it."""
    settings = _binding_flags(setup, table) | _binding_variables(setup, table)
    return secrets.without_digests(repr(sorted(settings.items())))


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
            elif old.sha256 and new.sha256 and old.sha256 != new.sha256:
                yield Difference("model", WHOLE_HASH + new.path, f"SHA-256 {old.sha256}", f"SHA-256 {new.sha256}")


def _fingerprint(file: WeightFile | None) -> str:
    if file is None:
        return "no such file"
    return f"{file.size:,} bytes, header {file.header_sha256[:16]}, samples {file.sample_sha256[:16]}"


def _gpu_differences(recorded: Sequence[Gpu], current: Sequence[Gpu], reported: bool) -> Iterator[Difference]:
    for index, (old, new) in enumerate(zip_longest(recorded, current) if recorded or not reported else ()):
        if not is_same_gpu(old, new):
            yield Difference("gpu", f"GPU {index}", describe_gpu(old), describe_gpu(new))


def is_same_gpu(old: Gpu | None, new: Gpu | None) -> bool:
    """Where it is, by UUID, PCI slot or a worker's address, does not count."""
    if old is None or new is None or old.name not in (None, new.name):
        return False
    if abs(old.total_mib - new.total_mib) > max(old.total_mib * _TOTAL_DRIFT, _LEAST_TOTAL_DRIFT_MIB):
        return False
    return (old.backend, old.protocol, old.worker_device) == (new.backend, new.protocol, new.worker_device)


def describe_gpu(gpu: Gpu | None) -> str:
    if gpu and gpu.worker:
        return f"worker {gpu.worker} ({gpu.device}, {mib(gpu.total_mib)}, protocol {gpu.protocol})"
    return f"{gpu.name or 'a card'} ({gpu.device}, {mib(gpu.total_mib)})" if gpu else "none"


def _binding_flags(setup: Setup, table: FlagTable) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    orders: dict[str, list[str]] = {}
    for flag in setup.passed_flags:
        spec = table.spec(flag.name)
        # The rung and the GPUs are compared as such, so the flags that spell them out are not.
        if spec.has(Role.HARMLESS | Role.OWNED) or spec.name == table.canonical(Setting.DEVICE):
            continue
        value = _without_addresses(" ".join(map(spec.normal, flag.values)), setup.gpus) or "set"
        if spec.has(Role.PATH):
            value = ",".join(f"a file{scale}" for _, scale in spec.paths(value))
        values.setdefault(spec.name, []).append(value)
        if spec.has(Role.ORDERED):
            orders.setdefault(f"the order of the flags for {spec.detail}", []).append(spec.name)
    values |= {subject: names for subject, names in orders.items() if len(set(names)) > 1}
    return {name: ", ".join(repeats) for name, repeats in values.items()}


def _without_addresses(value: str, gpus: Sequence[Gpu]) -> str:
    """A placement names a worker's memory as RPC0[HOST:PORT]."""
    for number, address in enumerate(dict.fromkeys(gpu.worker for gpu in gpus if gpu.worker), start=1):
        value = value.replace(f"[{address}]", f"[worker {number}]")
    return value


def _binding_variables(setup: Setup, table: FlagTable) -> dict[str, str]:
    binding = {}
    for name, value in setup.env.items():
        spec = table.set_by(name)
        if variables.is_harmless(name) or secrets.is_secret(name) or (spec and spec.has(Role.HARMLESS)):
            continue
        if spec:
            value = "a file" if spec.has(Role.PATH) else spec.normal(value)
        binding[name] = value or "empty"
    return binding


def _wrapper_differences(recorded: Setup, current: Setup, reported: bool) -> Iterator[Difference]:
    """Its files count by their content, wherever they lie and whatever they are called."""
    # What a record does not say is not compared.
    now = current.scripts | (current.programs if recorded.programs is not None and current.programs else {})
    then = recorded.scripts | (recorded.programs or {})
    name_then = {digest: name for name, digest in then.items()}
    renamed = {name: name_then.get(digest, name) for name, digest in now.items()}
    return _changed("wrapper", _wrapper(recorded, then, {}), _wrapper(current, now, renamed), reported)


def _wrapper(setup: Setup, digests: Mapping[str, str], renamed: Mapping[str, str]) -> dict[str, str]:
    words = []
    for index, word in enumerate(setup.wrapper):
        name = os.path.basename(word)
        words.append(renamed.get(name, name) if index == 0 or name in digests else word)
    found = {"wrapper": " ".join(words)} if words else {}
    for name, digest in digests.items():
        kind = "script" if name in setup.scripts else "program"
        found[f"the wrapper's {kind} {renamed.get(name, name)}"] = f"SHA-256 {digest}"
    return found


def _changed(part: Part, old: Mapping[str, str], new: Mapping[str, str], partial: bool) -> Iterator[Difference]:
    for name in old if partial else {**old, **new}:
        if old.get(name) != new.get(name):
            then, now = (secrets.without_digests(side.get(name, UNSET)) for side in (old, new))
            yield Difference(part, name, then, "another value" if then == now else now)
