"""The unit under a real systemd. Runs only inside a guest of scripts/test_systemd.py, in this order."""

import json
import os
import re
import shutil
import signal
import stat
import urllib.error
from pathlib import Path

import pytest
from machine import (
    ACCOUNT,
    HOME,
    KEY,
    LIBRARY,
    PAYLOAD,
    PROGRAM,
    QUICK,
    SELECTED,
    SLOTS,
    SMALL,
    TREE,
    UNMEASURED,
    Unit,
    as_operator,
    changed,
    clone_profile,
    glmlaunch,
    main,
    profile_text,
    set_up,
    sh,
    status,
    sudo_glmlaunch,
    until,
)


@pytest.fixture(scope="module", autouse=True)
def installed():
    set_up(SMALL)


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
    main.systemctl("restart", "--no-block")
    until(lambda: "Waiting: The model" in sh("journalctl", "-u", main.name).stdout)
    waiting = main["MainPID"]
    sh("mount", "--bind", PAYLOAD, disk)
    until(lambda: main["ActiveState"] == "active")
    assert (main["MainPID"], main["NRestarts"]) == (waiting, "0")


def test_a_rollback_that_fails_too_exits_6_and_the_start_limit_ends_the_loop():
    main.override("[Service]\nRestartSec=0\n")
    (ACCOUNT / "break-llama-server").touch()
    try:
        assert "did not come up either" in sudo_glmlaunch("use", "main", SMALL, "--restart", code=6).stderr
        until(lambda: "repeated too quickly" in sh("journalctl", "-u", main.name).stdout)
    finally:
        (ACCOUNT / "break-llama-server").unlink()
        main.override("")
    assert (main["ActiveState"], main["NRestarts"]) == ("failed", "5")
    assert "reached its start limit" in glmlaunch("status", "main").stdout


def test_the_user_unit_starts():
    mine = Unit("mine", 8081, user=True)
    clone_profile("mine", (HOME / "profiles/main.toml").read_text().replace("8080", "8081"))
    sh("loginctl", "enable-linger", "op")
    until(lambda: sh(*as_operator("systemctl", "--user", "is-system-running"), code=None).stdout == "running\n")
    assert "systemctl --user enable --now" in glmlaunch("unit", "mine", "--user", "--install").stdout
    glmlaunch("use", "mine", SMALL, "--restart")
    assert mine.answers() and mine.proc("exe").readlink() == TREE / "llama-server"
    assert status("mine")["unit"]["scope"] == "user"
    mine.await_watcher()
    mine.systemctl("stop")


def test_the_shipped_template_serves_as_a_made_up_user_and_reports_a_hang_and_the_oom_killer():
    plain = Unit("plain", 8082)
    shutil.copytree(PAYLOAD / "systemd/system", "/etc/systemd/system", dirs_exist_ok=True)
    os.symlink(PROGRAM, "/usr/local/bin/glmlaunch")
    profile = Path("/etc/glmlaunch/profiles/plain.toml")
    profile.parent.mkdir(parents=True)
    paths = {"binary": PAYLOAD / "llama/llama-server", "model": PAYLOAD / "tiny.gguf"}
    Path("/var/lib/glmlaunch/plain").mkdir(parents=True)
    slots = '--slot-save-path = "/var/lib/glmlaunch/plain"'
    profile.write_text(profile_text(8082, **paths, top=f'default = "{SMALL}"', args=slots))
    Path("/etc/glmlaunch.d/plain.env").write_text("GLMLAUNCH_STALL=20\n")
    Path("/etc/glmlaunch.d/plain.key").write_text(KEY)
    Path("/etc/glmlaunch.d/plain.key").chmod(0o600)
    sh(PROGRAM, "probe", SMALL, *QUICK, "--home", "/etc/glmlaunch")
    plain.restart()
    assert plain.answers() and plain.proc("exe").lstat().st_uid != 0
    plain.await_watcher()
    # It can only tell that /slots is blocked if it has found the key.
    os.mkfifo("/var/lib/glmlaunch/plain/pipe")
    os.chmod("/var/lib/glmlaunch/plain/pipe", 0o666)
    with pytest.raises(OSError):
        plain.post("/slots/0?action=save", {"filename": "pipe"})
    until(lambda: plain["SubState"] == "start-post")
    until(lambda: plain["ActiveState"] == "active")
    found = json.loads(sh(PROGRAM, "status", "--json", "--home", "/etc/glmlaunch").stdout)
    assert "hung: it answered /health and not /slots" in found["last_stop"]["message"]
    plain.override("[Service]\nRestartSec=1h\n")
    Path(f"/sys/fs/cgroup{plain['ControlGroup']}/memory.max").write_text("1M")
    until(lambda: plain["SubState"] == "auto-restart")
    found = json.loads(sh(PROGRAM, "status", "--json", "--home", "/etc/glmlaunch").stdout)
    assert found["last_stop"]["cause"] == "oom"
    plain.systemctl("stop")


def test_a_root_owned_home_in_tmp_serves_on_a_unix_socket():
    home = Path("/tmp/root's: home")
    (home / "profiles").mkdir(parents=True, mode=0o700)
    text = Path("/etc/glmlaunch/profiles/plain.toml").read_text().replace("/var/lib/glmlaunch/plain", "/srv")
    (home / "profiles/sock.toml").write_text(f'host = "/run/glmlaunch/sock/api.sock"\n{text}')
    shutil.copytree("/etc/glmlaunch/measurements/plain", home / "measurements/sock")
    sh(PROGRAM, "unit", "--install", "--home", home)
    sock = Unit("sock", 0)
    sock.restart()
    assert sock["User"] == "root" and "CapEff:\t0000000000000000" in sock.proc("status").read_text()
    assert Path("/run/glmlaunch/sock/api.sock").is_socket()
