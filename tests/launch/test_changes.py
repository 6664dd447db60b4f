"""What has changed since a probe: whether the gate sees it, and how briefly it says so."""

import math
import mmap
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from glmlaunch.cli.output import folded
from glmlaunch.core.measurement import Failure
from glmlaunch.core.rung import Rung
from glmlaunch.demo.model import write_tiny

PLAIN = "512/2/q8_0+none"


def terminal_lines(text, width=80):
    pieces = "\n".join(folded(line, width) if len(line) > width else line for line in text.splitlines())
    return sum(math.ceil(len(line) / width) for line in pieces.splitlines())


def test_after_a_rebuild_the_refusal_is_short_and_has_the_versions(measured, new_server, old_server, tiny_glm):
    versions = [measured.launcher(binary=server).build.version for server in (new_server, old_server)]
    measured.profile(old_server, tiny_glm)
    refusal = measured.run("serve", PLAIN, code=3).err
    assert terminal_lines(refusal) <= 10
    assert "version: measured with {}, now {}".format(*versions) in refusal
    assert "glmlaunch verify" in refusal
    assert measured.run("verify", PLAIN, code=3).out.count("SHA-256") > 6


def test_a_refusal_with_many_neighbours_fits_in_ten_lines(box):
    root = Path(__file__).parents[2]
    for rung in ("128k/92/q8_0", "64k/90/f16+mtp"):
        assert terminal_lines(box.run("serve", "glm-4.7", rung, "--home", ".", cwd=root, code=2).err) <= 10


@pytest.mark.parametrize("rung", [PLAIN, "512/2/q8_0"])
def test_a_refusal_for_long_failures_fits_in_ten_lines(measured, rung):
    records = measured.launcher().records
    failed = {"outcome": "fail", "failure": Failure(cause="crash", message="the server said " + "much " * 60)}
    for each in records.rungs(Rung.parse(rung)):
        passed = records.path(each, records.ids(each)[0])
        records.add(records.read(each, passed.stem).model_copy(update=failed), "a log")
        if rung != PLAIN:
            passed.unlink()
    refusal = measured.run("serve", rung, code=2).err
    assert "the server said" in refusal
    assert terminal_lines(refusal) <= 10


@pytest.mark.slow
def test_the_nearest_rungs_have_the_figures_of_todays_build(measured, old_server):
    ours = measured.run("show", PLAIN, "--json").json["decode_tps"]
    measured.probe(PLAIN, "256/2/q8_0+none", "--binary", old_server)
    lines = measured.run("serve", "128/2/q8_0+none", code=2).err.splitlines()
    rows = dict(line.split(None, 1) for line in lines if line.startswith("  "))
    assert rows[PLAIN] == f"{ours:.2f} tok/s on a short prompt"
    assert rows["256/2/q8_0+none"].startswith("stale")


@pytest.mark.parametrize("variable", ["HF_HOME", "NO_PROXY"])
def test_a_variable_for_downloads_does_not_bind(measured, new_server, tiny_glm, variable):
    measured.profile(new_server, tiny_glm, tables=f'[env]\n{variable} = "/somewhere"')
    measured.run("serve", PLAIN, "--dry-run")


@pytest.mark.parametrize("kind", ["script", "program"])
def test_a_wrapper_binds_by_its_content_and_not_its_place(box, new_server, tiny_glm, kind):
    wrapper = box.path / "start"
    wrapper.write_text('#!/bin/sh\nexec "$@"\n') if kind == "script" else shutil.copy("/usr/bin/env", wrapper)
    wrapper.chmod(0o755)
    box.profile(new_server, tiny_glm, top=f'wrapper = ["{wrapper}"]')
    box.probe(PLAIN)

    (box.path / "moved").mkdir()
    moved = wrapper.rename(box.path / "moved" / "renamed")
    box.profile(new_server, tiny_glm, top=f'wrapper = ["{moved}"]')
    box.run("serve", "--dry-run")
    with moved.open("ab") as file:
        file.write(b"# edited\n")
    assert f"the wrapper's {kind}" in box.run("serve", code=2).err


FILES = {
    "--chat-template-file": (
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content",
    ),
    "--grammar-file": ('root ::= "a"+', 'root ::= ("a"'),
    "--json-schema-file": ('{"type": "boolean"}', '{"type": '),
}


@pytest.mark.parametrize("flag", FILES)
def test_a_harmless_file_that_has_become_broken_exits_2(measured, flag):
    good, broken = FILES[flag]
    (file := measured.path / "file").write_text(good)
    measured.run("serve", PLAIN, "--dry-run", "--", "--jinja", flag, file)
    file.write_text(broken)
    measured.run("serve", PLAIN, "--dry-run", "--", "--jinja", flag, file, code=2)


def test_tools_on_an_open_address_need_a_key(measured):
    words = ("serve", PLAIN, "--host", "0.0.0.0", "--dry-run", "--", "--ui-mcp-proxy")
    for more in ((), ("--allow-unauthenticated-tools",)):
        assert "could run commands" in measured.run(*words, *more, code=2).err
    measured.run(*words, env={"LLAMA_API_KEY": "k"})


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("deep", [[], ["--deep"]], ids=["samples", "whole hashes"])
def test_what_verify_deep_finds_stops_the_next_serve(box, new_server, in_memory, deep):
    write_tiny(model := in_memory / "model.gguf", "glm4moe")
    with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        # Only the first write to a page moves the file's times, as long as no disk takes the page in between.
        mapped[-1] = mapped[-1]
        time.sleep(2.1)
        box.profile(new_server, model)
        box.probe(PLAIN, *deep)
        mapped[-1] ^= 1
        box.run("serve", "--dry-run")
        box.run("verify", "--deep", code=3)
        box.run("serve", "--dry-run", code=3)


def test_a_latin_1_byte_in_a_path_reads_back(box, new_server, tiny_glm):
    (folder := box.path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "model.gguf").symlink_to(tiny_glm)
    env = {"PATH": f"{box.env['PATH']}:{folder}", "MODELS": str(folder)}
    box.profile(new_server, "${MODELS}/model.gguf")
    assert box.probe(PLAIN, env=env)[0]["status"] == "ok"
    assert box.run("serve", "--dry-run", "--json", env=env).json["warnings"] == []


def test_a_shard_in_another_folder_is_loaded_and_binds(box, new_server, tiny_glm):
    split = [new_server.with_name("llama-gguf-split"), "--split-max-tensors", "40", tiny_glm, box.path / "m"]
    subprocess.run(split, check=True, capture_output=True)
    first, second, *_ = sorted(box.path.glob("m-*.gguf"))
    (box.path / "far").mkdir()
    far = second.rename(box.path / "far" / second.name)
    box.profile(new_server, first, args=f'--shard = "{far}"')
    box.probe(PLAIN)
    box.run("verify")
    with far.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    assert str(far) in box.run("serve", code=3).err


def test_a_timeout_that_was_too_short_takes_no_rung_away(measured):
    measured.probe(PLAIN, "--timeout", "0.01", code=4)
    assert len(measured.launcher().records.history(Rung.parse(PLAIN)).records) == 2
    measured.run("serve", PLAIN, "--dry-run")
