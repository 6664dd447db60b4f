"""A rung: `CTX/NCMOE/KV[+SPEC]`."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from glmlaunch.errors import BadInput, did_you_mean

# Bits for each cached value.
KV_TYPES = {
    "f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "f8_e4m3": 8, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5,
    "iq4_nl": 4.5, "q6_0": 6.5, "q8_kv": 8.5,
}  # fmt: skip
DRAFT_TYPES = (
    "mtp", "draft-simple", "draft-eagle3", "draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr",
)  # fmt: skip
NGRAM_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
DEFAULT_DRAFT_LENGTH = 2
_LARGEST_INT = 2**31 - 1
_FORM = "A rung is CTX/NCMOE/KV[+SPEC], such as 32768/92/q5_1+mtp or 32k/0/f16+none."


def _is_draft(name: str) -> bool:
    return name == "mtp" or name.startswith("draft-")


@dataclass(frozen=True)
class Spec:
    """Speculation types in output order; none at all is plain decode."""

    types: tuple[str, ...] = ()
    draft_length: int = DEFAULT_DRAFT_LENGTH

    @classmethod
    def parse(cls, text: str) -> "Spec":
        """Read `none`, `mtp3` or `mtp+ngram-mod`. llama-server's `draft-mtp` is `mtp`."""
        parts = [_split_length(part.strip()) for part in re.split(r"[+,]", text.lower())]
        types = {name for name, _ in parts}
        lengths = {length for _, length in parts if length is not None}
        if "none" in types and len(types) > 1:
            raise BadInput(f"'+{text}' joins none with other speculation.", "Keep one or the other.")
        if len(lengths) > 1:
            raise BadInput(f"'+{text}' has two draft lengths, and llama-server takes one.", "Keep one of them.")
        ordered = sorted(types - {"none"}, key=lambda name: (name != "mtp", name))
        return cls(tuple(ordered), lengths.pop() if lengths else DEFAULT_DRAFT_LENGTH)

    @property
    def has_draft(self) -> bool:
        """Whether a head or model drafts, so that draft flags apply."""
        return any(map(_is_draft, self.types))

    @property
    def has_mtp(self) -> bool:
        return "mtp" in self.types

    @property
    def server_types(self) -> tuple[str, ...]:
        """The types as `--spec-type` spells them."""
        return tuple("draft-mtp" if name == "mtp" else name for name in self.types)

    def __str__(self) -> str:
        names = list(self.types) or ["none"]
        if self.has_draft and self.draft_length != DEFAULT_DRAFT_LENGTH:
            at = next(index for index, name in enumerate(names) if _is_draft(name))
            joined = f"{names[at]}{self.draft_length}"
            # draft-dflash with 23 tokens would read back as draft-dflash2 with 3.
            plain = names[at] in DRAFT_TYPES and _known_type(joined) == names[at]
            names[at] = joined if plain else f"{names[at]}-{self.draft_length}"
        return "+".join(names)


PLAIN = Spec()
MTP = Spec(("mtp",))


def _known_type(word: str) -> str | None:
    matches = [name for name in (*DRAFT_TYPES, *NGRAM_TYPES, "none") if re.fullmatch(rf"{name}(-?\d+)?", word)]
    return max(matches, key=len, default=None)


def _split_length(word: str) -> tuple[str, int | None]:
    word = word.replace("_", "-")
    word = word.removeprefix("draft-") if word.startswith("draft-mtp") else word
    name = _known_type(word)
    if name is None:
        # A build may list types newer than ours; it has the last word on those.
        newer = re.fullmatch(r"((?:draft|ngram)-[a-z][a-z0-9-]*?)(-\d+)?", word)
        if not newer:
            known = ("none", *DRAFT_TYPES, *NGRAM_TYPES)
            raise BadInput(
                f"'{word}' is not a speculation type.", f"{did_you_mean(word, known)}Types: {', '.join(known)}."
            )
        name = newer[1]
    digits = word[len(name) :].lstrip("-")
    if not digits:
        return name, None
    if not _is_draft(name):
        raise BadInput(f"'{word}': a number follows draft types only.", "Set n-gram lengths in the profile's [args].")
    if len(digits) > 4 or int(digits) == 0:
        raise BadInput(f"'{word}' has no usable draft length.", f"Try {name}, or +none for no speculation.")
    return name, int(digits)


