"""Save a choice, and restart on it in a way that can't leave the operator without a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

from glmlaunch.core.flags import Flag
from glmlaunch.core.selection import Choice, Selection
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, RollbackFailed, RolledBack
from glmlaunch.home import Home
from glmlaunch.host.processes import family
from glmlaunch.launch.admission import Launch, admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import axis_overrides, resolve
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.choice import home_lock
from glmlaunch.service.runs.running import run_of, running_target
from glmlaunch.service.unit import control
from glmlaunch.service.unit.guardian import Guardian, starting, stopping, writing
from glmlaunch.service.unit.managed import Service, running_server


def select(
    home: Home, profile: str, target: str | Target, *, restart: bool = False, progress: Progress = SILENT
) -> Launch:
    """What `glmlaunch use PROFILE TARGET` does."""
    with home_lock.changing(home, progress):
        switch = Switch(home, profile, restart, progress=progress)
        switch.require_no_override()
        return switch.to(target)


@dataclass
class Switch:
    """One change of a profile's choice. `replaced` names another profile, whose unit makes way.

    Use it inside `home_lock.changing`.
    """

    home: Home
    profile: str
    restart: bool = False
    replaced: str | None = None
    timeout_s: float | None = None
    progress: Progress = SILENT

    @cached_property
    def service(self) -> Service | None:
        return (Service.require if self.restart else Service.find)(self.home, self.profile)

    @cached_property
    def other(self) -> Service | None:
        if self.replaced == self.profile:
            raise BadInput(f"{self.profile} can't replace itself.", "Use --restart.", kind=ErrorKind.USAGE)
        return Service.require(self.home, self.replaced) if self.replaced else None

    @cached_property
    def leaving(self) -> set[int]:
        """The processes whose port and memory count as free. A restart ends none that was started by hand."""
        pids = {pid for service in (self.service, self.other) if service for pid in service.pids}
        by_hand = None if self.restart else running_server(self.home, self.profile, self.service)
        return pids | (family(by_hand.pid) if by_hand else set())

    @cached_property
    def seen_home(self) -> Home:
        """The home as the next start will see it."""
        if self.service:
            for path in self.service.environment.unreadable:
                self.progress.warn(f"Can't read {path}, so the unit's variables are taken to be this shell's.")
            return self.service.seen_home
        if overrides := axis_overrides(Launcher(self.home, self.profile)):
            self.progress.warn(f"In this shell, {', '.join(overrides)} will override the saved choice.")
        return self.home.with_environment({k: v for k, v in self.home.environ.items() if k not in overrides})

    def launcher(self, selection: Selection | None = None) -> Launcher:
        return Launcher(self.seen_home, self.profile, selection=selection)

    def require_no_override(self) -> None:
        if self.service is None:
            return
        unit, sources = self.service.unit, self.service.environment.sources
        if rung := self.service.fixed_rung:
            raise BadInput(
                f"{unit} would override the choice: its ExecStart names the rung {rung}.",
                f"Remove the rung from that line: {self.service.manager.command_line('edit', unit)}",
                kind=ErrorKind.OVERRIDDEN,
            )
        if overrides := {name: value for name, value in axis_overrides(self.launcher()).items() if name in sources}:
            settings = ", ".join(f"{name}={value} in {sources[name]}" for name, value in overrides.items())
            raise BadInput(
                f"{unit} would override the choice: {settings}.",
                "Remove it there, then try again.",
                kind=ErrorKind.OVERRIDDEN,
            )

    def to(self, typed: str | Target, flags: Sequence[Flag] = ()) -> Launch:
        """Choose a rung, or with `flags` a variant of it, and keep the pin."""
        launcher = self.launcher()
        target = resolve(launcher, typed)
        if flags:
            target = admit(Launcher(self.seen_home, self.profile, flags=flags), target, strict=False).target
        launch = self._admitted(launcher, target)
        choice = Choice.of(launch.target, launcher.selection.build)
        return self._apply(launcher.selection.then(choice).made_at(datetime.now(UTC)), launch)

    def back(self) -> Launch:
        launcher = self.launcher()
        previous = launcher.selection.previous
        if previous is None or not (previous.rung or launcher.profile.default):
            raise BadInput(
                f"{self.profile} has no previous choice.",
                f"Name a rung: {self.home.command_line('use', self.profile, 'RUNG')}",
                kind=ErrorKind.NO_PREVIOUS,
            )
        launch = self.to_selection(launcher.selection.then(previous))
        if launcher.pinned and not previous.build:
            again = self.home.command_line("use", self.profile, "--previous")
            warning = f"The previous choice was not pinned, so the pin is now off. To get it back: {again}"
            self.progress.warn(warning)
            return replace(launch, warnings=(*launch.warnings, warning))
        return launch

    def to_selection(self, selection: Selection, target: Target | None = None, *, is_new: bool = True) -> Launch:
        """A choice that `is_new` starts its count of crashes again."""
        launch = self._admitted(self.launcher(selection), target)
        return self._apply(selection.made_at(datetime.now(UTC)) if is_new else selection, launch)

    def _admitted(self, launcher: Launcher, target: Target | None) -> Launch:
        launch = admit(launcher, target, strict=self.restart, leaving=self.leaving)
        for warning in launch.warnings:
            self.progress.warn(warning)
        return launch

    def _apply(self, selection: Selection, launch: Launch) -> Launch:
        if self.restart and self.service:
            self._restart(self.service, selection, launch)
        else:
            self.home.save_selection(self.profile, selection)
        return launch

    def _restart(self, service: Service, selection: Selection, launch: Launch) -> None:
        saved = self.home.selection(self.profile)
        # With the crashes that were counted, so that a fallback that ran comes back.
        way_back = self._way_back(service).made_at(saved.chosen)
        units = [each for each in (service, self.other) if each]
        for each in units:
            control.clear_start_limit(each)
        with self._guardian(service, way_back) as guardian:
            try:
                self.home.save_selection(self.profile, selection)
            except GlmlaunchError:
                guardian.dismiss()
                raise
            try:
                for each in units:
                    control.stop(each, self.progress)
                problem = control.start(service, self.progress, self.timeout_s, launch.measurement.load_s)
                problem = problem or self._wrong_rung(service, launch)
            except GlmlaunchError as error:
                if error.kind == ErrorKind.DENIED:
                    guardian.dismiss()
                    self.home.save_selection(self.profile, saved)
                    raise
                problem = error.message
            except KeyboardInterrupt:
                self.progress.note("Going back to the previous choice.")
                raise
            failure = None
            if problem:
                self.progress.warn(problem := f"{launch.target.label} did not come up: {problem}")
                failure = self._roll_back(service, way_back, f"{self.profile} {problem}")
            guardian.dismiss()
        if failure:
            raise failure
        if self.other and self.other.state.is_enabled:
            service.manager.run("enable", service.unit)
            self.other.manager.run("disable", self.other.unit)
            self.progress.note(f"{service.unit} now starts at boot instead of {self.other.unit}.")

    def _way_back(self, service: Service) -> Selection:
        """What really runs, which is not the saved choice after a `use` without --restart."""
        launcher, server = self.launcher(), service.server
        saved = launcher.selection
        run = run_of(service.ledger, server) if server else None
        target = running_target(launcher, server, run) if server else None
        if server is None or target is None:
            return saved
        build = server.pinned_build(self.home.path / "builds")
        if run and run.instead_of:
            # A fallback is nobody's choice, and the next start finds it again.
            return saved.then(saved.with_build(build))
        running = Choice.of(target, build)
        if assess(self.launcher(saved.then(running)), target).refusal:
            self.progress.warn(f"The running {target.rung} is no longer admitted, so a rollback can't return to it.")
            return saved
        is_saved = (saved.rung, saved.tag, saved.build) == (running.rung, running.tag, build) and not target.needs_name
        return saved if is_saved else saved.then(running)

    def _wrong_rung(self, service: Service, launch: Launch) -> str | None:
        server = service.now().server
        if server is None:
            return None
        run, rung = run_of(service.ledger, server), server.rung
        if run and run.instead_of:
            return f"the unit started the fallback {run.target} instead. {run.why}"
        if run and run.target != launch.target.label:
            return f"the unit started {run.target} instead, so something in it overrides the choice"
        if rung and rung != launch.rung:
            return f"the unit started {rung} instead, so something in it overrides the choice"
        return None

    def _before(self, service: Service) -> list[Service]:
        """The units to start in a rollback."""
        return [each for each in (self.other, service) if each.state.is_wanted] if self.other else [service]

    def _guardian(self, service: Service, way_back: Selection) -> Guardian:
        """The rollback for when we are interrupted or killed."""
        steps = [writing(self.home.selection_path(self.profile), way_back.to_toml()), stopping(service)]
        steps += [starting(each) for each in self._before(service) if each.state.is_wanted]
        return Guardian(steps, self.home.environ)

    def _roll_back(self, service: Service, way_back: Selection, failure: str) -> GlmlaunchError:
        failure = failure.rstrip(".")
        back = []
        try:
            self.home.save_selection(self.profile, way_back)
            control.stop(service, self.progress)
            for each in self._before(service):
                # The operator's --timeout was meant for the new rung.
                if problem := control.start(each, self.progress):
                    raise GlmlaunchError(problem, each.log_hint)
                server = each.now().server
                back.append(f"{each.profile} {server.rung if server else ''}".strip())
        except GlmlaunchError as error:
            return RollbackFailed(
                f"{failure}.\nThe previous choice did not come up either: {error.message}", error.hint
            )
        outcome = f"{' and '.join(back)} runs again" if back else "nothing ran before"
        return RolledBack(f"{failure}.\nRolled back: {outcome}.", service.log_hint)
