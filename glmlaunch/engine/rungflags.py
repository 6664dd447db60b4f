"""A rung as llama-server's flags, and the rung that some flags come to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from glmlaunch.core.flags import Flag, FlagTable
from glmlaunch.core.rung import Rung, Spec, parse_kv
from glmlaunch.engine.arguments import require_choice
from glmlaunch.errors import BadInput

# What llama-server drafts when it is not told; a rung's own default is shorter.
SERVER_DRAFT_LENGTH = 3


@dataclass(frozen=True, kw_only=True)
class RungFlags:
    """What a command line says of each axis of a rung; None where it is silent."""

    ctx: int | None = None
    n_cpu_moe: int | Literal["all"] | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    spec_type: str | None = None
    spec_draft_n_max: int | None = None

    @staticmethod
    def read(values: Callable[[str], Sequence[str]]) -> "RungFlags":
        """By the server's rules for repeats. `values` gives a word for each time that a flag is passed."""

        def last(name: str) -> str | None:
            return next(reversed(values(name)), None)

        ctx, length, layers = last("--ctx-size"), last("--spec-draft-n-max"), values("--n-cpu-moe")
        # Inside one list `none` cancels that list, and no other.
        lists = [value.split(",") for value in values("--spec-type")]
        types = [name for names in lists if "none" not in names for name in names]
        if values("--spec-default"):
            types.append("ngram-mod")
        return RungFlags(
            ctx=None if ctx is None else int(ctx),
            n_cpu_moe="all" if values("--cpu-moe") else max(map(int, layers), default=None),
            cache_type_k=_cache_type(last("--cache-type-k")),
            cache_type_v=_cache_type(last("--cache-type-v")),
            spec_type=",".join(dict.fromkeys(types)) or ("none" if lists else None),
            spec_draft_n_max=None if length is None else int(length),
        )

    @property
    def rung(self) -> Rung | None:
        """With llama-server's defaults for the other axes; None without a context size."""
        if not self.ctx or self.ctx < 0:
            return None
        spec = Spec.parse(self.spec_type or "none")
        if spec.has_draft and self.spec_draft_n_max == 0:
            spec = Spec(tuple(name for name in spec.types if name.startswith("ngram-")))
        elif spec.has_draft:
            spec = Spec(spec.types, self.spec_draft_n_max or SERVER_DRAFT_LENGTH)
        return Rung(self.ctx, self.n_cpu_moe or 0, self.cache_type_k or "f16", self.cache_type_v or "f16", spec)


def _cache_type(value: str | None) -> str | None:
    return None if value is None else parse_kv(value)[0]


def memory_flags(rung: Rung, table: FlagTable) -> list[Flag]:
    """The axes that both engines spell alike."""
    # A rung is in lower case, and ik_llama.cpp's q8_KV is not.
    types = {name.lower(): name for name in table.spec("--cache-type-k").choices}
    flags = [
        Flag("--ctx-size", (str(rung.ctx),)),
        Flag("--cpu-moe") if rung.n_cpu_moe == "all" else Flag("--n-cpu-moe", (str(rung.n_cpu_moe),)),
        Flag("--cache-type-k", (types.get(rung.cache_type_k, rung.cache_type_k),)),
        Flag("--cache-type-v", (types.get(rung.cache_type_v, rung.cache_type_v),)),
    ]
    return checked(flags, rung, table)


def checked(flags: list[Flag], rung: Rung, table: FlagTable) -> list[Flag]:
    for flag in flags:
        if (known := table.get(flag.name)) is None:
            hint = f"Update {table.dialect.engine}."
            raise BadInput(f"This build is too old for {rung}: it has no {flag.name}.", hint)
        for value in ",".join(flag.values).split(","):
            require_choice(known, value)
    return flags
