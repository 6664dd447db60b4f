"""A user unit, the templates, a home of root's and a worker. Runs only inside a guest, after watch_scenarios.py."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from machine import (
    HOME,
    JOURNAL,
    KEY,
    NARROW,
    PAYLOAD,
    PROGRAM,
    QUICK,
    SMALL,
    TREE,
    Unit,
    awaiting,
    clone_profile,
    glmlaunch,
    profile_text,
    sh,
    status,
    sudo_glmlaunch,
    until,
)


def test_the_user_unit_starts():
    mine = Unit("mine", 8081, user=True)
    clone_profile("mine", (HOME / "profiles/main.toml").read_text().replace("8080", "8081"))
    sh("loginctl", "enable-linger", "op")
    sh("systemctl", "start", "user@1000.service")
    assert "systemctl --user enable --now" in glmlaunch("unit", "mine", "--user", "--install").stdout
    glmlaunch("use", "mine", NARROW, "--restart")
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
    Path("/etc/glmlaunch.d/plain.env").write_text("GLMLAUNCH_STALL=10\n")
    Path("/etc/glmlaunch.d/plain.key").write_text(KEY)
    Path("/etc/glmlaunch.d/plain.key").chmod(0o600)
    sh(PROGRAM, "probe", SMALL, *QUICK, "--home", "/etc/glmlaunch")
    plain.restart()
    assert plain.answers() and plain.proc("exe").lstat().st_uid != 0
    plain.await_watcher()
    # It can only tell that /slots is blocked if it has found the key.
    os.mkfifo("/var/lib/glmlaunch/plain/pipe")
    os.chmod("/var/lib/glmlaunch/plain/pipe", 0o666)
    with plain.starting(), pytest.raises(OSError):
        plain.post("/slots/0?action=save", {"filename": "pipe"})
    found = json.loads(sh(PROGRAM, "status", "--json", "--home", "/etc/glmlaunch").stdout)
    assert "hung: it answered /health and not /slots" in found["last_stop"]["message"]
    plain.override("[Service]\nRestartSec=1h\n")
    with awaiting("glmlaunch@plain.service: Failed with result"):
        Path(f"/sys/fs/cgroup{plain['ControlGroup']}/memory.max").write_text("1M")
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
    sock.systemctl("stop")


def test_a_worker_serves_those_allowed_and_keeps_their_tensors():
    worker = Unit("50052", 50052, kind="glmlaunch-worker")
    addresses = ("--listen", "127.0.0.1", "--allow", "127.0.0.1")
    sudo_glmlaunch("unit", "--worker", "--binary", TREE / "ggml-rpc-server", *addresses, "--threads", 1, "--install")
    worker.systemctl("enable", "--now")
    until(lambda: "0100007F:C384 00000000:0000 0A" in Path("/proc/net/tcp").read_text())
    with pytest.raises(TimeoutError):
        socket.create_connection(("127.0.0.1", 50052), timeout=5, source_address=("127.0.0.2", 0))
    assert worker.exposure <= 3
    assert worker.proc("exe").lstat().st_uid != 0
    assert [path.name for path in worker.proc("root/home/op").iterdir()] == ["llama.cpp"]
    assert Path("/var/cache/glmlaunch-worker/50052/rpc").is_dir()
    paths = {"binary": TREE / "llama-server", "model": PAYLOAD / "tiny.gguf"}
    text = profile_text(8083, **paths, top='workers = ["127.0.0.1:50052"]', args="--n-gpu-layers = 99")
    (HOME / "profiles/far.toml").write_text(text)
    glmlaunch("probe", "far", SMALL, *QUICK)


def test_a_worker_does_not_start_where_addresses_are_not_filtered():
    worker = Unit("50052", 50052, kind="glmlaunch-worker")
    # This kernel can filter. Without the count, it looks to the unit like one that can't.
    worker.override("[Service]\nIPAccounting=no\nRestart=no\n")
    worker.systemctl("stop")
    worker.restart(code=1)
    until(lambda: "would be open to all" in JOURNAL.read_text(errors="replace"), 30)
