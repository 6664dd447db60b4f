"""Who may use a server: where its API keys come from, and whether it may listen without one."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Role, Setting
from glmlaunch.core.profile import Profile, absolute
from glmlaunch.core.secrets import keys_in, listed_keys
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.errors import BadInput, ErrorKind, UnsetVariable
from glmlaunch.home import Home
from glmlaunch.home.unit_settings import KEY, may_exist, settings_file
from glmlaunch.host import ports
from glmlaunch.launch.launcher import Launcher
from glmlaunch.text import decode

CREDENTIAL = "api-key"


@dataclass(frozen=True)
class Access:
    """The keys of one launch. `command` gives them all to the server, and `files` are the key files in use.

    `lacking` names a secret that is meant to be there and that this process can't get. It stops a start. It does not
    stop a command that only prepares one, since the operator's shell need not hold the service's key.
    """

    command: Command
    files: tuple[str, ...]
    has_key: bool
    lacking: UnsetVariable | None


def access_of(home: Home, profile: Profile, command: Command) -> Access:
    """Raises for a key that is blank or absent, whatever the address."""
    keys = listed_keys(command.env.get(API_KEY, ""))
    files = tuple(dict.fromkeys(_key_files(home, profile, command)))
    passed, unreadable = [], []
    for file in files:
        if _is_pipe(file):
            # Reading a pipe would empty it. A key that nobody has keeps the server closed if it turns out blank.
            passed.append(file)
            keys = keys or [os.urandom(16).hex()]
        elif (found := _read_keys(file)) is None:
            unreadable.append(file)
        elif Path(file).read_bytes().split(b"\n") in ([*map(str.encode, found), *end] for end in ([], [b""])):
            passed.append(file)
        else:
            # The server would take a BOM, a CR or a space for a part of the key.
            keys += _as_variable(file, found)
    if keys and not passed and _clears_the_key(command.wrapper):
        raise wrapper_refusal(command)
    has_key = bool(keys or passed)
    lacking = _lacking(profile, command, unreadable, has_key=has_key)
    if not (has_key or lacking) and (API_KEY in home.environ or API_KEY in command.env):
        raise _refusal(f"{API_KEY} is set and holds no key.", "Give it the key, or unset it.")
    keyed = command.without([Setting.API_KEY_FILE])
    env = {name: value for name, value in keyed.env.items() if name not in (API_KEY, API_KEY_FILE)}
    keyed = replace(keyed, env=env | ({API_KEY: ",".join(dict.fromkeys(keys))} if keys else {}))
    flags = (Flag(command.table.spelling(Setting.API_KEY_FILE), (file,)) for file in passed)
    return Access(keyed.with_flags(flags), files, has_key, lacking)


def require_allowed(home: Home, profile: Profile, access: Access) -> None:
    """Refuse an address that other machines can reach, unless there is a key or the owner has opened it."""
    if expects_key(profile, access) or is_local(profile.host):
        return
    key_file = settings_file(home.environ, profile.name, KEY, user=True)
    give_key = f"Give it a key: set {API_KEY}, or write one into {key_file} (for a system unit, in /etc/glmlaunch.d)."
    if tools := tools_in(access.command):
        raise _refusal(
            f"With {', '.join(tools)} and no API key, anyone who can reach {profile.host} could run commands here.",
            f"{give_key}\nOr listen on 127.0.0.1. open_to_network does not apply to tools.",
        )
    if not profile.open_to_network:
        raise _refusal(
            f"{profile.name} would listen on {profile.host} without an API key, so anyone on the network could use it.",
            f"{give_key}\nOr, to leave it open, add this line at the top of {profile.path}: open_to_network = true",
        )


def require_startable(launcher: Launcher) -> None:
    """The same refusals by the profile alone, for a command that would otherwise give them after hours of work."""
    command = launcher.bare_command
    require_allowed(launcher.home, launcher.profile, access_of(launcher.home, launcher.profile, command))


def require_key(command: Command) -> None:
    """Of a command that `access_of` gave."""
    if API_KEY not in command.env and command.value(Setting.API_KEY_FILE) is None:
        raise _refusal("This launch must have an API key, and has none.", f"Set {API_KEY} where it is started.")


def require_environment(command: Command) -> None:
    """A probe needs its own key and its logging to reach the server."""
    if _clears_the_key(command.wrapper):
        raise wrapper_refusal(command)


def wrapper_refusal(command: Command) -> BadInput:
    return _refusal(
        f"The wrapper {command.wrapper[0]} does not pass {API_KEY} on, so the server would answer without a key.",
        "Change `wrapper` in the profile so that it keeps the environment: `env` without -i, or `sudo` with -E.",
    )


def _clears_the_key(wrapper: Sequence[str]) -> bool:
    """As far as its words tell. A probe finds out what a script does."""
    programs = set(map(os.path.basename, wrapper))
    if "sudo" in programs and not any(word == "-E" or word.startswith("--preserve-env") for word in wrapper):
        return True
    after_env = takewhile(lambda word: word.startswith("-") or word.isupper(), _after("env", wrapper))
    return any(word in ("-", "-i", "--ignore-environment") or word.endswith(API_KEY) for word in after_env)


def _after(program: str, words: Sequence[str]) -> Sequence[str]:
    return next((words[at + 1 :] for at, word in enumerate(words) if os.path.basename(word) == program), ())


def expects_key(profile: Profile, access: Access) -> bool:
    """Whether the server will have a key, if it starts at all."""
    return bool(access.has_key or access.files or key_variables(profile, access.command))


def is_local(host: str) -> bool:
    return all(map(ports.is_loopback, ports.hosts(host)))


def tools_in(command: Command) -> list[str]:
    """The flags that let a request run commands or reach other hosts."""
    return [name for name in command.table.with_role(Role.TOOLS) if command.is_on(name)]


def _key_files(home: Home, profile: Profile, command: Command) -> Iterator[str]:
    named = [*command.values(Setting.API_KEY_FILE), command.env.get(API_KEY_FILE)]
    yield from (os.path.join(command.cwd, path) for path in named if path)
    if API_KEY_FILE in home.environ and API_KEY_FILE not in profile.variables:
        if not home.environ[API_KEY_FILE].strip():
            raise _refusal(f"{API_KEY_FILE} is set and names no file.", "Give it the key file's path, or unset it.")
        yield absolute(home.environ[API_KEY_FILE], Path.cwd(), home.environ)
    if unit_file := _unit_key_file(home, profile.name):
        yield str(unit_file)


def _unit_key_file(home: Home, profile: str) -> Path | None:
    """The unit's credential. Where that is blank or absent, the file that it is meant to come from."""
    folder = home.environ.get("CREDENTIALS_DIRECTORY", "")
    credential = Path(folder, CREDENTIAL)
    if folder and credential.is_file() and credential.read_bytes().strip():
        return credential
    own, system = (settings_file(home.environ, profile, KEY, user=user) for user in (True, False))
    if os.path.lexists(own) and not folder.startswith("/run/credentials/"):
        return own
    # systemd before 247 passes no credential, so under it a file that we can't see may hold a key.
    is_unserved = not folder and "GLMLAUNCH_STOP_NOTE" in home.environ
    exists = may_exist(system) if is_unserved else os.path.lexists(system)
    return system if exists and not folder.startswith("/run/user/") else None


