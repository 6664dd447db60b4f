"""One load of a rung: start it privately, watch it, tell why it failed, and always stop it."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from glmlaunch.core.command import Command, is_same_window
from glmlaunch.core.conversation import Conversation
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.measurement import (
    Audit,
    Coverage,
    Failure,
    Fidelity,
    Invocation,
    Kind,
    Measurement,
    Memory,
    Outcome,
    Soak,
    Task,
    Tuning,
)
from glmlaunch.core.setup import WeightFile
from glmlaunch.core.speed import Sample
from glmlaunch.engine import log as server_log
from glmlaunch.engine.build import Build, is_own_library
from glmlaunch.engine.client import BadOutput, Client, RequestFailed, well_formed
from glmlaunch.engine.expert_memory import cache_hit_rate
from glmlaunch.engine.server import ChildServer, private
from glmlaunch.errors import BadInput, ErrorKind, NotNow, RunFailed
from glmlaunch.host import processes
from glmlaunch.host.files import Signature, signature
from glmlaunch.host.hashes import sampled_hash
from glmlaunch.launch.access import wrapper_refusal
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.workers import cut_off_worker, lost_worker
from glmlaunch.probe.monitor import MemoryMonitor
from glmlaunch.text import duration

DEFAULT_TIMEOUT_S = 1800.0
INTERRUPTED = "interrupted"
_VERSION_TIMEOUT_S = 30
_STOP_SIGNALS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class ServerFailed(RunFailed):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message, "Look at the server's log.")
        self.failure = failure


@dataclass(frozen=True)
class Findings:
    """What a probe or an audit found in a load. One that is `abandoned` decides nothing."""

    failure: Failure | None = None
    coverage: Coverage = field(default_factory=Coverage)
    samples: Sequence[Sample] = ()
    warnings: Sequence[str] = ()
    memory: Memory | None = None
    quick: bool = False
    tuning: Tuning | None = None
    audit: Audit | None = None
    fidelity: Fidelity | None = None
    task: Task = Task.TEXT
    abandoned: bool = False
    advisory: bool = False
    soak: Soak | None = None
    conversation: Conversation | None = None

    @property
    def outcome(self) -> Outcome:
        if self.failure is None:
            return "pass"
        return "interrupted" if self.abandoned or self.failure.cause == INTERRUPTED else "fail"


class Session:
    """One load of a launch, on a private port. `timeout_s` bounds the load, and each silence of the server after it.

    `command` is the launch's own with flags that bind no measurement, such as the size of the prompt cache.
    """

    def __init__(
        self,
        launcher: Launcher,
        prepared: Prepared,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        command: Command | None = None,
    ) -> None:
        self.launcher = launcher
        self.prepared = prepared
        self.timeout_s = timeout_s
        self.command = private(command or prepared.command)
        self.server = ChildServer(self.command)
        self.monitor = MemoryMonitor(launcher.build, prepared.setup.gpus)
        self.load_s: float | None = None
        self.window = self.command.window
        self._weights_before = self._weights_now()

    @contextlib.contextmanager
    def running(self, while_loading: Callable[[float], None] = lambda elapsed_s: None) -> Iterator[Client]:
        """A client of the loaded server. A request that fails, here or in the block, becomes ServerFailed."""
        url = f"http://127.0.0.1:{self.command.value(Setting.PORT)}{self.command.value(Setting.API_PREFIX) or ''}"
        # The client comes first: making one can take longer than a small model's load.
        with Client(url, key=self.command.env["LLAMA_API_KEY"], timeout_s=self.timeout_s) as client, self.server:
            try:
                self.monitor.start(self.server.pid, wrapped=bool(self.command.wrapper))
                self._await_load(client, while_loading)
                self._require_measured_files()
                if self.command.wrapper and _answers_without_a_key(url):
                    raise wrapper_refusal(self.command)
                self._require_rung(client)
                yield client
                if (status := self.server.wait(0)) is not None:
                    raise self._ended(status)
                if spill := self.monitor.spill(self.server.log):
                    raise ServerFailed(spill)
            except RequestFailed as error:
                raise self._explain(error) from None
            finally:
                self.monitor.stop()

    def memory(self) -> Memory:
        return self.monitor.memory(self.server.log, self.command.slots)

    def measurement(self, kind: Kind, findings: Findings) -> Measurement:
        """The record of this load, once it is over."""
        self.require_measured_weights()
        return Measurement(
            kind=kind,
            task=findings.task,
            rung=str(self.prepared.target.rung),
            name=self.prepared.target.name,
            overlay=self.prepared.target.overlay.stored or None,
            tuning=findings.tuning,
            cache_hit_rate=cache_hit_rate(self.server.log),
            time=datetime.now(UTC).replace(microsecond=0),
            outcome=findings.outcome,
            failure=findings.failure,
            quick=findings.quick,
            load_s=self.load_s,
            setup=self.prepared.setup,
            command=Invocation(argv=tuple(self.command.masked_argv), env=self.command.masked_env),
            memory=findings.memory or self.memory(),
            coverage=findings.coverage,
            samples=tuple(findings.samples),
            warnings=tuple(findings.warnings),
            audit=findings.audit,
            fidelity=findings.fidelity,
            advisory=findings.advisory,
            soak=findings.soak,
            conversation=findings.conversation,
        )

    def require_measured_weights(self) -> None:
        """The record names the weights hashed before the load, so they must have stayed in place until its end."""
        for file, before, now in zip(
            self.prepared.setup.weights, self._weights_before, self._weights_now(), strict=True
        ):
            if now is None or now != before or not _has_its_samples(file):
                raise NotNow(
                    f"The {file.role} {file.path} changed during the run, so nothing was recorded.",
                    "Try again once its download or copy is done.",
                )

    def _weights_now(self) -> list[Signature | None]:
        """Without ctime, which a new link or owner changes too."""
        paths = (file.path for file in self.prepared.setup.weights)
        return [signature(path)[:-1] if os.path.exists(path) else None for path in paths]

    def _await_load(self, client: Client, while_loading: Callable[[float], None]) -> None:
        started = self.server.started_at
        while not client.is_healthy():
            elapsed = time.monotonic() - started
            if (status := self.server.wait(min(0.02 + elapsed / 50, 0.5))) is not None:
                raise self._ended(status)
            if elapsed > self.timeout_s:
                raise self._timed_out("it did not load in")
            while_loading(elapsed)
        self.load_s = round(time.monotonic() - started, 2)

    def _require_measured_files(self) -> None:
        """The record names the files hashed before the load, so those must be the ones that were loaded."""
        hashed, old = self.prepared.setup.build, self.launcher.build
        if Build(old.binary, old.env, old.cache).files() != hashed:
            raise NotNow(f"{old.binary} or its libraries changed during the load.", "Try again once the build is done.")
        pids = processes.family(self.server.pid) if self.command.wrapper else {self.server.pid}
        mapped = {path for pid in pids for path in processes.mapped_files(pid) if is_own_library(path)}
        known = {_identity(file.path) for file in hashed}
        if strangers := sorted(path for path in mapped if os.path.exists(path) and _identity(path) not in known):
            raise BadInput(
                f"The server loaded {', '.join(strangers)}, which glmlaunch can't foresee and so can't verify.",
                "If the wrapper sets a library path, set it in the profile's [env] instead.",
            )

    def _require_rung(self, client: Client) -> None:
        props = client.get("/props")
        with well_formed():
            window, slots = props["default_generation_settings"]["n_ctx"], props.get("total_slots", self.command.slots)
        if not is_same_window(self.window, window) or slots != self.command.slots:
            ran, asked = f"{slots} x {window:,} tokens", f"{self.command.slots} x {self.window:,}"
            trained = self.prepared.weights[0].training_ctx
            why = f"; the model was trained on {trained:,}" if 0 < trained < self.window else ""
            raise ServerFailed(Failure(cause="window", message=f"the server ran {ran} where the rung has {asked}{why}"))

    def _explain(self, error: RequestFailed) -> Exception:
        # A dying server drops its connections first and writes its last words after.
        status = self.server.wait(0.2 if error.status or error.timed_out else 15)
        if status is not None:
            return self._ended(status)
        if error.timed_out:
            return self._timed_out("it was silent for")
        failure = server_log.allocation_failure(self.server.log)
        cause = "output" if isinstance(error, BadOutput) else "request"
        return ServerFailed(failure or Failure(cause=cause, message=error.message))

    def _timed_out(self, what: str) -> ServerFailed:
        failure = Failure(cause="timeout", message=f"{what} {duration(self.timeout_s)}", waited_s=self.timeout_s)
        return ServerFailed(cut_off_worker(self.prepared.setup.gpus) or failure)

    def _ended(self, status: int) -> Exception:
        log = self.server.log
        if server_log.PORT_TAKEN in log:
            return NotNow("Another process took the probe's port first.", "Try again.", kind=ErrorKind.PORT)
        if server_log.WORKER_LOST in log:
            return ServerFailed(lost_worker(self.prepared.setup.gpus))
        if self.load_s is None and (bad_argument := server_log.bad_argument(log)):
            return server_log.rejected(bad_argument)
        if self.load_s is None and status > 0 and (refusal := self._wrapper_refusal()):
            return refusal
        if status in _STOP_SIGNALS or (status == 0 and self.load_s is not None):
            return ServerFailed(Failure(cause=INTERRUPTED, message="something else stopped the server"))
        return ServerFailed(server_log.explain_exit(log, status, loaded=self.load_s is not None))

    def _wrapper_refusal(self) -> BadInput | None:
        """A wrapper that can't even get the server to print its version says nothing about the rung."""
        if not self.command.wrapper:
            return None
        with ChildServer(replace(self.command, flags=(Flag("--version"),)), patience_s=0) as trial:
            if not (status := trial.wait(_VERSION_TIMEOUT_S)):
                return None
        said = " ".join(trial.log.strip().splitlines()[:2])[:300]
        return BadInput(
            f"The wrapper {self.command.wrapper[0]} does not start the server: {said or f'it exits with {status}'}",
            "Correct `wrapper` in the profile. It must run the words that follow its own.",
            kind=ErrorKind.BAD_PROFILE,
        )


def _answers_without_a_key(url: str) -> bool:
    with contextlib.suppress(RequestFailed), Client(url) as stranger:
        stranger.tokenize("a")
        return True
    return False


def _identity(path: str) -> tuple[int, int]:
    stat = os.stat(path)
    return stat.st_dev, stat.st_ino


def _has_its_samples(file: WeightFile) -> bool:
    with open(file.path, "rb") as opened:
        size = os.fstat(opened.fileno()).st_size
        return size == file.size and sampled_hash(opened.fileno(), size) == file.sample_sha256
