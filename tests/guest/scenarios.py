"""The service under a real systemd. Runs only inside the guest of scripts/test_systemd.py, in this order."""

import contextlib
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import time
import urllib.error
from pathlib import Path

import pytest
from machine import (
    ACCOUNT,
    HOME,
    KEY,
    LARGE,
    PAYLOAD,
    PROGRAM,
    SLOTS,
    SMALL,
    TREE,
    UNMEASURED,
    Unit,
    as_operator,
    clone_profile,
    follow_hint,
    glmlaunch,
    profile_text,
    set_up,
    sh,
    status,
    sudo_glmlaunch,
    until,
)  # fmt: skip

main = Unit("main", 8080)
SELECTED = HOME / "selected/main.toml"
LIBRARY = TREE / "libmtmd.so.1.0.0"
QUICK = ("--quick", "--tokens", "4")


@pytest.fixture(scope="module", autouse=True)
def installed():
    assert Path("/etc/systemd/system/payload.service").exists(), "this changes the machine, so it is for the guest"
    set_up()
    denied = glmlaunch("unit", "main", "--install", code=2)
    assert "enable --now glmlaunch@main.service" in follow_hint(denied).stdout


@pytest.fixture(autouse=True)
def journal():
    since = f"@{int(time.time())}"
    yield
    print(sh("journalctl", "--since", since, "-o", "cat", "-n", 70, "-u", "glmlaunch@*", "-u", "user@*").stdout)


@pytest.fixture
def running():
    if main["ActiveState"] != "active":
        main.restart()


@contextlib.contextmanager
def changed(path, content):
    """Replaced as a linker does it, so that a process that has it mapped lives on."""
    kept = path.with_name(f"{path.name}.kept")
    path.rename(kept)
    path.write_bytes(content)
    try:
        yield
    finally:
        kept.replace(path)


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
    assert float(re.findall(r": (\d+\.\d)", sh("systemd-analyze", "security", main.name).stdout)[-1]) <= 3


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
    before = main["MainPID"]
    os.kill(int(before), signal.SIGKILL)
    until(lambda: main["MainPID"] != before and main["ActiveState"] == "active")
    assert main.answers() and main["NRestarts"] == "1"
    stop = status("main")["last_stop"]
    assert stop["cause"] == "crash" and "SIGKILL" in stop["message"]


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
        sudo_glmlaunch("pin", "main", "--update", "--stop-unit", *QUICK)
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


def test_a_rollback_that_fails_too_exits_6_and_the_start_limit_ends_the_loop():
    main.override("[Service]\nRestartSec=0\n")
    (ACCOUNT / "break-llama-server").touch()
    try:
        assert "did not come up either" in sudo_glmlaunch("use", "main", LARGE, "--restart", code=6).stderr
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
    glmlaunch("use", "mine", LARGE, "--restart")
    assert mine.answers() and mine.ctx == 512
    assert status("mine")["unit"]["scope"] == "user"
    mine.systemctl("stop")


def test_the_shipped_template_serves_as_a_made_up_user_and_reports_the_oom_killer():
    plain = Unit("plain", 8082)
    shutil.copy(PAYLOAD / "systemd/system/glmlaunch@.service", "/etc/systemd/system")
    os.symlink(PROGRAM, "/usr/local/bin/glmlaunch")
    profile = Path("/etc/glmlaunch/profiles/plain.toml")
    profile.parent.mkdir(parents=True)
    paths = {"binary": PAYLOAD / "llama/llama-server", "model": PAYLOAD / "tiny.gguf"}
    profile.write_text(profile_text(8082, **paths, top=f'default = "{SMALL}"'))
    Path("/etc/glmlaunch.d/plain.env").write_text(f"LLAMA_API_KEY={KEY}\n")
    sh(PROGRAM, "probe", SMALL, *QUICK, "--home", "/etc/glmlaunch")
    plain.override("[Service]\nRestartSec=1h\n")
    plain.restart()
    assert plain.answers() and plain.proc("exe").lstat().st_uid != 0
    Path(f"/sys/fs/cgroup{plain['ControlGroup']}/memory.max").write_text("1M")
    until(lambda: plain["SubState"] == "auto-restart")
    found = json.loads(sh(PROGRAM, "status", "--json", "--home", "/etc/glmlaunch").stdout)
    assert found["last_stop"]["cause"] == "oom"
    plain.systemctl("stop")


def test_a_root_owned_home_in_tmp_serves_on_a_unix_socket():
    home = Path("/tmp/root's: home")
    (home / "profiles").mkdir(parents=True, mode=0o700)
    text = Path("/etc/glmlaunch/profiles/plain.toml").read_text()
    (home / "profiles/sock.toml").write_text(f'host = "/run/glmlaunch/sock/api.sock"\n{text}')
    shutil.copytree("/etc/glmlaunch/measurements/plain", home / "measurements/sock")
    sh(PROGRAM, "unit", "--install", "--home", home)
    sock = Unit("sock", 0)
    sock.restart()
    assert sock["User"] == "root" and "CapEff:\t0000000000000000" in sock.proc("status").read_text()
    assert Path("/run/glmlaunch/sock/api.sock").is_socket()
