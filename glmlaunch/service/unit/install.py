"""The unit for this installation, home and profile: who runs it, and what its sandbox must let through."""

import contextlib
import grp
import os
import pwd
import re
import resource
import stat
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.flags import Flag, FlagTable, Role, Setting
from glmlaunch.core.profile import Profile, absolute
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError
from glmlaunch.home import Home, operator
from glmlaunch.home.unit_settings import KEY, VARIABLES, config_folder, may_exist, settings_file
from glmlaunch.host import ports, unitsyntax
from glmlaunch.host.files import file_errors, replace_file, text_or_empty
from glmlaunch.host.systemd import Manager
from glmlaunch.launch.access import require_startable
from glmlaunch.launch.admission import admit
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.timing import Timing
from glmlaunch.progress import SILENT, Progress
from glmlaunch.service.unit.managed import Service
from glmlaunch.service.unit.unitfile import GPU_GROUPS, ORIGIN, UnitSpec, render

_PRIVATE_TMP = re.compile(r"(/var)?/tmp/[^/]+")
_RUNTIME_FOLDER = re.compile(r"/run/(glmlaunch(?:/[\w.-]+)*)")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
FIRST_OPEN_PORT = 1024
_FIRST_WITH_CREDENTIALS = 247


@dataclass(frozen=True)
class Unit:
    """A unit's file and its companions', by name. `run_as` is None for a user unit, and for a made-up user."""

    manager: Manager
    texts: dict[str, str]
    run_as: str | None
    warnings: tuple[str, ...]

    @property
    def name(self) -> str:
        return next(iter(self.texts))

    @property
    def folder(self) -> Path:
        """An instance's own file wins over a template, so each profile keeps its own times and paths."""
        return config_folder(self.manager.environ, user=self.manager.user) / "systemd" / self.manager.scope

    def install(self) -> None:
        if not self.manager.user and os.geteuid():
            raise BadInput(f"Only root can write {self.folder / self.name}.", "Use sudo.", kind=ErrorKind.DENIED)
        self.manager.argv()
        files = {self.folder / name: text for name, text in self.texts.items()}
        for path in files:
            with file_errors("write", path):
                if path.exists() and ORIGIN not in path.read_text(errors="replace"):
                    raise BadInput(f"{path} exists, and glmlaunch did not write it.", "Move it away first.")
        for path, text in files.items():
            with file_errors("write", path):
                replace_file(path, text.encode())
                path.chmod(0o644)
        try:
            self.manager.run("daemon-reload")
        except GlmlaunchError as error:
            error.message = f"Wrote {self.folder / self.name}, but {error.message}"
            raise

    def next_steps(self) -> list[str]:
        line = self.manager.command_line
        if self.manager.show(self.name).is_wanted:
            return [line("restart", self.name)]
        return [*(["loginctl enable-linger"] if self.manager.user else []), line("enable", "--now", self.name)]


def plan_unit(home: Home, name: str, *, user: bool = False, run_as: str | None = None) -> Unit:
    if user and run_as:
        raise BadInput("A user unit runs as its own user.", "Leave out --user or --run-as.", kind=ErrorKind.USAGE)
    home = operator.as_owner(home)
    launcher, manager = Launcher(home, name), Manager(user, home.environ)
    profile = launcher.profile
    variables = {"HOME": home.environ.get("HOME") or os.path.expanduser("~")}
    kept = _forgotten_by_sudo(home, profile)
    variables |= kept | operator.shell_variables(home, profile)
    # Without it, an installation that was found through it would not be found.
    variables |= {name: home.environ[name] for name in ["PYTHONPATH"] if home.environ.get(name)}
    read, written = _read_paths(launcher), _written_folders(launcher)
    account = None if user else _account(home, run_as, read, written)
    spec = UnitSpec(
        user=user,
        profile=name,
        program=unitsyntax.command(operator.program()),
        home=unitsyntax.argument(str(home.path)),
        timing=Timing.of(launcher),
        run_as=account,
        groups=gpu_groups(),
        environment=tuple(unitsyntax.word(f"{name}={value}") for name, value in variables.items()),
        paths=tuple(_path_settings(read, written)),
        low_port=profile.port < FIRST_OPEN_PORT,
        realtime=not user and _wants_priority(launcher),
        origin=ORIGIN,
    )
    warnings = list(_warnings(launcher, manager, variables))
    if kept:
        warnings.append(
            f"sudo forgets your variables, so {', '.join(kept)} stays as in the installed unit. "
            f"To change that, begin the command with: sudo env {next(iter(kept))}=VALUE"
        )
    return Unit(manager, render(spec), account, tuple(warnings))


