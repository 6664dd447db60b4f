"""Probe one rung: refuse what can't work, load it, measure it, and store the outcome."""

from dataclasses import dataclass, replace

from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Failure, Memory, Speed, Summary, Tuning
from glmlaunch.core.stats import median
from glmlaunch.core.target import Target
from glmlaunch.engine.llamacpp.expert_memory import not_applied
from glmlaunch.engine.llamacpp.log import SLOW_ATTENTION
from glmlaunch.errors import RunFailed
from glmlaunch.gate.decision import highest_peaks
from glmlaunch.gate.differences import device_choice, differences
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host.hashes import file_hash
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.resources import require_vram
from glmlaunch.planner.advice import decline_hopeless, with_projection
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.predict import Planner
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S, Findings, ServerFailed, Session
from glmlaunch.probe.workload import DEFAULT_TOKENS, Schedule, Workload
from glmlaunch.progress import SILENT, Progress

UNSTABLE_SPREAD = 0.15


@dataclass(frozen=True)
class Options:
    """How to probe.

    `rounds` is how often each prompt runs. `deep` hashes the weights whole. `anyway` overrides the planner.
    """

    quick: bool = False
    tokens: int = DEFAULT_TOKENS
    rounds: int | None = None
    deep: bool = False
    anyway: bool = False
    timeout_s: float = DEFAULT_TIMEOUT_S
    tuning: Tuning | None = None

    def schedule(self, prepared: Prepared) -> Schedule:
        rung = prepared.target.rung
        return Schedule.of(prepared.command, rung, quick=self.quick, tokens=self.tokens, rounds=self.rounds)


def probe(launcher: Launcher, target: Target, options: Options, progress: Progress = SILENT) -> Summary:
    """Measure `target`, whose speculation must be settled. A failure is returned like a pass; a refusal is raised.

    The caller holds `measuring_lock`.
    """
    prepared = launcher.loadable(target)
    launcher.records.require_writable()
    require_known_need(launcher, prepared)
    forecast = _ask_planner(launcher, target, options, progress)
    if options.deep:
        prepared = _with_whole_hashes(launcher, prepared, progress)
    schedule = options.schedule(prepared)
    pace = Pace.like(nearest_timing(launcher, target.rung), progress, schedule.prefill_tokens, schedule.decode_tokens)
    session, workload = Session(launcher, prepared, options.timeout_s), Workload(schedule, pace)
    try:
        with session.running(pace.loading) as client:
            _require_gpu_use(prepared, session.memory())
            if problem := not_applied(prepared.command, target.overlay, session.server.log):
                raise ServerFailed(Failure(cause="not-applied", message=problem))
            workload.run(client)
        failure = _missing_drafts(target, workload)
    except ServerFailed as error:
        failure = error.failure
    warnings = [*session.monitor.warnings(), *([] if failure else _warnings(prepared, workload, session))]
    for warning in warnings:
        progress.warn(f"{target.label}: {warning}")
    memory = with_projection(session.memory(), forecast)
    findings = Findings(failure, workload.coverage, workload.samples, warnings, memory, options.quick, options.tuning)
    return launcher.records.add(session.measurement("probe", findings), session.server.log)


def require_known_need(launcher: Launcher, prepared: Prepared) -> None:
    """Another build needs about what this one did, so passes that differ only in the build count too."""
    table, gpus = launcher.build.table, prepared.setup.gpus
    passes = launcher.history(prepared.target).passes(trust_reported=False)
    parts = [{difference.part for difference in differences(r.setup, prepared.setup, table)} for r in passes]
    same = [record for record, differing in zip(passes, parts, strict=True) if not differing]
    alike = [record for record, differing in zip(passes, parts, strict=True) if differing == {"build"}]
    if gpus and (known := same or alike[-1:]):
        require_vram(launcher.build, gpus, highest_peaks(known), prepared.target.rung)


def _ask_planner(launcher: Launcher, target: Target, options: Options, progress: Progress) -> Prediction | None:
    """Decline a load that clearly can't fit. A planner with no answer stops nothing: the load will tell."""
    progress.update("asking the planner")
    try:
        forecast = Planner(launcher, headroom_mib=0, as_is=True).predict(target)
    except RunFailed:
        return None
    if not options.anyway:
        decline_hopeless(launcher, forecast)
    return forecast


def _with_whole_hashes(launcher: Launcher, prepared: Prepared, progress: Progress) -> Prepared:
    files = []
    for file in prepared.setup.weights:
        progress.update(f"hashing {file.path}")
        files.append(file.model_copy(update={"sha256": file_hash(file.path, launcher.home.cache)}))
    return replace(prepared, setup=prepared.setup.model_copy(update={"weights": tuple(files)}))


def _wants_gpu(prepared: Prepared) -> bool:
    return prepared.command.value(Setting.GPU_LAYERS) not in (None, "0", "auto")


def _require_gpu_use(prepared: Prepared, memory: Memory) -> None:
    if prepared.setup.gpus and not memory.vram_mib and prepared.command.value(Setting.GPU_LAYERS) != "0":
        raise ServerFailed(Failure(cause="no-gpu", message="the server put nothing on the GPU"))
    # Hiding or switching off the devices is a choice of the CPU.
    chose_cpu = device_choice(prepared.setup, prepared.command.table)
    if not prepared.setup.gpus and _wants_gpu(prepared) and not chose_cpu and (cards := host_gpu.cards()):
        message = f"the profile asks for GPU layers, and this build ran on the CPU beside a {cards[0].name}"
        raise ServerFailed(Failure(cause="no-gpu", message=message))


def _missing_drafts(target: Target, workload: Workload) -> Failure | None:
    """N-gram types may rightly find nothing to draft; a head or a draft model always has something."""
    if target.rung.speculation.has_draft and not any(sample.drafted for sample in workload.samples):
        return Failure(cause="no-draft", message=f"the server made no draft, so it did not run +{target.rung.spec}")
    return None


def _warnings(prepared: Prepared, workload: Workload, session: Session) -> list[str]:
    found = []
    spec = prepared.target.rung.speculation
    groups = list(Speed.of(workload.samples).by_prompt.values())
    # Without speculation the prompt makes no difference, so all runs are repeats of each other.
    repeats = groups if spec.types else [[speed for group in groups for speed in group]]
    spread = max(((max(runs) - min(runs)) / (median(runs) or 1) for runs in repeats if runs), default=0)
    if spread > UNSTABLE_SPREAD:
        found.append(f"The runs are unstable: they differ by {spread:.0%}. Is something else running?")
    if spec.types and not any(sample.drafted for sample in workload.samples):
        found.append(f"+{spec} made no draft on these prompts.")
    if SLOW_ATTENTION in session.server.log:
        found.append(f"This build has no fast attention kernel for {prepared.target.rung.kv}.")
    if not prepared.setup.gpus and _wants_gpu(prepared):
        found.append("The profile asks for GPU layers, and the build finds no GPU: this is a CPU measurement.")
    return found
