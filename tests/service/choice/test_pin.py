import os
import shutil
import time

import pytest

from glmlaunch.host.processes import mapped_files
from glmlaunch.service.choice import builds
from tests.support.box import QUICK

SMALL, LARGE = "256/0/f16+none", "512/0/f16+none"


def rebuild(binary):
    with binary.with_name("libllama-common.so.1").open("ab") as file:
        file.write(b"rebuilt")


def copies(box):
    return {path.name for path in (box.home / "builds").iterdir() if path.is_dir()}


def test_a_pinned_build_outlives_its_tree(measured, build_copy):
    box = measured
    box.run("use", SMALL)
    build = box.run("pin", "--json").json["build"]
    assert copies(box) == {build} and (box.home / "builds/.gitignore").read_text() == "*\n"
    shutil.rmtree(build_copy.parent)
    with box.serving() as (process, client):
        assert len(client.complete("Hello", 3).tokens) == 3
        assert os.readlink(f"/proc/{process.pid}/exe").startswith(str(box.home / "builds" / build))
    assert box.probe("768/0/f16+none")[0]["status"] == "ok"
    assert not box.run("pin", "--json").json["changed"]
    assert "will be refused" in box.run("pin", "--off").err
    assert box.run("use", "--previous", "--json").json["build"] == build


@pytest.mark.slow
def test_condas_build_loads_nothing_from_its_prefix(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args="--batch-size = 64")
    box.probe(SMALL)
    box.run("pin")
    with box.serving(SMALL) as (process, client):
        # A prompt this long goes through MKL, which only then opens its kernels.
        client.complete(list(range(10, 74)), 2)
        mapped = mapped_files(process.pid)
    assert any("libmkl_core" in path for path in mapped)
    assert not [path for path in mapped if path.startswith(str(old_server.parent.parent))]
    box.run("pin", "--off")
    box.run("profile", "prune", "--yes")
    assert not copies(box)


def test_only_a_measured_build_is_pinned(measured, build_copy):
    measured.run("use", SMALL)
    assert measured.run("pin", "--update", "--json", code=2).json["error"]["kind"] == "not-pinned"
    rebuild(build_copy)
    measured.run("pin", code=3)
    assert not (measured.home / "builds").exists()


def test_update_moves_after_a_pass_and_unused_copies_stay_until_a_prune(measured, build_copy):
    box = measured
    box.run("use", SMALL)
    first = box.run("pin", "--json").json["build"]
    rebuild(build_copy)
    second = box.run("pin", "--update", "--accept-slower", *QUICK, "--json").json["build"]
    assert copies(box) == {first, second} and first != second and len(box.records()) == 3
    assert box.run("use", "--previous", "--json").json["build"] == first
    box.run("use", LARGE)
    assert copies(box) == {first, second}
    box.run("profile", "prune", "--yes")
    assert copies(box) == {first}


def test_update_stays_when_the_probe_fails(measured, build_copy):
    box = measured
    box.run("use", SMALL)
    first = box.run("pin", "--json").json["build"]
    build_copy.with_name("libggml-cpu.so").unlink()
    assert "The pin stays" in box.run("pin", "--update", *QUICK, code=4).err
    assert copies(box) == {first} and first in box.run("serve", "--dry-run", "--json").json["argv"][0]


def test_a_damaged_copy_is_refused_and_pin_mends_it(measured):
    box = measured
    box.run("use", SMALL)
    build = box.run("pin", "--json").json["build"]
    rebuild(box.home / "builds" / build / "bin/llama-server")
    box.run("serve", "--dry-run", code=3)
    box.run("pin")
    box.run("serve", "--dry-run")


def test_a_copy_that_still_loads_from_the_tree_is_refused(box, build_copy, tiny_qwen):
    stray = build_copy.with_name("libllama-quantize-impl.so")
    box.profile(build_copy, tiny_qwen, args="--batch-size = 64", tables=f'[env]\nLD_PRELOAD = "{stray}"')
    box.probe(SMALL)
    error = box.run("pin", "--json", code=2).json["error"]
    assert error["kind"] == "not-relocatable" and str(stray) in error["message"]
    assert not copies(box) and not (box.home / "selected").exists()


def test_another_build_is_measured_and_shown_beside_the_old(measured, build_copy):
    box = measured
    new = box.path / "new/llama-server"
    shutil.copytree(build_copy.parent, new.parent, symlinks=True)
    rebuild(new)
    rows = box.probe("--binary", new, "--stale")
    assert {row["rung"] for row in rows} == {SMALL, LARGE}
    assert all(row["old"]["status"] == row["status"] == "ok" for row in rows)
    assert all(row["old"]["measurement"] < row["measurement"] and row["decode_ratio"]["value"] > 0 for row in rows)
    again = box.run("probe", "--binary", new, "--stale").out
    assert f"old: {build_copy}\nnew: {new}\n" in again and f"{SMALL}: decode " in again
    assert len(box.records()) == 4
    assert box.run("serve", SMALL, "--dry-run", "--json").json["measurement"] in {r["old"]["measurement"] for r in rows}


def test_stop_unit_without_a_unit_just_probes(measured):
    assert "no unit to stop" in measured.run("probe", SMALL, "--stop-unit", *QUICK).err


def test_a_copy_is_checked_on_a_machine_so_busy_that_its_server_ends_first(box, new_server, tiny_glm, monkeypatch):
    monkeypatch.setattr(builds, "mapped_files", lambda pid: time.sleep(0.5) or mapped_files(pid))
    box.profile(new_server, tiny_glm)
    assert {builds.make_copy(box.launcher())} == copies(box)
