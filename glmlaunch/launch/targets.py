"""From what was typed, saved or set, to the rung that is meant."""

from dataclasses import replace

from glmlaunch.core.overlay import Overlay
from glmlaunch.core.rung import MTP, PLAIN, Rung, parse_ctx, parse_kv, parse_n_cpu_moe
from glmlaunch.core.target import Target, parse_target, target_for
from glmlaunch.errors import BadInput, ErrorKind, Refused, did_you_mean
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress

AXES = ("CTX", "NCMOE", "KV")


def resolve(launcher: Launcher, typed: str | Rung | Target | None) -> Target:
    """What was typed, else the selected rung, else the only measured one. Speculation can stay open."""
    if isinstance(typed, Target):
        return typed
    if typed is not None:
        return _typed_target(launcher, str(typed))
    return selected_target(launcher) or _only_measured(launcher)


def _typed_target(launcher: Launcher, typed: str) -> Target:
    """A tag stands for the overlay that the rung's records have under it."""
    untagged, at, tag = typed.partition("@")
    target = parse_target(launcher.profile, untagged)
    if not at:
        return target
    histories = map(launcher.records.history, launcher.records.rungs(target.rung))
    known = {overlay.tag: overlay for history in histories for overlay in history.overlays if overlay}
    if overlay := known.get(tag.strip().lower()):
        return target.with_overlay(overlay)
    see = launcher.home.command_line("rungs", launcher.profile.name, "--all")
    raise Refused(f"{target.rung} has no variant @{tag}.", f"{did_you_mean(tag, known)}See them all: {see}")


def axis_overrides(launcher: Launcher) -> dict[str, str]:
    """The `<env_prefix>_CTX`, `_NCMOE` and `_KV` variables that are set."""
    prefix, environ = launcher.profile.env_prefix, launcher.home.environ
    names = [f"{prefix}_{axis}" for axis in AXES] if prefix else []
    return {name: environ[name] for name in names if environ.get(name, "").strip()}


def selected_target(launcher: Launcher, *, overridden: bool = True) -> Target | None:
    """The choice saved by `use`, else the profile's default; `overridden` by the variables for its axes."""
    profile, saved = launcher.profile, launcher.selection
    base, overrides = None, axis_overrides(launcher) if overridden else {}
    if saved.rung:
        rung = Rung.parse(saved.rung)
        named = profile.rungs.get(saved.name or "")
        name = saved.name if named and named.rung.includes(rung) else None
        overlay = Overlay.from_stored(saved.overlay or ())
        base = target_for(profile, rung, name).with_overlay(overlay).because("the saved choice")
    elif profile.default:
        base = _typed_target(launcher, profile.default).because("the profile's default")
    if not overrides:
        return base
    values = {name.rpartition("_")[2]: value for name, value in overrides.items()}
    why = ", ".join(f"{name}={value}" for name, value in overrides.items())
    if base:
        values = {"CTX": str(base.rung.ctx), "NCMOE": str(base.rung.n_cpu_moe), "KV": base.rung.kv} | values
    elif len(values) < len(AXES):
        hint = f"Set `default` in the profile, or set all of {profile.env_prefix}_CTX, _NCMOE and _KV."
        raise BadInput(f"{why} changes one part of the selected rung, and no rung is selected.", hint)
    try:
        rung = Rung(parse_ctx(values["CTX"]), parse_n_cpu_moe(values["NCMOE"]), *parse_kv(values["KV"]))
    except BadInput as error:
        raise BadInput(f"{why}: {error.message}", error.hint) from None
    if base and (base.needs_name or base.overlay) and base.rung.triple == rung:
        return replace(base, why=why)
    return Target(rung, why=why)


def _only_measured(launcher: Launcher) -> Target:
    """With and without speculation count as one rung, and so do a rung and its variants."""
    name, line = launcher.profile.name, launcher.home.command_line
    passes = {rung: launcher.records.history(rung).passes(False) for rung in launcher.records.rungs()}
    rungs = [rung for rung in passes if passes[rung]]
    if len({rung.triple for rung in rungs}) == 1:
        overlays = {record.variant for rung in rungs for record in passes[rung]}
        overlay = overlays.pop() if len(overlays) == 1 else Overlay()
        target = target_for(launcher.profile, rungs[0]) if len(rungs) == 1 else Target(rungs[0].triple)
        why = "the only measured rung" if len(rungs) == 1 else "no choice is saved"
        return replace(target, overlay=overlay, automatic=True).because(why)
    measured = list(map(str, rungs))
    hint = (
        f"Measured: {', '.join(measured[:8])}.\nName one, or save it: {line('use', name, measured[0])}"
        if measured
        else f"See what should fit, then probe it: {line('plan', name)}"
    )
    raise BadInput(f"No rung was named, and {name} has no saved choice or `default`.", hint, kind=ErrorKind.NO_RUNG)


def candidates(launcher: Launcher, target: Target) -> list[Target]:
    """The launches that an open target can mean: the profile's named ones, else all with records."""
    if target.rung.spec is not None:
        return [target]
    profile = launcher.profile
    named = [n.rung for n in profile.rungs.values() if n.rung.spec is not None and target.rung.includes(n.rung)]
    rungs = named if named and not target.name else launcher.records.rungs(target.rung)
    if target.overlay:
        rungs = [rung for rung in rungs if target.overlay in launcher.records.history(rung).overlays]
    return [_with_rung(launcher, target, rung) for rung in dict.fromkeys(rungs)]


def _with_rung(launcher: Launcher, target: Target, rung: Rung) -> Target:
    return target_for(launcher.profile, rung, target.name).with_overlay(target.overlay).because(target.why)


def measurable(launcher: Launcher, typed: str | Target, progress: Progress = SILENT) -> list[Target]:
    """What there is to measure of what was typed. An open rung is +none and, where model and build support it, +mtp."""
    target = resolve(launcher, typed)
    if target.rung.spec is not None:
        return [launcher.variant(target)]
    plain, with_mtp = (
        launcher.variant(_with_rung(launcher, target, target.rung.with_spec(spec))) for spec in (PLAIN, MTP)
    )
    if problem := launcher.mtp_problem(with_mtp):
        progress.note(f"Leaving out {with_mtp.rung}: {problem.message}")
        return [plain]
    return [plain, with_mtp]
