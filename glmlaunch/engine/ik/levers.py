"""The fork's own speed settings that are worth a trial. `-mla` is not among them: its default is its fastest mode."""

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag, Lever, Setting
from glmlaunch.host.memory import ram_capacity
from glmlaunch.models.weights import Weights

# A copy of the weights can't be paged in from disk, so it must leave room for everything else.
_RAM_FOR_A_COPY = 1.15


def levers(command: Command, model: Weights, *, on_gpu: bool, is_copied: bool) -> list[Lever]:
    """`is_copied` says that the launch holds its weights in RAM as it is."""
    needed_mib = sum(model.tensors.values()) / 2**20 * _RAM_FOR_A_COPY + command.prompt_cache_mib
    can_copy = is_copied or needed_mib <= ram_capacity().resident_mib
    # It merges a block's two tensors only where they are of one type.
    gates = (name for name in model.tensors if name.endswith(".ffn_gate_exps.weight"))
    can_merge = any(model.tensors[name] == model.tensors.get(name.replace("_gate_", "_up_")) for name in gates)
    has_large_attention = bool(model.number("attention.kv_lora_rank")) or command.is_off(Setting.FLASH_ATTENTION)
    offers = {
        # A GPU can't take over most repacked types, so beside one the prompt would be processed on the CPU.
        Lever("repack", Flag("--run-time-repack")): can_copy and not on_gpu,
        Lever("merge-experts", Flag("--merge-up-gate-experts")): can_copy and can_merge,
        # It caps the attention's buffer at so many MiB, which leaves more of a GPU to the experts.
        Lever("attention-batch", Flag("--attention-max-batch", ("512",))): on_gpu and has_large_attention,
    }
    helpful = (lever for lever, can_help in offers.items() if can_help and command.table.get(lever.flag.name))
    return [lever for lever in helpful if command.value(lever.flag.name) is None]
