"""Pin a profile to a copy of its build, move the pin, or end it. Call these inside `home_lock.changing`."""

from dataclasses import replace

from glmlaunch.core.selection import Selection
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, RunFailed
from glmlaunch.host.lock import measuring_lock
from glmlaunch.launch.admission import Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess, assess_exactly
from glmlaunch.launch.targets import selected_target
from glmlaunch.probe.batch import probe_all
from glmlaunch.probe.run import Options
from glmlaunch.service import control
from glmlaunch.service.builds import build_id, make_copy
from glmlaunch.service.choose import admitted_rows
from glmlaunch.service.switch import Switch


def pin(switch: Switch) -> Launch:
    """A pin that is in place stays where it is. One whose copy is gone or damaged is made again."""
    current = switch.launcher()
    if current.pinned and _is_sound(current):
        return switch.to_selection(current.selection, _selected(current))
    source = _source(switch)
    return _move_to(switch, source, _selected(source))


def update(switch: Switch, options: Options, *, stop_unit: bool = False) -> Launch:
    """Move the pin to the profile's binary, once the selected rung has passed on it."""
    current, source = switch.launcher(), _source(switch)
    if not current.pinned:
        line = switch.home.command_line("pin", switch.profile)
        raise BadInput(
            f"{switch.profile} is not pinned.", f"Pin its measured build first: {line}", kind=ErrorKind.NOT_PINNED
        )
    target = _selected(current)
    if assess_exactly(source, target).admitted:
        switch.progress.note(f"{target.label} has already passed on {source.binary}.")
        return _move_to(switch, source, target)
    source.loadable(target)
    passes = current.history(target).of(target.overlay).passes(trust_reported=False)
    options = replace(options, quick=options.quick or bool(passes and passes[-1].quick))
    with measuring_lock(switch.home.environ):
        if not stop_unit:
            return _probe_and_move(switch, source, target, options)
        with control.stopped(switch.service, switch.progress):
            # The unit comes back on the new build, so that start needs the way back that --restart has.
            switch.restart |= bool(switch.service and switch.service.state.is_wanted)
            return _probe_and_move(switch, source, target, options)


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
        switch.home.save_selection(switch.profile, selection)
        return error
    earlier = saved.previous and saved.previous.with_build(None)
    previous = None if earlier == selection.current else earlier
    switch.to_selection(selection.model_copy(update={"previous": previous}), target)
    return None


def _source(switch: Switch) -> Launcher:
    """The profile on its own binary."""
    saved = switch.home.selection(switch.profile)
    return Launcher(
        switch.seen_home,
        switch.profile,
        binary=switch.launcher().profile.binary,
        selection=Selection(**saved.with_build(None).model_dump()),
    )


def _selected(launcher: Launcher) -> Target:
    """Where nothing is selected yet, any admitted rung vouches for the build."""
    target = selected_target(launcher)
    return assess(launcher, target).target if target else admitted_rows(launcher)[0].target


def _is_sound(pinned: Launcher) -> bool:
    try:
        return build_id(pinned.build) == pinned.pinned
    except GlmlaunchError:
        return False


def _move_to(switch: Switch, source: Launcher, target: Target) -> Launch:
    if error := assess(source, target).refusal:
        raise error
    saved = switch.home.selection(switch.profile)
    return switch.to_selection(saved.then(saved.current.with_build(make_copy(source, switch.progress))), target)


def _probe_and_move(switch: Switch, source: Launcher, target: Target, options: Options) -> Launch:
    with control.room_to_measure(source, switch.progress, stop_unit=False):
        (row,) = probe_all(source, [(target, options)], switch.progress).rows
    if row.record and not row.record.passed:
        raise RunFailed(
            f"{target.label} failed on {source.binary}: {row.reason}. The pin stays where it was.",
            f"Its log: {source.records.path(target.rung, row.record.id, '.log')}",
        )
    return _move_to(switch, source, target)
