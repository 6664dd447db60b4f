"""`profile list`, `copy`, `rename`, `remove` and `prune`, and `init --from`."""

import os
import pty
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from glmlaunch.core.measurement import Failure
from glmlaunch.core.rung import Rung
from glmlaunch.core.selection import Selection
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.host.systemd import Manager, UnitState
from glmlaunch.launch.copies import copy_profile
from glmlaunch.launch.ladder import ladder
from glmlaunch.service.upkeep.housekeeping import idle_unit, remove_profile, rename_profile
from glmlaunch.service.upkeep.pruning import needless_records

PLAIN = "512/2/q8_0+none"


@pytest.fixture
def home(measured):
    """Its profile has records and a choice."""
    home = Home(environ=measured.env)
    home.save_selection("p", Selection(rung=PLAIN))
    return home


def standings(box, name):
    return [row.to_json() for row in ladder(box.launcher(name))]


def test_list_has_a_line_for_each_profile_even_a_broken_one(measured, home, new_server, tiny_glm):
    measured.profile(new_server, tiny_glm, name="new")
    (measured.home / "profiles/torn.toml").write_text("model =")
    lines = [line.split() for line in measured.run("profile", "list").out.splitlines()]
    assert lines[2] == ["new", "tiny-glm", "-", "no", "rung"]
    assert lines[3][:3] == ["p", "tiny-glm", PLAIN]
    assert float(lines[3][3].replace(",", "")) > 0
    assert lines[3][4] == "ok"
    assert lines[4] == ["torn", "-", "broken"]


def test_list_does_not_call_a_refused_rung_reported(box):
    assert "/opt/llama.cpp/bin/llama-server is absent" in box.run("init", "--from", "GLM-4.7").err
    (line,) = box.run("profile", "list", "--json").json
    assert (line["profile"], line["state"], line["admitted"]) == ("glm-4.7", "refused", False)
    assert "All 7 reported rungs: The binary" in box.run("rungs").out


def test_init_takes_the_server_on_path(box, old_server, tiny_qwen):
    assert "--binary" in box.run("init", "p", "--model", tiny_qwen, code=2, env={"PATH": str(box.path)}).err
    box.run("init", "p", "--model", tiny_qwen, env={"PATH": f"{old_server.parent}:{box.env['PATH']}"})
    assert box.launcher().profile.binary == old_server


def test_remove_says_that_a_server_started_by_hand_stays(measured, home):
    with measured.serving() as (server, client):
        assert f"pid {server.pid}, goes on" in measured.run("profile", "remove", "p", "--yes").err
        assert client.is_healthy()


def test_a_pin_goes_along_and_stays_until_its_last_profile_goes(measured, home):
    build = measured.home / "builds" / measured.run("pin", "--json").json["build"]
    before = standings(measured, "p")
    measured.run("profile", "copy", "p", "twin")
    measured.run("profile", "rename", "p", "q")
    assert standings(measured, "twin") == standings(measured, "q") == before
    assert "builds/" not in measured.run("profile", "remove", "twin", "--yes").err
    assert measured.launcher("q").binary == str(build / "bin/llama-server")
    assert f"builds/{build.name}" in measured.run("profile", "remove", "q", "--yes").err
    assert [path.name for path in measured.home.glob("*/*")] == [".gitignore"]


def test_a_copy_for_another_model_keeps_its_comments_and_must_be_probed(measured, home, tiny_qwen):
    path = home.profile_path("p")
    path.write_bytes(path.read_text().replace("\nport", " # mine\nport").replace("\n", "\r\n").encode("utf-8-sig"))
    path.chmod(0o600)
    assert "--stale" in measured.run("profile", "copy", "p", "other", "--model", tiny_qwen).out
    assert f'model = "{tiny_qwen}" # mine\n' in home.profile_path("other").read_text()
    assert home.profile_path("other").stat().st_mode & 0o777 == 0o600
    assert {row["status"] for row in standings(measured, "other")} == {"stale"}


@pytest.mark.parametrize("change", [copy_profile, rename_profile])
def test_no_profile_is_overwritten(measured, home, change):
    other = measured.profile("/b", "/m", name="q")
    text = other.read_text()
    with pytest.raises(BadInput, match="exists"):
        change(home, "p", "q")
    assert other.read_text() == text
    assert not home.records("q").rungs()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("change", [copy_profile, rename_profile, lambda home, name, _: remove_profile(home, name)])
