"""`verify`: everything that `serve` would check, a line each, carried on past a failure."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from glmlaunch.core.rung import MTP, Rung
from glmlaunch.core.target import Target
from glmlaunch.errors import GlmlaunchError, Mismatch
from glmlaunch.gate.decision import Decision
from glmlaunch.gate.differences import Part, describe_gpu
from glmlaunch.host.cache import Cache
from glmlaunch.host.hashes import file_hash
from glmlaunch.launch import refusals
from glmlaunch.launch.checks import Check, Result, circumstances, run_check
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import Standing, assess
from glmlaunch.launch.targets import resolve
from glmlaunch.text import counted


@dataclass(frozen=True)
class Verification:
    """Every check of one target."""

    target: Target
    checks: tuple[Check, ...]

    @property
    def error(self) -> GlmlaunchError | None:
        """The first failure. A taken port, memory or worker and an unset key are only warnings here."""
        return next((check.error for check in self.checks if check.error), None)

    @property
    def verdict(self) -> str:
        return "fail" if self.error else "warn" if any(check.status == "warn" for check in self.checks) else "pass"


def verify(launcher: Launcher, rung: str | Rung | Target | None = None, *, deep: bool = False) -> Verification:
    """`deep` also hashes the weights whole."""
    standing = assess(launcher, resolve(launcher, rung))
    advice = {"stored_secrets": _stored_secrets, "mtp_unmeasured": _mtp_unmeasured} | ({"deep": _deep} if deep else {})
    before, after = (
        [run_check(name, standing, partial(check, standing)) for name, check in table.items()]
        for table in (_ADMISSION, advice)
    )
    checks: list[Check] = []
    for check in chain(before, circumstances(standing, strict=False), after):
        cause = next((other for other in checks if check.error and other.error and other.detail == check.detail), None)
        checks.append(Check(check.name, "skipped", f"needs the {cause.name} check") if cause else check)
    return Verification(standing.target, tuple(checks))


def _decision(standing: Standing) -> Decision:
    """The gate stops at an obstacle such as a missing MTP graph, and this goes on to the records."""
    return standing.launcher.decide(standing.target)


def _rung(standing: Standing) -> Result:
    if not (passes := standing.launcher.passes(standing.target)):
        raise refusals.unmeasured(standing.launcher, standing.target)
    how = "has reported figures" if all(record.reported for record in passes) else "has passed a probe"
    return "pass", f"{standing.target} {how}" + (f"; {standing.target.why}" if standing.target.why else "")


def _binary(standing: Standing) -> Result:
    build = standing.launcher.build
    pinned = ", pinned" if standing.launcher.pinned else ""
    return "pass", f"{build.binary} and {len(build.files()) - 1} libraries and back ends{pinned}"


def _model(standing: Standing) -> Result:
    model = standing.launcher.model
    size, count = sum(file.size for file in model.files) / 1e9, len(model.files)
    return "pass", f"{model.architecture}, {size:.2f} GB in {counted(count, 'file')}"


def _flags(standing: Standing) -> Result:
    return "pass", f"all {len(standing.prepared.command.flags)} are known to build {standing.launcher.build.version}"


def _config(standing: Standing) -> Result:
    standing.launcher.build.require_no_system_config()
    return "pass", "no config.ini applies"


def _gpu(standing: Standing) -> Result:
    standing.launcher.require_gpus(standing.target)
    return "pass", ", ".join(map(describe_gpu, standing.prepared.setup.gpus)) or "none: the CPU alone"


def _worker_builds(standing: Standing) -> Result:
    if not any(gpu.worker for gpu in standing.prepared.setup.gpus):
        return "skipped", "no worker in use"
    return "skipped", "a worker's build can't be hashed from here: only its protocol version is compared"


def _mtp(standing: Standing) -> Result:
    if not standing.target.rung.speculation.has_mtp:
        return "skipped", "this rung does not use MTP"
    if problem := standing.launcher.mtp_problem(standing.target):
        raise problem
    return "pass", f"the build has the graph for {standing.prepared.head.architecture}, and the GGUF has the head"


def _measurement(standing: Standing) -> Result:
    record = _decision(standing).record
    if record is None:
        return "skipped", "no record matches this setup"
    if not record.passed:
        raise refusals.known_failure(standing.launcher, standing.target, record)
    return "pass", f"{record.id}{' (quick)' if record.quick else ''}: {refusals.figures(record)}"


def _audit(standing: Standing) -> Result:
    audit = _decision(standing).audit
    if audit is None:
        return "skipped", "not audited in this setup"
    if _decision(standing).vetoed:
        raise refusals.vetoed(standing.launcher, standing.target, audit)
    return ("warn", f"The audit {audit.id} has warnings.") if audit.verdict == "warn" else ("pass", audit.id)


def _unchanged(standing: Standing, *parts: Part) -> Result:
    decision = _decision(standing)
    if decision.nearest and any(difference.part in parts for difference in decision.differences):
        own = [difference for difference in decision.differences if difference.part in parts]
        raise refusals.changed(standing.launcher, standing.target, decision.nearest, own, whole=True)
    compared = decision.record or decision.nearest
    if compared is None:
        return "skipped", "no record to compare with"
    if compared.reported and parts == ("model",) and not compared.setup.weights:
        return "skipped", "the reported record has no hashes of the model"
    return "pass", f"as {'reported' if compared.reported else 'measured'}"


def _stored_secrets(standing: Standing) -> Result:
    launcher = standing.launcher
    if not (paths := launcher.records.with_clear_secrets()):
        return "pass", "no record holds a secret"
    mask = launcher.home.command_line("profile", "mask", launcher.profile.name)
    return "warn", "\n".join(["These records hold values that may be secret:", *map(str, paths), f"Mask them: {mask}"])


def _mtp_unmeasured(standing: Standing) -> Result:
    launcher = standing.launcher
    if any(rung.speculation.has_mtp and launcher.records.history(rung) for rung in launcher.records.rungs()):
        return "pass", "MTP has been measured in this profile"
    with_mtp = Target(standing.target.rung.with_spec(MTP), standing.target.name)
    if problem := launcher.mtp_problem(with_mtp):
        return "skipped", problem.message
    probe = launcher.command_line("probe", with_mtp)
    return "warn", f"This build and model could use MTP, and it was never measured. Try: {probe}"


def _deep(standing: Standing) -> Result:
    """What it finds goes into the cache, so that the next `serve` knows of a change too."""
    current = standing.prepared.setup.weights
    cache = Cache(standing.launcher.home.cache.folder, distrusts=True)
    samples = [(file.role, file.sample_sha256) for file in current]
    for record in reversed(standing.launcher.passes(standing.target)):
        files = record.setup.weights
        if [(file.role, file.sample_sha256) for file in files] == samples and all(file.sha256 for file in files):
            for old, new in zip(files, current, strict=True):
                if (found := file_hash(new.path, cache)) != old.sha256:
                    raise Mismatch(
                        f"{new.path} changed: measured with SHA-256 {old.sha256}, now {found}.",
                        "Download it again, or probe it with --deep.",
                    )
            return "pass", f"every byte of the weights is as in {record.id}"
    probe = standing.launcher.command_line("probe", standing.target, "--deep")
    return "skipped", f"no record has whole-model hashes. To record them: {probe}"


# In the gate's order.
_ADMISSION: dict[str, Callable[[Standing], Result]] = {
    "rung": _rung,
    "binary": _binary,
    "model": _model,
    "flags": _flags,
    "config": _config,
    "gpu": _gpu,
    "mtp": _mtp,
    "measurement": _measurement,
    "audit": _audit,
    "build_hashes": lambda standing: _unchanged(standing, "build"),
    "worker_builds": _worker_builds,
    "model_hashes": lambda standing: _unchanged(standing, "model"),
    "setup": lambda standing: _unchanged(standing, "gpu", "flag", "variable", "wrapper"),
}