def parse_ctx(text: str) -> int:
    """Tokens in `131072` or `128k`."""
    match = re.fullmatch(r"([0-9]{1,10})(k?)", text.strip().lower())
    tokens = int(match[1]) * (1024 if match[2] else 1) if match else 0
    if not 0 < tokens <= _LARGEST_INT:
        raise BadInput(f"'{text}' is not a context size.", "Give a number of tokens, such as 32768 or 32k.")
    return tokens


def parse_n_cpu_moe(text: str) -> int | Literal["all"]:
    word = text.strip().lower()
    if word == "all":
        return "all"
    if not re.fullmatch(r"[0-9]{1,4}", word):
        raise BadInput(
            f"'{text}' is not a number of layers with experts on the CPU.",
            "Give a number, 0 for a dense model, or all.",
        )
    return int(word)


def parse_kv(text: str) -> tuple[str, str]:
    """The K and V types in `q8_0` or `q8_0:q4_0`."""
    k, colon, v = (part.strip() for part in text.lower().partition(":"))
    pair = (k, v if colon else k)
    for name in pair:
        if name not in KV_TYPES:
            raise BadInput(
                f"'{name}' is not a KV cache type.", f"{did_you_mean(name, KV_TYPES)}Types: {', '.join(KV_TYPES)}."
            )
    return pair


@dataclass(frozen=True)
class Rung:
    """A context size, a placement of experts, KV types and speculation.

    `spec` is None while speculation is left open.
    """

    ctx: int
    n_cpu_moe: int | Literal["all"]
    cache_type_k: str
    cache_type_v: str
    spec: Spec | None = None

    @classmethod
    def parse(cls, text: str) -> "Rung":
        triple, plus, spec = text.partition("+")
        axes = triple.split("/")
        if len(axes) != 3:
            raise BadInput(f"'{text}' is not a rung.", _FORM)
        return cls(parse_ctx(axes[0]), parse_n_cpu_moe(axes[1]), *parse_kv(axes[2]), Spec.parse(spec) if plus else None)

    @classmethod
    def from_folder(cls, name: str) -> "Rung":
        return cls.parse(name.replace("-", "/", 2).replace(".", ":"))

    @property
    def folder(self) -> str:
        return str(self).replace("/", "-").replace(":", ".")

    @property
    def kv(self) -> str:
        same = self.cache_type_k == self.cache_type_v
        return self.cache_type_k if same else f"{self.cache_type_k}:{self.cache_type_v}"

    @property
    def kv_bits(self) -> float:
        return (KV_TYPES[self.cache_type_k] + KV_TYPES[self.cache_type_v]) / 2

    @property
    def cpu_layers(self) -> int:
        """`n_cpu_moe` as a number, with `all` above any."""
        return 10_000 if self.n_cpu_moe == "all" else self.n_cpu_moe

    def needs_no_more_than(self, other: "Rung") -> bool:
        """Whether every axis asks for at most the VRAM that `other`'s does."""
        mine, theirs = self.speculation, other.speculation
        drafts = not mine.has_draft or (mine.types == theirs.types and mine.draft_length <= theirs.draft_length)
        cache = self.ctx <= other.ctx and self.ctx * self.kv_bits <= other.ctx * other.kv_bits
        return drafts and cache and self.cpu_layers >= other.cpu_layers

    @property
    def triple(self) -> "Rung":
        """This rung with speculation left open."""
        return self.with_spec(None)

    @property
    def speculation(self) -> Spec:
        """What the server is told: plain decode while speculation is open."""
        return self.spec or PLAIN

    def with_spec(self, spec: Spec | None) -> "Rung":
        return replace(self, spec=spec)

    def includes(self, other: "Rung") -> bool:
        """Whether `other` is this rung, or has its axes where this one leaves speculation open."""
        return self == other or (self.spec is None and self == other.triple)

    def __str__(self) -> str:
        triple = f"{self.ctx}/{self.n_cpu_moe}/{self.kv}"
        return triple if self.spec is None else f"{triple}+{self.spec}"
