"""Copy a build into the home, and make sure that the copy loads nothing from where it came from."""

import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.core.selection import Selection
from glmlaunch.engine.build import Build, is_own_library
from glmlaunch.engine.log import error_line
from glmlaunch.engine.server import ChildServer
from glmlaunch.engine.strings import search
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow
from glmlaunch.home import Home, own_files
from glmlaunch.host import ports
from glmlaunch.host.files import file_errors, replace_file
from glmlaunch.host.processes import mapped_files
from glmlaunch.launch.launcher import Launcher
from glmlaunch.progress import SILENT, Progress

_LIBRARY_NAME = re.compile(rb"lib[\w.+-]{1,80}\.so[.\d]*(?=\0)")
# The driver and the C library live here, and must follow the system.
_SYSTEM_FOLDER = re.compile(r"(/usr)?/(s?bin|lib\w*(/\w+-linux-\w+)?)")
_START_TIMEOUT_S = 120


def build_id(build: Build) -> str:
    return own_files.build_name((file.role, file.sha256) for file in build.files())


def make_copy(source: Launcher, progress: Progress = SILENT) -> str:
    """Copy the build that `source` runs, unless a sound copy is there. Returns its name under builds/."""
    name = build_id(source.build)
    folder = source.home.pinned_binary(name).parent.parent
    if is_sound(Launcher(source.home, source.profile, selection=Selection(build=name))):
        _verify(source, name, progress)
        return name
    with file_errors("copy the build to", folder):
        if not (ignore := folder.parent / ".gitignore").exists():
            replace_file(ignore, b"*\n")
        _write(_contents(source.build), folder, progress)
    try:
        _verify(source, name, progress)
    except GlmlaunchError:
        shutil.rmtree(folder)
        raise
    return name


def is_sound(pinned: Launcher) -> bool:
    """Whether its copy is there, and is the build that it is named for."""
    try:
        return build_id(pinned.build) == pinned.pinned
    except GlmlaunchError:
        return False


def _own_folders(build: Build) -> set[str]:
    own = [build.executable, *build.backends.values(), *filter(is_own_library, build.linked.values())]
    folders = {form for path in own for form in (_folder(path), _folder(os.path.realpath(path)))}
    libc = next((_folder(path) for name, path in build.linked.items() if name.startswith("libc.")), None)
    return {folder for folder in folders if folder != libc and not _SYSTEM_FOLDER.fullmatch(folder)}


def _folder(path: str) -> str:
    return os.path.realpath(os.path.dirname(path))


def _contents(build: Build) -> dict[str, str]:
    """Each file's source, by its path in the copy. bin/ and lib/ suit an RPATH of $ORIGIN or $ORIGIN/../lib."""
    folders, beside = _own_folders(build), _folder(build.executable)
    everything = {**build.system_libraries, **build.linked}
    bundled = {name: path for name, path in everything.items() if _folder(path) in folders and not is_own_library(name)}
    libraries = {name: path for name, path in build.linked.items() if is_own_library(name)}
    libraries |= _with_companions(bundled)
    contents = {"bin/llama-server": build.executable}
    contents |= {f"{'bin' if _folder(path) == beside else 'lib'}/{name}": path for name, path in libraries.items()}
    return contents | {f"bin/{os.path.basename(path)}": path for path in build.backends.values()}


def _with_companions(libraries: dict[str, str]) -> dict[str, str]:
    """Add the neighbours that each library names. MKL, for one, opens its kernels only when it first computes."""
    found, unread = dict(libraries), list(libraries.values())
    while unread:
        path = unread.pop()
        for name in {os.fsdecode(name) for name in search(path, _LIBRARY_NAME)}.difference(found):
            neighbour = os.path.join(_folder(path), name)
            if os.path.isfile(neighbour) and not is_own_library(name):
                found[name] = neighbour
                unread.append(neighbour)
    return found


