"""Read the flag table out of a build of ik_llama.cpp.

Its help leaves out flags as common as `-ot`, and the values of others such as `-mla`. So the help and the binary's
strings only name candidates, and the build's own parser says what each takes.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from glmlaunch.core.flags import FlagSpec, spelled
from glmlaunch.engine.ik.flags import VARIABLES

_ENTRY = re.compile(r"^ {2,12}(-\S.*(?:\n {20,}.*)*)", re.MULTILINE)
_NAME = re.compile(r"(?<![^\s,])--?[A-Za-z][\w-]*")
# Spellings of one flag that some build's help does not put together.
_ALIASES = [
    row.split()
    for row in """-ot --override-tensor; -rtr --run-time-repack; -a --alias; -cmoe --cpu-moe; -ncmoe --n-cpu-moe;
    -ngl --gpu-layers --n-gpu-layers; -ngld --gpu-layers-draft --n-gpu-layers-draft; -n --predict --n-predict;
    -op --offload-policy; -no-ooae --no-offload-only-active-experts; -thp --transparent-huge-pages; -to --timeout;
    -spf --system-prompt-file; -l --logit-bias; --embedding --embeddings; -rcache --rope-cache; -wb --warmup-batch;
    -fdn --fused-delta-net; -ctk-last --cache-type-k-last; -ctv-last --cache-type-v-last""".split(";")
]
_OPPOSITES = [
    ("--flash-attn", "--no-flash-attn"),
    ("--graph-reuse", "--no-graph-reuse"),
    ("--cont-batching", "--no-cont-batching"),
    ("--context-shift", "--no-context-shift"),
]
_NO_FLAG = "--glmlaunch-stop"


def read_flags(help_text: str, strings: Iterable[str], ask: Callable[..., str]) -> list[FlagSpec]:
    """`strings` are the binary's words that look like flags. `ask` runs it on some words, and gives its stderr."""
    listed = list(_listed(help_text))
    named = {name for spec in listed for name in spec.names}
    unlisted = [FlagSpec(tuple(names)) for names in _ALIASES if named.isdisjoint(names)]
    named.update(*_ALIASES)
    unlisted += [FlagSpec((name,)) for name in sorted(set(strings) - named)]
    with ThreadPoolExecutor() as pool:
        specs = [spec for spec in pool.map(lambda spec: _counted(spec, ask), [*listed, *unlisted]) if spec]
    return [_completed(spec) for spec in specs]


def _listed(help_text: str) -> Iterator[FlagSpec]:
    seen: set[str] = set()
    for entry in _ENTRY.findall(help_text):
        left = re.split(r"(?<=[^,\s]) {2,}(?=[^-\s])|\n|(?<=,) {2,}(?=[^-\s])", entry)[0]
        names = [spelled(name) for name in _NAME.findall(left)]
        hint = " ".join(_NAME.sub("", left).rpartition(", ")[2].strip(" ,").split())
        # The last name is the one to trust: one build's help pairs -ctv-last with --cache-type-k-last.
        names = next((row for row in _ALIASES if names[-1] in row), names)
        if seen.isdisjoint(names):
            seen.update(names)
            count = 2 if re.fullmatch(r"[A-Z_]+ [A-Z_]+", hint) else 1
            hint = "" if hint == "(s)" else hint
            yield FlagSpec(tuple(names), count if hint else 0, hint, choices=_choices(names, entry))


def _choices(names: list[str], entry: str) -> tuple[str, ...]:
    if "--spec-type" not in names:
        return ()
    types = re.search(r"types: (.*)|\[(none .*?)\]", entry)
    return tuple(re.split(r"[,|]", (types[1] or types[2]).replace(" ", ""))) if types else ()


def _counted(spec: FlagSpec, ask: Callable[..., str]) -> FlagSpec | None:
    """None if the parser rejects the flag. A bare flag lets `--version` through; a valued one swallows it."""
    if spec.value_count or "--help" in spec.names:
        return spec
    answer = ask(spec.name, "--version", _NO_FLAG)
    if f"unknown argument: {spec.name}\n" in answer or "legacy speculative option" in answer:
        return None
    return spec if answer.startswith("version: ") else spec._replace(value_count=1, value_hint="VALUE")


def _completed(spec: FlagSpec) -> FlagSpec:
    env = next((f"LLAMA_ARG_{VARIABLES[name]}" for name in spec.names if name in VARIABLES), "")
    pair = next((pair for pair in _OPPOSITES if spec.name in pair), ())
    return spec._replace(env=env, opposite=next((name for name in pair if name != spec.name), ""))
