"""The checks of one launch, in the gate's order. `serve` stops at the first that fails; `verify` lists them all."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from glmlaunch.core.rung import MTP
from glmlaunch.core.selection import Target
from glmlaunch.engine.build import BROKEN_BUILD
from glmlaunch.errors import BadInput, GlmlaunchError, Mismatch, NotNow
from glmlaunch.gate.decision import Decision
from glmlaunch.gate.differences import Part, build_differences, describe_gpu, system_differences
from glmlaunch.host import ports
from glmlaunch.host.cache import Cache
from glmlaunch.host.hashes import file_hash
from glmlaunch.launch import refusals
from glmlaunch.launch.inputs import has_api_key
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.resources import require_address, require_vram
from glmlaunch.models.gguf import BAD_MODEL

Status = Literal["pass", "warn", "fail", "skipped"]
Result = tuple[Status, str]
_KEY_PLACES = ("--api-key", "LLAMA_API_KEY")


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    error: GlmlaunchError | None = field(default=None, compare=False)


def dropped_warning(launcher: Launcher) -> str | None:
    if dropped := launcher.dropped_variables():
        return f"Not passed to the server: {', '.join(dropped)}. If it is needed, set it in the profile's [env]."
    return None


class Inspection:
    """`strict` makes a taken port or VRAM, or an unset key, a failure. `leaving` PIDs don't count as taking any."""

    def __init__(
        self, launcher: Launcher, target: Target, *, strict: bool, leaving: Collection[int] = (), listing: bool = False
    ) -> None:
        self.launcher = launcher
        self.target = target
        self.strict = strict
        self.leaving = leaving
        self.listing = listing
        self.passes = launcher.history(target).passes(launcher.profile.trust_reported)

    @property
    def prepared(self) -> Prepared:
        return self.launcher.prepare(self.target)

    @cached_property
    def decision(self) -> Decision:
        return self.launcher.decide(self.target)

    def admission(self) -> Iterator[Check]:
        """The checks that decide whether this is a measured launch."""
        return self._run(
            self.rung, self.binary, self.model, self.flags, self.config, self.gpu, self.mtp,
            self.measurement, self.audit, self.build_hashes, self.model_hashes, self.setup,
        )  # fmt: skip

    def circumstances(self) -> Iterator[Check]:
        """The checks of this moment and this environment."""
        return self._run(self.records, self.system, self.environment, self.api_key, self.port, self.memory)

    def advice(self, *, deep: bool) -> Iterator[Check]:
        return self._run(self.mtp_unmeasured, *([self.deep] if deep else []))

    def _run(self, *steps: Callable[[], Result]) -> Iterator[Check]:
        for step in steps:
            try:
                yield Check(step.__name__, *step())
            except GlmlaunchError as error:
                yield Check(step.__name__, "fail", error.message, self._as_change(error))

    def _as_change(self, error: GlmlaunchError) -> GlmlaunchError:
        """A build or model that once passed and now can't even be read has changed."""
        if self.passes and error.kind in (BROKEN_BUILD, BAD_MODEL):
            what = "build" if error.kind == BROKEN_BUILD else "model"
            lines = [error.message, f"The {what} changed since {self.target.rung} was measured."]
            if what == "build":
                lines += self._changed_build_files()
            return Mismatch("\n".join(lines), error.hint)
        return error

    def _changed_build_files(self) -> list[str]:
        last = self.passes[-1]
        with contextlib.suppress(GlmlaunchError):
            now = self.launcher.build.files(md5=last.reported)
            return [f"  {found}" for found in build_differences(last.setup.build, now, reported=last.reported)]
        return []

    def rung(self) -> Result:
        if not self.passes:
            raise refusals.unmeasured(self.launcher, self.target)
        how = "has reported figures" if all(record.reported for record in self.passes) else "has passed a probe"
        return "pass", f"{self.target} {how}" + (f"; {self.target.why}" if self.target.why else "")

    def binary(self) -> Result:
        build = self.launcher.build
        pinned = ", pinned" if self.launcher.pinned else ""
        return "pass", f"{build.binary} and {len(build.files()) - 1} libraries and back ends{pinned}"

    def model(self) -> Result:
        model = self.launcher.model
        size, count = sum(file.size for file in model.files) / 1e9, len(model.files)
        return "pass", f"{model.architecture}, {size:.2f} GB in {count} file{'s' * (count > 1)}"

    def flags(self) -> Result:
        return "pass", f"all {len(self.prepared.command.flags)} are known to build {self.launcher.build.version}"

    def config(self) -> Result:
        self.launcher.require_no_system_config()
        return "pass", "no config.ini applies"

    def gpu(self) -> Result:
        self.launcher.require_gpus(self.target)
        return "pass", ", ".join(map(describe_gpu, self.prepared.setup.gpus)) or "none: the CPU alone"

    def mtp(self) -> Result:
        if not self.target.rung.speculation.has_mtp:
            return "skipped", "this rung does not use MTP"
        if problem := self.launcher.mtp_problem(self.target):
            raise problem
        return "pass", f"the build has the graph for {self.prepared.head.architecture}, and the GGUF has the head"

    def measurement(self) -> Result:
        record = self.decision.record
        if record is None:
            return "skipped", "no record matches this setup"
        if not record.passed:
            raise refusals.known_failure(self.launcher, self.target, record)
        return "pass", f"{record.id}{' (quick)' if record.quick else ''}: {refusals.figures(record)}"

    def audit(self) -> Result:
        audit = self.decision.audit
        if audit is None:
            return "skipped", "not audited in this setup"
        if self.decision.vetoed:
            raise refusals.vetoed(self.launcher, self.target, audit)
        return ("warn", f"The audit {audit.id} has warnings.") if audit.verdict == "warn" else ("pass", audit.id)

    def build_hashes(self) -> Result:
        return self._unchanged("build")

    def model_hashes(self) -> Result:
        return self._unchanged("model")

    def setup(self) -> Result:
        return self._unchanged("gpu", "flag", "variable", "wrapper")

    def _unchanged(self, *parts: Part) -> Result:
        decision = self.decision
        if decision.nearest and any(difference.part in parts for difference in decision.differences):
            own = [difference for difference in decision.differences if difference.part in parts]
            # A refusal names everything at once; a list has a line for each part.
            raise refusals.changed(
                self.launcher, self.target, decision.nearest, own if self.listing else decision.differences
            )
        compared = decision.record or decision.nearest
        if compared is None:
            return "skipped", "no record to compare with"
        if compared.reported and parts == ("model",) and not compared.setup.weights:
            return "skipped", "the reported record has no hashes of the model"
        return "pass", f"as {'reported' if compared.reported else 'measured'}"

    def records(self) -> Result:
        history = self.launcher.history(self.target)
        if history.damaged:
            return "warn", "\n".join(damaged.problem for damaged in history.damaged[-3:])
        return "pass", f"{len(history.records)} read, none damaged"

    def system(self) -> Result:
        record = self.decision.record
        if record is None or record.reported:
            return "skipped", "no measured record to compare with"
        if found := system_differences(record.setup, self.prepared.setup):
            return "warn", "The system changed, so the figures may have: " + "; ".join(map(str, found[:5])) + "."
        return "pass", "driver, system libraries, CPU and RAM are as measured"

    def environment(self) -> Result:
        warning = dropped_warning(self.launcher)
        return ("warn", warning) if warning else ("pass", "no stray variable")

    def api_key(self) -> Result:
        profile = self.launcher.profile
        has_key = has_api_key(self.prepared.command)
        # A key from elsewhere, such as a unit's credential, stands in for the one that the profile refers to.
        unset = [name for name, place in profile.unset_secrets.items() if not (has_key and place in _KEY_PLACES)]
        if unset:
            message = f"The profile takes a secret from {', '.join(unset)}, which is not set here."
            return self._now(BadInput(message, "Set it; for a service, in the unit's EnvironmentFile."))
        if not has_key and not all(map(ports.is_loopback, ports.hosts(profile.host))):
            return "warn", f"{profile.host} is open to the network without an API key. Set LLAMA_API_KEY."
        return "pass", "set" if has_key else "none, and only this machine can connect"

    def port(self) -> Result:
        host, port = self.launcher.profile.host, self.launcher.profile.port
        try:
            require_address(host, port, self.leaving)
        except GlmlaunchError as error:
            return self._now(error)
        return "pass", f"{ports.address(host, port)} is free"

    def memory(self) -> Result:
        gpus, need = self.prepared.setup.gpus, self.decision.need_mib
        if not (gpus and any(need)):
            return "skipped", "no measured VRAM to compare with" if gpus else "no GPU in use"
        try:
            return "pass", require_vram(self.launcher.build, gpus, need, self.target.rung, self.leaving)
        except NotNow as error:
            return self._now(error)

    def _now(self, error: GlmlaunchError) -> Result:
        if self.strict:
            raise error
        return "warn", error.message

    def mtp_unmeasured(self) -> Result:
        launcher = self.launcher
        if any(rung.speculation.has_mtp and launcher.records.history(rung) for rung in launcher.records.rungs()):
            return "pass", "MTP has been measured in this profile"
        with_mtp = Target(self.target.rung.with_spec(MTP), self.target.name)
        if problem := launcher.mtp_problem(with_mtp):
            return "skipped", problem.message
        probe = launcher.command_line("probe", with_mtp)
        return "warn", f"This build and model could use MTP, and it was never measured. Try: {probe}"

    def deep(self) -> Result:
        current = self.prepared.setup.weights
        samples = [(file.role, file.sample_sha256) for file in current]
        for record in reversed(self.passes):
            files = record.setup.weights
            if [(file.role, file.sample_sha256) for file in files] == samples and all(file.sha256 for file in files):
                for old, new in zip(files, current, strict=True):
                    if (found := file_hash(new.path, Cache(None))) != old.sha256:
                        raise Mismatch(
                            f"{new.path} changed: measured with SHA-256 {old.sha256}, now {found}.",
                            "Download it again, or probe it with --deep.",
                        )
                return "pass", f"every byte of the weights is as in {record.id}"
        probe = self.launcher.command_line("probe", self.target, "--deep")
        return "skipped", f"no record has whole-model hashes. To record them: {probe}"
