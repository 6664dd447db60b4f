"""What a server's log says: buffer sizes, and why it failed.

Function names differ by build, so match fragments. ik_llama.cpp has kept most of these lines.
"""

import re
import signal

from glmlaunch.core.measurement import Failure
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.text import mib

_BUFFER = re.compile(r"(\w+): +(\S+) +(?:(\w+) )?buffer size = *([\d.]+) MiB")
_NEW_CONTEXT = re.compile(r"constructing llama_context|llama_init_from_model: n_ctx +=")
_ASKED = (
    (re.compile(r"allocating ([\d.]+) MiB on device"), 1.0),
    (re.compile(r"attempted to allocate +([\d.]+) MB"), 1.0),
    (re.compile(r"(?:buffer|allocation) of size (\d+)"), 2.0**-20),
)
_ON_HOST = re.compile(
    r"insufficient memory|allocate (CPU\w*|\w+_Host) buffer|cpu_buffer_type_alloc|bad_alloc|Cannot allocate memory"
)
_NO_MEMORY = re.compile(r"out of memory|OutOfDeviceMemory|cudaMalloc failed|failed to allocate|" + _ON_HOST.pattern)
# In order: a failed MTP context logs the failed buffer inside it first.
_ALLOCATIONS = (
    ("mtp-context", "failed to create MTP context", "the MTP context could not be created"),
    ("kv-cache", "failed to allocate buffer for (kv|rs) cache", "the KV cache could not be allocated"),
    ("weights", r"unable to allocate \S+ buffer", "the weights could not be allocated"),
    ("compute-buffer", "failed to allocate (compute|graph)", "the compute buffer could not be allocated"),
)
_ERROR = re.compile(r"^\S* ?E |GGML_ASSERT|^error|\berror( loading model)?:|what\(\):|\.(cpp|cuh?|c|h|hpp):\d+: ")
# ik_llama.cpp marks no line as an error. Its reason is the line before these, and it then aborts while it cleans up.
_FORK_GAVE_UP = re.compile(r"(?m)^(.*)\n(?:.*: failed to load model\n)?llama_init_from_gpt_params: error: ")
_GENERIC = re.compile(r"exiting due to|cleaning up|failed to (load model|create context)(?!:)|Function not implemented")
# Harmless flags cause those after the first line, so a record of them would outweigh passes that had good values.
_BAD_ARGUMENT = re.compile(
    r"^error(?: while handling (?:argument|environment variable)|: (?:invalid|unknown) (?:argument|parameter)).*"
    r"|the supplied chat template is not supported|chat template parsing error.*|static assets path not found.*"
    r"|failed to parse (?:(?:web)?ui config|MCP config JSON)",
    re.MULTILINE | re.IGNORECASE,
)
WORKER_LOST = "Remote RPC server crashed"
PORT_TAKEN = "couldn't bind "
SLOW_ATTENTION = "no FlashAttention vector kernel compiled"


def device_buffers(log: str) -> dict[str, float]:
    """MiB by buffer type, such as CUDA0."""
    totals: dict[str, float] = {}
    for context in _NEW_CONTEXT.split(log):
        reserved = set()
        for function, device, kind, size in _BUFFER.findall(context):
            # Every context reserves its compute buffer again later, in lines that don't say whose it is.
            if kind != "compute" or (function, device) not in reserved:
                totals[device] = totals.get(device, 0) + float(size)
            if kind == "compute":
                reserved.add((function, device))
    return totals


def bad_argument(log: str) -> str | None:
    found = _BAD_ARGUMENT.search(log)
    return found[0].strip()[:300] if found else None


def rejected(problem: str) -> BadInput:
    """`problem` comes from `bad_argument`."""
    return BadInput(
        f"llama-server rejects its command: {problem}", "Correct that flag's value.", kind=ErrorKind.BAD_FLAG
    )


def allocation_failure(log: str) -> Failure | None:
    errors = _last_lines(log)
    named = _named_allocation(errors)
    if not (_NO_MEMORY.search(errors) or (named and named[0] != "mtp-context")):
        return Failure(cause=named[0], message=f"{named[1]}: {error_line(errors)}") if named else None
    cause, message = named or _named_allocation(_guess_failed_buffer(log)) or ("out-of-memory", "it ran out of memory")
    asked = next((float(found[1]) * scale for rule, scale in _ASKED if (found := rule.search(errors))), None)
    on_host = bool(_ON_HOST.search(errors))
    if asked:
        message += f" ({mib(asked)} of {'RAM' if on_host else 'VRAM'} asked)"
    return Failure(cause=cause, message=message, asked_mib=asked and round(asked, 2), on_host=on_host)


def _named_allocation(errors: str) -> tuple[str, str] | None:
    return next(((cause, message) for cause, pattern, message in _ALLOCATIONS if re.search(pattern, errors)), None)


def _guess_failed_buffer(log: str) -> str:
    """Older builds crash before their logger has named the buffer. It is the one after the last that they got."""
    _, *contexts = _NEW_CONTEXT.split(log)
    got = {kind for _, _, kind, _ in _BUFFER.findall(contexts[0])} if len(contexts) == 1 else set()
    if got == {"output"}:
        return "failed to allocate buffer for kv cache"
    return "failed to allocate compute" if "KV" in got and "compute" not in got else ""


def explain_exit(log: str, status: int, *, loaded: bool) -> Failure:
    """Why a server ended by itself. `status` is negative for a signal."""
    if failure := allocation_failure(log):
        return failure
    reason = error_line(_last_lines(log))
    if not loaded and (gave_up := _FORK_GAVE_UP.search(_last_lines(log))):
        return Failure(cause="load", message=f"the server could not load the model: {reason or gave_up[1][:300]}")
    ending = f"ended with {_signal_name(-status)}" if status < 0 else f"exited with status {status}"
    message = f"the server {ending}{f': {reason}' if reason else ''}"
    if status == -signal.SIGKILL:
        message = "the server was killed (SIGKILL), as the kernel does when RAM runs out"
    cause = "crash" if status < 0 or loaded else "load"
    return Failure(cause=cause, message=message, signal=-status if status < 0 else None)


def _last_lines(log: str) -> str:
    # The server goes on when it cannot lock host memory, so that warning explains no failure.
    return "\n".join(line for line in log.splitlines()[-300:] if not re.search("pinned memory|cuda_host_malloc", line))


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def error_line(log: str) -> str:
    """The first error that says more than that something failed."""
    for line in log.splitlines():
        if _ERROR.search(line) and not _GENERIC.search(line):
            return re.sub(r"^(\S* ?E |/\S*/)", "", line).strip()[:300]
    return ""
