"""The probe of an embedding or rerank model: full batches of the longest texts that it takes, on its own route."""

import math
import time

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Coverage, Task
from glmlaunch.core.speed import Sample
from glmlaunch.engine.answers import encode, require_numbers, task_of
from glmlaunch.engine.client import Client
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.launch.launcher import Prepared
from glmlaunch.probe.prompts import filler
from glmlaunch.progress import Progress

_QUICK_RUNS, _RUNS = 2, 5
# Room for special tokens. A reranker also gets the query, and some a template around both.
_SPARE_TOKENS = {Task.EMBEDDING: 4, Task.RERANK: 128}


def probed_task(prepared: Prepared) -> Task:
    """A chat model that also gives embeddings is still a chat model."""
    command, model = prepared.command, prepared.weights[0]
    task = task_of(command.value)
    if task is Task.TEXT and _is_encoder(prepared):
        embeddings, reranking = map(command.table.spelling, (Setting.EMBEDDINGS, Setting.RERANKING))
        raise BadInput(
            f"{model.path} is an encoder, which writes no text.",
            f"Put {embeddings} = true in the profile's [args], or {reranking} = true for a reranker.",
            kind=ErrorKind.BAD_PROFILE,
        )
    pools = model.number("pooling_type") or command.value(Setting.POOLING) not in (None, "none")
    return Task.TEXT if task is Task.EMBEDDING and not (pools or _is_encoder(prepared)) else task


def _is_encoder(prepared: Prepared) -> bool:
    """Diffusion models attend both ways too, but llama-server runs none."""
    model = prepared.weights[0]
    return model.metadata.get(f"{model.architecture}.attention.causal") is False


class Encoding:
    """The requests of one such probe. The server doesn't time them, so its speed is by our clock."""

    def __init__(self, prepared: Prepared, task: Task, progress: Progress, *, quick: bool, rounds: int | None) -> None:
        command = prepared.command
        self.task, self.progress, self.checks = task, progress, prepared.setup.check_output
        self.runs = rounds or (_QUICK_RUNS if quick else _RUNS)
        self.window, self.slots = command.window, command.slots
        batch = command.batch
        # One text must fit into one micro-batch.
        self.longest = max(min(command.window, command.ubatch), 1)
        self.length = max(self.longest - _SPARE_TOKENS[task], self.longest // 2, 1)
        self.count = max(math.ceil(batch / self.length), command.slots, 2)
        self.refuses_longer = self.longest < command.window and _is_encoder(prepared)
        self.samples: list[Sample] = []
        self.coverage = Coverage()

    def run(self, client: Client) -> None:
        self.progress.update("warm-up")
        encode(client, self.task, ["Hello"])
        self.coverage = Coverage(prompt_tokens=self.length, slots=self.slots)
        for run in range(self.runs):
            self.progress.update(f"one full batch, run {run + 1} of {self.runs}", run / self.runs)
            self.samples.append(self.batch(client, run))

    def batch(self, client: Client, seed: int) -> Sample:
        texts, lengths = zip(*(self._text(client, seed * self.count + n) for n in range(self.count)), strict=True)
        began = time.monotonic()
        vectors = encode(client, self.task, list(texts))
        ms = (time.monotonic() - began) * 1000
        if self.checks:
            require_numbers(self.task, vectors)
        return Sample(
            workload="prefill", depth=self.length, prompt_tokens=sum(lengths), prompt_ms=ms, tokens=0, decode_ms=0
        )

    @property
    def warnings(self) -> list[str]:
        if not self.refuses_longer:
            return []
        return [
            f"The server refuses a text of over {self.longest:,} tokens, though the window has {self.window:,}. "
            "Raise the batch and micro-batch sizes to take longer ones."
        ]

    def _text(self, client: Client, seed: int) -> tuple[str, int]:
        words = filler(self.length, seed).split()
        while (tokens := len(client.tokenize(" ".join(words)))) > self.length and len(words) > 1:
            words = words[: max(len(words) * self.length // tokens, 1)]
        return " ".join(words), tokens
