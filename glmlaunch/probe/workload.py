"""The requests of a probe: warm-up, a long prompt, the speed runs, the depths, all slots, an image."""

import base64
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Coverage, Sample, Tuning
from glmlaunch.core.rung import Rung
from glmlaunch.engine.client import GREEDY, Client, Completion, RequestFailed
from glmlaunch.probe import prompts
from glmlaunch.probe.pace import Pace

DEPTHS = (4096, 32768, 131072)
FULL_WINDOW = 0.9
DEFAULT_TOKENS = 256
# On either side of the batch size from which llama.cpp sends the CPU's experts to the GPU.
SHORT_PROMPTS = (24, 48)
_WARM_UP_TOKENS = 16
# An expert cache behaves as in service only once it is full.
_CACHE_WARM_UP_TOKENS = 96
# A greedy answer can fall into a loop, which asks for the same few experts and flatters a cache.
_SAMPLED = {"temperature": 1.0, "top_k": 100}
_DEPTH_RUNS, _DEPTH_TOKENS = 3, 64
_SPARE_TOKENS = 8
# These learn from earlier requests, so a repeated prompt would measure their memory of it.
_LEARNING_TYPES = frozenset({"ngram-mod", "ngram-cache"})


def depths_for(window: int, answer_tokens: int) -> list[int]:
    """The standard depths that leave room for an answer, and one at 90% of the window or more."""
    depths = [depth for depth in DEPTHS if depth + answer_tokens + _SPARE_TOKENS <= window]
    deepest = math.ceil(window * FULL_WINDOW)
    return depths if depths and depths[-1] >= deepest else [*depths, deepest]


