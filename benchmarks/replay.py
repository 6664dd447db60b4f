"""Replay steps of a real coding agent's session on a launch, and scale their times to the standard session.

The session is a log in the JSONL format of the pi coding agent. Its text becomes token ids by a rule of thumb, which
keeps what repeats in it. The server is started directly, so nothing of a probe's measurement is used.
"""

import contextlib
import json
import re
import statistics
import subprocess
import zlib
from typing import NamedTuple

from glmlaunch.core.work import AGENT_SESSION, Times
from glmlaunch.engine.client import Client
from glmlaunch.host.ports import free_port
from glmlaunch.probe.steps import dictation, dictation_ms
from tests.support.box import until

STEPS = 13
ANSWER_TOKENS = range(1500, 2300)
_WORDS = re.compile(r" ?[A-Za-z][a-z]*|\d|\s+| ?[^A-Za-z\d\s]{1,2}")
_FIRST_ID, _DECOY = 300, 299
_MATCH = 12
# Dictating allocates for every token of the vocabulary. Left to itself, glibc hands that memory back to the kernel
# after some requests and not after others, and the cost then jumps by a third.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Step(NamedTuple):
    append: list
    answer: list


def read_steps(path, vocabulary):
    steps, pending = [], []
    for line in path.read_text().splitlines():
        if not isinstance((message := json.loads(line).get("message") or {}).get("content"), list):
            continue
        words = _WORDS.findall(" ".join(map(_text, message["content"])))
        tokens = [_FIRST_ID + zlib.crc32(word.encode()) % (vocabulary - _FIRST_ID) for word in words]
        if message["role"] != "assistant":
            pending += tokens
        elif len(tokens) > 1 and pending:
            steps.append(Step(pending, tokens))
            pending = []
    return steps


def _text(part):
    return part.get("text") or part.get("thinking") or " ".join(map(str, part.get("arguments", {}).values()))


def copied_share(history, steps):
    """Of the answers, the share of tokens that follow from an earlier run of twelve."""
    text, follows, copied = list(history), {}, 0
    for at in range(_MATCH, len(text)):
        follows[tuple(text[at - _MATCH : at])] = text[at]
    for step in steps:
        for at, token in enumerate(step.append + step.answer):
            key = tuple(text[-_MATCH:])
            copied += at >= len(step.append) and follows.get(key) == token
            follows[key] = token
            text.append(token)
    return copied / sum(len(step.answer) for step in steps)


def typical_stretch(steps, first_prompt=AGENT_SESSION.first_prompt):
    """The first prompt and the consecutive steps that are most like the whole session in copying and in appends."""
    whole, found = copied_share([], steps), []
    for at in range(len(steps) - STEPS):
        stretch = steps[at : at + STEPS]
        sizes = [len(step.append) for step in stretch]
        if sum(len(step.answer) for step in stretch) not in ANSWER_TOKENS:
            continue
        history = [token for step in steps[:at] for token in step.append + step.answer][-first_prompt:]
        if len(history) == first_prompt and (off := abs(statistics.mean(sizes) / AGENT_SESSION.mean_append - 1)) < 0.5:
            found.append((abs(copied_share(history, stretch) - whole) * 4 + off, history, stretch))
    _, history, stretch = min(found, key=lambda each: each[0])
    print(f"appends {[len(step.append) for step in stretch]}, answers {[len(step.answer) for step in stretch]}")
    print(f"{copied_share(history, stretch):.0%} of these answers is copied, and {whole:.0%} of the whole session's")
    return history, stretch


@contextlib.contextmanager
def running(argv, env):
    port = str(free_port())
    server = subprocess.Popen([*argv, "--port", port], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with Client(f"http://127.0.0.1:{port}") as client:
            until(lambda: server.poll() is not None or client.is_healthy(), 600)
            assert server.poll() is None, argv
            yield client
    finally:
        server.kill()
        server.wait()


class Load(NamedTuple):
    """The standard session's times with the cost of dictating, and what that cost a token just before."""

    times: Times
    dictation_ms: float

    def without(self, cost_ms):
        work = self.times.work
        return self.times._replace(answers_s=self.times.answers_s - work.steps * work.answer * cost_ms / 1000)


def replay(argv, env, history, stretch):
    with running(argv, env | _STEADY_HEAP) as client:
        client.complete(history[:64], 96, temperature=1.0, top_k=100)
        extra_ms, context = dictation_ms(client, _FIRST_ID, _DECOY), list(history)
        first_s = client.complete(context, 1).sample("first", 0).prompt_ms / 1000
        samples = []
        for step in stretch:
            context += step.append
            answer = client.complete(context, len(step.answer), cache_prompt=True, **dictation(step.answer, _DECOY))
            assert answer.tokens == step.answer
            samples.append(answer.sample("step", len(context)))
            context += step.answer
    token_s = sum(each.decode_ms for each in samples) / sum(each.tokens - 1 for each in samples) / 1000
    work, append_s = AGENT_SESSION, statistics.mean(each.prompt_ms for each in samples) / 1000
    depth = round(statistics.mean(each.depth for each in samples))
    return Load(Times(work, depth, first_s, work.steps * append_s, work.steps * work.answer * token_s), extra_ms)
