"""What `fidelity` sets a launch against: a rung that the operator names, or the model's reference."""

import contextlib
from dataclasses import dataclass, replace

from glmlaunch.audit.agenda import SMALLEST_WINDOW, SPARE_TOKENS
from glmlaunch.audit.checks.fidelity import POSITIONS, Baseline, Extent, Forcing
from glmlaunch.core.measurement import Task
from glmlaunch.core.rung import KV_TYPES
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.gate.differences import differences
from glmlaunch.home.references import Reference, References, model_key
from glmlaunch.launch.ladder import ladder
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.probe.encoding import probed_task
from glmlaunch.probe.output import reference_of

# Each launch prefills this much once more, which takes minutes where the experts are on the CPU.
USUAL_WINDOW = 32768
_VOCABULARY = ("tokenizer.ggml.model", "tokenizer.ggml.tokens")


@dataclass(frozen=True)
class Side:
    """One launch of one profile."""

    launcher: Launcher
    prepared: Prepared

    def label_for(self, other: "Side") -> str:
        """With its profile's name, where that is another."""
        name, label = self.launcher.profile.name, self.prepared.target.label
        return label if name == other.launcher.profile.name else f"{name} {label}"


@dataclass(frozen=True)
class Yardstick:
    """`baseline` is at hand, or says why none is. A `writer` can give a better one, of `extent`.

    The writer is the audited launch itself where none is more precise. Its text is kept in `references`, if given.
    """

    own: Side
    baseline: Baseline | str
    writer: Side | None = None
    extent: Extent | None = None
    references: References | None = None

    @property
    def needs_a_load(self) -> bool:
        return self.writer is not None and self.writer is not self.own

    def keep(self, trial: Forcing) -> None:
        if self.references and self.writer and self.extent and trial.written and any(trial.written.tops):
            reference = reference_of(self.writer.launcher, self.writer.prepared, trial.written, trial.noise)
            # On a full disk the audit's record matters more. The next audit writes the text again.
            with contextlib.suppress(NotNow):
                self.references.add(reference, str(self.extent.depth))

    def baseline_from(self, trial: Forcing) -> Baseline:
        """Once the writer has written."""
        assert self.writer and trial.written
        label, advice = self.writer.label_for(self.own), _advice(self.own, self.writer)
        is_coarser = _is_more_precise(self.own.prepared, self.writer.prepared)
        return Baseline(label, trial.written, trial.noise, advice, less_precise=is_coarser)


def _is_more_precise(one: Prepared, other: Prepared) -> bool:
    """In its KV cache or its weights, and less so in neither. Of one model, the larger quant is the more precise."""
    mine, theirs = (
        (each.target.rung.kv_bits, sum(file.size for file in each.weights[0].files)) for each in (one, other)
    )
    return mine != theirs and all(own >= rival for own, rival in zip(mine, theirs, strict=True))


def named(own: Side, other: Side, depth: int | None) -> Yardstick:
    require_text(other.prepared)
    mine, theirs = (side.prepared.weights[0] for side in (own, other))
    if any(mine.metadata.get(key) != theirs.metadata.get(key) for key in _VOCABULARY):
        raise BadInput(
            f"{mine.path} and {theirs.path} have different tokenizers, so their predictions can't be compared.",
            "Name a rung of the same model, in any quant.",
            kind=ErrorKind.BAD_MODEL,
        )
    extent = _extent(min(side.prepared.command.window for side in (own, other)), depth)
    # A copy, so that a launch against itself is two loads.
    return Yardstick(own, "", replace(other), extent)


