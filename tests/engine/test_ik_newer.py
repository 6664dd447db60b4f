"""What the tests' build of ik_llama.cpp can't show: the newer spelling of speculation, and GPUs in its log."""

import pytest

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Flag
from glmlaunch.core.rung import Rung
from glmlaunch.engine.engines import IK
from glmlaunch.engine.ik.devices import parse_devices
from glmlaunch.engine.ik.helptext import read_flags
from glmlaunch.engine.ik.rungflags import with_rung
from glmlaunch.errors import BadInput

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
