"""Run as a program: one tool round trip with an SDK that knows nothing but its variables."""

import sys
from pathlib import Path

NO_ARGUMENTS = {"type": "object", "properties": {}}
MESSAGES = [{"role": "user", "content": "Please read the note. " * 200}]


def with_openai(model):
    from openai import OpenAI

    tools = [{"type": "function", "function": {"name": "read_note", "parameters": NO_ARGUMENTS}}]

    def ask(*more):
        reply = OpenAI().chat.completions.create(model=model, messages=[*MESSAGES, *more], tools=tools)
        return reply.choices[0].message

    first = ask()
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": Path("note.txt").read_text()}
    return ask(first, result).content


def with_anthropic(model):
    from anthropic import Anthropic

    tools = [{"name": "read_note", "input_schema": NO_ARGUMENTS}]

    def ask(*more):
        return Anthropic().messages.create(model=model, max_tokens=64, messages=[*MESSAGES, *more], tools=tools).content

    first = ask()
    result = {"type": "tool_result", "tool_use_id": first[-1].id, "content": Path("note.txt").read_text()}
    return ask({"role": "assistant", "content": first}, {"role": "user", "content": [result]})[0].text


if __name__ == "__main__":
    print({"openai": with_openai, "anthropic": with_anthropic}[sys.argv[1]](sys.argv[2]))
