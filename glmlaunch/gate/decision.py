"""The gate: what the measurements of one rung say about one setup. Pure."""

import logging
import math
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from glmlaunch.core.flags import FlagTable
from glmlaunch.core.measurement import ALLOCATION_CAUSES, Damaged, Fidelity, Summary
from glmlaunch.core.overlay import Overlay, Stored
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import Setup
from glmlaunch.gate.differences import WHOLE_HASH, Difference, differences, is_same_machine, settings_key

# Free memory drifts by this much on an idle machine; a smaller shortfall explains no failure.
_FREE_VRAM_NOISE_MIB = 16
_FREE_RAM_NOISE_MIB = 1024
# A load or a prompt can take this many times as long as in a pass, with a cold cache or a busy machine.
_PATIENCE = 4
# Where no record has a launch's settings, the refusal names the nearest of this many of the newest passes.
_MOST_COMPARED = 24


@dataclass(frozen=True)
class History:
    """The records of one rung and all its variants, oldest first. The gate compares whole launches, not tags."""

    records: tuple[Summary, ...] = ()
    damaged: tuple[Damaged, ...] = ()
    _by_settings: dict[FlagTable, dict[str, list[Summary]]] = field(default_factory=dict, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.records or self.damaged)

    def of(self, overlay: Overlay) -> "History":
        """Those that were measured under this overlay."""
        return self._by_overlay.get(overlay) or History((), self.damaged)

    @property
    def overlays(self) -> list[Overlay]:
        return list(self._by_overlay)

    @cached_property
    def _by_overlay(self) -> dict[Overlay, "History"]:
        found: dict[Stored, list[Summary]] = {}
        for record in self.records:
            found.setdefault(tuple(filter(None, record.overlay or ())), []).append(record)
        return {records[0].variant: History(tuple(records), self.damaged) for records in found.values()}

    def near(self, setup: Setup, table: FlagTable, overlay: Overlay) -> "History":
        """Those that could match a setup, and those of its overlay. It keeps a ladder's time linear in its variants."""
        if table not in self._by_settings:
            setups = {id(record.setup): record.setup for record in self.records}
            keys = {number: settings_key(each, table) for number, each in setups.items()}
            index = self._by_settings[table] = {}
            for record in self.records:
                # A reported setup is partial, so it can match any settings.
                index.setdefault("" if record.reported else keys[id(record.setup)], []).append(record)
        index = self._by_settings[table]
        found = (*index.get("", ()), *index.get(settings_key(setup, table), ()), *self.of(overlay).records)
        by_id = {record.id: record for record in found}
        return History(tuple(by_id[key] for key in sorted(by_id)), self.damaged)

    def passes(self, trust_reported: bool) -> list[Summary]:
        """The records that could admit a launch under some setup."""
        return self._passes if trust_reported else self._measured_passes

    @property
    def has_reported_pass(self) -> bool:
        return len(self._passes) > len(self._measured_passes)

    @cached_property
    def _passes(self) -> list[Summary]:
        barrier = max((record.id for record in self.damaged), default="")
        return [record for record in self.records if record.passed and record.id > barrier]

    @cached_property
    def _measured_passes(self) -> list[Summary]:
        return [record for record in self._passes if not record.reported]

    @property
    def last_failure(self) -> Summary | None:
        return next((r for r in reversed(self.records) if r.kind == "probe" and r.outcome == "fail"), None)


@dataclass(frozen=True)
class Decision:
    """What the records say of one setup.

    With no `record`, none matches this setup, and `differences` are those from the `nearest` pass.
    `need_mib` is the highest peak on each device that any pass with this setup has seen, and `passes` are those.
    Where this machine has probed the setup, the records of other machines have no say.
    `fidelity` is the last audit's figure, which was taken at depth, or else the deciding probe's.
    """

    record: Summary | None = None
    audit: Summary | None = None
    need_mib: tuple[int, ...] = ()
    nearest: Summary | None = None
    differences: tuple[Difference, ...] = ()
    passes: tuple[Summary, ...] = ()
    fidelity: Fidelity | None = None

    @property
    def vetoed(self) -> bool:
        return self.audit is not None and self.audit.outcome == "fail"

    @property
    def admitted(self) -> bool:
        return self.record is not None and self.record.passed and not self.vetoed


def decide(
    history: History, setup: Setup, table: FlagTable, *, trust_reported: bool = False, overlay: Overlay | None = None
) -> Decision:
    """`overlay` is the one that the launch was asked for under. It only picks the pass that a refusal names."""
    known: dict[int, list[Difference]] = {}

    def differing(record: Summary) -> list[Difference]:
        """Records of one setup share one object, so they cost one comparison."""
        if id(record.setup) not in known:
            found = known[id(record.setup)] = differences(record.setup, setup, table, reported=record.reported)
            logging.getLogger(__name__).debug("%s has %d differences from this setup", record.id, len(found))
        return known[id(record.setup)]

    near = history.near(setup, table, overlay or Overlay())
    passes = near.passes(trust_reported)
    refuted = [record for record in passes if _differs_only_in_whole_hashes(differing(record))]
    matching = [record for record in near.records if record.outcome != "interrupted" and not differing(record)]
    if refuted:
        # The weights changed between the samples, which is all that the other records have of them.
        matching = [record for record in matching if all(file.sha256 for file in record.setup.weights)]
    decision = _among(matching, setup, {record.id for record in passes}, trust_reported)
    if decision.record or not (compared := refuted or passes or history.passes(trust_reported)[-_MOST_COMPARED:]):
        return decision
    nearest = min(reversed(compared), key=lambda record: _distance(differing(record)))
    return Decision(audit=decision.audit, nearest=nearest, differences=tuple(differing(nearest)))


