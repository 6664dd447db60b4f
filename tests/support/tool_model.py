"""A model with weights set by hand, so that a real server makes a tool call and then reads its result.

It answers with one call until WORD is anywhere in its prompt, and from then on with ANSWER.
"""

import json
from itertools import product
from string import ascii_lowercase

import gguf
import numpy as np

WORD, ANSWER = "PELICAN", "I-have-read-the-note."
TEMPLATE = """
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson + '}</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_WIDTH = 32
# What the channels of the hidden state mean.
_ANY, _IS_WORD, _SAW_WORD, _HAS_ANSWERED = range(4)


def write_tool_model(path, tool, arguments):
    call = f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>".replace(" ", "\u2581")
    letters = "\u2581" + ascii_lowercase
    # Pieces of up to three letters keep an agent's prompt short enough to read in seconds.
    pieces = ["".join(piece) for length in (1, 2, 3) for piece in product(letters, repeat=length)]
    tokens = ["<unk>", "<s>", "</s>", WORD, *(f"<0x{byte:02X}>" for byte in range(256)), call, ANSWER, *pieces]
    word, called, answered, end = map(tokens.index, (WORD, call, ANSWER, "</s>"))

    embedding, logits = np.zeros((2, len(tokens), _WIDTH), np.float32)
    nothing, value, gathered = np.zeros((3, _WIDTH, _WIDTH), np.float32)
    embedding[:, _ANY] = embedding[word, _IS_WORD] = 1
    embedding[[called, answered], _HAS_ANSWERED] = 1e6
    # With no queries, attention is the mean over the prompt, which one WORD lifts above zero.
    value[0, _IS_WORD], gathered[_SAW_WORD, 0] = 1, 1e5
    logits[called, _ANY] = logits[answered, _SAW_WORD] = logits[end, _HAS_ANSWERED] = 6
    ones = np.ones(_WIDTH, np.float32)
    layer = dict.fromkeys(("attn_q", "attn_k", "ffn_gate", "ffn_up", "ffn_down"), nothing)
    layer |= {"attn_v": value, "attn_output": gathered, "attn_norm": ones, "ffn_norm": ones}
    tensors = {"token_embd": embedding, "output_norm": ones, "output": logits}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(131072)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, 4] + [6] * 256 + [1] * (len(pieces) + 2))
    writer.add_chat_template(TEMPLATE)
    for name, tensor in (tensors | {f"blk.0.{name}": tensor for name, tensor in layer.items()}).items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
