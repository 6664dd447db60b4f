"""Whether a build and a model can do MTP together, known without reading a weight."""

import re

from glmlaunch.engine.build import Build
from glmlaunch.errors import ErrorKind, Mismatch
from glmlaunch.models.weights import Weights

_HEAD_TENSORS = ("nextn.eh_proj.weight", "nextn.enorm.weight", "nextn.hnorm.weight")
# A head of its own architecture, which draft-mtp drives without a graph_mtp class.
_STANDALONE_HEAD = "gemma4-assistant"


def mtp_problem(build: Build, head: Weights) -> Mismatch | None:
    """`head` is the draft model if there is one, else the model."""
    if head.architecture == _STANDALONE_HEAD:
        return None
    plain = "Use the rung with +none"
    layers = head.number("nextn_predict_layers")
    if layers < 1:
        return Mismatch(
            f"{head.path} has no MTP head.",
            f"{plain}, a GGUF that was converted with its head, or a head in --model-draft.",
            kind=ErrorKind.MTP_HEAD,
        )
    if missing := _missing_tensors(head, head.block_count - layers):
        return Mismatch(
            f"{head.path} declares an MTP head, but lacks its tensors: {', '.join(missing[:4])}.",
            f"{plain}, or a GGUF that was converted with its head.",
            kind=ErrorKind.MTP_HEAD,
        )
    graphs = build.mtp_architectures
    if graphs is not None and _letters(head.architecture) not in map(_letters, graphs):
        return Mismatch(
            f"{build.binary} has no MTP graph for {head.architecture}: it would load, then crash or never draft. "
            f"It has MTP for {', '.join(graphs) or 'no architecture'}.",
            f"{plain}, or a newer {build.engine.name}.",
            kind=ErrorKind.MTP_GRAPH,
        )
    return None


def _missing_tensors(head: Weights, block: int) -> list[str]:
    wanted = list(_HEAD_TENSORS)
    if head.architecture == "glm4moe":
        # Its head is an ordinary block as well. Other architectures shape theirs in their own ways.
        wanted += ["attn_norm.weight", "attn_output.weight", "ffn_gate_inp.weight", "ffn_down_exps.weight"]
    return [name for suffix in wanted if (name := f"blk.{block}.{suffix}") not in head.tensors]


def _letters(architecture: str) -> str:
    return re.sub(r"[-_.]", "", architecture)