def install_user_unit(home: Home, name: str, progress: Progress = SILENT) -> None:
    """Install the profile's user unit with its watcher, and enable it. A system unit that is in use stays instead."""
    service = Service.find(home, name)
    if service and not service.manager.user and (service.state.is_wanted or service.state.is_enabled):
        progress.note(f"{name} already has the system unit {service.unit}, so no user unit was installed.")
        return
    unit = plan_unit(home, name, user=True)
    # Without a user manager this fails, before any file is written.
    unit.manager.run("daemon-reload")
    unit.install()
    unit.manager.run("enable", unit.name)
    for warning in unit.warnings:
        progress.warn(warning)
    progress.note(f"Installed {unit.name}. It starts when you log in, or at boot after: loginctl enable-linger")


def _forgotten_by_sudo(home: Home, profile: Profile) -> dict[str, str]:
    """The installed unit's variables that this call lacks. Without them, the next start could be refused."""
    service = Service.find(home, profile.name) if "SUDO_USER" in home.environ else None
    if service is None:
        return {}
    installed = operator.shell_variables(home.with_environment(service.state.environment), profile)
    return {name: value for name, value in installed.items() if name not in home.environ}


def _table(launcher: Launcher) -> FlagTable:
    """A unit can be written before its build is there."""
    with contextlib.suppress(GlmlaunchError):
        return launcher.build.table
    return BY_NAME


def _flags(launcher: Launcher) -> list[Flag]:
    """Those of every rung, each under its first long name."""
    profile, table = launcher.profile, _table(launcher)
    layers = [profile.args, *(named.args for named in profile.rungs.values())]
    flags = [flag for args in layers for each in args.values() for flag in each]
    # LLAMA_ARG_LOG_FILE is --log-file.
    variables = {name.removeprefix("LLAMA_").removeprefix("ARG_"): value for name, value in profile.env.items()}
    flags += [Flag(f"--{name}", (value,)) for name, value in variables.items()]
    return [Flag(table.canonical(flag.name), flag.values) for flag in flags]


def _wants_priority(launcher: Launcher) -> bool:
    names = [_table(launcher).canonical(setting) for setting in (Setting.PRIORITY, Setting.BATCH_PRIORITY)]
    return any(flag.name in names and flag.values not in (("0",), ("-1",)) for flag in _flags(launcher))


def _read_paths(launcher: Launcher) -> list[str]:
    """Every file that a start may open, under its own name and its link's target."""
    home, profile = launcher.home, launcher.profile
    own = (profile.path, profile.binary, profile.model, launcher.records.folder, home.selection_path(profile.name))
    paths = [operator.program()[0], sys.executable, os.__file__, __file__, *map(str, own)]
    paths += [word for word in profile.wrapper[:1] if os.path.isabs(word)]
    paths += filter(os.path.isabs, profile.env.get("LD_LIBRARY_PATH", "").split(":"))
    for flag in _flags(launcher):
        # Short spellings are known only to the build, so whatever names a file counts.
        named = [absolute(path, home.path, home.environ) for value in flag.values for path in value.split(",") if path]
        paths += [path for path in named if _table(launcher).spec(flag.name).has(Role.PATH) or os.path.isfile(path)]
    with contextlib.suppress(GlmlaunchError):
        paths += launcher.build.linked.values()
    with contextlib.suppress(GlmlaunchError):
        paths += [file.path for file in launcher.model.files]
    return sorted({form for path in paths for form in (os.path.abspath(path), os.path.realpath(path))})


def _written_folders(launcher: Launcher) -> list[str]:
    home, profile = launcher.home, launcher.profile
    folders = [os.path.dirname(host) for host in ports.hosts(profile.host) if ports.is_unix_socket(host)]
    for flag in _flags(launcher):
        if flag.values and (spec := _table(launcher).spec(flag.name)).has(Role.OUTPUT):
            path = os.path.abspath(absolute(flag.values[0], home.path, home.environ))
            folders.append(path if spec.has(Role.OUTPUT_FOLDER) else os.path.dirname(path))
    return sorted({os.path.realpath(folder) for folder in folders} - {"/dev"})


