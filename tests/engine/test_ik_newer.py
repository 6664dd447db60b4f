"""What the tests' build of ik_llama.cpp can't show: what newer builds do, and what it does with GPUs."""

import pytest

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag
from glmlaunch.core.rung import Rung
from glmlaunch.engine.engines import IK
from glmlaunch.engine.expert_memory import is_locked
from glmlaunch.engine.ik.devices import parse_devices
from glmlaunch.engine.ik.helptext import read_flags
from glmlaunch.engine.ik.projection import _LATER_BLOCK_MOVED
from glmlaunch.engine.ik.rungflags import with_rung
from glmlaunch.engine.log import explain_exit
from glmlaunch.engine.projection import Parts, Projection
from glmlaunch.errors import BadInput
from glmlaunch.models.weights import Weights
from glmlaunch.planner.arithmetic import move_order, onto_devices

HELP = """
  -c,    --ctx-size N             context
         --n-cpu-moe N            layers
  -ctk,  --cache-type-k TYPE      K
  -ctv,  --cache-type-v TYPE      V
         --spec-type SPEC[:k=v,...]
                                  a stage
                                  types: none, draft, mtp, ngram-mod
"""


def speculation(rung, *flags):
    table = IK.flag_table(read_flags(HELP, ["-mtp"], lambda name, *_: f"legacy speculative option '{name}'"))
    return with_rung(Command((), "llama-server", flags, {}, table), Rung.parse(rung)).argv[9:]


def test_mtp_is_a_stage_where_the_help_says_so():
    assert speculation("512/0/f16+mtp3") == ["--spec-type", "mtp:n_max=3,p_min=0"]


def test_a_profiles_flags_move_into_their_stages():
    flags = Flag("--draft-p-min", ("0.5",)), Flag("--spec-ngram-size-n", ("8",))
    assert speculation("512/0/f16+mtp+ngram-mod", *flags)[1::2] == ["ngram-mod:ngram_size_n=8", "mtp:n_max=2,p_min=0.5"]


def test_a_stage_that_the_help_lacks_is_refused():
    with pytest.raises(BadInput, match="ngram-simple"):
        speculation("512/0/f16+ngram-simple")


def test_cards_are_read_from_the_log():
    log = "  Device 1: Big Card, compute capability 12.0, VMM: yes, VRAM: 32000 MiB\n"
    log += "using device CUDA1 - 31000 MiB free"
    assert [tuple(card)[:4] for card in parse_devices(log)] == [("CUDA1", "Big Card", 32000, 31000)]


def test_an_ngram_stage_has_its_own_lengths():
    flags = Flag("--spec-ngram-n-max", ("64",)), Flag("--spec-ngram-n-min", ("8",)), Flag("--draft-min", ("1",))
    stages = speculation("512/0/f16+mtp+ngram-mod", *flags)[1::2]
    assert stages == ["ngram-mod:n_min=8,n_max=64", "mtp:n_max=2,p_min=0,n_min=1"]


def model(expert_mib=1, **numbers):
    """A dense block, six with experts, and an MTP head."""
    tensors = {f"blk.{n}.ffn_{kind}_exps.weight": expert_mib * 2**20 for n in range(1, 8) for kind in ("up", "gate")}
    numbers = {"block_count": 8, "nextn_predict_layers": 1} | numbers
    return Weights((), {"general.architecture": "a"} | {f"a.{key}": value for key, value in numbers.items()}, tensors)


def test_the_order_is_told_by_the_block_that_a_dry_run_moves():
    line = "Tensor blk.{}.ffn_up_exps.weight (size = 0.25 MiB) buffer type overridden to CPU"
    assert [bool(_LATER_BLOCK_MOVED.search(line.format(block))) for block in (0, 1, 90)] == [False, True, True]


@pytest.mark.parametrize(
    ("moves_last", "cards", "n_cpu_moe", "blocks"),
    [
        (False, [1], 3, {1, 2}),
        (True, [1], 3, {4, 5, 6}),
        (False, [1], "all", {1, 2, 3, 4, 5, 6, 7}),
        (True, [1], "all", {1, 2, 3, 4, 5, 6}),
        (False, [1, 1], 4, {2, 3, 6, 7}),
        (True, [3, 1], 4, {3, 4, 5, 7}),
        (True, [1, 1], "all", {1, 2, 3, 4, 5, 6}),
    ],
)
def test_the_forecast_moves_the_blocks_that_the_build_does(moves_last, cards, n_cpu_moe, blocks):
    # Each block has a size of its own power of two, so a sum names its blocks.
    sizes = {f"blk.{block}.ffn_up_exps.weight": 2 ** (20 + block) for block in range(1, 8)}
    weights = Weights((), model().metadata, sizes)
    order = move_order(weights, moves_last=moves_last, spread_over=cards)
    on_cpu = Projection((), Parts(), moves_last=moves_last, move_order=order)
    found = onto_devices(on_cpu, Rung.parse(f"512/{n_cpu_moe}/f16+mtp"), weights, cards, (), 0)
    assert found.host.weights == sum(2**block for block in blocks)


def command(*flags, env=None):
    return Command(
        (), "llama-server", tuple(Flag(name, tuple(values)) for name, *values in flags), env or {}, IK.known_flags()
    )


UNPINNED = {"GGML_CUDA_NO_PINNED": "1"}


def test_experts_are_locked_unless_the_variable_and_the_flags_leave_them_mapped():
    launches = command(), command(env=UNPINNED), command(["-rtr"], env=UNPINNED)
    assert list(map(is_locked, launches)) == [True, False, True]


@pytest.mark.parametrize(
    ("launch", "weights", "on_gpu", "names"),
    [
        (command(), model(), False, ["repack", "merge-experts"]),
        (command(["-rtr"]), model(), False, ["merge-experts"]),
        (command(), model(2**30), False, []),
        (command(), model(2**30), True, ["merge-experts"]),
        (command(env=UNPINNED), model(2**30), True, []),
        (command(), model(**{"attention.kv_lora_rank": 512}), True, ["merge-experts", "attention-batch"]),
        (command(["-amb", "0"], ["-muge"]), model(**{"attention.kv_lora_rank": 512}), True, []),
        (command(), Weights((), {}, {"blk.1.ffn_up_exps.weight": 3, "blk.1.ffn_gate_exps.weight": 2}), True, []),
    ],
)
def test_a_lever_is_offered_only_where_it_can_help(launch, weights, on_gpu, names):
    assert [lever.name for lever in IK.levers(launch, weights, on_gpu=on_gpu)] == names


def test_an_unmarked_reason_is_found_and_a_failure_to_pin_is_not_it():
    log = """ggml_cuda_host_malloc: cudaHostRegister of 9000.00 MiB failed: out of memory
llama_init_from_model: this cache type is not for this model
llama_init_from_gpt_params: error: failed to create context with model 'm.gguf'
free(): invalid pointer
"""
    failure = explain_exit(log, -6, loaded=False)
    assert failure.cause == "load" and failure.message.endswith("this cache type is not for this model")
