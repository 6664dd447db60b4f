"""Why a unit last stopped."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.errors import Mismatch, NotNow, Refused
from glmlaunch.host.systemd import UnitState

# systemd forgets how a run ended when it starts the next, so the unit notes it in its cache folder.
NOTE_NAME = "last-stop"
NOTE_VARIABLE = "GLMLAUNCH_STOP_NOTE"
_GATE_EXITS = {
    Refused.exit_code: ("refused", "refused: the launch is unmeasured, known to fail, or badly set up (exit 2)"),
    Mismatch.exit_code: ("refused", "refused: the build or the model is not the measured one (exit 3)"),
    NotNow.exit_code: ("unavailable", "a port, memory, file or worker that it needs was unavailable (exit 75)"),
}
_CODES = {"1": "exited", "2": "killed", "3": "dumped"}
_FIRST_SYSTEMD_EXIT = 200
# The last two are Ctrl-C and a terminal that was closed.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Stop:
    """How a unit last stopped. `cause` is refused, unavailable, oom, crash, hung, timeout, setup or stopped."""

    cause: str
    message: str
    ago_s: float | None = None


@dataclass(frozen=True)
class Note:
    """What a unit noted when it last stopped: the arguments of `explain`, and when."""

    ending: tuple[str, str, str]
    time: float


def read_note(folder: Path) -> Note | None:
    path = folder / NOTE_NAME
    try:
        result, code, status = (*path.read_text(errors="replace").split(), "", "", "")[:3]
        return Note((result, code, status), path.stat().st_mtime) if result else None
    except OSError:
        return None


def last_stop(state: UnitState) -> Stop | None:
    place = state.environment.get(NOTE_VARIABLE)
    note = read_note(Path(place).parent) if place else None
    noted, ago_s = (note.ending, max(time.time() - note.time, 0)) if note else (("", "", ""), None)
    has_ended = not state.pid and state["ExecMainCode"] in _CODES
    ending = (state["Result"], _CODES.get(state["ExecMainCode"], ""), state["ExecMainStatus"])
    if has_ended:
        # A run that systemd could not set up leaves no note.
        ago_s = ago_s if ending[1] != "exited" or ending[2] == noted[2] else None
    elif state["Result"] not in ("success", "") and not state.pid:
        ending, ago_s = (state["Result"], "", ""), None
    elif noted[0]:
        ending = noted
    else:
        return None
    cause, message = explain(*ending)
    if has_ended and cause in ("refused", "unavailable") and state["StatusText"].startswith("Refused: "):
        message = f"refused with exit {ending[2]}: {state['StatusText'].removeprefix('Refused: ')}"
    elif has_ended and state["StatusText"].startswith("Failed: ") and cause in ("timeout", "stopped"):
        message = state["StatusText"].removeprefix("Failed: ")
    return Stop(cause, message, ago_s)


def explain(result: str, code: str, status: str, *, was_up: bool = False) -> tuple[str, str]:
    """The cause and its words, from systemd's $SERVICE_RESULT, $EXIT_CODE and $EXIT_STATUS.

    A server that `was_up` exits with 1 only at a second signal to stop, and times out only when it is being stopped.
    """
    number = int(status) if status.isdecimal() else None
    if result == "oom-kill":
        return "oom", "the kernel's OOM killer ended it: RAM ran out"
    if was_up and (result == "timeout" or (code, number) == ("exited", 1)):
        return "stopped", "it was told to stop, and was ended before it had finished its work"
    if result == "timeout":
        return "timeout", "it did not start or stop in time"
    if code == "exited" and number in _GATE_EXITS:
        return _GATE_EXITS[number]
    if code == "exited" and number and number >= _FIRST_SYSTEMD_EXIT:
        return "setup", f"systemd could not set the process up (status {number})"
    if code in ("killed", "dumped"):
        name = signal.Signals(number).name if number in set(signal.Signals) else f"SIG{status}"
        if name not in (each.name for each in _STOP_SIGNALS):
            return "crash", f"crashed or was killed: {name}"
    elif code == "exited" and number not in (0, *(128 + each for each in _STOP_SIGNALS)):
        return "crash", f"crashed: the server exited with status {status}"
    if not code and result != "success":
        return "setup", f"systemd could not start it ({result})"
    return "stopped", "it was told to stop" if result == "success" else "it was stopped before it had made a token"


def explain_exit(status: int, *, was_up: bool) -> tuple[str, str]:
    """`explain`, from a status of wait(2)."""
    code = os.waitstatus_to_exitcode(status)
    return explain("success", "killed" if code < 0 else "exited", str(abs(code)), was_up=was_up)
