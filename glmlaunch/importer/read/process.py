"""A running llama-server."""

import os
import re

import psutil

from glmlaunch.errors import BadInput
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Container, Invocation
from glmlaunch.importer.read.unknowns import MARKER
from glmlaunch.importer.read.wrappers import starts_server

_NUMA_OPTIONS = {"interleave": "--interleave", "bind": "--membind", "prefer": "--preferred", "local": "--localalloc"}
_FIND_IT = "`pgrep -a llama-server` lists the running servers."


def running_command(pid: int, context: Context) -> Invocation:
    place = Place(f"process {pid}")
    try:
        process = psutil.Process(pid)
        words, env, folder, program = process.cmdline(), process.environ(), process.cwd(), process.exe()
        wrapper = (*_scheduling(process), *_memory_policy(place, pid, context))
        contained = not os.path.samefile(f"/proc/{pid}/root", "/")
        if not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
            context.guard = "a network namespace of its own"
        elif "INVOCATION_ID" in env and env.get("SYSTEMD_EXEC_PID") == str(pid):
            context.guard = "whatever limits its unit sets, which can't be seen from the process"
        replaced = os.readlink(f"/proc/{pid}/exe").endswith(" (deleted)")
    except (psutil.AccessDenied, PermissionError):
        raise BadInput(f"Process {pid} belongs to another user.", "Import it as that user, or with sudo.") from None
    except (psutil.Error, OSError, ValueError, OverflowError):
        raise BadInput(f"There is no process {pid}.", _FIND_IT) from None
    env = {name: value for name, value in env.items() if not MARKER.search(name + value)}
    container = Container("") if contained else None
    invocation = Invocation((program, *words[1:]), place, env, folder, wrapper, container, is_running=True)
    named = Invocation(tuple(words), place, env)
    if not words or not program or not (starts_server(invocation) or (words[0] and starts_server(named))):
        raise BadInput(f"Process {pid} is not llama-server.", _FIND_IT)
    if contained:
        context.warn(place, "It runs in a container, so its paths are not this machine's.")
    if replaced:
        context.warn(place, "Its binary has been replaced or removed since it started.")
    return invocation


def _scheduling(process: psutil.Process) -> tuple[str, ...]:
    """Wrappers are gone once they have executed the server, but some leave a trace."""
    ours = psutil.Process()
    words: tuple[str, ...] = ()
    if process.nice() != ours.nice():
        words += ("nice", "-n", str(process.nice()))
    if (cpus := process.cpu_affinity()) and cpus != ours.cpu_affinity():
        words += ("taskset", "-c", ",".join(map(str, cpus)))
    return words


def _memory_policy(place: Place, pid: int, context: Context) -> tuple[str, ...]:
    """The first mapping is the program's own, which has the policy of the whole process."""
    try:
        with open(f"/proc/{pid}/numa_maps", errors="replace") as file:
            policy = re.split(r" (?!\(many\))", file.readline().strip())[1]
    except (FileNotFoundError, IndexError):  # A kernel without NUMA.
        return ()
    mode, _, nodes = policy.partition(":")
    if mode in _NUMA_OPTIONS:
        return "numactl", _NUMA_OPTIONS[mode] + (f"={nodes}" if nodes else "")
    if mode != "default":
        context.leave_out(place, f"the memory policy {policy}; add numactl to the profile's wrapper")
    return ()
