"""The profile that `up` works on: a new one, or the one that an earlier run wrote."""

import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from glmlaunch.core.flags import Flag, Role
from glmlaunch.core.profile import Profile, match_name
from glmlaunch.errors import BadInput
from glmlaunch.home import Home
from glmlaunch.home.unit_settings import KEY, settings_file
from glmlaunch.launch.access import access_of, is_local, key_variables
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.new_profile import binary_on_path, find_binary, init_profile, typed_model
from glmlaunch.models.hub import HubReference
from glmlaunch.progress import Progress


def default_name(model: str) -> str:
    """From a file's name, an address or `ORG/REPO:QUANT`."""
    model = re.sub(r"\?.*|/tree/.*", "", model) if "://" in model else model
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$|-gguf(?=:|$)", "", Path(model).name, flags=re.IGNORECASE)
    return re.sub(r"[^a-z0-9._]+", "-", stem.lower())[:48].strip("-._") or "model"


def profile_for(
    home: Home, typed: str, name: str | None, binary: str | None, flags: Sequence[Flag], progress: Progress
) -> str:
    """Write the profile, or check that the one of this name is what was asked for. `typed` is a model or a profile."""
    known = home.profile_names()
    named = None if name or os.path.isfile(typed) else match_name(typed, known)
    if not (found := named or match_name(name or default_name(typed), known)):
        binary = binary or binary_on_path(home)
        path, notes = init_profile(
            home, name or default_name(typed), binary, typed, flags, progress, warns_of_key=False
        )
        for note in (f"Wrote {path}", *notes):
            progress.note(note)
        return path.stem
    profile = home.profile(found)
    # A repository's name without a quant still means the one that this profile took from it.
    is_kept = named or ((hub := HubReference.parse(typed, home.environ)) and hub.may_mean(profile.model, home.environ))
    files = {} if is_kept else {"model": (typed_model(home, typed, progress).path, profile.model)}
    if binary:
        files["binary"] = find_binary(binary, home), profile.binary
    for what, (asked, has) in files.items():
        if os.path.realpath(asked) != os.path.realpath(has):
            raise _differs(profile, f"has another {what}: {has}", f"change `{what}`")
    _require_flags(home, profile, flags)
    return profile.name


def _require_flags(home: Home, profile: Profile, flags: Sequence[Flag]) -> None:
    """The same command can be run again, but no profile is ever rewritten. The address holds for one run."""
    own = Launcher(home, profile).bare_command
    for flag in flags:
        is_exempt = own.table.spec(flag.name).has(Role.OWNED | Role.SECRET)
        if (
            not is_exempt
            and Launcher(home, profile, flags=[flag]).bare_command.values(flag.name)[-1:] != own.values(flag.name)[-1:]
        ):
            raise _differs(profile, f"was not written with this {flag.name}", "put the flag under [args]")


def _differs(profile: Profile, how: str, remedy: str) -> BadInput:
    hint = f"Choose a new profile with --name, or {remedy} in {profile.path}."
    return BadInput(f"The profile {profile.name} {how}.", hint)


def provide_key(launcher: Launcher, progress: Progress, *, for_unit: bool) -> None:
    """Make an API key for a server that other machines could reach without one. A unit does not see this shell's."""
    home, profile = launcher.home, launcher.profile
    access = access_of(home, profile, launcher.bare_command)
    # This is better known now than after the tune.
    if access.lacking and not for_unit:
        raise access.lacking
    if is_local(profile.host) or profile.open_to_network:
        return
    if access.files or key_variables(profile, access.command) or (access.has_key and not for_unit):
        return
    path = settings_file(home.environ, profile.name, KEY, user=True)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{secrets.token_hex(24)}\n")
    progress.note(f"Other machines can reach {profile.host}, so clients need an API key. A new one is in {path}")