def _among(matching: Sequence[Summary], setup: Setup, usable: set[str], trust_reported: bool) -> Decision:
    """This machine's records decide if they can, then those of other machines, then the reported ones."""
    measured = [record for record in matching if not record.reported]
    setups = {id(record.setup): record.setup for record in measured}
    here = {number for number, each in setups.items() if is_same_machine(each, setup)}
    own = [record for record in measured if id(record.setup) in here]
    audit = _last_audit(own) or _last_audit(matching)
    for group in (own, measured, [record for record in matching if record.reported and trust_reported]):
        probes = [record for record in group if record.kind == "probe"]
        record = _deciding_probe(probes)
        if record and (not record.passed or record.id in usable):
            passed = tuple(probe for probe in probes if probe.passed)
            audit, fidelity = _last_audit(own) if group is own else audit, _last_fidelity(group) or record.fidelity
            return Decision(record, audit, highest_peaks(passed), passes=passed, fidelity=fidelity)
    return Decision(audit=audit)


def _differs_only_in_whole_hashes(found: Sequence[Difference]) -> bool:
    return bool(found) and all(difference.subject.startswith(WHOLE_HASH) for difference in found)


def _last_audit(records: Sequence[Summary]) -> Summary | None:
    return next((record for record in reversed(records) if record.kind == "audit" and not record.advisory), None)


def _last_fidelity(records: Sequence[Summary]) -> Fidelity | None:
    """An audit --against one launch does not lift a failure against another, which may be the more precise."""
    last = None
    for record in records:
        if record.kind == "audit" and (found := record.fidelity):
            is_other = record.advisory and last and last.failed and last.against not in (None, found.against)
            last = last if is_other else found
    return last


def highest_peaks(passes: Sequence[Summary]) -> tuple[int, ...]:
    by_device = zip(*(record.memory.devices for record in passes), strict=False)
    return tuple(max(device.vram_mib or 0 for device in devices) for devices in by_device)


def _deciding_probe(probes: Sequence[Summary]) -> Summary | None:
    passes: list[Summary] = []
    failures: list[Summary] = []
    for probe in probes:
        if probe.passed:
            passes.append(probe)
            failures = [failure for failure in failures if not probe.coverage.covers(failure.coverage)]
        elif not any(_is_excused(probe, earlier) for earlier in reversed(passes)):
            failures.append(probe)
    return failures[-1] if failures else passes[-1] if passes else None


def _is_excused(failed: Summary, passed: Summary) -> bool:
    """Whether a probe failed for want of what a pass had: memory, time or a worker."""
    failure = failed.failure
    if failure is None:
        return False
    if failure.cause == "worker":
        return passed.coverage.covers(failed.coverage)
    if failure.waited_s is not None and failure.waited_s < _PATIENCE * _longest_wait_s(passed):
        return True
    if failure.cause in ALLOCATION_CAUSES and not failure.on_host:
        return _had_less_vram(failed, passed)
    # The kernel kills a server when RAM runs out. Under a cap it can end in any way.
    was_killed = failure.signal == signal.SIGKILL
    was_capped = failure.cause in ("crash", "load", "timeout") and failed.memory.ram_cap is not None
    return (failure.on_host or was_killed or was_capped) and _had_less_ram(failed, passed)


def _longest_wait_s(passed: Summary) -> float:
    prefill_tps = passed.speed.prefill_tps
    return max(passed.load_s or 0, passed.coverage.prompt_tokens / prefill_tps if prefill_tps else 0)


def _had_less_vram(failed: Summary, passed: Summary) -> bool:
    devices = zip(failed.memory.devices, passed.memory.devices, strict=False)
    pairs = ((now.free_mib, then.free_mib) for now, then in devices)
    return any(now is not None and then is not None and now < then - _FREE_VRAM_NOISE_MIB for now, then in pairs)


def _had_less_ram(failed: Summary, passed: Summary) -> bool:
    now, then = failed.memory.ram_free_mib, passed.memory.ram_free_mib
    return now is not None and then is not None and now < then - min(_FREE_RAM_NOISE_MIB, then / 10)


def _distance(found: Sequence[Difference]) -> tuple[int, bool, int]:
    parts = {difference.part for difference in found}
    return len(parts), bool(parts & {"build", "model"}), len(found)


def rung_distance(one: Rung, other: Rung) -> tuple[int, float]:
    """For listing neighbours: how many axes differ, then by how much."""
    gaps = (abs(math.log2(one.ctx / other.ctx)), abs(one.cpu_layers - other.cpu_layers) / 4, float(one.kv != other.kv))
    return sum(gap > 0 for gap in gaps), sum(gaps)
