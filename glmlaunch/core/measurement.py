"""A measurement: one probe or audit, as it is stored."""

import hashlib
import json
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

from pydantic import Field, ValidationError

from glmlaunch.core.conversation import Conversation
from glmlaunch.core.overlay import Overlay, Stored
from glmlaunch.core.schema import FORMAT, Model, first_problem, parse_toml, without_nulls
from glmlaunch.core.setup import Setup
from glmlaunch.core.speed import Sample, Speed
from glmlaunch.errors import BadInput
from glmlaunch.version import __version__

Kind = Literal["probe", "audit"]
Outcome = Literal["pass", "fail", "interrupted"]
Verdict = Literal["pass", "warn", "fail"]

ALLOCATION_CAUSES = frozenset({"kv-cache", "weights", "compute-buffer", "mtp-context", "out-of-memory"})


class Task(StrEnum):
    """What a server is started for."""

    TEXT = "text"
    EMBEDDING = "embedding"
    RERANK = "rerank"


class Failure(Model):
    """Why a run failed.

    `cause` is one of ALLOCATION_CAUSES, or crash, timeout, load, request, window, no-gpu, no-draft,
    not-applied, worker, output, growth or audit.
    """

    cause: str
    message: str
    asked_mib: float | None = None
    on_host: bool = False
    # Of a timeout: how long the server was given.
    waited_s: float | None = None
    # The number of the signal that ended the server.
    signal: int | None = None


class Coverage(Model):
    """How hard the server was pushed; for a failure, what it was being asked when it failed."""

    prompt_tokens: int = 0
    slots: int = 0
    image: bool = False
    soak_s: int = 0

    def covers(self, other: "Coverage") -> bool:
        return all(getattr(self, axis) >= getattr(other, axis) for axis in Coverage.model_fields)


class DeviceMemory(Model):
    """One GPU in a run: the server's peak, what was free for it, and the build's projection.

    The source `rise` is the rise in the card's used memory, where the driver doesn't say whose it is.
    `in_ram_mib` is what an integrated GPU took of the machine's RAM, and `round_trip_ms` is to a worker.
    """

    name: str
    vram_mib: int | None = None
    source: Literal["nvml", "drm", "rise", "log", "reported"] = "nvml"
    free_mib: int | None = None
    projected_mib: int | None = None
    in_ram_mib: int | None = None
    round_trip_ms: float | None = None


class Memory(Model):
    """A run's peaks. `ram_mib` has the mapped weights, which the kernel can drop and read again.

    `ram_held_mib` is what it can't: anonymous and locked memory, without the prompt cache. Of that,
    `ram_locked_mib` can't be swapped either. `ram_cap` names the cgroup or ulimit that set `ram_free_mib`.
    `state_mib` is the KV cache and recurrent state of the whole context, and `checkpoints_mib` what the
    checkpoints of all slots can grow to. The figures for RAM leave out the prompt cache and the checkpoints.
    """

    devices: tuple[DeviceMemory, ...] = ()
    ram_mib: int | None = None
    ram_held_mib: int | None = None
    ram_locked_mib: int | None = None
    # Explicit huge pages, which are in none of the figures above.
    ram_huge_mib: int | None = None
    ram_free_mib: int | None = None
    ram_cap: str | None = None
    ram_projected_mib: int | None = None
    state_mib: int | None = None
    checkpoints_mib: int | None = None

    @property
    def vram_mib(self) -> int | None:
        peaks = [device.vram_mib for device in self.devices if device.vram_mib is not None]
        return sum(peaks) if len(peaks) == len(self.devices) else None


class Invocation(Model):
    """The command as it ran, secrets masked."""

    argv: tuple[str, ...]
    env: dict[str, str]


class Audit(Model):
    verdict: Verdict
    checks: dict[str, dict[str, Any]]


class Fidelity(Model):
    """How far a launch's predictions lie from those of the launch `against`, after `depth` tokens.

    The divergence is in nats. A launch that has just become the reference has no figures, and `against` is None.
    """

    against: str | None = None
    depth: int = 0
    positions: int = 0
    kld_mean: float | None = None
    kld_p99: float | None = None
    top1_agreement: float | None = None
    failed: bool = False

    def describe(self) -> str:
        parts = [] if self.kld_mean is None else [f"KL divergence {kld_text(self.kld_mean)}"]
        return ", ".join([*parts, f"the same top token at {self.top1_agreement or 0:.1%} of the positions"])


def kld_text(nats: float) -> str:
    return f"{nats:.4f}" if nats < 1 else f"{nats:.2f}"


class SoakPoint(Model):
    """An idle server after one round of a soak. `ram_mib` is what it holds beside its prompt cache."""

    elapsed_s: float
    requests: int
    vram_mib: int | None = None
    ram_mib: int
    tps: float | None = None


class Soak(Model):
    """How a server fared under mixed traffic. `ram_full_mib` allows for a full prompt cache and all checkpoints."""

    seconds: float
    requests: int
    ram_full_mib: int | None = None
    points: tuple[SoakPoint, ...] = ()