def test_a_kill_at_any_step_leaves_every_profile_whole(measured, home, monkeypatch, tmp_path, change):
    def records(name):
        return sorted(path.name for path in home.records(name).folder.glob("*/*"))

    whole, kept = records("p"), shutil.copytree(measured.home, tmp_path / "kept")
    is_removal = change not in (copy_profile, rename_profile)
    for fatal in range(100):
        steps = iter(range(100))

        def mortal(call, steps=steps, fatal=fatal):
            return lambda *args, **options: (
                Mock(side_effect=Killed)() if next(steps) >= fatal else call(*args, **options)
            )

        with monkeypatch.context() as patch:
            for name in ("link", "rename", "replace", "unlink"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                change(home, "p", "q")
                break
            except Killed:
                pass
        assert home.profile_names()
        for name in home.profile_names():
            assert records(name) == whole or (is_removal and not records(name))
            assert home.selection(name).rung == PLAIN or is_removal
        shutil.rmtree(measured.home)
        shutil.copytree(kept, measured.home)
    assert 3 < fatal < 99


@pytest.mark.parametrize(("answer", "left"), [(None, ["p"]), ("\n", ["p"]), ("y\n", [])])
def test_remove_shows_what_goes_and_asks(measured, home, answer, left):
    if answer is None:
        assert "measurements/p (3 records)" in measured.run("profile", "remove", "p", code=2).err
    else:
        ours, theirs = pty.openpty()
        os.write(ours, answer.encode())
        measured.start("profile", "remove", "p", stdin=theirs, stderr=theirs).wait()
    assert home.profile_names() == left


@pytest.mark.parametrize(("key", "value"), [("ActiveState", "active"), ("UnitFileState", "enabled")])
def test_a_unit_that_needs_the_profile_keeps_it(home, monkeypatch, key, value):
    monkeypatch.setattr(Manager, "show", lambda *_: UnitState({"LoadState": ["loaded"], key: [value]}))
    with pytest.raises(BadInput) as refusal:
        idle_unit(home, "p")
    assert refusal.value.kind == ErrorKind.BUSY
    assert refusal.value.hint.endswith("disable --now glmlaunch@p.service")


def test_prune_takes_only_what_decides_nothing(measured, home):
    records, rung = home.records("p"), Rung.parse(PLAIN)
    today = records.read(rung, records.ids(rung)[0])

    def add(flag=None, system=None, **fields):
        flags = (*today.setup.flags, *([flag] if flag else []))
        setup = today.setup.model_copy(update={"flags": flags, "system": system or today.setup.system})
        return records.add(today.model_copy(update={"setup": setup, **fields}), "its log").id

    failure = {"outcome": "fail", "failure": Failure(cause="crash", message="It died.")}
    going = [add(("-ub", "1")), add(("-ub", "1"), **failure), add(outcome="interrupted")]
    add(("-ub", "2"), system={"CPU": "another machine's"})
    add(("-ub", "3"), **failure)
    add(**failure)
    # Newer than today's record, like that of a build on trial. It keeps its setup's earlier failure too.
    add(("-ub", "3"))
    assert [each.record.id for each in needless_records(home, "p")] == going

    home.records("gone").add(today, "its log")
    before, files = standings(measured, "p"), set(measured.records("p/*/*"))
    shown = measured.run("profile", "prune", code=2).err
    assert f"p {PLAIN}: 2 outdated records" in shown
    assert "measurements/gone (1 record), whose profile is gone" in shown
    assert measured.run("profile", "prune", "--yes", "--json").json["orphans"] == ["gone"]
    assert sorted(path.stem for path in files - set(measured.records("*/*/*"))) == sorted(going * 2)
    assert standings(measured, "p") == before
    assert os.listdir(measured.home / "measurements") == ["p"]


def test_a_rung_that_was_not_probed_again_keeps_its_stale_records(measured, home, new_server, tiny_glm):
    measured.profile(new_server, tiny_glm, args="--ubatch-size = 8")
    assert list(needless_records(home, "p")) == []


def test_init_from_brings_the_reported_records_which_no_other_quant_inherits(box, new_server, tiny_glm, tiny_qwen):
    box.run("init", "--from", "glm-4.7", "--binary", new_server, "--model", tiny_glm)
    profile = box.launcher("glm-4.7").profile
    assert (profile.binary, profile.model) == (new_server, tiny_glm)
    assert profile.env == {"LD_LIBRARY_PATH": str(new_server.parent)}
    assert len(box.records()) == len(list(Path(__file__).parents[2].glob("measurements/glm-4.7/*/20260917*")))
    copy_profile(Home(environ=box.env), "glm-4.7", "other", str(tiny_qwen))
    assert box.records("other/*/*") == []
