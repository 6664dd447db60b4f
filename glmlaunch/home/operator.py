"""The person whose home it is, also when they call through sudo."""

import contextlib
import os
import pwd
import shlex
import sys
import sysconfig
from collections.abc import Iterator, Sequence

from glmlaunch.core import roles
from glmlaunch.core.flags import spelled
from glmlaunch.core.profile import Profile
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.host.systemd import DENIED
from glmlaunch.service.managed import with_environment

_WRITTEN_FOLDERS = ("measurements", "selected", "builds")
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
    return with_environment(home, home.environ | {"HOME": account.pw_dir, "USER": account.pw_name})


def program() -> list[str]:
    """How to start this very installation."""
    script = os.path.join(sysconfig.get_path("scripts"), "glmlaunch")
    return [script] if os.access(script, os.X_OK) else [sys.executable, "-m", "glmlaunch"]


def secret_variables(profile: Profile, environ: dict[str, str]) -> set[str]:
    """Those of the profile's variables that are named like a secret, or that end up in one."""
    layers = [profile.args, *(named.args for named in profile.rungs.values())]
    flags = [flag for args in layers for repeats in args.values() for flag in repeats]
    secrets = [value for flag in flags if spelled(flag.name) in roles.SECRET_FLAGS for value in flag.values]
    secrets += [value for name, value in profile.env.items() if roles.is_secret_variable(name)]
    return {
        name
        for name in profile.variables
        if roles.is_secret_variable(name)
        or name in profile.unset_secrets
        or (environ.get(name) and any(environ[name] in secret for secret in secrets))
    }


def shell_variables(home: Home, profile: Profile) -> dict[str, str]:
    """What this shell gives to the profile, without secrets."""
    names = profile.variables - secret_variables(profile, home.environ) - set(_SET_BY_SYSTEMD)
    return {name: home.environ[name] for name in sorted(names) if name in home.environ}


@contextlib.contextmanager
def operating(home: Home, profile: str, words: Sequence[str]) -> Iterator[None]:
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
        if error.kind == DENIED:
            error.hint = f"Run it as root: {_sudo_line(home, profile, words)}"
        raise
    finally:
        _return_files(home)


def _sudo_line(home: Home, profile: str, words: Sequence[str]) -> str:
    variables = {}
    with contextlib.suppress(GlmlaunchError):
        variables = shell_variables(home, home.profile(profile))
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
