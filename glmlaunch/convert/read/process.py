"""A running llama-server."""

import os

import psutil

from glmlaunch.convert.read.context import Context
from glmlaunch.convert.read.found import Place
from glmlaunch.convert.read.invocation import Container, Invocation
from glmlaunch.convert.read.unknowns import MARKER
from glmlaunch.convert.read.wrappers import starts_server
from glmlaunch.errors import BadInput

_FIND_IT = "`pgrep -a llama-server` lists the running servers."


def running_command(pid: int, context: Context) -> Invocation:
    place = Place(f"process {pid}")
    try:
        process = psutil.Process(pid)
        words, env, folder, program = process.cmdline(), process.environ(), process.cwd(), process.exe()
        wrapper = _wrapper(process)
        contained = not os.path.samefile(f"/proc/{pid}/root", "/")
        replaced = os.readlink(f"/proc/{pid}/exe").endswith(" (deleted)")
    except (psutil.AccessDenied, PermissionError):
        raise BadInput(f"Process {pid} belongs to another user.", "Import it as that user, or with sudo.") from None
    except (psutil.Error, OSError, ValueError, OverflowError):
        raise BadInput(f"There is no process {pid}.", _FIND_IT) from None
    env = {name: value for name, value in env.items() if not MARKER.search(name + value)}
    container = Container("") if contained else None
    invocation = Invocation((program, *words[1:]), place, env, folder, wrapper, container)
    named = Invocation(tuple(words), place, env)
    if not words or not program or not (starts_server(invocation) or (words[0] and starts_server(named))):
        raise BadInput(f"Process {pid} is not llama-server.", _FIND_IT)
    if contained:
        context.warn(place, "It runs in a container, so its paths are not this machine's.")
    if replaced:
        context.warn(place, "Its binary has been replaced or removed since it started.")
    context.leave_out(place, "any memory policy from numactl, which a process does not show")
    return invocation


def _wrapper(process: psutil.Process) -> tuple[str, ...]:
    """Wrappers are gone once they have executed the server, but some leave a trace."""
    ours = psutil.Process()
    words: tuple[str, ...] = ()
    if process.nice() != ours.nice():
        words += ("nice", "-n", str(process.nice()))
    if (cpus := process.cpu_affinity()) and cpus != ours.cpu_affinity():
        words += ("taskset", "-c", ",".join(map(str, cpus)))
    return words
