"""Files of earlier releases, brought up to date as they are read. No other module knows what those stored."""

import signal
from datetime import UTC, datetime
from pathlib import Path

from glmlaunch.core import secrets
from glmlaunch.core.flags import Flag, FlagTable
from glmlaunch.core.measurement import Invocation, Measurement
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Selection


def measurement(stored: Measurement, salt: str, table: FlagTable) -> Measurement:
    found = masked(stored, salt, table)
    changes: dict[str, object] = {"has_clear_secrets": found != stored}
    # Until 0.3 only a failure's message told that the server was killed.
    if (failure := found.failure) and failure.cause == "crash" and "SIGKILL" in failure.message:
        changes["failure"] = failure.model_copy(update={"signal": signal.SIGKILL.value})
    # Until 0.3 an audit could fail a launch for differing from a less precise one.
    if found.advisory and (fidelity := found.fidelity) and fidelity.failed and fidelity.against:
        others = [Rung.parse(word.partition("@")[0]) for word in fidelity.against.split()[:2] if word.count("/") == 2]
        if others and others[0].kv_bits < Rung.parse(found.rung).kv_bits:
            changes["fidelity"] = fidelity.model_copy(update={"failed": False})
    return found.model_copy(update=changes)


def masked(stored: Measurement, salt: str, table: FlagTable) -> Measurement:
    """0.1 stored variables and free text in clear, and 0.2 the secrets among a wrapper's words."""
    setup = stored.setup.sealed(salt, table).model_copy(update={"clear": {}})
    hidden = _hidden_values(stored, table)
    command = stored.command and Invocation(
        argv=tuple(secrets.without(hidden, word) for word in stored.command.argv),
        env=secrets.shown_env(stored.command.env),
    )
    failure = stored.failure and stored.failure.model_copy(
        update={"message": secrets.without(hidden, stored.failure.message)}
    )
    return stored.model_copy(update={"setup": setup, "command": command, "failure": failure})


def masked_log(stored: Measurement, log: str, table: FlagTable) -> str:
    return secrets.without(_hidden_values(stored, table), log)


def _hidden_values(stored: Measurement, table: FlagTable) -> list[str]:
    setup = stored.setup
    settings = [*setup.passed_flags, *(Flag(name, (value,)) for name, value in setup.env.items())]
    values = [value for each in settings if not secrets.is_flag_shown(each, table) for value in each.values]
    values += secrets.hidden_in(setup.wrapper)
    # A short value, such as a setting of 1024, also stands in innocent places.
    return [value for value in values if len(value) >= secrets.SHORTEST_TRACED and secrets.MASK not in value]


def selection(stored: Selection, path: Path) -> Selection:
    """Until 0.3 only the file's date told when a choice was made."""
    return stored if stored.chosen else stored.model_copy(update={"chosen": written(path)})


def written(path: Path) -> datetime:
    """For a file from before its kind stored its time."""
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)
