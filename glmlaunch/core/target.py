"""A target: the launch that a rung or a name stands for in one profile."""

from dataclasses import dataclass, field, replace

from glmlaunch.core.overlay import Overlay
from glmlaunch.core.profile import Profile
from glmlaunch.core.rung import Rung
from glmlaunch.errors import BadInput, did_you_mean


@dataclass(frozen=True)
class Target:
    """A rung, with the name whose `args` apply to it, and the overlay that makes it a variant.

    `why` says how it was arrived at; `needs_name`, that other names share the rung with other `args`. One that is
    `automatic` was picked by glmlaunch, where the operator named no launch exactly.
    """

    rung: Rung
    name: str | None = None
    why: str = field(default="", compare=False)
    needs_name: bool = field(default=False, compare=False)
    overlay: Overlay = field(default_factory=Overlay)
    automatic: bool = field(default=False, compare=False)

    @property
    def typed(self) -> str:
        """What to type on a command line for this target."""
        return self.name + self.overlay.suffix if self.name and self.needs_name else self.label

    @property
    def label(self) -> str:
        """The rung, with its tag if it is a variant."""
        return f"{self.rung}{self.overlay.suffix}"

    def with_overlay(self, overlay: Overlay) -> "Target":
        return replace(self, overlay=overlay)

    def because(self, why: str) -> "Target":
        return replace(self, why="; ".join(filter(None, [self.why, why])))

    def is_same(self, other: "Target | None") -> bool:
        """Whether both are one launch, though perhaps under two names."""
        return other is not None and self.label == other.label and (not self.needs_name or self.name == other.name)

    def __str__(self) -> str:
        return f"{self.label} ({self.name})" if self.name else self.label


def parse_target(profile: Profile, typed: str) -> Target:
    """A rung or a rung's name, without a tag. Speculation stays open if it was left so."""
    if "/" in typed:
        rung = Rung.parse(typed)
        return Target(rung) if rung.spec is None else target_for(profile, rung)
    if name := profile.rung_name(typed):
        return target_for(profile, profile.rungs[name].rung, name)
    names = f" Names: {', '.join(profile.rungs)}." if profile.rungs else ""
    raise BadInput(
        f"'{typed}' is neither a rung nor a rung's name in {profile.name}.",
        f"{did_you_mean(typed, profile.rungs)}A rung looks like 32768/92/q5_1+mtp.{names}",
    )


def target_for(profile: Profile, rung: Rung, name: str | None = None) -> Target:
    """The one launch of a rung: under `name`, or else under the name that the profile has for it, if any."""
    if name:
        alike = profile.names_of(rung).values()
        rivals = (other for other in alike if None in (rung.spec, other.rung.spec) or other.rung.spec == rung.spec)
        return Target(rung, name, needs_name=any(other.args != profile.rungs[name].args for other in rivals))
    first, *others = targets_for(profile, rung)
    if others:
        names = ", ".join(str(target.name) for target in (first, *others))
        raise BadInput(f"{rung} has several names with different args.", f"Use one of them: {names}.")
    return first


def targets_for(profile: Profile, rung: Rung) -> list[Target]:
    """Each distinct launch of a rung: one for each set of `args` that its names have."""
    names = (name for name, named in profile.names_of(rung).items() if named.rung.includes(rung))
    targets = [target_for(profile, rung, name) for name in names]
    if any(target.needs_name for target in targets):
        return targets
    return targets[:1] or [Target(rung)]
