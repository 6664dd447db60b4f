"""Whether a server's answers can be a working model's at all. `wait` and every probe ask this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from glmlaunch.core.flags import Setting, is_on
from glmlaunch.core.measurement import Task
from glmlaunch.core.passage import logits_fault
from glmlaunch.engine.activity import OWN_SEED, Slot, parse_slots
from glmlaunch.engine.client import BadOutput, Client, Completion, RequestFailed, well_formed

_TOP_TOKENS = 8
# The first token comes from the prompt's pass. The later ones run the decode graph, and speculation with it.
_FIRST_TOKENS = 4
# Bare and with different endings, so that no chat template makes them alike.
_OTHER_PROMPTS = ("def fibonacci(n):", "The capital of Norway is")


def task_of(value: Callable[[str], str | None]) -> Task:
    """`value` gives a setting of the server, or None where it is not set."""
    embeds, reranks = (is_on(value(name)) for name in (Setting.EMBEDDINGS, Setting.RERANKING))
    if reranks or (embeds and value(Setting.POOLING) == "rank"):
        return Task.RERANK
    return Task.EMBEDDING if embeds else Task.TEXT


def ask_slots(client: Client, timeout_s: float | None = None) -> tuple[Slot, ...] | None:
    """None where the server has that route switched off."""
    try:
        return parse_slots(client.get("/slots", timeout_s=timeout_s))
    except RequestFailed as error:
        if error.status in (404, 501):
            return None
        raise


def require_answer(client: Client, task: Task = Task.TEXT, *, check_output: bool = True, slot: int = -1) -> None:
    """One small request on the task's own route. Raises BadOutput for no tokens, dead logits, or one token only."""
    if task is Task.TEXT:
        answer = client.complete("Hello", _FIRST_TOKENS, n_probs=_TOP_TOKENS, seed=OWN_SEED, id_slot=slot)
        answer.require_tokens()
        if check_output:
            require_logits(answer)
            require_variety(client, answer.tokens)
    else:
        vectors = encode(client, task, ["Hello"])
        if check_output:
            require_numbers(task, vectors)


def require_logits(answer: Completion) -> None:
    if fault := logits_fault([top for _, top in answer.predictions]):
        raise BadOutput(f"{fault}; it wrote {answer.excerpt}")


def require_variety(client: Client, tokens: Sequence[int]) -> None:
    """A sound model can repeat one token after one prompt, but not the same one after every prompt."""
    if len(set(tokens)) == 1:
        answers = [client.complete(prompt, 2 * _FIRST_TOKENS, seed=OWN_SEED) for prompt in _OTHER_PROMPTS]
        if all(set(answer.tokens) == set(tokens) for answer in answers):
            raise BadOutput(f"it answers every prompt with one token, over and over: {answers[0].excerpt}")


def encode(client: Client, task: Task, texts: list[str]) -> list[list[float]]:
    """Each text's embedding, or its score as a vector of one."""
    with well_formed():
        if task is Task.RERANK:
            results = client.post("/rerank", {"query": "tide", "documents": texts})["results"]
            rows = [[each["relevance_score"]] for each in results]
        else:
            # Unlike the OpenAI route this one also works without pooling, and then has a vector for each token.
            rows = [each["embedding"][-1] for each in client.post("/embeddings", {"input": texts})]
        if len(rows) != len(texts) or not all(rows):
            raise BadOutput(f"it gave {sum(map(bool, rows))} results for {len(texts)} texts")
        return [list(map(_number, row)) for row in rows]


def require_numbers(task: Task, vectors: list[list[float]]) -> None:
    what = "scores" if task is Task.RERANK else "embeddings"
    if not all(math.isfinite(value) for vector in vectors for value in vector):
        raise BadOutput(f"its {what} are NaN")
    if task is Task.EMBEDDING and not all(map(any, vectors)):
        raise BadOutput("its embeddings are all zeros")
    if len(vectors) > 1 and all(vector == vectors[0] for vector in vectors):
        raise BadOutput(f"its {what} are the same for every text")


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
