"""Stored measurements: damage, order, caches, and the formats of earlier releases."""

import errno
import os
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from glmlaunch.core.measurement import Failure, Measurement
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import FORMAT
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import NotNow
from glmlaunch.home import Home
from glmlaunch.home.records import read_measurement
from glmlaunch.home.references import References
from glmlaunch.launch.launcher import Launcher

PLAIN = "512/2/q8_0+none"
RELEASED = sorted((Path(__file__).parents[1] / "data").glob("format-*"))


def add_again(box):
    records, rung = box.launcher().records, Rung.parse(PLAIN)
    return records.path(rung, records.add(records.read(rung, records.ids(rung)[0]), "log").id)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[: text.rindex("\n[")], "damaged"),
        (lambda text: text.replace("quick = true", "quick = false"), "cut short or edited"),
        (lambda text: "", "damaged"),
        (lambda text: "\0" * 100, "not valid TOML"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "not valid TOML"),
        (lambda text: text.replace(f"format = {FORMAT}", f"format = {FORMAT + 1}"), "newer than this glmlaunch"),
    ],
    ids=["cut", "edited", "empty", "zeros", "conflict", "newer"],
)
def test_a_bad_record_is_named_and_brings_no_older_pass_back(measured, damage, said):
    newest = add_again(measured)
    newest.write_text(damage(newest.read_text()))
    refusal = measured.run("serve", PLAIN, code=2).err
    assert str(newest) in refusal and said in refusal
    measured.run("serve", "1024/4/f16+none", "--dry-run")
    add_again(measured)
    assert str(newest) in measured.run("serve", PLAIN, "--dry-run").err


def test_a_record_checked_out_on_windows_still_admits(measured):
    for path in measured.records():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert measured.run("serve", PLAIN, "--dry-run", "--json").json["warnings"] == []


def test_a_record_in_another_rungs_folder_admits_nothing(measured):
    shutil.copytree(measured.home / "measurements/p/512-2-q8_0+none", measured.home / "measurements/p/8192-2-q8_0+none")
    assert "misplaced" in measured.run("serve", "8192/2/q8_0+none", code=2).err


def test_names_give_the_order_when_the_clock_went_back(measured):
    (path,) = measured.records("*/512*none/*.toml")
    future = path.rename(path.with_name("20991231T235959Z-probe-ffffff.toml"))
    assert add_again(measured).name > future.name


def test_a_bad_cache_costs_nothing_and_serve_writes_nothing_to_the_home(measured):
    words, before = ("serve", PLAIN, "--dry-run", "--json"), sorted(measured.home.rglob("*"))
    clean = measured.run(*words).json
    cached = list((measured.path / ".cache/glmlaunch").iterdir())
    for path in cached:
        path.write_bytes(path.read_bytes()[:-9])
    assert cached and measured.run(*words).json == clean
    assert measured.run(*words, env={"XDG_CACHE_HOME": "/dev/null"}).json["argv"] == clean["argv"]
    assert sorted(measured.home.rglob("*")) == before


def test_a_disk_that_fills_during_the_probe_loses_nothing(measured, monkeypatch):
    fsync, before = os.fsync, measured.records("*/*/*")

    def full_below_the_home(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(measured.home)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_below_the_home)
    monkeypatch.setattr("tempfile.tempdir", str(measured.path))
    with pytest.raises(NotNow, match="No space left") as caught:
        add_again(measured)
    assert measured.records("*/*/*") == before
    subprocess.run(shlex.split(caught.value.hint.partition("access: ")[2]), check=True)
    assert len(measured.launcher().records.history(Rung.parse(PLAIN)).passes(False)) == 2


def holds(read, stored):
    if isinstance(stored, dict):
        return all(holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_home_of_each_format_opens_whole(box, folder):
    """These files stay as they are. A new format gets a new folder beside them."""
    home = Home(folder, environ=box.env)
    assert home.profile("p").rungs["long"].args and home.selection("p").previous.rung
    paths = list(folder.glob("measurements/p/*/*.toml"))
    records = home.records("p")
    assert sum(len(records.history(rung).records) for rung in records.rungs()) == len(paths) >= 4
    for path in paths:
        stored = tomllib.loads(path.read_text())
        del stored["format"], stored["checksum"]
        assert holds(Measurement.from_toml(path.read_bytes(), path).model_dump(mode="json"), stored)


def test_what_old_files_only_hinted_at_is_filled_in_as_they_are_read(box):
    home = Home(RELEASED[1], environ=box.env)
    assert home.selection("p").chosen.timestamp() == pytest.approx(home.selection_path("p").stat().st_mtime)
    (record,) = (
        home.records("p").read(rung, each)
        for rung in [Rung.parse("256/0/f16+none")]
        for each in home.records("p").ids(rung)
    )
    killed = Failure(cause="crash", message="the server was killed (SIGKILL), as the kernel does when RAM runs out")
    (path := box.path / "old.toml").write_text(
        record.model_copy(update={"outcome": "fail", "failure": killed}).to_toml()
    )
    assert read_measurement(path, home.salt).failure.signal == 9


def test_format_2_keeps_its_overlay_its_worker_and_its_reference(box):
    folder = RELEASED[1]
    rows = {row["target"]: row for row in box.run("rungs", "--home", folder, "--json").json}
    (selected,) = [row for row in rows.values() if row["selected"]]
    assert selected["target"].endswith("@6c94c4"), "a tag is the same in every release"
    assert selected["args"] == ["GGML_OP_OFFLOAD_MIN_BATCH=64", "--ubatch-size", "128"]
    launcher = Launcher(Home(folder, environ=box.env))
    (record,) = launcher.records.history(Rung.parse("256/0/f16+none")).records
    assert [gpu.worker for gpu in record.setup.gpus] == ["127.0.0.1:50052"]
    assert References(launcher.home, record.setup, LLAMA_CPP.known_flags()).best().label == "256/0/f16+none"
