"""Model files: the header reader, damaged downloads, shards, and what counts as a change."""

import hashlib
import os
import shutil
import struct
import subprocess
import tracemalloc

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glmlaunch
from glmlaunch.demo.model import write_tiny
from glmlaunch.errors import BadInput
from glmlaunch.models.gguf import BLOCK_SIZES, read_header

RUNG = "512/2/q8_0+none"


def header_of(path):
    with open(path, "rb") as file:
        return read_header(file.fileno(), str(path))


def test_the_reader_agrees_with_gguf(tiny_qwen):
    header, reference = header_of(tiny_qwen), gguf.GGUFReader(tiny_qwen)
    assert header.tensors == {tensor.name: tensor.n_bytes for tensor in reference.tensors}
    fields = [field for field in reference.fields.values() if not field.name.startswith("GGUF.")]
    assert len(header.metadata.pop("tokenizer.ggml.tokens")) == len(hashlib.sha256().hexdigest())
    assert header.metadata == {field.name: field.contents() for field in fields if len(field.types) == 1}


def test_block_sizes_agree_with_gguf():
    # Q8_1 is an activation type, and is never stored.
    stored = {int(kind): size for kind, size in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    assert {kind: BLOCK_SIZES[kind] for kind in stored if kind in BLOCK_SIZES} == {
        kind: size for kind, size in stored.items() if kind <= max(BLOCK_SIZES)
    }


def start(tensors, keys):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


KEY = struct.pack("<Q1s", 1, b"k")
DAMAGE = {
    "is truncated: it has": lambda whole: whole[: len(whole) // 2],
    "ends inside its header": lambda whole: whole[:3000],
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "not a GGUF": lambda _: b"<!doctype html><title>404</title>",
    "is empty": lambda _: b"",
    "tensors and 0 keys": lambda _: start(2**62, 0),
    "claims a list of": lambda _: start(0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**60),
    "claims a length of": lambda _: start(0, 1) + KEY + struct.pack("<IQ", 8, 2**60),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_bad_download_is_refused_by_name(box, new_server, tiny_glm, said):
    model = box.path / "bad.gguf"
    model.write_bytes(DAMAGE[said](tiny_glm.read_bytes()))
    box.profile(new_server, model)
    refusal = box.run("probe", RUNG, code=2).err
    assert said in refusal and str(model) in refusal and not box.records()


def test_a_huge_file_with_an_absurd_header_is_not_read(tmp_path):
    (path := tmp_path / "huge.gguf").write_bytes(start(0, 1) + KEY + struct.pack("<IIQ", 9, 0, 2**36))
    os.truncate(path, 2**37)
    tracemalloc.start()
    with pytest.raises(BadInput, match="damaged header"):
        header_of(path)
    assert tracemalloc.get_traced_memory()[1] < 2**23
    tracemalloc.stop()


def test_verify_reads_a_bad_header_once(box, new_server, monkeypatch):
    (path := box.path / "bad.gguf").write_bytes(start(0, 1))
    box.profile(new_server, path)
    reads = []
    monkeypatch.setattr("glmlaunch.models.weights.read_header", lambda *args: reads.append(args) or read_header(*args))
    assert glmlaunch.verify(box.launcher(), "512/0/f16+none").verdict == "fail" and len(reads) == 1


@given(at=st.integers(0, 2000), junk=st.binary(min_size=1, max_size=8))
def test_a_changed_header_is_refused_or_hashes_differently(tiny_glm, at, junk):
    with open(tiny_glm, "rb") as original, open(os.memfd_create("model"), "w+b") as file:
        head = original.read(2**16)
        file.write(changed := head[:at] + junk + head[at + len(junk) :])
        file.truncate(tiny_glm.stat().st_size)
        file.flush()
        try:
            assert (read_header(file.fileno(), "m") == header_of(tiny_glm)) == (changed == head)
        except BadInput as error:
            assert error.message.startswith("m ")


def test_a_split_model_is_measured_and_each_shard_counts(box, new_server, tiny_glm):
    split = [new_server.with_name("llama-gguf-split"), "--split-max-tensors", "30", tiny_glm, box.path / "m"]
    subprocess.run(split, check=True, capture_output=True)
    first, *_, last = sorted(box.path.glob("m-*.gguf"))
    box.profile(new_server, first)
    # The head's tensors are in the last shard.
    assert box.probe("512/2/q8_0+mtp")[0]["status"] == "ok"
    last.write_bytes(last.read_bytes()[:-4] + b"oops")
    assert str(last) in box.run("serve", "512/2/q8_0+mtp", code=3).err
    last.unlink()
    assert f"{last} is absent" in box.run("serve", "512/2/q8_0+mtp", code=75).err
    box.profile(new_server, str(first).replace("00001-of", "00002-of"))
    assert f"Name {first}" in box.run("probe", RUNG, code=2).err


def test_content_counts_and_the_path_does_not(measured, new_server, tiny_glm):
    model = measured.path / "moved.gguf"
    shutil.copy(tiny_glm, model)
    measured.profile(new_server, model)
    measured.run("serve", RUNG, "--dry-run")
    write_tiny(model, "glm4moe", seed=2)
    assert "The model changed" in measured.run("serve", RUNG, code=3).err
    os.truncate(model, 5000)
    assert "truncated" in measured.run("serve", RUNG, code=3).err


def test_deep_finds_a_byte_that_sampling_misses(box, new_server, tiny_glm):
    model = box.path / "padded.gguf"
    shutil.copy(tiny_glm, model)
    os.truncate(model, 2**26)
    box.profile(new_server, model)
    box.probe(RUNG)
    assert "no record has" in box.run("verify", RUNG, "--deep", "--json").json["checks"]["deep"]["detail"]
    box.probe(RUNG, "--deep")
    assert box.run("verify", RUNG, "--deep", "--json").json["checks"]["deep"]["status"] == "pass"
    with model.open("r+b") as file:
        file.seek(2**26 - 2**18)
        file.write(b"x")
    box.run("verify", RUNG)
    assert box.run("verify", RUNG, "--deep", "--json", code=3).json["checks"]["deep"]["status"] == "fail"
