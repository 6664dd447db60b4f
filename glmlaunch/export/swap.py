"""A llama-swap configuration whose models start through `glmlaunch serve`, so that the gate still holds."""

import math
import os
import re
import shlex
from collections.abc import Sequence

import yaml

from glmlaunch.core.flags import Setting
from glmlaunch.core.secrets import is_key_name
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.errors import BadInput, GlmlaunchError
from glmlaunch.export.admitted import Entry, Export, admitted, comment, withheld_variables
from glmlaunch.home.operator import program
from glmlaunch.host import ports
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve
from glmlaunch.launch.timing import Timing

# The driver frees the last model's memory a moment after its process has gone.
_WAIT_S = 15
_LONGEST_DISPLAY_NAME = 128


def swap_config(launchers: Sequence[Launcher]) -> Export:
    """Of several profiles, those without an admitted rung are left out."""
    entries: list[Entry] = []
    warnings: list[str] = []
    refusals = []
    for launcher in launchers:
        try:
            found, left_out = admitted(launcher, entries, listens=False)
        except GlmlaunchError as error:
            refusals.append(error)
            warnings.append(error.message.splitlines()[0])
            continue
        entries += [entry for entry in found if _can_be_named(entry, left_out)]
        warnings += [*left_out, *_advice(found[0])]
    if not entries:
        raise refusals[0] if refusals else BadInput(warnings[0], "Add +SPEC to that rung in the profile.")
    slowest = max(map(Timing.of, {entry.launcher for entry in entries}), key=lambda timing: timing.ready_s)
    timeout = slowest.ready_s + _WAIT_S
    header = comment(
        "For llama-swap, written by `glmlaunch export llama-swap`. Each model passes the gate at every start.\n"
        f"healthCheckTimeout allows for {slowest.basis}."
    )
    models = {entry.model_id: _model(entry) for entry in entries}
    body = yaml.safe_dump({"healthCheckTimeout": timeout, "models": models}, sort_keys=False, width=math.inf)
    return Export(f"{header}\n{body}", entries, warnings)


def _can_be_named(entry: Entry, left_out: list[str]) -> bool:
    """A name whose speculation is open means one of its launches, and the others have no word of their own."""
    meant = assess(entry.launcher, resolve(entry.launcher, entry.target.typed)).target
    if meant.rung != entry.target.rung:
        left_out.append(f"{entry.target} is left out: `serve` takes its name to mean {meant.rung}.")
    return meant.rung == entry.target.rung


def _advice(entry: Entry) -> list[str]:
    profile, environ = entry.launcher.profile, entry.launcher.home.environ
    secret = sorted({API_KEY, *profile.private_variables} & environ.keys())
    advice = [f"llama-swap must have {name} in its environment." for name in (*secret, *profile.unset_secrets)]
    has_key = any(map(is_key_name, withheld_variables(entry))) or entry.command.value(Setting.API_KEY_FILE)
    if has_key and entry.command.value(Setting.API_PREFIX):
        advice.append("With --api-prefix, the health check needs the API key, which llama-swap does not send.")
    if _has_tls(entry):
        advice.append("llama-swap reaches the server at https://127.0.0.1, so it must trust a certificate for that.")
    return advice


def _has_tls(entry: Entry) -> bool:
    return bool(entry.command.value(Setting.CERTIFICATE))


def _model(entry: Entry) -> dict[str, object]:
    profile, home = entry.launcher.profile, entry.launcher.home
    # The profile reads these, and llama-swap may run where they are not set.
    names = sorted((profile.variables - profile.private_variables) & home.environ.keys())
    variables = [f"{name}={home.environ[name]}" for name in names]
    if home.environ.get(API_KEY_FILE) and API_KEY_FILE not in names:
        variables.append(f"{API_KEY_FILE}={os.path.abspath(os.path.expanduser(home.environ[API_KEY_FILE]))}")
    words = [
        *(("env", *variables) if variables else ()),
        *program(),
        *("serve", profile.name, entry.target.typed, "--home", str(home.path)),
        *("--wait", str(_WAIT_S), "--host", "127.0.0.1"),
        *(["--require-key"] if entry.access.has_key or entry.access.files else []),
    ]
    prefix = entry.command.value(Setting.API_PREFIX) or ""
    name = f"{profile.name} {entry.target.name or entry.target.rung}{entry.target.overlay.suffix}"
    return {
        "name": name[:_LONGEST_DISPLAY_NAME],
        "description": entry.description,
        "cmd": " ".join(map(_word, words)) + " --port ${PORT}",
        "proxy": ports.url("127.0.0.1", "${PORT}", _has_tls(entry), re.sub(r"[^\w/.~-]", _percent_encoded, prefix)),
    }


def _percent_encoded(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode())


def _word(text: str) -> str:
    """llama-swap drops comment lines, expands macros even in quotes, and only then splits by POSIX quoting."""
    if not text.isprintable():
        raise BadInput(f"llama-swap can't be given {text!r}: it has a line break or control code.", "Rename it.")
    return shlex.quote(text).replace("${", "$''{")
