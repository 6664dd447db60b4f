"""Pin a profile to a copy of its build, move the pin, or end it. Call these inside `home_lock.changing`."""

import contextlib
import functools
from collections.abc import Sequence
from datetime import UTC, datetime

from glmlaunch.core.selection import Selection
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.access import require_startable
from glmlaunch.launch.admission import Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess, assess_exactly
from glmlaunch.launch.targets import selected_target
from glmlaunch.probe.run import Options
from glmlaunch.probe.slowdown import Change
from glmlaunch.probe.upgrade import Upgrade
from glmlaunch.service.choice.builds import build_id, is_sound, make_copy
from glmlaunch.service.choice.choose import admitted_rows
from glmlaunch.service.choice.switch import Switch
from glmlaunch.service.unit import control


def pin(switch: Switch) -> Launch:
    """A pin that is in place stays where it is. One whose copy is gone or damaged is made again."""
    current = switch.launcher()
    if current.pinned and is_sound(current):
        return switch.to_selection(current.selection, _selected(current), is_new=False)
    source = _source(switch)
    try:
        target = _admitted(source, _selected(source))
    except GlmlaunchError:
        if (copy := _measured_copy(switch)) is None:
            raise
        switch.progress.note(f"{source.binary} has been rebuilt, so a copy of the measured build in builds/ is used.")
        return switch.to_selection(copy.selection, _selected(copy))
    return _move_to(switch, source, target)


def update(switch: Switch, options: Options, *, stop_unit: bool = False, accept_slower: bool = False) -> Launch:
    """Move the pin to the profile's binary, once the selected rung has passed on it and is no slower."""
    current, source = switch.launcher(), _source(switch)
    if not current.pinned:
        line = switch.home.command_line("pin", switch.profile)
        raise BadInput(
            f"{switch.profile} is not pinned.", f"Pin its measured build first: {line}", kind=ErrorKind.NOT_PINNED
        )
    target = _selected(current)
    require_startable(current)
    is_new = build_id(source.build) != current.pinned
    if not is_new and assess_exactly(source, target).admitted:
        return _move_to(switch, source, target)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def make_room() -> None:
            stack.enter_context(measuring_lock(switch.home.environ))
            if stop_unit:
                source.records.require_writable()
                # The unit comes back on the new build, so that start needs the way back that --restart has.
                switch.restart |= bool(switch.service and switch.service.state.is_wanted)
                stack.enter_context(control.stopped(switch.service, switch.progress))
            stack.enter_context(control.room_to_measure(source, switch.progress, stop_unit=False))

        upgrade = Upgrade(current, source, target, options, switch.progress, make_room)
        upgrade.require_right_answers()
        if is_new:
            _require_abilities(switch, target, upgrade.lost_abilities())
            _require_speed(switch, target, upgrade.compare_speed(reload=not accept_slower), accept_slower)
        return _move_to(switch, source, target)


def _require_abilities(switch: Switch, target: Target, lost: Sequence[str]) -> None:
    if lost:
        unpin = switch.home.command_line("pin", switch.profile, "--off")
        raise RunFailed(
            f"On the new build, {target.label} loses {' and '.join(lost)}. The pin stays where it was.",
            f"Wait for a build that fixes this. To run the new one anyway: {unpin}",
            kind=ErrorKind.CONVERSATION,
        )


def _require_speed(switch: Switch, target: Target, changes: Sequence[Change], accept_slower: bool) -> None:
    losses = [change for change in changes if change.may_be_loss]
    said = " and ".join(map(str, losses))
    if any(loss.is_certain for loss in losses) and not accept_slower:
        raise RunFailed(
            f"On the new build, {target.label}'s {said}. The pin stays where it was.",
            f"To pin it anyway: {switch.home.command_line('pin', switch.profile, '--update', '--accept-slower')}",
            kind=ErrorKind.SLOWER,
        )
    if losses:
        switch.progress.warn(f"On the new build, {said}{'' if accept_slower else ', which could be noise'}.")
    elif changes:
        figures = ", ".join(f"{change.phase} {change.ratio.value - 1:+.0%}" for change in changes)
        switch.progress.note(f"Against the pinned build: {figures}.")
    else:
        switch.progress.warn("The two builds' speeds could not be compared.")


def unpin(switch: Switch) -> GlmlaunchError | None:
    """Returns the gate's refusal of the profile's binary, if any. The copy then stays, as the previous choice."""
    saved, source = switch.launcher().selection, _source(switch)
    selection = saved.then(saved.current.with_build(None))
    try:
        target = _selected(source)
        admit(source, target, strict=False)
    except GlmlaunchError as error:
        if switch.restart:
            raise
        switch.home.save_selection(switch.profile, selection.made_at(datetime.now(UTC)))
        return error
    earlier = saved.previous and saved.previous.with_build(None)
    previous = None if earlier == selection.current else earlier
    switch.to_selection(selection.model_copy(update={"previous": previous}), target)
    return None


def _source(switch: Switch) -> Launcher:
    """The profile on its own binary."""
    unpinned = Selection(**switch.home.selection(switch.profile).with_build(None).model_dump())
    return Launcher(switch.seen_home, switch.profile, binary=switch.launcher().profile.binary, selection=unpinned)


def _selected(launcher: Launcher) -> Target:
    """Where nothing is selected yet, any admitted rung vouches for the build."""
    target = selected_target(launcher)
    return assess(launcher, target).target if target else admitted_rows(launcher)[0].target


def _admitted(launcher: Launcher, target: Target) -> Target:
    if error := assess(launcher, target).refusal:
        raise error
    return target


def _move_to(switch: Switch, source: Launcher, target: Target) -> Launch:
    _admitted(source, target)
    saved = switch.home.selection(switch.profile)
    return switch.to_selection(saved.then(saved.current.with_build(make_copy(source, switch.progress))), target)


def _measured_copy(switch: Switch) -> Launcher | None:
    """The profile on a copy that another has pinned, if its selected rung is admitted there."""
    saved = switch.home.selection(switch.profile)
    for binary in sorted(switch.home.path.glob("builds/[!.]*/bin/llama-server")):
        with contextlib.suppress(GlmlaunchError, ValueError):
            copy = switch.launcher(saved.then(saved.current.with_build(binary.parents[1].name)))
            if is_sound(copy) and assess(copy, _selected(copy)).admitted:
                return copy
    return None
