"""`use`, `pin` and `probe` on a running unit. Runs only inside a guest, after unit_scenarios.py, in this order."""

import json
import os
import signal
import subprocess
from pathlib import Path

from machine import (
    ACCOUNT,
    HOME,
    KEY,
    LARGE,
    LIBRARY,
    PROGRAM,
    QUICK,
    SELECTED,
    SMALL,
    TREE,
    Unit,
    as_operator,
    changed,
    clone_profile,
    follow_hint,
    glmlaunch,
    main,
    sh,
    status,
    sudo_glmlaunch,
    until,
)


def test_use_restart_switches(running):
    before = SELECTED.read_text()
    denied = glmlaunch("use", "main", LARGE, "--restart", code=2)
    assert SELECTED.read_text() == before and main.ctx == 256
    assert f"now runs {LARGE}" in follow_hint(denied).stdout
    assert main.ctx == 512 and main.answers()
    assert SELECTED.owner() == "op"


def test_a_switch_that_fails_rolls_back(running):
    before = SELECTED.read_text()
    (ACCOUNT / "break-256").touch()
    try:
        failed = sudo_glmlaunch("use", "main", SMALL, "--restart", code=5)
    finally:
        (ACCOUNT / "break-256").unlink()
    assert f"{LARGE} runs again" in failed.stderr and "exited with status 1" in failed.stderr
    assert SELECTED.read_text() == before and main.ctx == 512 and main.answers()


def test_a_switch_that_is_killed_halfway_goes_back(running):
    before, server = SELECTED.read_text(), main.proc("exe")
    words = [PROGRAM, "use", "main", SMALL, "--restart", "--home", HOME]
    with main.starting(), subprocess.Popen(words, start_new_session=True) as use:
        until(lambda: not server.exists())
        assert SELECTED.read_text() != before
        os.killpg(use.pid, signal.SIGKILL)
    assert SELECTED.read_text() == before and main.ctx == 512


def test_use_refuses_when_the_unit_overrides_the_choice():
    file = Path("/etc/glmlaunch.d/main.env")
    file.write_text("TINY_CTX=512\n")
    try:
        assert f"TINY_CTX=512 in {file}" in glmlaunch("use", "main", SMALL, code=2).stderr
    finally:
        file.unlink()


def test_probe_stop_unit_starts_it_again_after_ctrl_c(running):
    words = ["env", "UBATCH=32", PROGRAM, "probe", "main", SMALL, "--tokens", "100", "--stop-unit", "--home", HOME]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as probe:
        next(line for line in probe.stderr if "loading" in line)
        assert main["ActiveState"] == "inactive"
        os.killpg(probe.pid, signal.SIGINT)
        assert probe.wait() == 130
    assert json.loads(glmlaunch("wait", "main", "--json").stdout)["rung"] == LARGE


def test_a_pinned_service_survives_a_changed_build_tree(running):
    glmlaunch("pin", "main")
    with changed(LIBRARY, b"half a library"):
        assert [file["how"] for file in status("main")["changed_files"] if LIBRARY.name in file["path"]]
        main.restart()
        assert main.answers()
    assert main.proc("exe").readlink().is_relative_to(HOME / "builds")
    assert str(TREE) not in main.proc("maps").read_text()


def test_pin_update_moves_the_service_to_a_new_build(running):
    before = main.proc("exe").readlink()
    with changed(LIBRARY, LIBRARY.read_bytes() + b"rebuilt"):
        sudo_glmlaunch("pin", "main", "--update", "--accept-slower", "--stop-unit", *QUICK)
    assert main.answers() and main.proc("exe").readlink() != before
    assert {path.owner() for path in HOME.rglob("*")} == {"op"}


def test_replace_moves_to_another_profile_and_back_when_that_fails(running):
    other = Unit("other", 8080)
    clone_profile("other")
    sh("env", "UBATCH=32", PROGRAM, "unit", "other", "--install", "--home", HOME)
    (ACCOUNT / "break-256").touch()
    sudo_glmlaunch("use", "other", SMALL, "--replace", "main", code=5)
    (ACCOUNT / "break-256").unlink()
    assert main.answers() and not (HOME / "selected/other.toml").read_text().count("rung")
    sudo_glmlaunch("use", "other", SMALL, "--replace", "main")
    assert other.answers() and other["UnitFileState"] == "enabled"
    assert (main["ActiveState"], main["UnitFileState"]) == ("inactive", "disabled")
    other.systemctl("disable", "--now")


def test_a_cgroup_too_small_for_the_rung_exits_75():
    rung = "256k/0/f16+none"
    glmlaunch("probe", "main", rung, *QUICK)
    serve = as_operator(f"LLAMA_API_KEY={KEY}", PROGRAM, "serve", "main", rung, "--home", HOME)
    refused = sh("systemd-run", "--scope", "--unit=small", "--property=MemoryMax=100M", *serve, code=75)
    assert "of RAM or swap, and the cgroup /system.slice/small.scope leaves" in " ".join(refused.stderr.split())