def _is_pipe(file: str) -> bool:
    return os.path.exists(file) and Path(file).is_fifo()


def _read_keys(file: str) -> list[str] | None:
    """None where this user may not read it."""
    try:
        os.stat(file)
        keys = keys_in(decode(Path(file).read_bytes(), file)) if os.path.isfile(file) else []
    except PermissionError:
        return None
    except OSError as error:
        raise _refusal(f"The key file {file} can't be read: {error.strerror}.", "Write the API key into it.") from None
    if not keys:
        raise _refusal(f"The key file {file} holds no key.", "Write the API key into it, or stop using the file.")
    return keys


def _as_variable(file: str, keys: list[str]) -> list[str]:
    if any(set(key) & set(',"') for key in keys):
        raise _refusal(
            f"The key file {file} has a key with a comma or a quote, which works only in a file of nothing but keys.",
            "Save it as plain UTF-8 with one key on each line and nothing else.",
        )
    return keys


def key_variables(profile: Profile, command: Command) -> list[str]:
    """The unset variables from which the profile takes an API key."""
    places = (API_KEY, command.table.spelling(Setting.API_KEY))
    return [name for name, place in profile.unset_secrets.items() if place in places]


def _lacking(profile: Profile, command: Command, unreadable: list[str], *, has_key: bool) -> UnsetVariable | None:
    """A key from elsewhere, such as a unit's credential, stands in for the one that the profile refers to."""
    covered = key_variables(profile, command) if has_key else []
    if unset := [name for name in profile.unset_secrets if name not in covered]:
        message = f"The profile takes a secret from {', '.join(unset)}, which is not set here, or is blank."
        return UnsetVariable(message, "Set it; for a service, in the unit's EnvironmentFile.")
    if unreadable and not has_key:
        return UnsetVariable(
            f"The API key is in {unreadable[0]}, which this user may not read.",
            f"Set {API_KEY}, or start the server through its unit. A unit passes that file on from systemd 247.",
            kind=ErrorKind.API_KEY,
        )
    return None


def _refusal(message: str, hint: str) -> BadInput:
    return BadInput(message, hint, kind=ErrorKind.API_KEY)