def known_user(name: str) -> str:
    try:
        return pwd.getpwnam(name).pw_name
    except (KeyError, ValueError):
        raise BadInput(f"There is no user '{name}'.", "Create it with useradd --system, or name another.") from None


def _account(home: Home, asked: str | None, read: list[str], written: list[str]) -> str | None:
    """The home's owner can read what they probed. For root, a made-up user does if it can do the job."""
    if asked:
        return known_user(asked)
    account = operator.owner(home)
    if account and account.pw_uid:
        return account.pw_name
    if account is None:
        return str(home.path.stat().st_uid)
    return "root" if written or not all(map(_is_public, read)) else None


def _is_public(path: str) -> bool:
    for part in (Path(path), *Path(path).parents):
        with contextlib.suppress(OSError):
            mode = part.stat().st_mode
            if not mode & stat.S_IROTH or (stat.S_ISDIR(mode) and not mode & stat.S_IXOTH):
                return False
    return True


def gpu_groups() -> tuple[str, ...]:
    return tuple(filter(_is_group, GPU_GROUPS))


def _is_group(name: str) -> bool:
    try:
        grp.getgrnam(name)
    except KeyError:
        return False
    return True


def _path_settings(read: list[str], written: list[str]) -> Iterable[str]:
    """A leading `-` lets the unit start while a disk is absent, so that `serve --wait` can wait for it."""
    for path in sorted({found[0] for path in read if (found := _PRIVATE_TMP.match(path))} - set(written)):
        yield f"BindReadOnlyPaths=-{unitsyntax.word(path)}"
    for folder in written:
        if runtime := _RUNTIME_FOLDER.fullmatch(folder):
            yield f"RuntimeDirectory={runtime[1]}"
            yield "RuntimeDirectoryPreserve=yes"
        elif _PRIVATE_TMP.match(f"{folder}/file"):
            yield f"BindPaths=-{unitsyntax.word(folder)}"
        else:
            yield f"ReadWritePaths={unitsyntax.word(f'-{folder}')}"


def _require_closed(launcher: Launcher) -> None:
    """A unit can be written before its build is there, so every other obstacle is only a warning."""
    try:
        require_startable(launcher)
    except GlmlaunchError as error:
        if error.kind == ErrorKind.API_KEY:
            raise


def _warnings(launcher: Launcher, manager: Manager, variables: dict[str, str]) -> Iterable[str]:
    home, profile = launcher.home, launcher.profile
    env_file, key_file = (settings_file(home.environ, profile.name, end, user=manager.user) for end in (VARIABLES, KEY))
    secrets = profile.private_variables | ({API_KEY, API_KEY_FILE} & set(home.environ))
    variables = variables | unitsyntax.parse_environment_file(text_or_empty(env_file))
    if lacking := secrets - variables.keys() - ({API_KEY} if os.path.exists(key_file) else set()):
        yield (
            f"Possible secrets are not written into the unit, so it lacks {', '.join(sorted(lacking))}. "
            f"Set that in {env_file}, or put the API key alone in {key_file}."
        )
    if os.path.lexists(key_file) and (manager.version() or _FIRST_WITH_CREDENTIALS) < _FIRST_WITH_CREDENTIALS:
        raise BadInput(
            f"systemd {manager.version()} can't pass {key_file} to a unit, as {_FIRST_WITH_CREDENTIALS} and later can.",
            f"Write the key as {API_KEY}=KEY into {env_file}, and remove the key file.",
            kind=ErrorKind.API_KEY,
        )
    is_hidden = any(may_exist(path) and not os.access(path, os.R_OK) for path in (env_file, key_file))
    if is_hidden:
        variables = {API_KEY: "known to the unit alone"} | variables
    _require_closed(Launcher(home.with_environment(home.environ | variables), profile.name))
    try:
        admit(Launcher(home.with_environment({"PATH": _SYSTEM_PATH} | variables), profile.name), strict=False)
    except GlmlaunchError as error:
        yield f"As things stand, the unit would not start. {error.message}\n{error.hint}"
    locks = any("mlock" in "".join(flag.words) for flag in _flags(launcher))
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if manager.user and locks and 0 <= limit < Timing.of(launcher).size:
        yield "This user's limit (ulimit -l) is too low to lock the model in RAM. Raise it, or use a system unit."
