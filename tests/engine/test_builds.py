"""What a build consists of, and what it can do."""

import os
import shutil

import pytest

from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import BadInput

RUNG = "512/2/q8_0+none"


@pytest.fixture
def copied(measured, build_copy, tiny_glm):
    measured.profile(build_copy, tiny_glm)
    return measured


@pytest.mark.parametrize("name", ["llama-server", "libllama.so", "libllama-server-impl.so", "libggml-cpu.so"])
def test_a_changed_file_exits_3_with_both_hashes(copied, build_copy, name):
    copied.run("serve", RUNG, "--dry-run")
    path = build_copy.with_name(name).resolve()
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    refusal = copied.run("serve", RUNG, code=3).err
    assert str(path) in refusal and refusal.count("SHA-256") == 2


def test_a_back_end_placed_beside_the_binary_exits_3(copied, build_copy):
    shutil.copy(build_copy.with_name("libggml-cpu.so"), build_copy.with_name("libggml-cpu-haswell.so"))
    assert "libggml-cpu-haswell.so" in copied.run("serve", RUNG, code=3).err


def test_a_half_built_tree_exits_3_and_an_absent_one_75(copied, build_copy):
    build_copy.with_name("libllama.so").resolve().unlink()
    assert "libllama.so" in copied.run("serve", RUNG, code=3).err
    shutil.rmtree(build_copy.parent)
    assert "absent" in copied.run("serve", RUNG, code=75).err


def test_symlinks_are_followed(measured, new_server, old_server, tiny_glm):
    (link := measured.path / "current").symlink_to(new_server)
    measured.profile(link, tiny_glm)
    measured.run("serve", RUNG, "--dry-run")
    link.unlink()
    link.symlink_to(old_server)
    measured.run("serve", RUNG, code=3)


@pytest.mark.slow
def test_stale_measures_the_selected_rung_first(measured, build_copy, tiny_glm):
    measured.profile(build_copy, tiny_glm, top=f'default = "{RUNG}"')
    with build_copy.open("ab") as file:
        file.write(b"rebuilt")
    assert {row["status"] for row in measured.run("rungs", "--json").json} == {"stale"}
    rows = measured.probe("--stale")
    assert [row["status"] for row in rows] == ["ok"] * 3 and rows[0]["rung"] == RUNG
    assert measured.probe("--stale") == []


def test_a_wrapper_script_is_refused_by_name(box, new_server, tiny_glm):
    (script := box.path / "llama-server").write_text(f'#!/bin/sh\nexec {new_server} "$@"\n')
    script.chmod(0o755)
    box.profile(script, tiny_glm)
    assert f"{script} is a wrapper script" in box.run("probe", RUNG, code=2).err


def test_a_build_without_the_graph_is_refused_before_any_load(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm)
    error = box.run("probe", "512/2/q8_0+mtp", "--json", code=3).json["error"]
    assert error["kind"] == "mtp-graph" and "glm4moe" in error["message"] and not box.records()
    assert [row["rung"] for row in box.probe("512/2/q8_0")] == [RUNG]


def test_serve_refuses_mtp_after_a_downgrade(measured, old_server, tiny_glm):
    measured.profile(old_server, tiny_glm)
    assert "no MTP graph for glm4moe" in measured.run("serve", "512/2/q8_0+mtp", code=3).err


@pytest.mark.parametrize(("how", "said"), [({"mtp": False}, "has no MTP head"), ({"strip_mtp": True}, "eh_proj")])
def test_a_model_without_the_head_is_refused(box, new_server, how, said):
    write_tiny(box.path / "m.gguf", "glm4moe", **how)
    box.profile(new_server, box.path / "m.gguf")
    assert said in box.run("probe", "512/2/q8_0+mtp", code=3).err


def test_a_head_in_a_draft_model_drafts(box, any_server, tiny_qwen):
    write_tiny(box.path / "headless.gguf", mtp=False)
    box.profile(any_server, box.path / "headless.gguf", args=f'-md = "{tiny_qwen}"')
    assert box.probe("512/0/f16+mtp")[0]["acceptance"] is not None


def test_a_system_config_that_applies_is_refused(box, new_server, old_server, tiny_glm, monkeypatch):
    monkeypatch.setattr(LLAMA_CPP, "system_config", path := box.path / "config.ini")
    box.profile(new_server, tiny_glm)
    path.write_text("version = 1\n[other-model]\nctx-size = 99\n")
    box.launcher().build.require_no_system_config()
    path.write_text("[*]\nn-cpu-moe = 9\n")
    with pytest.raises(BadInput, match="it sets n-cpu-moe"):
        box.launcher().build.require_no_system_config()
    box.launcher(binary=old_server).build.require_no_system_config()
