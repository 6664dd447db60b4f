"""What a command names besides its weights: files, values that only the build can judge, a wrapper, the system."""

import json
import os
import shutil
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, FlagSpec, Role, Setting, switch_value
from glmlaunch.core.profile import absolute
from glmlaunch.core.setup import Gpu
from glmlaunch.engine import library
from glmlaunch.engine.build import Build
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.engine.log import rejected
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.host import gpu as host_gpu
from glmlaunch.host import machine
from glmlaunch.host.hashes import file_hash
from glmlaunch.models.weights import EXTRA_SHARD

_DISTRIBUTION_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/lib/")


def named_shards(flags: Iterable[Flag], base: Path, environ: Mapping[str, str]) -> list[str]:
    """The files of the model that these flags name."""
    own = [flag for flag in flags if flag.values and BY_NAME.spec(flag.name).detail == EXTRA_SHARD]
    return [absolute(path, base, environ) for flag in own for path in flag.values[0].split(",")]


def require_paths(command: Command) -> None:
    for flag in command.all_flags:
        spec = command.table.spec(flag.name)
        if not spec.has(Role.INPUT) or flag.name in command.table.names(Setting.API_KEY_FILE):
            continue
        path, wants_folder = flag.values[0], spec.has(Role.INPUT_FOLDER)
        try:
            is_folder = stat.S_ISDIR(os.stat(os.path.join(command.cwd, path)).st_mode)
        except PermissionError:
            # The service's user may see what this one may not.
            continue
        except OSError:
            hint = "Create it, or correct the path in the profile."
            raise NotNow(f"{flag.name} names {path}, which is absent.", hint, kind=ErrorKind.ABSENT) from None
        if is_folder != wants_folder:
            wanted = "a folder" if wants_folder else "a file"
            raise BadInput(f"{flag.name} names {path}, which is not {wanted}.", "Correct the path in the profile.")


def require_values(build: Build, command: Command) -> None:
    """Have the build parse the harmless values and files, which may have changed since the probe."""
    table = command.table
    unproved = [flag for flag in command.all_flags if _is_unproved(flag, table.require(flag.name))]
    for flag in unproved:
        if table.spec(flag.name).has(Role.JSON_FILE):
            _require_json(flag)
        if flag.name in table.names(Setting.GRAMMAR):
            _require_grammar(build, flag, flag.values[0])
        if flag.name in table.names(Setting.GRAMMAR_FILE):
            _require_grammar(build, flag, Path(flag.values[0]).read_text(errors="replace"))
    words = [word for flag in unproved for word in _as_typed(flag, table.spec(flag.name))]
    if any(table.spec(flag.name).value_count for flag in unproved) and (problem := build.complaint_about(*words)):
        raise rejected(problem)


def _is_unproved(flag: Flag, spec: FlagSpec) -> bool:
    """A probe proves every other flag. Keys stay unread, and so does a pipe, whose text is the server's."""
    if not spec.has(Role.HARMLESS) or spec.has(Role.OWNED | Role.SECRET | Role.ACCESS):
        return False
    if spec.has(Role.PATH):
        return spec.has(Role.INPUT_FILE) and os.path.isfile(flag.values[0]) and os.access(flag.values[0], os.R_OK)
    return True


def _as_typed(flag: Flag, spec: FlagSpec) -> tuple[str, ...]:
    """A switch that was set through its variable has a value."""
    if spec.value_count or not flag.values:
        return flag.words
    return tuple(filter(None, [flag.name if switch_value(flag.values[0]) else spec.opposite]))


def _require_json(flag: Flag) -> None:
    try:
        json.loads(Path(flag.values[0]).read_bytes())
    except (ValueError, RecursionError) as error:
        raise rejected(f"{flag.name} {flag.values[0]} is not JSON: {error}") from None


def _require_grammar(build: Build, flag: Flag, grammar: str) -> None:
    def parse() -> str | None:
        return library.grammar_problem(build.linked, build.env, grammar)

    if grammar and (problem := build.remember(f"grammar {flag.values[0]}", parse, given=grammar)):
        raise BadInput(
            f"The grammar of {flag.name} would fail every request: {problem}",
            "Correct the grammar.",
            kind=ErrorKind.BAD_FLAG,
        )


def find_wrapper(words: Sequence[str], home: Home, env: Mapping[str, str]) -> tuple[str, ...]:
    if not words:
        return ()
    name, *arguments = words
    path = absolute(name, home.path, home.environ) if "/" in name else name
    found = shutil.which(path, path=env.get("PATH", os.defpath))
    if found is None:
        raise BadInput(f"The wrapper {name} is not a program here.", "Install it, or give its full path.")
    return (os.path.abspath(found), *arguments)


def wrapper_hashes(command: Command, home: Home) -> tuple[dict[str, str], dict[str, str]]:
    """Its scripts and its compiled programs, by name: a change to one can add any flag or variable.

    The distribution's programs, such as env and numactl, are left out: updating them must not stop a service.
    """
    scripts, programs = {}, {}
    for word in command.wrapper:
        path = os.path.join(command.cwd, word)
        program = shutil.which(path if "/" in word else word, os.R_OK | os.X_OK, command.env.get("PATH"))
        if _is_script(path):
            scripts[os.path.basename(path)] = file_hash(path, home.cache)
        elif program and not os.path.realpath(program).startswith(_DISTRIBUTION_FOLDERS):
            programs[os.path.basename(path)] = file_hash(program, home.cache)
    return scripts, programs


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.endswith((".sh", ".py")) or file.read(2) == b"#!"


def system_facts(build: Build, gpus: Sequence[Gpu]) -> dict[str, str]:
    driver = host_gpu.driver_version(gpus)
    return {
        "CPU": machine.cpu_name(),
        "RAM": f"{round(machine.total_ram_mib() / 1024)} GiB",
        **({"driver": driver} if driver else {}),
        **{name: _library_version(path) for name, path in sorted(build.system_libraries.items())},
    }


def _library_version(path: str) -> str:
    """Its versioned file name and its size, since glibc's names carry no version."""
    return f"{os.path.basename(path)} ({os.path.getsize(path):,} bytes)" if os.path.exists(path) else "absent"
