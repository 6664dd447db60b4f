"""What ik_llama.cpp's `--dry-run` logs of its buffers, on the CPU.

A dry run reads no weight, but it does allocate and clear the KV cache. So a long context is never run: its figures
are the line through those of two short ones.
"""

import json
import re
import time
from dataclasses import astuple

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.engine import log as server_log
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.engine.server import ChildServer, private
from glmlaunch.errors import RunFailed

_LONGEST_RUN = 8192
_DONE = "HTTP server listening"
_NEW_CONTEXT = "llama_init_from_model: n_ctx "
_BUFFER = re.compile(r": +\S+ +(?:(\w+) )?buffer size = *([\d.]+) MiB")


def projection_log(command: Command, timeout_s: float) -> str:
    ctx = command.number(Setting.CONTEXT, 0)
    if ctx <= _LONGEST_RUN:
        return json.dumps(astuple(_dry_run(command, ctx, timeout_s)))
    half = _LONGEST_RUN // 2
    short, long = _dry_run(command, half, timeout_s), _dry_run(command, _LONGEST_RUN, timeout_s)
    return json.dumps(astuple(long + (long - short) * ((ctx - _LONGEST_RUN) / half)))


def parse_projection(log: str) -> Projection:
    parts = Parts(*json.loads(log))
    return Projection((), parts, has_draft=bool(parts.mtp))


def _dry_run(command: Command, ctx: int, timeout_s: float) -> Parts:
    if not command.table.get("--dry-run"):
        raise RunFailed("this build has no --dry-run.", "Update ik_llama.cpp, or just probe.")
    # A mapped model is read whole even in a dry run. Memory that is only reserved is not touched, unless locked.
    touching = [Setting.LOCK_MEMORY, Setting.RUN_TIME_REPACK, Setting.PROJECTOR, "--transparent-huge-pages"]
    dry = private(command).without(touching).with_values({Setting.CONTEXT: str(ctx)})
    dry = dry.with_flags(map(Flag, ("--dry-run", "--no-mmap", "--no-warmup")))
    deadline, status = time.monotonic() + timeout_s, None
    with ChildServer(dry, patience_s=0) as server:
        while _DONE not in server.log and status is None and time.monotonic() < deadline:
            status = server.wait(0.01)
    if _DONE in server.log:
        return parse_buffers(server.log)
    if bad_argument := server_log.bad_argument(server.log):
        raise server_log.rejected(bad_argument)
    why = server_log.explain_exit(server.log, status, loaded=False).message if status else "its dry run did not end"
    raise RunFailed(f"{why.rstrip('.')}.", "Check the rung and the profile's flags, or just probe.")


def parse_buffers(log: str) -> Parts:
    """The first context is the model's. Later ones, and weights loaded after it, are the draft's."""
    loading, _, rest = log.partition(_NEW_CONTEXT)
    own, _, draft = rest.partition(_NEW_CONTEXT)
    return Parts(
        weights=_total(loading, ""),
        kv=_total(own, "KV"),
        compute=_total(own, "compute", "output"),
        mtp=_total(own, "") + _total(draft, "KV", "compute", "output"),
    )


def _total(log: str, *kinds: str) -> float:
    return sum(float(size) for kind, size in _BUFFER.findall(log) if kind in kinds)
