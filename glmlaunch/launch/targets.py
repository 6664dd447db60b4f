"""From what was typed, saved or set, to the rung that is meant."""

from dataclasses import replace

from glmlaunch.core.profile import Profile
from glmlaunch.core.rung import MTP, PLAIN, Rung, parse_ctx, parse_kv, parse_n_cpu_moe
from glmlaunch.core.selection import Target
from glmlaunch.errors import BadInput, did_you_mean
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress

AXES = ("CTX", "NCMOE", "KV")


def parse_target(profile: Profile, typed: str) -> Target:
    """A rung or a rung's name. Speculation stays open if it was left so."""
    if "/" in typed:
        rung = Rung.parse(typed)
        return Target(rung) if rung.spec is None else target_for(profile, rung)
    if name := profile.rung_name(typed):
        return named_target(profile, name, profile.rungs[name].rung)
    names = f" Names: {', '.join(profile.rungs)}." if profile.rungs else ""
    raise BadInput(
        f"'{typed}' is neither a rung nor a rung's name in {profile.name}.",
        f"{did_you_mean(typed, profile.rungs)}A rung looks like 32768/92/q5_1+mtp.{names}",
    )


def names_for(profile: Profile, rung: Rung) -> list[str]:
    return [name for name, named in profile.rungs.items() if named.rung.includes(rung)]


def named_target(profile: Profile, name: str, rung: Rung) -> Target:
    args = profile.rungs[name].args
    rivals = [other for other in profile.rungs.values() if other.rung.includes(rung) or rung.includes(other.rung)]
    return Target(rung, name, needs_name=any(other.args != args for other in rivals))


def targets_for(profile: Profile, rung: Rung) -> list[Target]:
    """Each distinct launch of a rung: one for each set of `args` that its names have."""
    targets = [named_target(profile, name, rung) for name in names_for(profile, rung)]
    return (targets if any(target.needs_name for target in targets) else targets[:1]) or [Target(rung)]


def target_for(profile: Profile, rung: Rung) -> Target:
    targets = targets_for(profile, rung)
    if len(targets) > 1:
        names = ", ".join(str(target.name) for target in targets)
        raise BadInput(f"{rung} has several names with different args.", f"Use one of them: {names}.")
    return targets[0]


def variant(profile: Profile, target: Target, rung: Rung) -> Target:
    """`target` with its speculation settled as in `rung`."""
    chosen = named_target(profile, target.name, rung) if target.name else target_for(profile, rung)
    return replace(chosen, why=target.why)


def axis_overrides(launcher: Launcher) -> dict[str, str]:
    """The `<env_prefix>_CTX`, `_NCMOE` and `_KV` variables that are set."""
    prefix, environ = launcher.profile.env_prefix, launcher.home.environ
    names = [f"{prefix}_{axis}" for axis in AXES] if prefix else []
    return {name: environ[name] for name in names if environ.get(name, "").strip()}


def saved_target(launcher: Launcher) -> Target | None:
    """The choice saved by `use`, else the profile's default."""
    profile, saved = launcher.profile, launcher.selection
    if saved.rung:
        rung = Rung.parse(saved.rung)
        named = saved.name in names_for(profile, rung)
        target = named_target(profile, str(saved.name), rung) if named else target_for(profile, rung)
        return replace(target, why="the choice saved by `use`")
    if profile.default:
        return replace(parse_target(profile, profile.default), why="the profile's default")
    return None


def selected_target(launcher: Launcher) -> Target | None:
    """What `serve` means without an argument."""
    base, overrides = saved_target(launcher), axis_overrides(launcher)
    if not overrides:
        return base
    values = {name.rpartition("_")[2]: value for name, value in overrides.items()}
    why = ", ".join(f"{name}={value}" for name, value in overrides.items())
    if base:
        values = {"CTX": str(base.rung.ctx), "NCMOE": str(base.rung.n_cpu_moe), "KV": base.rung.kv} | values
    elif len(values) < len(AXES):
        raise BadInput(f"{why} changes a rung, and there is none to change.", "Set `default`, or all three variables.")
    try:
        rung = Rung(parse_ctx(values["CTX"]), parse_n_cpu_moe(values["NCMOE"]), *parse_kv(values["KV"]))
    except BadInput as error:
        raise BadInput(f"{why}: {error.message}", error.hint) from None
    return replace(base, why=why) if base and base.needs_name and base.rung.triple == rung else Target(rung, why=why)


def resolve(launcher: Launcher, typed: str | Rung | Target | None) -> Target:
    if isinstance(typed, Target):
        return typed
    if typed is not None:
        return parse_target(launcher.profile, str(typed))
    if target := selected_target(launcher):
        return target
    name, line = launcher.profile.name, launcher.home.command_line
    measured = [str(rung) for rung in launcher.records.rungs() if launcher.records.history(rung).passes(False)]
    hint = (
        f"Measured: {', '.join(measured[:8])}.\nName one, or save it: {line('use', name, measured[0])}"
        if measured
        else f"See what should fit, then probe it: {line('plan', name)}"
    )
    raise BadInput(f"No rung was named, and {name} has no saved choice or `default`.", hint, kind="no-rung")


def candidates(launcher: Launcher, target: Target) -> list[Target]:
    """The variants that an open target can mean: the profile's named ones, else all with records."""
    if target.rung.spec is not None:
        return [target]
    profile = launcher.profile
    named = [n.rung for n in profile.rungs.values() if n.rung.spec is not None and target.rung.includes(n.rung)]
    rungs = named if named and not target.name else launcher.records.rungs(target.rung)
    return [variant(profile, target, rung) for rung in dict.fromkeys(rungs)]


def expand_open(launcher: Launcher, target: Target, progress: Progress = SILENT) -> list[Target]:
    """What there is to measure of an open target: +none and, where model and build support it, +mtp."""
    if target.rung.spec is not None:
        return [target]
    plain, with_mtp = (variant(launcher.profile, target, target.rung.with_spec(spec)) for spec in (PLAIN, MTP))
    if problem := launcher.mtp_problem(with_mtp):
        progress.note(f"Leaving out {with_mtp.rung}: {problem.message}")
        return [plain]
    return [plain, with_mtp]
