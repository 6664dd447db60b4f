"""The requests of a probe: warm-up, a long prompt, the speed runs, the depths, all slots, an image."""

import base64
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from glmlaunch.core.measurement import Coverage
from glmlaunch.core.speed import APPEND, Sample
from glmlaunch.engine.client import GREEDY, Client, Completion, RequestFailed
from glmlaunch.probe import prompts, steps
from glmlaunch.probe.pace import Pace
from glmlaunch.probe.schedule import DEPTH_TOKENS, SPARE_TOKENS, Schedule

# Tokens a second, to or from a disk.
_SLOWEST_SAVE_TPS = 200


def filler_tokens(client: Client, count: int, seed: int = 0) -> list[int]:
    """Exactly `count` tokens of filler text."""
    return client.tokenize(prompts.filler(count + 1, seed))[:count] if count > 0 else []


class Workload:
    """The requests of one probe, and their samples.

    `coverage` grows before each request, so that a failure is recorded with what brought it on. `context` is what
    slot 0 holds after the depths. `saved_slot` is a file that spares later loads the prefill up to the steps' depth.
    `dictation_ms` is measured unless it is given.
    """

    def __init__(
        self, schedule: Schedule, pace: Pace, saved_slot: Path | None = None, dictation_ms: float | None = None
    ) -> None:
        self.saved_slot, self._dictation_ms = saved_slot, dictation_ms
        self.context: list[int] = []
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
            for kind, text in schedule.short_prompts.items():
                self._ask(
                    client,
                    kind,
                    f"{kind}, run {run + 1} of {schedule.rounds}",
                    self._prompt(client, text),
                    schedule.tokens,
                )
        if schedule.slot_depth:
            self._all_slots(client)
        if schedule.image:
            self._image(client)
        if schedule.step_depth:
            self._time_dictation(client)
        for depth in schedule.depths:
            if depth == schedule.step_depth:
                self._steps(client, depth)
            else:
                self._extend(client, self._question(client, depth - len(self.context), depth), depth)
                self._own_runs(client, depth)

    def _prompt(self, client: Client, text: str) -> list[int]:
        room = max(self.schedule.window - self.schedule.tokens - SPARE_TOKENS, 1)
        return client.chat_tokens(text)[-room:]

    def _reach(self, prompt_tokens: int, slots: int = 1, *, image: bool = False) -> None:
        old = self.coverage
        self.coverage = Coverage(
            prompt_tokens=max(old.prompt_tokens, prompt_tokens), slots=max(old.slots, slots), image=old.image or image
        )

    def _ask(
        self,
        client: Client,
        workload: str,
        label: str,
        prompt: list[int],
        tokens: int,
        depth: int | None = None,
        **options: Any,
    ) -> list[int]:
        """With `depth`, the prompt continues what slot 0 holds."""
        self._reach(depth or len(prompt))
        self.pace.show(label)
        options = options or self.schedule.sampling(workload)
        answer = client.complete(prompt, tokens, cache_prompt=depth is not None, id_slot=0, **options)
        sample = answer.sample(workload, depth or len(prompt))
        self.samples.append(sample)
        is_planned = workload in ("prefill", "warm-up") or workload.startswith(APPEND)
        self.pace.prefilled(sample.prompt_tokens if is_planned else 0, sample.prompt_ms)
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

    def _question(self, client: Client, length: int, seed: int) -> list[int]:
        """Filler that ends by asking for prose."""
        question, length = client.chat_tokens(prompts.PROSE), max(length, 1)
        return (filler_tokens(client, length - len(question), seed) + question)[-length:]

    def _extend(self, client: Client, tokens: list[int], depth: int) -> None:
        """Each prompt extends the last, so no token is read twice, on recurrent models either."""
        self.context += tokens
        self._reach(depth)
        self.samples.append(
            self._fill(client, f"depth {depth:,}", self.context, 1, 0).sample("fill", len(self.context))
        )

    def _own_runs(self, client: Client, depth: int) -> None:
        tokens = self.schedule.run_tokens(depth)
        for _ in range(self.schedule.own_runs if tokens > 1 else 0):
            self.context += self._ask(client, "depth", f"depth {depth:,}", self._next_prompt(), tokens, depth)

    def _next_prompt(self) -> list[int]:
        """After a bare prompt the server holds all of the context, and would have to read its last token again."""
        if self.samples[-1].tokens == 1:
            self.context.append(self.context[-1])
        return self.context

    def _steps(self, client: Client, depth: int) -> None:
        """The appends end at `depth`. They start at one place in every launch, so one saved slot serves all."""
        schedule = self.schedule
        source = steps.text_tokens(client, prompts.SOURCE, steps.SOURCE_TOKENS)
        room = depth - len(self.context) - len(source) - SPARE_TOKENS
        start = depth - sum(steps.append_sizes(room, ubatch=0))
        self._reach_by_saved_slot(
            client, filler_tokens(client, start - len(self.context) - len(source), depth) + source
        )
        answers = (schedule.own_runs * schedule.run_tokens(depth)) + schedule.fresh_tokens + schedule.copied_tokens
        for size in steps.append_sizes(min(room, schedule.window - start - answers - SPARE_TOKENS), schedule.ubatch):
            self.context += self._question(client, size, seed=size)
            self._ask(client, f"{APPEND}{size}", "an agent's appends", self.context, 1, depth)
        self._own_runs(client, depth)
        copied = steps.copying_answer(source)[: schedule.copied_tokens]
        fresh = steps.text_tokens(client, prompts.FRESH, schedule.fresh_tokens)
        for workload, answer in (("fresh", fresh), ("copied", copied)):
            if len(answer) > 1:
                options = steps.dictation(answer, self._decoy)
                prompt = self._next_prompt()
                self.context += self._ask(client, workload, "an agent's answers", prompt, len(answer), depth, **options)
                self.samples[-1] = self.samples[-1].model_copy(update={"dictation_ms": self._dictation_ms})

    def _reach_by_saved_slot(self, client: Client, tokens: list[int]) -> None:
        """Where a save or a restore fails, the tokens are simply read."""
        saved, depth = self.saved_slot, self.schedule.step_depth
        patience_s = depth / _SLOWEST_SAVE_TPS
        if saved and saved.exists():
            with contextlib.suppress(RequestFailed):
                client.slot_action(0, "restore", saved.name, patience_s)
                self.pace.prefill_left -= len(tokens)
        else:
            self._extend(client, tokens[:-1], depth)
            tokens = tokens[-1:]
            if saved:
                with contextlib.suppress(RequestFailed):
                    client.slot_action(0, "save", saved.name, patience_s)
        self._extend(client, tokens, depth)

    def _time_dictation(self, client: Client) -> None:
        """Before the depths, since it empties the slot. The decoy is a token that no dictated text has."""
        self._decoy = client.tokenize("~")[-1]
        if self._dictation_ms is None:
            self._dictation_ms = steps.dictation_ms(client, client.tokenize("a")[-1], self._decoy)

    def _all_slots(self, client: Client) -> None:
        slots, depth = self.schedule.slots, self.schedule.slot_depth
        tokens = max(min(self.schedule.tokens, DEPTH_TOKENS, depth // 12), 1)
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
