"""What a server says of its own work, through /slots and /metrics. Neither of them touches a prompt cache."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_METRIC = re.compile(r"^llamacpp:(\w+) (\S+)$", re.MULTILINE)
# A server tells the seed of a slot's last request, so this one marks the requests of `wait` and `watch`.
OWN_SEED = 0x676C6D
# A prompt of at most this length is no conversation.
FEW_TOKENS = 32


@dataclass(frozen=True)
class Slot:
    """One slot. `tokens` are those in its window, and `prefilled` and `decoded` count within its `task`.

    Older builds and ik_llama.cpp tell neither `tokens` nor `prefilled`, and during a prefill their `decoded` is the
    last task's. It `is_ours` if its last request was that of `wait` or `watch`.
    """

    window: int | None
    busy: bool
    task: int | None = None
    tokens: int | None = None
    prefilled: int | None = None
    decoded: int = 0
    is_ours: bool = False

    @property
    def served_a_client(self) -> bool:
        return not self.is_ours and (self.busy or self.task is not None)

    @property
    def held(self) -> int:
        """The tokens that it may hold. A failed request empties a slot, and leaves it with none decoded."""
        return ((self.window or 0) if self.decoded else 0) if self.tokens is None else self.tokens


def parse_slots(answer: Any) -> tuple[Slot, ...] | None:
    """None for an answer of another shape."""
    if not isinstance(answer, list) or not all(isinstance(row, dict) for row in answer):
        return None
    return tuple(map(_slot, answer))


def _slot(row: Mapping[str, Any]) -> Slot:
    # llama.cpp wraps this table in a list, and ik_llama.cpp has `state` for `is_processing`.
    next_token = row.get("next_token") or {}
    if isinstance(next_token, list):
        next_token = next_token[0]
    return Slot(
        window=row.get("n_ctx"),
        busy=bool(row.get("is_processing", row.get("state"))),
        task=None if row.get("id_task") == -1 else row.get("id_task"),
        tokens=row.get("n_prompt_tokens", None if "id_task" in row else 0),
        prefilled=row.get("n_prompt_tokens_processed"),
        decoded=next_token.get("n_decoded", 0),
        is_ours=row.get("params", row).get("seed") == OWN_SEED,
    )


@dataclass(frozen=True)
class Totals:
    """A server's counters since it started, and its requests now. Not every build counts `batches` or `reused`.

    `read` and `reused` are prompt tokens. `longest` is the fullest that a slot has been, or on ik_llama.cpp is now.
    """

    processing: int
    deferred: int
    batches: float | None
    tokens: float
    prefill_tps: float | None
    decode_tps: float | None
    acceptance: float | None
    read: int = 0
    reused: int | None = None
    longest: int = 0
    prefill_share: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Totals | None":
        values = {name: number for name, word in _METRIC.findall(text) if (number := _number(word)) is not None}
        if "requests_processing" not in values:
            return None

        def ratio(above: str, below: str) -> float | None:
            return values.get(above, 0) / values[below] if values.get(below) else None

        values["seconds"] = values.get("prompt_seconds_total", 0) + values.get("tokens_predicted_seconds_total", 0)
        reused = values.get("prompt_tokens_cached_total")
        return cls(
            processing=int(values["requests_processing"]),
            deferred=int(values.get("requests_deferred", 0)),
            batches=values.get("n_decode_total"),
            tokens=values.get("prompt_tokens_total", 0) + values.get("tokens_predicted_total", 0),
            prefill_tps=ratio("prompt_tokens_total", "prompt_seconds_total"),
            decode_tps=ratio("tokens_predicted_total", "tokens_predicted_seconds_total"),
            acceptance=ratio("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"),
            read=int(values.get("prompt_tokens_total", 0)),
            reused=None if reused is None else int(reused),
            longest=int(values.get("n_tokens_max", values.get("kv_cache_tokens", 0))),
            prefill_share=ratio("prompt_seconds_total", "seconds"),
        )


def _number(word: str) -> float | None:
    try:
        number = float(word)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class Properties:
    """The part of /props that says how a server runs. `window` is the tokens of one slot.

    `health_waits` marks ik_llama.cpp, which answers /health only between two batches.
    """

    window: int | None
    slots: int | None
    asleep: bool
    model: str | None
    health_waits: bool = False

    @classmethod
    def parse(cls, answer: Any) -> "Properties":
        props = answer if isinstance(answer, dict) else {}
        window = (props.get("default_generation_settings") or {}).get("n_ctx")
        asleep, is_fork = bool(props.get("is_sleeping")), "system_prompt" in props
        return cls(window, props.get("total_slots"), asleep, props.get("model_path"), is_fork)
