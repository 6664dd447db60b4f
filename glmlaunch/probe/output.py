"""What every probe asks of the output: that a model is at work, and that it is the one of the reference."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from glmlaunch.core.measurement import Fidelity, Task
from glmlaunch.core.passage import GROSS_KLD, Passage, fidelity
from glmlaunch.engine.answers import require_logits, require_variety
from glmlaunch.engine.client import BadOutput, Client, Completion
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home.references import Reference, References
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.probe.encoding import probed_task
from glmlaunch.probe.forcing import TOP_TOKENS, Ask, asking, compose, follow
from glmlaunch.probe.judging import fail_less_precise

# Twice this is 6% of what a quick probe decodes.
POSITIONS = 24
QUESTION = "Why do the tides come later each day?"
_LOOP_TOKENS = 4
LEFT_BEHIND = "after the long prompts, a short one no longer gets the answer that it got before"


def checks_output(prepared: Prepared) -> bool:
    return prepared.setup.check_output and probed_task(prepared) is Task.TEXT


def reference_of(launcher: Launcher, prepared: Prepared, passage: Passage, noise: Fidelity | None = None) -> Reference:
    target = prepared.target
    return Reference(
        profile=launcher.profile.name,
        rung=str(target.rung),
        label=target.label,
        version=prepared.setup.version,
        passage=passage,
        noise=noise,
    )


def short_passage(ask: Ask, window: int, question: Sequence[int]) -> Passage:
    """A small window gets a shorter one."""
    count = min(POSITIONS, window // 2)
    return compose(ask, question[-(window - count - 2) :], count)


class OutputCheck:
    """The output of one probe. A fault is raised as BadOutput.

    With `renew` the stored references are ignored, and `keep` replaces them.
    """

    def __init__(self, launcher: Launcher, prepared: Prepared, *, renew: bool = False) -> None:
        self.launcher, self.prepared, self.renew = launcher, prepared, renew
        self.references = References(launcher.home, prepared.setup, launcher.build.table)
        self.reference = None if renew else self.references.best()
        self.window = prepared.command.window
        self.fidelity: Fidelity | None = None
        self.notes: list[str] = []
        # How far the reference lies from this more precise launch, where that is more than rounding.
        self._overruled: Fidelity | None = None
        self._first: Passage | None = None
        self._last_answer = Completion({})

    @contextlib.contextmanager
    def around(self, client: Client, show: Callable[[str], None]) -> Iterator[None]:
        """Goes around the workload, and sees its answers too."""
        show("checking the output")
        self._before(client)
        yield
        show("checking the output again")
        self._after(client)

    def _before(self, client: Client) -> None:
        """On a fresh server, so that a wrong build fails before the long prompts."""
        client.inspect = lambda prompt, answer: self._inspect(client, prompt, answer)
        ask, reference = self._asking(client), self.reference
        if reference and reference.passage.length + 2 > self.window:
            self.notes.append("The window is too small for the reference, so the output was not compared with it.")
            reference = None
        if reference is None:
            self._first = short_passage(ask, self.window, client.chat_tokens(QUESTION))
        else:
            # One token a request has probabilities on every build, which a new reference needs.
            self._first = follow(ask, reference.passage, **({"run": 1} if self._outranks(reference) else {}))
        if len(self._first.picks) >= _LOOP_TOKENS:
            require_variety(client, self._first.picks)
        if reference and self._outranks(reference) and fidelity(reference.passage, self._first, "").failed:
            # Of two that disagree, the more precise launch is the judge.
            found = fidelity(self._first, reference.passage, self.prepared.target.label)
            self._overruled = found.model_copy(update={"failed": True})
            self._first = short_passage(ask, self.window, client.chat_tokens(QUESTION))
            self.notes.append(
                f"The reference, {self._name(reference)}, is less precise and far from this launch "
                f"({found.describe()}). Its KV type may ruin this model. If the build has changed since then, "
                "read some of this launch's answers before you trust it."
            )
        elif reference:
            self._judge(reference.passage, self._first, self._name(reference), self._departure(reference))

    def _after(self, client: Client) -> None:
        """A short prompt after the deepest one shows what that has left behind."""
        assert self._first
        again = follow(self._asking(client), self._first)
        if (found := fidelity(self._first, again, self.prepared.target.label)).failed:
            self.fidelity = found.model_copy(update={"against": None})
            raise BadOutput(f"{LEFT_BEHIND} ({found.describe()}); it wrote {self._last_answer.excerpt}")
        if self.fidelity and self.reference:
            self._judge(self.reference.passage, again, self._name(self.reference), LEFT_BEHIND)
        if not any(again.tops):
            self.notes.append("The server gives no log-probabilities, so only its tokens were checked.")
        elif self.prepared.target.rung.speculation.types and not all(again.tops):
            self.notes.append(
                "The server gives no log-probabilities for drafted tokens, so only their ids were checked."
            )

    def keep(self) -> bool:
        """Once the probe has passed. Returns whether this launch became the reference."""
        assert self._first
        if self.references.is_held and not (self.reference or self.renew):
            renew = self.launcher.command_line("probe", self.prepared.target, "--renew-reference")
            self.notes.append(
                "The model's file changed in place and may be damaged, and there is no earlier output to compare with. "
                f"Download it again. If you trust it as it is: {renew}"
            )
            return False
        if self.reference:
            wanted = bool(self.fidelity or self._overruled) and self._outranks(self.reference)
        else:
            wanted = len(self._first.tokens) == POSITIONS
        # A build that is only on trial must not become the measure of the one in use.
        if not (wanted and any(self._first.tops)) or (self.launcher.other_binary and not self.renew):
            return False
        try:
            if self._overruled and (failed := fail_less_precise(self.launcher, self.prepared, self._overruled)):
                self.notes.append(f"These agreed with that reference, and now count as failed: {', '.join(failed)}.")
            self.references.add(reference_of(self.launcher, self.prepared, self._first), alone=self.renew)
        except GlmlaunchError as error:
            # The probe's own record is worth more, and has a rescue of its own.
            self.notes.append(f"It did not become the reference for this model's output. {error.message}")
            return False
        self.fidelity = Fidelity()
        return True

    def _outranks(self, reference: Reference) -> bool:
        return self.prepared.target.rung.kv_bits > reference.kv_bits and not self.references.is_held

    def _asking(self, client: Client) -> Ask:
        plain = asking(client)

        def ask(prompt: Sequence[int], tokens: int, cached: bool) -> Completion:
            self._last_answer = plain(prompt, tokens, cached)
            return self._last_answer

        return ask

    def _judge(self, reference: Passage, seen: Passage, against: str, fault: str) -> None:
        """The figure that is kept is the one with more positions, or else the later."""
        found = fidelity(reference, seen, against)
        if found.failed or self.fidelity is None or found.positions >= self.fidelity.positions:
            self.fidelity = found
        if found.failed:
            limit = f"rounding stays below {GROSS_KLD}"
            raise BadOutput(f"{fault} ({found.describe()}; {limit}); it wrote {self._last_answer.excerpt}")

    def _name(self, reference: Reference) -> str:
        return reference.label_for(self.launcher.profile.name, self.prepared.setup.version)

    def _departure(self, reference: Reference) -> str:
        damage = (
            "the model's file changed in place and may be damaged, so download it again: "
            if self.references.is_held
            else ""
        )
        return f"{damage}its output is far from the reference, {self._name(reference)}"

    def _inspect(self, client: Client, prompt: Sequence[int] | str, answer: Completion) -> None:
        """NaN deep in the window shows as one token over and over. A sound model can write that too."""
        answer.require_tokens()
        if _is_one_token(answer.tokens) and not isinstance(prompt, str):
            longer = [*prompt, *answer.tokens]
            require_logits(client.complete(longer, 1, n_probs=TOP_TOKENS, cache_prompt=True, id_slot=0))


def _is_one_token(tokens: Sequence[int]) -> bool:
    return len(tokens) >= _LOOP_TOKENS and len(set(tokens)) == 1
