"""Write a synthetic GGUF that a real llama-server loads.

The tiny models predict mostly from the last token, and the MTP block copies the token embedding through,
so drafts are accepted often but not always. The twin has GLM-4.7's geometry as a sparse file of zeros:
it takes the real model's memory, and says nothing about speed or text.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Shape = tuple[int, ...]
_FIRST_WORD = 259
_ALIGNMENT = 32


@dataclass(frozen=True)
class Geometry:
    layers: int = 4
    dense: int = 1
    embd: int = 128
    heads: int = 2
    kv_heads: int = 1
    head: int = 64
    ff: int = 256
    ff_exp: int = 64
    experts: int = 8
    used: int = 2
    vocab: int = 1024
    ctx: int = 32768


TINY = Geometry()
GLM47 = Geometry(92, 3, 5120, 96, 8, 128, 12288, 1536, 160, 8, 151552, 202752)


def write_tiny(
    path: Path,
    architecture: str = "qwen35moe",
    *,
    geometry: Geometry = TINY,
    seed: int = 1,
    noise: float = 0.1,
    mtp: bool = True,
    strip_mtp: bool = False,
) -> None:
    """`architecture` is qwen35moe or glm4moe. More `noise` lowers acceptance; `strip_mtp` declares an absent head."""
    rng = np.random.default_rng(seed)

    def content(name: str, shape: Shape) -> bytes:
        return bytes(tensor_values(name, shape, rng, noise).astype("<f4").tobytes())

    write_model(path, architecture, geometry, lambda name, shape: Type.F32, content, mtp=mtp, strip_mtp=strip_mtp)


def write_twin(path: Path) -> None:
    def kind(name: str, shape: Shape) -> Type:
        if len(shape) == 1 or "gate_inp" in name:
            return Type.F32
        if "_exps" in name:
            return Type.Q2_K if "gate" in name else Type.Q3_K
        return Type.Q6_K if name == "output.weight" else Type.Q4_K

    write_model(path, "glm4moe", GLM47, kind, None)


def write_model(
    path: Path,
    architecture: str,
    geometry: Geometry,
    kind: Callable[[str, Shape], Type],
    content: Callable[[str, Shape], bytes] | None,
    *,
    mtp: bool = True,
    strip_mtp: bool = False,
) -> None:
    """Without `content` the tensors are holes in a sparse file."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in _metadata(architecture, geometry, mtp).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    add_vocabulary(writer, geometry.vocab)
    tensors = []
    for name, shape in _tensors(architecture, geometry, mtp and not strip_mtp):
        elements, block_bytes = gguf.GGML_QUANT_SIZES[kind(name, shape)]
        size = math.prod(shape) // elements * block_bytes
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, kind(name, shape))
        tensors.append((name, shape, size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        at = file.seek(0, os.SEEK_END)
        for name, shape, size in tensors:
            at += -at % _ALIGNMENT
            if content:
                file.seek(at)
                file.write(content(name, shape))
            at += size
        file.truncate(at + -at % _ALIGNMENT)


def _word(number: int) -> str:
    letters = ""
    while number >= 0:
        letters, number = chr(97 + number % 26) + letters, number // 26 - 1
    return "\u2581" + letters


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    words = ["\u2581", *map(_word, range(size - _FIRST_WORD - 1))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _metadata(architecture: str, g: Geometry, mtp: bool) -> dict[str, Any]:
    own: dict[str, Any] = {
        "block_count": g.layers + mtp, "context_length": g.ctx, "embedding_length": g.embd,
        "feed_forward_length": g.ff, "attention.head_count": g.heads, "attention.head_count_kv": g.kv_heads,
        "attention.key_length": g.head, "attention.value_length": g.head, "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": g.head // 2, "rope.freq_base": 1e6, "expert_count": g.experts,
        "expert_used_count": g.used, "expert_feed_forward_length": g.ff_exp, "nextn_predict_layers": int(mtp),
    }  # fmt: skip
    if architecture == "glm4moe":
        own |= {
            "expert_shared_count": 1, "leading_dense_block_count": g.dense, "expert_gating_func": 2,
            "expert_weights_scale": 2.5, "expert_weights_norm": True,
        }  # fmt: skip
    else:
        own |= {
            "expert_shared_feed_forward_length": g.ff_exp, "rope.dimension_sections": [6, 5, 5, 0],
            "full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 64,
            "ssm.time_step_rank": 2, "ssm.group_count": 2,
        }  # fmt: skip
    return {"general.name": "synthetic", **{f"{architecture}.{key}": value for key, value in own.items()}}


def _tensors(architecture: str, g: Geometry, mtp: bool) -> Iterator[tuple[str, Shape]]:
    e, q, kv, x, n = g.embd, g.heads * g.head, g.kv_heads * g.head, g.ff_exp, g.experts
    glm = architecture == "glm4moe"
    yield from [("token_embd.weight", (e, g.vocab)), ("output_norm.weight", (e,)), ("output.weight", (e, g.vocab))]
    for index in range(g.layers + mtp):
        block: dict[str, Shape] = {"attn_norm.weight": (e,), "post_attention_norm.weight": (e,)}
        if glm or index % 2 or index >= g.layers:
            block |= {
                "attn_q.weight": (e, q if glm else 2 * q), "attn_k.weight": (e, kv), "attn_v.weight": (e, kv),
                "attn_output.weight": (q, e), "attn_q_norm.weight": (g.head,), "attn_k_norm.weight": (g.head,),
            }  # fmt: skip
            # ik_llama.cpp does not load a GLM without them.
            block |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)} if glm else {}
        else:
            block |= {
                "attn_qkv.weight": (e, 384), "attn_gate.weight": (e, 128), "ssm_conv1d.weight": (4, 384),
                "ssm_dt.bias": (2,), "ssm_a": (2,), "ssm_beta.weight": (e, 2), "ssm_alpha.weight": (e, 2),
                "ssm_norm.weight": (64,), "ssm_out.weight": (128, e),
            }  # fmt: skip
        if glm and index < g.dense:
            block |= {"ffn_gate.weight": (e, g.ff), "ffn_down.weight": (g.ff, e), "ffn_up.weight": (e, g.ff)}
        else:
            block |= {
                "ffn_gate_inp.weight": (e, n), "ffn_gate_exps.weight": (e, x, n), "ffn_down_exps.weight": (x, e, n),
                "ffn_up_exps.weight": (e, x, n), "ffn_gate_shexp.weight": (e, x), "ffn_down_shexp.weight": (x, e),
                "ffn_up_shexp.weight": (e, x),
            }  # fmt: skip
            block |= {"exp_probs_b.bias": (n,)} if glm else {"ffn_gate_inp_shexp.weight": (e,)}
        if index >= g.layers:
            block |= {"nextn.eh_proj.weight": (2 * e, e), "nextn.enorm.weight": (e,), "nextn.hnorm.weight": (e,)}
        yield from ((f"blk.{index}.{name}", shape) for name, shape in block.items())


def tensor_values(name: str, shape: Shape, rng: np.random.Generator, noise: float) -> Any:
    if name.endswith(("attn_q.bias", "attn_k.bias", "attn_v.bias")):
        return np.zeros(shape)
    if "norm" in name:
        return np.ones(shape)
    if name.endswith("ssm_a"):
        return -np.ones(shape)
    values = rng.standard_normal(shape[::-1])
    if name == "token_embd.weight":
        return values
    if name.endswith("eh_proj.weight"):
        return np.eye(shape[1], shape[0])
    values /= shape[0] ** 0.5
    if name == "output.weight":
        values[:_FIRST_WORD] = 0
        return 3 * values
    return noise * values if any(part in name for part in ("attn_output", "ffn_down", "ssm_out")) else values
