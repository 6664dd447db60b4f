"""An upgrade under a unit of the first release, and a worker's unit. Runs only inside a guest, in this order."""

import signal
import socket
from pathlib import Path

import pytest
from machine import HOME, LARGE, PAYLOAD, SMALL, TREE, Unit, glmlaunch, main, set_up, sh, status, sudo_glmlaunch, until

UNIT_FILE = Path("/etc/systemd/system") / main.name


@pytest.fixture(scope="module", autouse=True)
def upgraded():
    """The release probes, chooses, installs the unit and starts it. Then the package is replaced."""
    [paths] = PAYLOAD.glob("venv/lib/*/site-packages/payload.pth")
    current = paths.read_text()
    paths.write_text(f"{PAYLOAD}/released\n{current}")
    set_up(SMALL, LARGE)
    main.systemctl("enable", "--now")
    paths.write_text(current)


def test_the_releases_unit_keeps_working_unchanged():
    assert "watch" not in UNIT_FILE.read_text()
    assert status("main")["rung"] == SMALL
    main.returns_after(signal.SIGKILL)
    assert main.answers()
    found = status("main")
    assert (found["last_stop"]["cause"], found["unit"]["restarts"], found["unit"]["watched"]) == ("crash", 1, False)
    sudo_glmlaunch("use", "main", LARGE, "--restart")
    assert main.ctx == 512


def test_installing_it_again_adds_the_watcher():
    sudo_glmlaunch("unit", "main", "--install")
    main.restart()
    main.await_watcher()
    main.systemctl("stop")


def test_a_worker_serves_those_allowed_and_keeps_their_tensors():
    worker = Unit("50052", 50052, kind="glmlaunch-worker")
    addresses = ("--listen", "127.0.0.1", "--allow", "127.0.0.1")
    sudo_glmlaunch("unit", "--worker", "--binary", TREE / "ggml-rpc-server", *addresses, "--threads", 1, "--install")
    worker.systemctl("enable", "--now")
    until(lambda: "127.0.0.1:50052" in sh(TREE / "llama-server", "--rpc", "127.0.0.1:50052", "--list-devices").stdout)
    with pytest.raises(TimeoutError):
        socket.create_connection(("127.0.0.1", 50052), timeout=5, source_address=("127.0.0.2", 0))
    print(worker.exposure)
    assert worker.exposure <= 3
    assert worker.proc("exe").lstat().st_uid != 0
    assert [path.name for path in worker.proc("root/home/op").iterdir()] == ["llama.cpp"]
    assert Path("/var/cache/glmlaunch-worker/50052/rpc").is_dir()
    text = (HOME / "profiles/main.toml").read_text()
    (HOME / "profiles/far.toml").write_text(f'workers = ["127.0.0.1:50052"]\n{text}--n-gpu-layers = 99\n')
    glmlaunch("probe", "far", SMALL, "--quick", "--tokens", 4)


def test_a_worker_does_not_start_where_addresses_are_not_filtered():
    worker = Unit("50052", 50052, kind="glmlaunch-worker")
    # This kernel can filter. Without the count, it looks to the unit like one that can't.
    worker.override("[Service]\nIPAccounting=no\nRestart=no\n")
    worker.systemctl("stop")
    worker.restart(code=1)
    assert "would be open to all" in sh("journalctl", "-t", "glmlaunch-worker@50052").stdout
