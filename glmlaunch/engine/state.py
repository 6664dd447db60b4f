"""How much memory a conversation takes in a server: its KV cache and its recurrent state."""

import math
import re

from glmlaunch.core.rung import KV_TYPES, Rung
from glmlaunch.models.weights import Weights

_STATE = re.compile(r"(?:KV|RS) buffer size = +([\d.]+) MiB")
_BITS_IN_A_MIB = 8 * 2**20


def logged_state_mib(log: str) -> int | None:
    """Of the whole context, a draft's included."""
    return math.ceil(sum(map(float, _STATE.findall(log)))) or None


def estimated_state_mib(model: Weights, rung: Rung) -> float:
    """For a record without the figure. It is too high for models with sliding windows or recurrent layers."""
    number = model.number
    layers = model.block_count - (0 if rung.speculation.has_mtp else number("nextn_predict_layers"))
    key_bits, value_bits = (KV_TYPES.get(name, 16) for name in (rung.cache_type_k, rung.cache_type_v))
    if rank := number("attention.kv_lora_rank"):
        bits = (rank + number("rope.dimension_count")) * key_bits
    else:
        heads = max(number("attention.head_count"), 1)
        key = number("attention.key_length") or number("embedding_length") // heads
        value = number("attention.value_length") or key
        bits = (number("attention.head_count_kv") or heads) * (key * key_bits + value * value_bits)
    return rung.ctx * layers / max(number("full_attention_interval"), 1) * bits / _BITS_IN_A_MIB
