"""Read what llama-server prints about itself: the flags of `--help`, and the GPUs of `--list-devices`."""

import re
from collections.abc import Iterator

from glmlaunch.core.flags import FlagSpec, FlagTable
from glmlaunch.engine.llamacpp.flags import flag_table
from glmlaunch.engine.protocol import Listed

_DEVICE = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
# Accelerators that compute in host memory.
_NOT_GPUS = ("BLAS", "CPU", "AMX", "ZenDNN", "zDNN", "Accelerate")
_DESCRIPTION_COLUMN = 40
_NAMES = re.compile(r"(--?[A-Za-z][\w.-]*(?:,\s+--?[A-Za-z][\w.-]*)*)\s*(.*)")


def parse_devices(text: str) -> list[Listed]:
    rows = [Listed(device, name, int(total), int(free)) for device, name, total, free in _DEVICE.findall(text)]
    return [row for row in rows if not row.device.startswith(_NOT_GPUS)]


def parse_help(text: str) -> FlagTable:
    entries = re.split(r"\n(?=-)", "\n" + text)
    return flag_table(spec for entry in entries for spec in _parse_entry(entry))


def _parse_entry(entry: str) -> Iterator[FlagSpec]:
    first, _, rest = entry.partition("\n")
    # A long list of names takes the whole line and pushes the description to the next.
    shares_line = first[_DESCRIPTION_COLUMN - 3 : _DESCRIPTION_COLUMN] == "   "
    left, beside = (first[:_DESCRIPTION_COLUMN], first[_DESCRIPTION_COLUMN:]) if shares_line else (first, "")
    match = _NAMES.fullmatch(left.strip())
    description = " ".join(f"{beside} {rest}".split())
    if not match or "argument has been removed" in description:
        return
    names, hint = tuple(re.split(r",\s+", match[1])), match[2]
    env = found[1] if (found := re.search(r"\(env: (\w+)\)", description)) else ""
    if hint:
        count = 2 if re.fullmatch(r"[A-Z_]+ [A-Z_]+", hint) else 1
        yield FlagSpec(names, count, hint, env, choices=_choices(names, hint, description))
        return
    on, off = _split_negative(names)
    if on and off:
        yield FlagSpec(on, env=env, opposite=FlagSpec(off).name)
        yield FlagSpec(off, env=env.replace("LLAMA_ARG_", "LLAMA_ARG_NO_"), opposite=FlagSpec(on).name)
    else:
        yield FlagSpec(names, env=env)


def _split_negative(names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """`-kvo, --kv-offload, -nkvo, --no-kv-offload` is two flags; short names go with the long one after them."""
    at = next((index for index, name in enumerate(names) if name.startswith("--no-")), len(names))
    while 0 < at < len(names) and not names[at - 1].startswith("--"):
        at -= 1
    return names[:at], names[at:]


def _choices(names: tuple[str, ...], hint: str, description: str) -> tuple[str, ...]:
    if "--spec-type" in names:
        return tuple(re.findall(r"[\w-]+", hint))
    allowed = re.search(r"allowed values: (\w+(?:, \w+)*)", description)
    return tuple(allowed[1].split(", ")) if allowed else ()
