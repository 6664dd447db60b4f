"""What ik_llama.cpp's `--dry-run` logs of its buffers, on the CPU and with a stand-in for the model.

A dry run allocates and clears the KV cache. So a long context is never run: its figures are the line through those
of two short ones.
"""

import json
import re
import tempfile
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Setting
from glmlaunch.engine import log as server_log
from glmlaunch.engine.ik.flags import COPYING, NO_PINNING
from glmlaunch.engine.ik.rungflags import read_rung
from glmlaunch.engine.ik.stand_in import write_stand_in
from glmlaunch.engine.llamacpp.projection import log_until
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.engine.server import private
from glmlaunch.errors import RunFailed
from glmlaunch.host.files import file_error

_STEP_TOKENS, _LONGEST_RUN, _LARGEST_KV_MIB = 1024, 8192, 1024
_DONE = "HTTP server listening"
_NEW_CONTEXT = "llama_init_from_model: n_ctx "
_BUFFER = re.compile(r": +\S+ +(\w+) buffer size = *([\d.]+) MiB")
_LATER_BLOCK_MOVED = re.compile(r"Tensor blk\.[1-9]\d*\.\S+_exps.* overridden to")
# With any of these a dry run would fill memory, or work on weights that are not there.
_LEFT_OUT = (
    *COPYING, Setting.LOCK_MEMORY, Setting.PROJECTOR, Setting.OVERRIDE_TENSOR, "--cpu-moe", "--validate-quants",
    "--mtp-requantize-output-tensor",
)  # fmt: skip


def projection_log(command: Command, timeout_s: float) -> str:
    if not command.table.get("--dry-run"):
        raise RunFailed("this build has no --dry-run.", "Update ik_llama.cpp, or probe the rung without a plan.")
    # Which block the build takes for --n-cpu-moe 1 tells its order, which its help has wrong.
    dry = command.without(_LEFT_OUT).with_values({"--n-cpu-moe": "1", Setting.GPU_LAYERS: "0"})
    dry = replace(dry, env=dry.env | {NO_PINNING: "1"}).with_flags(map(Flag, ("--dry-run", "--no-mmap", "--no-warmup")))
    has_mtp = "mtp" in (read_rung(command.values).spec_type or "")
    weights = {}
    try:
        with tempfile.TemporaryDirectory(prefix="glmlaunch-") as folder:
            for setting in (Setting.MODEL, Setting.DRAFT_MODEL):
                if model := command.value(setting):
                    stand_in = Path(folder, f"{setting}.gguf")
                    weights[setting] = _loaded_mib(write_stand_in(model, stand_in), has_mtp)
                    dry = dry.with_values({setting: str(stand_in)})
            buffers, log = _buffers(dry, timeout_s)
    except OSError as error:
        raise file_error("copy the model's header to", tempfile.gettempdir(), error) from None
    parts = buffers + Parts(weights=weights[Setting.MODEL], mtp=weights.get(Setting.DRAFT_MODEL, 0))
    return json.dumps([astuple(parts), bool(_LATER_BLOCK_MOVED.search(log))])


def parse_projection(log: str) -> Projection:
    sizes, moves_last = json.loads(log)
    parts = Parts(*sizes)
    return Projection((), parts, has_draft=bool(parts.mtp), moves_last=moves_last)


def _loaded_mib(tensors: dict[str, int], has_mtp: bool) -> float:
    """The blocks of an MTP head are loaded only for MTP."""
    unused = () if has_mtp else tuple(name.partition("nextn.")[0] for name in tensors if ".nextn." in name)
    return sum(size for name, size in tensors.items() if not name.startswith(unused)) / 2**20


def _buffers(dry: Command, timeout_s: float) -> tuple[Parts, str]:
    """The buffers at the command's context, and the log of one run."""
    log_at = cache(lambda ctx: _dry_run(dry.with_values({Setting.CONTEXT: str(ctx)}), timeout_s))
    # A context below the micro-batch would shrink the compute buffer.
    ctx, least = dry.number(Setting.CONTEXT, 0), max(dry.ubatch, _STEP_TOKENS)
    log = log_at(min(ctx, least))
    affordable = int(least * _LARGEST_KV_MIB / max(parse_buffers(log).kv, 1)) // _STEP_TOKENS * _STEP_TOKENS
    longest = max(min(affordable, _LONGEST_RUN), least + _STEP_TOKENS)
    if ctx <= longest:
        return parse_buffers(log_at(ctx)), log
    half = max(longest // 2, least)
    short, long = parse_buffers(log_at(half)), parse_buffers(log_at(longest))
    return long + (long - short) * ((ctx - longest) / (longest - half)), log


def _dry_run(command: Command, timeout_s: float) -> str:
    log, status = log_until(private(command), lambda log: _DONE in log, timeout_s)
    if status is None:
        return log
    if bad_argument := server_log.bad_argument(log):
        raise server_log.rejected(bad_argument)
    why = server_log.explain_exit(log, status, loaded=False).message
    raise RunFailed(f"{why.rstrip('.')}.", "Check the rung and the profile's flags, or probe it without a plan.")


def parse_buffers(log: str) -> Parts:
    """The first context is the model's, and later ones are the draft's."""
    own, _, draft = log.partition(_NEW_CONTEXT)[2].partition(_NEW_CONTEXT)
    return Parts(
        kv=_total(own, "KV"), compute=_total(own, "compute", "output"), mtp=_total(draft, "KV", "compute", "output")
    )


def _total(log: str, *kinds: str) -> float:
    return sum(float(size) for kind, size in _BUFFER.findall(log) if kind in kinds)
