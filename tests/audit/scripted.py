"""A tiny model that ends a short answer by itself and calls a tool, with a head that drafts both.

The tiny models predict from the last token, so a chain of reserved words is a script. The chat template starts one
by the last character of its prompt.
"""

from itertools import pairwise
from unittest import mock

import gguf

from glmlaunch.demo import model

END = 2
CALL = [
    "<tool_call>\n",
    '{"name": ',
    '"send_message", ',
    '"arguments": ',
    '{"text": ',
    '"Fog ',
    'ahead"',
    "}}",
    "\n</tool_call>",
]
ANSWER = [f"{word} " for word in "The night train to the coast leaves from one far platform at ten past nine".split()]
TEMPLATE = """{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if 'harbour' in (tools or []) | tojson %}@{% elif 'night train' in (messages[-1].content or '') %}#{% endif %}
{%- endif %}"""


def write_scripted(path, architecture="glm4moe"):
    words = [*CALL, *ANSWER]
    first = model.TINY.vocab - len(words)
    usual = model._word

    def word(number):
        at = number + model._FIRST_WORD + 1 - first
        return words[at].replace(" ", "\u2581") if at >= 0 else usual(number)

    with mock.patch.object(model, "_word", word):
        model.write_tiny(path, architecture)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    embedding, output = tensors["token_embd.weight"], tensors["output.weight"]
    output[first:] = 0
    call, answer = range(first, first + len(CALL)), range(first + len(CALL), model.TINY.vocab)
    for start, script in (("@", call), ("#", answer)):
        for token, follower in pairwise([3 + ord(start), *script, END]):
            output[follower] += 0.15 * embedding[token]
    output.flush()
    template = path.with_suffix(".jinja")
    template.write_text(TEMPLATE)
    return template