def _write(contents: dict[str, str], folder: Path, progress: Progress) -> None:
    """The folder gets its name only when it is whole. Each file keeps its real name, with links for the others."""
    draft = own_files.unfinished_name(folder)
    total, done = sum(map(os.path.getsize, set(map(os.path.realpath, contents.values())))), 0
    try:
        for place, source in contents.items():
            link, real = draft / place, os.path.realpath(source)
            file = link if place == "bin/llama-server" else link.with_name(os.path.basename(real))
            file.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(file):
                progress.update("copying the build", min(done / total, 1))
                _copy_file(real, file)
                done += file.stat().st_size
            if link != file:
                link.symlink_to(file.name)
        if os.path.lexists(folder):
            aside = folder.rename(folder.with_name(f"{draft.name[1:]}-changed"))
            progress.warn(f"The earlier copy was changed. It is now {aside}, and yours to delete.")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_file(source: str, copy: Path) -> None:
    """Never a hard link, which a build that writes in place would change too."""
    shutil.copyfile(source, copy)
    copy.chmod(0o755)
    with copy.open("rb") as file:
        os.fsync(file.fileno())


def _verify(source: Launcher, name: str, progress: Progress) -> None:
    copy = Launcher(source.home, source.profile, selection=Selection(build=name)).build
    own_place = str(Path(copy.executable).parent.parent)
    old_places = {folder for folder in _own_folders(source.build) if not folder.startswith(own_place + "/")}

    def require_none_old(paths: Iterable[str]) -> None:
        outside = {os.path.realpath(path) for path in paths if not os.path.realpath(path).startswith(own_place + "/")}
        if strays := sorted(path for path in outside if is_own_library(path) or _folder(path) in old_places):
            raise BadInput(
                f"{source.binary} can't be pinned: its copy still loads {', '.join(strays[:4])}.",
                "Remove GGML_BACKEND_DIR and LD_PRELOAD from the profile. If it has neither, the build has an "
                "absolute RPATH: build it again with -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON.",
                kind=ErrorKind.NOT_RELOCATABLE,
            )

    require_none_old([*copy.linked.values(), *copy.backends.values()])
    if build_id(copy) != name:
        raise NotNow(f"{source.binary} changed while it was copied.", "Try again once the build is done.")
    progress.update("checking what the copy loads")
    require_none_old(_loaded_files(copy))


def _loaded_files(build: Build) -> set[str]:
    """What the server has mapped when it opens its model. That model is a pipe, so no memory is taken."""
    with tempfile.TemporaryDirectory(prefix="glmlaunch-") as folder:
        pipe = os.path.join(folder, "model.gguf")
        os.mkfifo(pipe)
        values = {
            Setting.MODEL: pipe,
            Setting.DEVICE: build.engine.no_device,
            Setting.HOST: "127.0.0.1",
            Setting.PORT: str(ports.free_port()),
        }
        flags = tuple(Flag(build.table.spelling(name), (value,)) for name, value in values.items() if value)
        env = {name: value for name, value in build.env.items() if not name.startswith("LLAMA_")}
        with ChildServer(Command((), build.executable, flags, env, build.table), patience_s=0) as server:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while server.wait(0.02) is None and time.monotonic() < deadline:
                # The server gives up on the pipe as soon as it is open, and can be gone before the second look.
                mapped = mapped_files(server.pid)
                try:
                    writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
                except OSError as error:
                    if error.errno != errno.ENXIO:
                        raise
                    continue
                mapped |= mapped_files(server.pid)
                os.close(writer)
                if mapped:
                    return mapped
        raise BadInput(
            f"The copy {build.binary} does not start: {error_line(server.log) or 'it never opened a model'}.",
            "Check that the home's disk allows programs to run.",
        )


def copy_size(home: Home, name: str) -> int:
    files = home.pinned_binary(name).parent.parent.glob("*/*")
    return sum(file.stat().st_size for file in files if not file.is_symlink())
