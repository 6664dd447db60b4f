"""Probe one rung: refuse what can't work, load it, measure it, and store the outcome."""

import contextlib
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.core.measurement import Failure, Measurement, Memory, Summary, Task, Tuning
from glmlaunch.core.speed import PROMPT_KINDS, Speed
from glmlaunch.core.stats import median
from glmlaunch.core.target import Target
from glmlaunch.engine.expert_memory import not_applied
from glmlaunch.engine.log import SLOW_ATTENTION
from glmlaunch.errors import BadInput, RunFailed
from glmlaunch.gate.decision import highest_peaks
from glmlaunch.gate.differences import device_choice, differences
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host.hashes import file_hash
from glmlaunch.launch.access import require_environment
from glmlaunch.launch.conversation import conversation_warnings
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.prompt_cache import size_prompt_cache
from glmlaunch.launch.ram import RamNeed, require_ram
from glmlaunch.launch.resources import require_vram
from glmlaunch.planner.advice import decline_hopeless, with_projection
from glmlaunch.planner.arithmetic import Prediction
from glmlaunch.planner.conversations import forecast_memory
from glmlaunch.planner.predict import Planner
from glmlaunch.probe.conversation import Conversing
from glmlaunch.probe.encoding import Encoding, probed_task
from glmlaunch.probe.output import OutputCheck, checks_output
from glmlaunch.probe.pace import Pace, nearest_timing
from glmlaunch.probe.schedule import DEFAULT_TOKENS, Schedule
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S, Findings, ServerFailed, Session
from glmlaunch.probe.soak import Soaking
from glmlaunch.probe.workload import Workload
from glmlaunch.progress import SILENT, Progress

UNSTABLE_SPREAD = 0.15


@dataclass(frozen=True)
class Options:
    """How to probe.

    `rounds` is how often each prompt runs. `deep` hashes the weights whole. `anyway` overrides the planner.
    `renew_reference` makes this launch the one that later probes are set against. `soak_s` adds mixed traffic.
    `saved_slot` is a file through which several loads share one long prompt. They share `dictation_ms` too, so that
    the error in that figure is the same for all. Without `gives_reference`, the launch judges no later one.
    """

    quick: bool = False
    tokens: int | None = None
    rounds: int | None = None
    deep: bool = False
    anyway: bool = False
    timeout_s: float = DEFAULT_TIMEOUT_S
    tuning: Tuning | None = None
    renew_reference: bool = False
    soak_s: float = 0
    converse: bool = True
    gives_reference: bool = True
    saved_slot: Path | None = None
    dictation_ms: float | None = None

    def like(self, earlier: Measurement) -> "Options":
        """With the workload of an earlier probe where none was asked for, so that the two can be compared."""
        tokens = max((sample.tokens for sample in earlier.samples if sample.workload in PROMPT_KINDS), default=None)
        return replace(self, quick=self.quick or earlier.quick, tokens=self.tokens or tokens, tuning=earlier.tuning)

    def schedule(self, prepared: Prepared) -> Schedule:
        command, rung, tokens = prepared.command, prepared.target.rung, self.tokens or DEFAULT_TOKENS
        return Schedule.of(command, rung, quick=self.quick, tokens=tokens, rounds=self.rounds, tuning=self.tuning)


def probe(launcher: Launcher, target: Target, options: Options, progress: Progress = SILENT) -> Summary:
    """Measure `target`, whose speculation must be settled. A failure is returned like a pass; a refusal is raised.

    The caller holds `measuring_lock`.
    """
    return launcher.records.add(*measure(launcher, target, options, progress))


def measure(launcher: Launcher, target: Target, options: Options, progress: Progress) -> tuple[Measurement, str]:
    """A probe's record and its server's log, not yet stored."""
    prepared = launcher.measurable(target)
    require_environment(prepared.command)
    task = probed_task(prepared)
    output = _output_check(launcher, prepared, task, options)
    launcher.records.require_writable()
    require_known_need(launcher, prepared)
    forecast = _ask_planner(launcher, target, options, progress)
    if options.deep:
        prepared = _with_whole_hashes(launcher, prepared, progress)
    schedule = options.schedule(prepared)
    pace = Pace.like(nearest_timing(launcher, target.rung), progress, schedule.prefill_tokens, schedule.decode_tokens)
    slot_folder = tempfile.TemporaryDirectory(prefix="glmlaunch-slots-")
    command = _as_served(launcher, prepared, forecast)
    # A wrapper may hide the folder from the server, which would then not start.
    can_save = bool(command.table.get(Setting.SLOT_FOLDER)) and (
        launcher.profile.keep_conversations or not command.wrapper
    )
    saved_slot = options.saved_slot if can_save and options.saved_slot and options.saved_slot.parent.is_dir() else None
    if can_save:
        folder = saved_slot.parent if saved_slot else slot_folder.name
        command = command.with_values({Setting.SLOT_FOLDER: f"{folder}/"})
    session = Session(launcher, prepared, options.timeout_s, command)
    conversing = Conversing(prepared, pace.show, can_save=can_save)
    workload: Workload | Encoding = Workload(schedule, pace, saved_slot, options.dictation_ms)
    if task is not Task.TEXT:
        workload = Encoding(prepared, task, progress, quick=options.quick, rounds=options.rounds)
    soak = Soaking(session, options.soak_s, progress)
    try:
        with slot_folder, session.running(pace.loading) as client:
            _require_gpu_use(prepared, session.memory())
            if problem := not_applied(prepared.command, target.overlay, session.server.log):
                raise ServerFailed(Failure(cause="not-applied", message=problem))
            with output.around(client, pace.show) if output else contextlib.nullcontext():
                workload.run(client)
                if isinstance(workload, Workload) and options.converse:
                    conversing.run(client, [] if options.quick else workload.context)
                if options.soak_s:
                    soak.run(client, workload)
        failure = _missing_drafts(target, workload)
    except ServerFailed as error:
        failure = error.failure
    # These are about the machine, the model or the profile, whatever the launch.
    general = [*session.monitor.warnings(), *([] if failure else conversation_warnings(conversing.found, command))]
    for warning in general:
        progress.warn_once(warning)
    warnings = [] if failure else _warnings(prepared, workload, session)
    if options.soak_s and not failure:
        warnings += soak.warnings
    session.require_measured_weights()
    if output and not failure:
        if options.gives_reference and output.keep():
            progress.note(f"{target.label} is now the reference for this model's output.")
        warnings += output.notes
    for warning in warnings:
        progress.warn(f"{target.label}: {warning}")
    warnings += general
    findings = Findings(
        failure,
        workload.coverage,
        workload.samples,
        warnings,
        memory=with_projection(session.memory(), forecast),
        quick=options.quick,
        tuning=options.tuning,
        task=task,
        fidelity=output.fidelity if output else None,
        soak=soak.result,
        conversation=conversing.found,
    )
    return session.measurement("probe", findings), session.server.log


