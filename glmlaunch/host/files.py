"""Writes that happen whole or not at all, and a file's identity."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow

Signature = list[int]


def signature(path: str | Path) -> Signature:
    """Changes whenever the content can have; ctime is the part that nobody can set back."""
    stat = os.stat(path)
    return [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def text_or_empty(path: str | Path) -> str:
    """For the kernel's files, any of which can be absent or hidden from this user."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def listing(folder: Path) -> list[str]:
    """The sorted names in a folder, which need not exist."""
    with file_errors("read", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


def replace_file(path: Path, data: bytes, *, durable: bool = True, like: Path | None = None) -> None:
    """Write `path`, or leave what was there. It gets the owner and the permissions of the file that it is `like`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if like else 0o666)) as file:
            if like:
                os.fchown(file.fileno(), like.stat().st_uid, like.stat().st_gid)
                shutil.copystat(like, temporary)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        _sync_folder(path.parent)


def create_file(path: Path, data: bytes) -> None:
    """Write a new file, or raise FileExistsError. It has no name until it is whole, so a kill leaves nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with open(os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.link(f"/proc/self/fd/{file.fileno()}", path.name, dst_dir_fd=folder, follow_symlinks=True)
        _sync_folder(path.parent)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EPERM, errno.EXDEV, errno.ENOENT):
            raise
        # NFS and FAT have no unnamed files.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        replace_file(path, data)
    finally:
        os.close(folder)


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def file_error(action: str, path: object, error: OSError) -> GlmlaunchError:
    """An OSError as a refusal. `action` is a verb such as `read` or `write`."""
    message = f"Can't {action} {path}: {error.strerror or error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return NotNow(message, "Free some space, then try again.", kind=ErrorKind.DISK_FULL)
    return BadInput(message, "Check the path, and that this user has access to it.", kind=ErrorKind.FILE)


@contextlib.contextmanager
def file_errors(action: str, path: object = None) -> Iterator[None]:
    """Raises `file_error` for an OSError in its block. Without `path`, it names the file that the error names."""
    try:
        yield
    except OSError as error:
        raise file_error(action, path or error.filename, error) from None
