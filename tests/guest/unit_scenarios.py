"""The unit under a real systemd. Runs only inside a guest of scripts/test_systemd.py, in this order."""

import json
import os
import re
import signal
import stat
import urllib.error
from pathlib import Path

import pytest
from machine import (
    ACCOUNT,
    HOME,
    KEY,
    LARGE,
    LIBRARY,
    PAYLOAD,
    SELECTED,
    SLOTS,
    SMALL,
    TREE,
    UNMEASURED,
    awaiting,
    changed,
    drop_in,
    glmlaunch,
    main,
    set_up,
    sh,
    status,
    sudo_glmlaunch,
    until,
)


@pytest.fixture(scope="module", autouse=True)
def installed():
    # The other guest has the watcher, whose every start costs seconds here.
    drop_in("glmlaunch-watch@.service", "[Unit]\nConditionPathExists=/nowhere\n")
    set_up(SMALL, LARGE)


def assert_fails_once(exit_code, reason):
    main.restart(code=1)
    assert (main["ActiveState"], main["ExecMainStatus"], main["NRestarts"]) == ("failed", str(exit_code), "0")
    assert reason in main.systemctl("status", "--full", code=3)
    found = status("main")
    assert found["last_stop"]["cause"] == "refused" and reason in found["last_stop"]["message"]
    assert found["restart"]["exit"] == exit_code
    assert main["SubState"] == "failed"


def test_starts_to_active_and_answers():
    main.systemctl("enable", "--now")
    assert main.answers()
    assert main.proc("exe").readlink() == TREE / "llama-server"
    assert main["User"] == "op"
    assert sh("systemd-analyze", "verify", main.name).stderr == ""
    assert main.exposure <= 3


def test_the_key_comes_from_the_credential_and_shows_nowhere(running):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        main.post("/completion", {"prompt": "Hello", "n_predict": 1}, key="wrong")
    visible = main.proc("cmdline").read_text() + main.systemctl("show") + sh("journalctl", "-u", main.name).stdout
    assert KEY not in visible


def test_the_sandbox_lets_through_what_the_server_needs(running):
    main.post("/slots/0?action=save", {"filename": "slot.bin"})
    assert (SLOTS / "slot.bin").stat().st_size
    assert int(re.search(r"VmLck:\s+(\d+)", main.proc("status").read_text())[1]) > 0
    assert "interleave" in main.proc("numa_maps").read_text()
    assert list(Path("/var/cache/glmlaunch/main/glmlaunch").glob("sha256-*"))
    assert sh("nsenter", "-m", "-t", main["MainPID"], "touch", HOME / "x", code=1).stderr.endswith("file system\n")


def test_status_tells_what_runs(running):
    found = status("main")
    assert (found["pid"], found["rung"], found["health"]) == (int(main["MainPID"]), SMALL, "ok")
    assert found["restart"]["admitted"] and not found["changed_files"] and found["unit"]["enabled"]
    assert json.loads(glmlaunch("wait", "main", "--json").stdout)["pid"] == found["pid"]


def test_a_killed_server_returns_and_can_open_a_gpu(running):
    # No GPU here: a device file of the render group, which a device policy would shut out like a GPU's.
    os.mknod("/dev/kfd", stat.S_IFCHR, os.stat("/dev/vcs").st_rdev)
    sh("chown", "root:render", "/dev/kfd")
    os.chmod("/dev/kfd", 0o660)
    main.override("[Service]\nExecStartPre=/bin/sh -c 'exec 3<>/dev/kfd'\n")
    main.returns_after(signal.SIGKILL)
    assert main.answers()
    found = status("main")
    assert (found["unit"]["restarts"], found["last_stop"]["cause"]) == (1, "crash")
    assert "SIGKILL" in found["last_stop"]["message"]


def test_an_unmeasured_rung_fails_once():
    with changed(SELECTED, f'format = 1\nrung = "{UNMEASURED}"\n'.encode()):
        assert_fails_once(2, "has no passing measurement")


def test_a_changed_library_fails_once():
    with changed(LIBRARY, LIBRARY.read_bytes() + b"rebuilt"):
        assert_fails_once(3, LIBRARY.name)


def test_a_late_mount_is_waited_for():
    model, disk = ACCOUNT / "tiny.gguf", ACCOUNT / "disk"
    disk.mkdir()
    model.unlink()
    model.symlink_to(disk / "tiny.gguf")
    main.systemctl("reset-failed", code=None)
    with awaiting("Waiting: The model"):
        main.systemctl("restart", "--no-block")
    waiting = main["MainPID"]
    with main.starting():
        sh("mount", "--bind", PAYLOAD, disk)
    assert (main["MainPID"], main["NRestarts"]) == (waiting, "0")


def test_a_rollback_that_fails_too_exits_6_and_the_start_limit_ends_the_loop():
    main.override("[Unit]\nStartLimitBurst=2\n[Service]\nRestartSec=0\n")
    (ACCOUNT / "break-llama-server").touch()
    try:
        assert "did not come up either" in sudo_glmlaunch("use", "main", SMALL, "--restart", code=6).stderr
        until(lambda: main["ActiveState"] == "failed")
    finally:
        (ACCOUNT / "break-llama-server").unlink()
        main.override("")
    assert main["NRestarts"] == "2"
    assert "reached its start limit" in glmlaunch("status", "main").stdout