def _as_served(launcher: Launcher, prepared: Prepared, forecast: Prediction | None) -> Command:
    """With the prompt cache that `serve` would give it."""
    need = RamNeed(
        launcher.decide(prepared.target).passes,
        launcher.profile.wrapper,
        forecast_memory(forecast) if forecast else None,
    )
    return size_prompt_cache(launcher, prepared, need).sized_command


def require_known_need(launcher: Launcher, prepared: Prepared) -> None:
    """Another build needs about what this one did, so passes that differ only in the build count too."""
    table, gpus = launcher.build.table, prepared.setup.gpus
    passes = launcher.history(prepared.target).passes(trust_reported=False)
    parts = [{difference.part for difference in differences(r.setup, prepared.setup, table)} for r in passes]
    same = [record for record, differing in zip(passes, parts, strict=True) if not differing]
    alike = [record for record, differing in zip(passes, parts, strict=True) if differing == {"build"}]
    if known := same or alike[-1:]:
        require_vram(launcher.build, gpus, highest_peaks(known), prepared.target.rung)
        require_ram(RamNeed(known, launcher.profile.wrapper), gpus, prepared.target.rung)


def _output_check(launcher: Launcher, prepared: Prepared, task: Task, options: Options) -> OutputCheck | None:
    if checks_output(prepared):
        return OutputCheck(launcher, prepared, renew=options.renew_reference)
    if options.renew_reference:
        why = "has check_output = false" if task is Task.TEXT else "writes no text"
        raise BadInput(f"{launcher.profile.name} {why}, so it has no reference.", "Leave out --renew-reference.")
    return None


def _ask_planner(launcher: Launcher, target: Target, options: Options, progress: Progress) -> Prediction | None:
    """Decline a load that clearly can't fit. A planner with no answer stops nothing: the load will tell."""
    progress.update("asking the planner")
    try:
        forecast = Planner(launcher, headroom_mib=0, as_is=True, timeout_s=options.timeout_s).predict(target)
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


def _missing_drafts(target: Target, workload: Workload | Encoding) -> Failure | None:
    """N-gram types may rightly find nothing to draft; a head or a draft model always has something."""
    if target.rung.speculation.has_draft and not any(sample.drafted for sample in workload.samples):
        return Failure(cause="no-draft", message=f"the server made no draft, so it did not run +{target.rung.spec}")
    return None


def _beyond_the_split(prepared: Prepared) -> list[str]:
    """The shares go by position, so a split from before a card or a worker was added leaves the last devices empty."""
    split = prepared.command.value(Setting.TENSOR_SPLIT)
    return [gpu.device for gpu in prepared.setup.gpus[len(re.split("[,/]", split)) :]] if split else []


def _warnings(prepared: Prepared, workload: Workload | Encoding, session: Session) -> list[str]:
    found = workload.warnings if isinstance(workload, Encoding) else []
    spec = prepared.target.rung.speculation
    groups = list(Speed.of(workload.samples).by_prompt.values())
    # Without speculation the prompt makes no difference, so all runs are repeats of each other.
    repeats = groups if spec.types else [[speed for group in groups for speed in group]]
    spread = max(((max(runs) - min(runs)) / (median(runs) or 1) for runs in repeats if runs), default=0)
    if spread > UNSTABLE_SPREAD:
        found.append(f"The runs are unstable: they differ by {spread:.0%}. Is something else running?")
    if spec.types and not any(sample.drafted for sample in workload.samples):
        found.append(f"+{spec} made no draft on these prompts.")
    elif spec.has_draft and not any(sample.accepted for sample in workload.samples):
        found.append(
            f"The model kept none of the drafts of +{spec}, so they only cost time. Use +none, or another build."
        )
    if SLOW_ATTENTION in session.server.log:
        found.append(f"This build has no fast attention kernel for {prepared.target.rung.kv}.")
    if unused := _beyond_the_split(prepared):
        rung = prepared.target.rung
        found.append(f"Its split of the layers has no share for {', '.join(unused)}. Probe {rung.ctx}/auto/{rung.kv}.")
    if not prepared.setup.gpus and _wants_gpu(prepared):
        found.append("The profile asks for GPU layers, and the build finds no GPU: this is a CPU measurement.")
    return found
