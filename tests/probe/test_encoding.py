"""Embedding and rerank models are probed on their own routes."""

import math

import pytest

from tests.support.box import retime_prompts
from tests.support.models import write_encoder

RUNG = "512/0/f16+none"
KINDS = pytest.mark.parametrize("flag", ["--embeddings", "--reranking"])


def encoder(box, server, flag, **options):
    write_encoder(box.path / "encoder.gguf", ranks=flag == "--reranking", **options)
    box.profile(server, box.path / "encoder.gguf", args=f"{flag} = true" if flag else "")


@KINDS
def test_a_full_batch_is_timed_and_the_rung_is_served(box, any_server, flag):
    encoder(box, any_server, flag)
    (row,) = box.probe("512/0/f16")
    assert row["prefill_tps"] > 0
    assert row["decode_tps"] is None
    with box.serving():
        box.run("wait")


@KINDS
@pytest.mark.parametrize("scale", [math.nan, 0], ids=["nan", "zeros"])
def test_broken_weights_fail(box, new_server, flag, scale):
    encoder(box, new_server, flag, scale=scale)
    assert box.probe(RUNG, code=4)[0]["failure"]["cause"] == "output"


def test_an_encoder_without_its_flag_is_told_which(box, new_server):
    encoder(box, new_server, None)
    assert "--embeddings = true" in box.run("probe", RUNG, code=2).err


def test_it_can_be_soaked_and_not_audited(box, new_server):
    encoder(box, new_server, "--embeddings")
    assert box.probe(RUNG, "--soak", "1s")[0]["soak"]["requests"] > 0
    assert "an audit judges text" in box.run("audit", RUNG, code=2).err


def test_the_fastest_is_the_one_that_reads_fastest(box, new_server):
    encoder(box, new_server, "--embeddings")
    box.probe("256/0/f16", "512/0/f16")
    for path, tps in zip(box.records(), (100.0, 300.0), strict=True):
        retime_prompts(path, lambda sample, tps=tps: 1000 * sample.prompt_tokens / tps)
    said = box.run("use", "--fastest").out
    assert "now uses 512/0/f16+none: 300.00 tok/s" in said
    assert "against 100.00" in said
