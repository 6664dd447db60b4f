"""The person whose home it is, also when they call through sudo."""

import contextlib
import os
import pwd
import shlex
import sys
import sysconfig
from collections.abc import Iterator, Sequence

from glmlaunch.core.profile import Profile
from glmlaunch.errors import ErrorKind, GlmlaunchError
from glmlaunch.home import Home

_WRITTEN_FOLDERS = ("measurements", "references", "selected", "builds")
_SET_BY_SYSTEMD = ("HOME", "USER", "LOGNAME", "PATH")


def owner(home: Home) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(home.path.stat().st_uid)
    except (OSError, KeyError):
        return None


def as_owner(home: Home) -> Home:
    """Under sudo, `~` in a profile still means the owner's folder."""
    account = owner(home)
    if os.geteuid() or not account or not account.pw_uid:
        return home
    return home.with_environment(home.environ | {"HOME": account.pw_dir, "USER": account.pw_name})


def program() -> list[str]:
    """How to start this very installation."""
    script = os.path.join(sysconfig.get_path("scripts"), "glmlaunch")
    return [script] if os.access(script, os.X_OK) else [sys.executable, "-m", "glmlaunch"]


def shell_variables(home: Home, profile: Profile) -> dict[str, str]:
    """What this shell gives to the profile, without what may not be shown."""
    names = profile.variables - profile.private_variables - set(_SET_BY_SYSTEMD)
    return {name: home.environ[name] for name in sorted(names) if name in home.environ}


@contextlib.contextmanager
def operating(home: Home, profile: str | None, words: Sequence[str]) -> Iterator[None]:
    """Around a command that may need root. `words` are that command's.

    A denial gets the exact line for sudo, which forgets PATH, the home and the variables.
    What root writes into the home goes to its owner, who must be able to go on without sudo.
    """
    if not os.geteuid():
        # sudo keeps a strict umask, and the unit's user must read a choice or a record the moment it is written.
        os.umask(0o022)
    try:
        yield
    except GlmlaunchError as error:
        if error.kind == ErrorKind.DENIED:
            error.hint = f"Run it as root: {_sudo_line(home, profile, words)}"
        raise
    finally:
        _return_files(home)


def _sudo_line(home: Home, profile: str | None, words: Sequence[str]) -> str:
    variables = {}
    with contextlib.suppress(GlmlaunchError):
        variables = shell_variables(home, home.profile(profile)) if profile else {}
    own = list(words[: words.index("--")] if "--" in words else words)
    # What follows -- can hold a key.
    rest = " -- FLAGS" if "--" in words else ""
    place = [] if any(word.startswith("--home") for word in own) else ["--home", str(home.path)]
    env = ["env", *(f"{name}={value}" for name, value in variables.items())] if variables else []
    return shlex.join(["sudo", *env, *program(), *own, *place]) + rest


def _return_files(home: Home) -> None:
    account = owner(home)
    if os.geteuid() or not account or not account.pw_uid:
        return
    for name in _WRITTEN_FOLDERS:
        # By descriptor and without following links, since the owner can change the tree meanwhile.
        with contextlib.suppress(OSError):
            for _, folders, files, descriptor in os.fwalk(home.path / name):
                for entry in (".", *folders, *files):
                    status = os.stat(entry, dir_fd=descriptor, follow_symlinks=False)
                    if status.st_uid == 0 and (entry not in files or status.st_nlink == 1):
                        os.chown(entry, account.pw_uid, account.pw_gid, dir_fd=descriptor, follow_symlinks=False)