@dataclass(frozen=True)
class Schedule:
    """What a probe will ask, known before the load."""

    window: int
    tokens: int
    rounds: int
    batch: int
    batch_runs: int
    depths: tuple[int, ...]
    slots: int
    slot_depth: int
    image: bool
    has_cache: bool = False
    tuning: Tuning | None = None

    @classmethod
    def of(
        cls,
        command: Command,
        rung: Rung,
        *,
        quick: bool,
        tokens: int,
        rounds: int | None = None,
        tuning: Tuning | None = None,
    ) -> "Schedule":
        window, slots = command.window, command.slots
        share = min(window, rung.ctx // slots)
        batch = command.batch
        prefill = max(min(max(batch, 2 * command.ubatch), window - _SPARE_TOKENS), 1)
        tokens = max(min(tokens, window // 2), 2)
        depths = depths_for(window, _DEPTH_RUNS * min(tokens, _DEPTH_TOKENS))
        batch_runs = min(rounds or (1 if quick else 2), 2)
        if quick:
            depths = depths[:1] if tuning else []
        if quick and tuning and prefill <= max(depths[0], DEPTHS[0]):
            # Filling the window to that depth is the long prompt.
            batch_runs = 0
        single_round = quick or not _LEARNING_TYPES.isdisjoint(rung.speculation.types)
        slot_depth = math.ceil(share * FULL_WINDOW)
        return cls(
            window=window,
            tokens=tokens,
            rounds=rounds or (1 if single_round else 2),
            batch=prefill,
            batch_runs=batch_runs,
            depths=tuple(depths),
            slots=slots,
            slot_depth=0 if slots == 1 else min(batch, slot_depth) if quick else slot_depth,
            image=command.value(Setting.PROJECTOR) is not None,
            has_cache=command.number(Setting.EXPERT_CACHE, 0) > 0,
            tuning=tuning,
        )

    @property
    def warm_up_tokens(self) -> int:
        return min(self.tokens, _CACHE_WARM_UP_TOKENS if self.has_cache else _WARM_UP_TOKENS)

    @property
    def short_prompts(self) -> tuple[int, ...]:
        for_agent = self.tuning is not None and self.tuning.goal == "agent"
        return SHORT_PROMPTS if for_agent and self.window > SHORT_PROMPTS[-1] + _SPARE_TOKENS else ()

    def sampling(self, workload: str) -> dict[str, Any]:
        """`tune` sets launches with and without a cache side by side at depth, so there it samples in both."""
        return _SAMPLED if self.has_cache or (self.tuning and workload == "depth") else {}

    @property
    def prefill_tokens(self) -> int:
        return self.batch * self.batch_runs + max(self.depths, default=0) + self.slots * self.slot_depth

    @property
    def decode_tokens(self) -> int:
        at_depth = len(self.depths) * _DEPTH_RUNS * min(self.tokens, _DEPTH_TOKENS)
        return self.warm_up_tokens + self.rounds * len(prompts.PROMPTS) * self.tokens + at_depth


def filler_tokens(client: Client, count: int, seed: int = 0) -> list[int]:
    """Exactly `count` tokens of filler text."""
    return client.tokenize(prompts.filler(count + 1, seed))[:count] if count > 0 else []


class Workload:
    """The requests of one probe, and their samples.

    `coverage` grows before each request, so that a failure is recorded with what brought it on.
    """

    def __init__(self, schedule: Schedule, pace: Pace) -> None:
        self.schedule = schedule
        self.pace = pace
        self.samples: list[Sample] = []
        self.coverage = Coverage()

    def run(self, client: Client) -> None:
        schedule = self.schedule
        self._ask(client, "warm-up", "warm-up", self._prompt(client, prompts.WARM_UP), schedule.warm_up_tokens)
        for run in range(schedule.batch_runs):
            self._ask(client, "prefill", "a long prompt", filler_tokens(client, schedule.batch, seed=run), 1)
        for run in range(schedule.rounds):
            for kind, text in prompts.PROMPTS.items():
                self._ask(
                    client,
                    kind,
                    f"{kind}, run {run + 1} of {schedule.rounds}",
                    self._prompt(client, text),
                    schedule.tokens,
                )
        self._depths(client)
        for length in schedule.short_prompts:
            self._ask(client, "short-prompt", "a short turn", filler_tokens(client, length, seed=length), 1)
        if schedule.slot_depth:
            self._all_slots(client)
        if schedule.image:
            self._image(client)

    def _prompt(self, client: Client, text: str) -> list[int]:
        room = max(self.schedule.window - self.schedule.tokens - _SPARE_TOKENS, 1)
        return client.chat_tokens(text)[-room:]

    def _reach(self, prompt_tokens: int, slots: int = 1, *, image: bool = False) -> None:
        old = self.coverage
        self.coverage = Coverage(
            prompt_tokens=max(old.prompt_tokens, prompt_tokens), slots=max(old.slots, slots), image=old.image or image
        )

    def _ask(
        self, client: Client, workload: str, label: str, prompt: list[int], tokens: int, depth: int | None = None
    ) -> list[int]:
        """With `depth`, the prompt continues what slot 0 holds."""
        self._reach(depth or len(prompt))
        self.pace.show(label)
        sampling = self.schedule.sampling(workload)
        answer = client.complete(prompt, tokens, cache_prompt=depth is not None, id_slot=0, **sampling)
        sample = answer.sample(workload, depth or len(prompt))
        self.samples.append(sample)
        self.pace.prefilled(sample.prompt_tokens if workload in ("prefill", "warm-up") else 0, sample.prompt_ms)
        self.pace.decoded(sample.tokens, sample.decode_ms)
        return answer.tokens

    def _fill(self, client: Client, label: str, prompt: list[int], tokens: int, slot: int) -> Completion:
        """A long prompt, streamed: its progress events feed the ETA and keep the timeout from running out."""
        options = {
            "prompt": prompt,
            "n_predict": tokens,
            "cache_prompt": True,
            "id_slot": slot,
            "return_progress": True,
        }
        done, at_ms = None, 0.0
        generated: list[int] = []
        for event in client.stream("/completion", GREEDY | options):
            if error := event.get("error"):
                raise RequestFailed(f"/completion failed: {error.get('message')}", status=error.get("code", 500))
            if progress := event.get("prompt_progress"):
                self.pace.prefilled(progress["processed"] - (done or progress["cache"]), progress["time_ms"] - at_ms)
                done, at_ms = progress["processed"], progress["time_ms"]
                self.pace.show(label)
            elif event.get("stop"):
                return Completion({**event, "tokens": generated})
            else:
                generated += event.get("tokens", [])
        raise RequestFailed("/completion broke off")

    def _depths(self, client: Client) -> None:
        """Each prompt extends the last with its answer, so no token is prefilled twice, on recurrent models either."""
        context: list[int] = []
        question = client.chat_tokens(prompts.PROSE) if self.schedule.depths else []
        for depth in self.schedule.depths:
            label, gap = f"depth {depth:,}", max(depth - len(context), 1)
            context += (filler_tokens(client, gap - len(question), seed=depth) + question)[-gap:]
            self._reach(depth)
            filled = self._fill(client, label, context, 1, slot=0)
            self.samples.append(filled.sample("fill" if self.schedule.batch_runs else "prefill", depth))
            context += filled.tokens
            room = (self.schedule.window - len(context) - _SPARE_TOKENS) // _DEPTH_RUNS
            for _ in range(_DEPTH_RUNS if room > 1 else 0):
                context += self._ask(
                    client, "depth", label, context, min(self.schedule.tokens, _DEPTH_TOKENS, room), depth
                )

    def _all_slots(self, client: Client) -> None:
        slots, depth = self.schedule.slots, self.schedule.slot_depth
        tokens = max(min(self.schedule.tokens, _DEPTH_TOKENS, depth // 12), 1)
        fillers = [filler_tokens(client, depth, seed=-1 - slot) for slot in range(slots)]
        self._reach(depth, slots)
        pool = ThreadPoolExecutor(slots)
        try:
            label = f"{slots} slots together"
            answers = pool.map(lambda slot: self._fill(client, label, fillers[slot], tokens, slot), range(slots))
            self.samples += [answer.sample("slots", depth) for answer in answers]
        finally:
            # After Ctrl-C the requests end with the server, which stops once this returns.
            pool.shutdown(wait=False)

    def _image(self, client: Client) -> None:
        if not client.get("/props").get("modalities", {}).get("vision"):
            return
        self._reach(0, image=True)
        self.pace.show("a large image")
        url = "data:image/png;base64," + base64.b64encode(prompts.large_png()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe this."}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
        sample = Completion(client.post("/v1/chat/completions", body)).sample("image", 0)
        self.samples.append(sample.model_copy(update={"depth": sample.prompt_tokens}))
