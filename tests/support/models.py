"""Tiny GGUFs that only tests need."""

import gguf
import numpy as np

from glmlaunch.demo.model import TINY, Geometry, add_vocabulary, write_tiny

MEDIUM_LAYER_MIB = 12


def write_medium(folder):
    """Eleven blocks of experts and an MTP head: large enough to place in whole MiB."""
    write_tiny(folder / "medium.gguf", "glm4moe", geometry=Geometry(layers=12, embd=256, ff_exp=256, experts=16))
    return folder / "medium.gguf"


def _write(writer, shapes, seed):
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else rng.standard_normal(shape) / shape[-1] ** 0.5
        if name == "output.weight":
            # Only words, so that every answer is valid UTF-8.
            values[:259] = 0
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_dense(path):
    writer, width = gguf.GGUFWriter(path, "llama"), TINY.embd
    writer.add_block_count(1)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, TINY.vocab)
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()
    shapes = {f"blk.0.{name}.weight": (width, width) for name in matrices}
    shapes |= {f"{name}_norm.weight": (width,) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    _write(writer, shapes | dict.fromkeys(("token_embd.weight", "output.weight"), (TINY.vocab, width)), seed=1)


def write_projector(path, seed=1):
    """A Gemma 3 vision tower of one block, for the tiny models' embedding."""
    writer, width = gguf.GGUFWriter(path, "clip"), 32
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_projection_dim(TINY.embd)
    writer.add_vision_image_size(64)
    writer.add_vision_patch_size(8)
    writer.add_vision_embedding_length(width)
    writer.add_vision_feed_forward_length(2 * width)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {f"v.blk.0.attn_{name}.weight": (width, width) for name in ("q", "k", "v", "out")}
    shapes |= {
        "v.blk.0.ffn_up.weight": (2 * width, width),
        "v.blk.0.ffn_down.weight": (width, 2 * width),
        "v.blk.0.ln1.weight": (width,),
        "v.blk.0.ln2.weight": (width,),
        "v.patch_embd.weight": (width, 3, 8, 8),
        "v.position_embd.weight": (64, width),
        "mm.soft_emb_norm.weight": (width,),
        "mm.input_projection.weight": (width, TINY.embd),
    }
    _write(writer, shapes, seed)


def write_encoder(path, *, ranks=False, scale=1.0):
    """A BERT of one block, for embeddings or, with `ranks`, as a reranker. `scale` multiplies its last norm."""
    writer, width = gguf.GGUFWriter(path, "bert"), 64
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    add_vocabulary(writer, TINY.vocab)
    writer.add_sep_token_id(2)
    matrices = "attn_q attn_k attn_v attn_output ffn_up ffn_down".split()
    shapes = {f"blk.0.{name}.weight": (width, width) for name in matrices}
    shapes |= {f"blk.0.{name}.bias": (width,) for name in (*matrices, "attn_output_norm")}
    shapes |= dict.fromkeys(
        ("token_embd_norm.weight", "token_embd_norm.bias", "blk.0.attn_output_norm.weight"), (width,)
    )
    shapes |= {"token_embd.weight": (TINY.vocab, width), "token_types.weight": (2, width)}
    shapes |= {"position_embd.weight": (512, width)}
    if ranks:
        shapes |= {"cls.weight": (width, width), "cls.bias": (width,), "cls.output.weight": (1, width)}
    writer.add_tensor("blk.0.layer_output_norm.weight", np.full(width, scale, np.float32))
    writer.add_tensor("blk.0.layer_output_norm.bias", np.zeros(width, np.float32))
    _write(writer, shapes, seed=1)