class Tuning(Model):
    """Why `tune` made a load: for which goal, and whether as the baseline that the others are set against.

    With `by_fit` the server's own `--fit on` placed the baseline, and not glmlaunch.
    `room_mib` is the VRAM that the tune could fill, and `point` the search's own name for the launch.
    """

    goal: Literal["chat", "agent"]
    baseline: bool = False
    by_fit: bool | None = None
    room_mib: int | None = None
    point: dict[str, bool | int | float | str] | None = None


class _Run(Model):
    kind: Kind
    task: Task = Task.TEXT
    rung: str
    name: str | None = None
    overlay: Stored | None = None
    tuning: Tuning | None = None
    cache_hit_rate: float | None = None
    fidelity: Fidelity | None = None
    conversation: Conversation | None = None
    outcome: Outcome
    # Of an audit against a launch that the operator chose. The gate passes over it.
    advisory: bool = False
    reported: bool = False
    quick: bool = False
    note: str | None = None
    # Whether its file holds values that are masked as it is read. It is never stored there.
    has_clear_secrets: bool = Field(default=False, repr=False)
    load_s: float | None = None
    failure: Failure | None = None
    coverage: Coverage = Coverage.model_construct()
    memory: Memory = Memory.model_construct()
    setup: Setup

    @property
    def variant(self) -> Overlay:
        return Overlay.from_stored(self.overlay or ())

    @property
    def local_vram_mib(self) -> int | None:
        """The peaks on this machine's GPUs, without the workers'; None where there is no figure."""
        remote = {gpu.device for gpu in self.setup.gpus if gpu.worker}
        local = tuple(device for device in self.memory.devices if device.name not in remote)
        return Memory(devices=local).vram_mib if local else None

    @property
    def label(self) -> str:
        """The rung, with its tag if it is a variant."""
        return self.rung + self.variant.suffix


class Summary(_Run):
    """What the gate and the ladder need of a stored measurement; small enough to cache by the thousand."""

    id: str
    # The cache has it as JSON text, since a start looks at the speed of only a few of a rung's records.
    stored_speed: str | Speed = Field(alias="speed")
    verdict: Verdict | None = None

    @cached_property
    def speed(self) -> Speed:
        stored = self.stored_speed
        return Speed.model_validate_json(stored) if isinstance(stored, str) else stored

    @property
    def result(self) -> str:
        """For people, to whom `interrupted` means that glmlaunch itself was stopped."""
        return "inconclusive" if self.outcome == "interrupted" else self.verdict or self.outcome

    @property
    def only_reads(self) -> bool:
        """As an embedding model or a reranker does. Its speed is that of its prefill."""
        return not (self.speed.decode_tps or self.reported)

    @property
    def passed(self) -> bool:
        """Whether this is a probe that passed; an audit can veto a rung but never admits one."""
        return self.kind == "probe" and self.outcome == "pass"


class Measurement(_Run):
    """One probe or audit, whole, as its file has it."""

    time: datetime
    glmlaunch: str = __version__
    warnings: tuple[str, ...] = ()
    command: Invocation | None = None
    reported_speed: Speed | None = None
    audit: Audit | None = None
    soak: Soak | None = None
    samples: tuple[Sample, ...] = ()

    @property
    def speed(self) -> Speed:
        return self.reported_speed if self.reported and self.reported_speed else Speed.of(self.samples)

    def summary(self, record_id: str) -> Summary:
        shared = {field: getattr(self, field) for field in _Run.model_fields}
        return Summary(**shared, id=record_id, speed=self.speed, verdict=self.audit.verdict if self.audit else None)

    def to_toml(self) -> str:
        import tomli_w

        body = without_nulls(self.model_dump(mode="json", exclude={"has_clear_secrets"}))
        return tomli_w.dumps({"format": FORMAT, "checksum": _checksum(body), **body})

    @classmethod
    def from_toml(cls, raw: bytes, source: object) -> "Measurement":
        hint = "Restore it, or probe the rung again."
        body = parse_toml(raw, source, hint, FORMAT)
        version, checksum = body.pop("format", None), body.pop("checksum", None)
        try:
            measurement = cls.model_validate(body)
        except ValidationError as error:
            raise BadInput(f"{source} is damaged: {first_problem(error)}.", hint) from None
        # A file cut at the end of a line is still TOML. Reported records are written by hand and have no checksum.
        sealed = checksum is not None or not measurement.reported
        if version is None or (sealed and checksum != _checksum(body)):
            raise BadInput(f"{source} is damaged: it was cut short or edited.", hint)
        if measurement.outcome == "fail" and measurement.failure is None:
            raise BadInput(f"{source} is damaged: it is a failure without a [failure] table.", hint)
        return measurement


class Damaged(Model):
    """A record that can't be read. It still has its place in the order."""

    id: str
    problem: str


def _checksum(body: dict[str, Any]) -> str:
    """Over the values rather than the bytes, so that line endings and comments don't count."""
    return hashlib.sha256(json.dumps(body, sort_keys=True, default=str).encode()).hexdigest()[:32]
