"""The commented profile that `init` and `import` write."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import tomli_w

from glmlaunch.core.flags import Flag, FlagTable, Role
from glmlaunch.core.profile import DEFAULT_HOST, DEFAULT_PORT, escape
from glmlaunch.core.schema import PROFILE_FORMAT

ArgValue = bool | int | str | list[bool | int | str]


@dataclass(frozen=True)
class Draft:
    """A profile to be written. Values are final: pass literal text through `escape` or `as_args`."""

    binary: str
    model: str
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    open_to_network: bool = False
    default: str | None = None
    wrapper: Sequence[str] = ()
    workers: Sequence[str] = ()
    args: Mapping[str, ArgValue] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    rungs: Mapping[str, tuple[str, Mapping[str, ArgValue]]] = field(default_factory=dict)
    comments: Sequence[str] = ()

    def to_toml(self) -> str:
        rungs = [named_rung(name, rung, args) for name, (rung, args) in self.rungs.items()]
        lines = [
            "# A glmlaunch profile. It is yours to edit: glmlaunch never rewrites it.",
            "# ~ and ${VAR:-default} expand, and a relative path starts at the home.",
            *(f"# {''.join(c if c.isprintable() else ' ' for c in comment)}" for comment in self.comments),
            _pair("format", PROFILE_FORMAT),
            _pair("binary", self.binary),
            _pair("model", self.model),
            _pair("host", self.host),
            _pair("port", self.port),
            "",
            "# A host that other machines can reach needs an API key, unless this lets everyone in.",
            _pair("open_to_network", True) if self.open_to_network else "# open_to_network = true",
            "",
            "# Save the conversation at a stop, and restore it after the next start. This writes prompts to disk.",
            "# keep_conversations = true",
            "",
            "# What `serve` starts until `use` picks another: a rung, or a name under [rungs].",
            _pair("default", self.default) if self.default else '# default = "32768/0/f16+none"',
            "",
            "# A program that starts the server.",
            _pair("wrapper", list(self.wrapper)) if self.wrapper else '# wrapper = ["numactl", "--interleave=all"]',
            "",
            "# llama.cpp RPC workers: other machines that hold a part of the model.",
            _pair("workers", list(self.workers)) if self.workers else '# workers = ["192.168.1.20:50052"]',
            "",
            "# Flags as llama-server spells them. true is a bare flag, a list repeats it, false leaves it out.",
            "# Context, --n-cpu-moe, KV types and speculation belong to the rung.",
            "[args]",
            *([_pair(name, value) for name, value in self.args.items()] or ["# --n-gpu-layers = 99"]),
            "",
            "# The server gets these variables, and none of your shell's that could change a launch.",
            "[env]",
            *([_pair(name, value) for name, value in self.env.items()] or ['# CUDA_VISIBLE_DEVICES = "0"']),
            "",
            "# Names for rungs, each with flags of its own if it needs them.",
            "\n\n".join(rungs) or '# [rungs.long]\n# rung = "131072/93/q5_1+mtp"\n# args = { --batch-size = 1024 }',
        ]
        return "\n".join(lines) + "\n"


def named_rung(name: str, rung: str, args: Mapping[str, ArgValue]) -> str:
    """A `[rungs.NAME]` table, as text to put in a profile."""
    key = _pair(name, 0).removesuffix(" = 0")
    lines = [f"[rungs.{key}]", _pair("rung", rung)]
    if args:
        lines.append(f"args = {{ {', '.join(_pair(flag, value) for flag, value in args.items())} }}")
    return "\n".join(lines)


def as_args(flags: Sequence[Flag], table: FlagTable) -> dict[str, ArgValue]:
    """Flags as profile values that read back the same. A secret becomes a reference to its variable."""
    spelling: dict[str, str] = {}
    values: dict[str, list[bool | int | str]] = {}
    for flag in flags:
        name = spelling.setdefault(table.canonical(flag.name), flag.name)
        text = " ".join(flag.values)
        if (spec := table.spec(name)).has(Role.SECRET):
            values[name] = [f"${{{spec.detail}}}"]
        else:
            is_number = text.removeprefix("-").isdecimal() and len(text) < 18 and str(int(text)) == text
            values.setdefault(name, []).append(True if not flag.values else int(text) if is_number else escape(text))
    return {name: repeats[0] if len(repeats) == 1 else repeats for name, repeats in values.items()}


def as_path(path: str, environ: Mapping[str, str]) -> str:
    """An absolute path as a profile value. One below HOME starts with `~`, so that the profile can be shared."""
    home = environ.get("HOME", "").rstrip("/")
    return escape(f"~{path.removeprefix(home)}" if home and path.startswith(f"{home}/") else path)


def _pair(key: str, value: object) -> str:
    if isinstance(value, list):
        items = ", ".join(_pair("item", item).removeprefix("item = ") for item in value)
        return f"{_pair(key, 0).removesuffix('0')}[{items}]"
    return tomli_w.dumps({key: value}).rstrip("\n")