def from_reference(own: Side, depth: int | None) -> Yardstick:
    """A text at depth is written once, by the most precise launch that has passed, and serves every later build."""
    launcher, prepared = own.launcher, own.prepared
    if not launcher.profile.check_output:
        return Yardstick(own, "check_output = false keeps no output to compare with: name a rung with --against")
    references = References(launcher.home, prepared.setup, launcher.build.table)
    if (short := references.best()) is None:
        return Yardstick(own, "nothing to compare with is stored: probe a rung first, or name one with --against")
    writer = _most_precise(own, depth)
    extent = _extent(min(side.prepared.command.window for side in (own, writer or own)), depth)
    stored = references.best(str(extent.depth))
    if stored and (writer is None or stored.kv_bits >= writer.prepared.target.rung.kv_bits):
        return Yardstick(own, _stored(own, stored, references))
    if short.passage.length + 2 > prepared.command.window:
        return Yardstick(own, "the stored text does not fit this context: name a rung with --against")
    return Yardstick(own, _stored(own, short, references), writer, extent if writer else None, references)


def require_text(prepared: Prepared) -> None:
    if (task := probed_task(prepared)) is not Task.TEXT:
        raise BadInput(
            f"{prepared.weights[0].path} is served as a model for {task}, and an audit judges text.",
            "Use `glmlaunch probe`, which checks this kind of model.",
        )


def _most_precise(own: Side, depth: int | None) -> Side | None:
    """Of the profile's admitted launches of this model; the audited one where it is as good as any."""
    launcher, table = own.launcher, own.launcher.build.table
    key, wanted = model_key(own.prepared.setup, table), min(own.prepared.command.window, USUAL_WINDOW)
    least = _window_for(depth) if depth else SMALLEST_WINDOW
    sides = [
        own if row.target.is_same(own.prepared.target) else Side(launcher, launcher.prepare(row.target))
        for row in ladder(launcher)
        if row.status == "ok"
    ]

    def merit(side: Side) -> tuple[float, int, bool, bool]:
        rung = side.prepared.target.rung
        return rung.kv_bits, min(side.prepared.command.window, wanted), side is own, not rung.speculation.types

    fit = [one for one in sides if one.prepared.command.window >= least and model_key(one.prepared.setup, table) == key]
    return max(fit, key=merit, default=None)


def _window_for(depth: int) -> int:
    return depth + POSITIONS + SPARE_TOKENS


def _extent(window: int, depth: int | None) -> Extent:
    if window < SMALLEST_WINDOW:
        hint = f"It needs {SMALLEST_WINDOW} or more: raise the context, or lower --parallel."
        raise BadInput(f"A context of {window} tokens is too small for the fidelity check.", hint)
    if depth is None:
        return Extent.within(min(window, USUAL_WINDOW))
    if _window_for(depth) > window:
        raise BadInput(
            f"--depth {depth} needs a context of {_window_for(depth):,} tokens, and a request gets only {window:,}.",
            "Lower --depth, or leave it out.",
        )
    return Extent(depth, POSITIONS)


def _stored(own: Side, reference: Reference, references: References) -> Baseline:
    rung = own.prepared.target.rung
    label = reference.label_for(own.launcher.profile.name, own.prepared.setup.version)
    if rung.kv_bits < reference.kv_bits:
        return Baseline(label, reference.passage, reference.noise, advice=_KV_ADVICE)
    unjudged = "this says nothing of the KV type until you have probed a rung with a more precise one"
    remark = unjudged if rung.kv_bits < KV_TYPES["f16"] else ""
    is_coarser = rung.kv_bits > reference.kv_bits and not references.is_held
    return Baseline(label, reference.passage, reference.noise, remark=remark, less_precise=is_coarser)


_KV_ADVICE = "a KV cache type with more bits would lower the loss"


def _advice(own: Side, other: Side) -> str:
    parts = {each.part for each in differences(other.prepared.setup, own.prepared.setup, own.launcher.build.table)}
    if own.prepared.target.rung.kv_bits < other.prepared.target.rung.kv_bits and not parts & {"model", "build"}:
        return _KV_ADVICE
    causes = [name for part, name in (("model", "weights"), ("build", "build")) if part in parts]
    if own.prepared.target.rung.kv != other.prepared.target.rung.kv:
        causes.append("KV type")
    return f"the two differ in their {' and '.join(causes or ['settings'])}"
