"""`start`, `stop` and `restart`, and a conversation that outlives them. Runs only inside a guest, in this order."""

import json
import stat
import subprocess
import time
from pathlib import Path

import pytest
from machine import (
    ACCOUNT,
    HOME,
    JOURNAL,
    LIBRARY,
    PAYLOAD,
    PROGRAM,
    SMALL,
    Unit,
    changed,
    clone_profile,
    glmlaunch,
    main,
    set_up,
    sh,
    status,
    sudo_glmlaunch,
    until,
)

WITH_DRAFTS = "512/0/f16+mtp"
FAULTS = Path("/opt/faults")
PROMPT = [300 + index % 200 for index in range(120)]


@pytest.fixture(scope="module", autouse=True)
def keeping():
    FAULTS.mkdir()
    set_up(SMALL, WITH_DRAFTS, more=f'[env]\nLD_PRELOAD = "{PAYLOAD}/shim.so"\nGGML_SHIM_FAULTS = "{FAULTS}"\n')
    profile = HOME / "profiles/main.toml"
    lines = [line for line in profile.read_text().splitlines() if not line.startswith("--slot-save-path")]
    profile.write_text("\n".join(["keep_conversations = true", *lines]))
    main.override("[Service]\nRestartSec=1\n")


def tokens_read(unit):
    """By the conversation's next step."""
    PROMPT.extend([400] * 5)
    return unit.post("/completion", {"prompt": PROMPT, "n_predict": 2, "ignore_eos": True})["timings"]["prompt_n"]


def test_start_needs_root_and_then_waits_for_a_token():
    assert "sudo systemctl start glmlaunch@main.service" in glmlaunch("start", "main", code=2).stderr
    assert f"main is serving {SMALL} on 127.0.0.1:8080" in sudo_glmlaunch("start", "main").stdout
    assert main["ActiveState"] == "active"
    assert tokens_read(main) == len(PROMPT)


def test_a_conversation_survives_systemctl_restart(running):
    main.restart()
    glmlaunch("wait", "main")
    assert tokens_read(main) <= 6
    (folder,) = Path("/var/cache/glmlaunch/main").glob("conversations-*")
    (file,) = folder.glob("glmlaunch-*")
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(file.stat().st_mode), file.owner()) == (
        0o700,
        0o600,
        "op",
    )


def test_a_conversation_survives_use_restart(running):
    assert "tokens was restored" in sudo_glmlaunch("use", "main", WITH_DRAFTS, "--restart").stderr
    assert main.ctx == 512
    assert tokens_read(main) <= 6


def test_a_save_may_outlast_the_units_time_to_stop(running):
    main.override("[Service]\nRestartSec=1\nTimeoutStopSec=25\n")
    tokens_read(main)
    (FAULTS / "stalled-disk").touch()
    try:
        stop = subprocess.Popen([PROGRAM, "stop", "main", "--home", HOME], stderr=subprocess.PIPE, text=True)
        until(lambda: main["ActiveState"] == "deactivating")
        time.sleep(30)
    finally:
        (FAULTS / "stalled-disk").unlink()
    assert "tokens was saved" in stop.communicate()[1]
    assert (main["ActiveState"], main["Result"]) == ("inactive", "success")


def test_a_restart_that_the_gate_refuses_leaves_the_server_running(running):
    pid = main["MainPID"]
    with changed(LIBRARY, LIBRARY.read_bytes() + b"rebuilt"):
        sudo_glmlaunch("restart", "main", code=3)
    assert main["MainPID"] == pid


def test_a_server_on_which_every_request_fails_is_restarted(running):
    main.await_watcher()
    with main.starting():
        (FAULTS / "lost-device").touch()
        with pytest.raises(OSError, match="500"):
            tokens_read(main)
        until(lambda: "every request failed" in JOURNAL.read_text(errors="replace"))
        (FAULTS / "lost-device").unlink()
    assert "every request failed" in status("main")["last_stop"]["message"]
    assert tokens_read(main) < len(PROMPT) / 2
    main.systemctl("stop")


def test_a_user_unit_is_installed_restarted_and_stopped_without_root():
    mine = Unit("mine", 8081, user=True)
    clone_profile("mine", (HOME / "profiles/main.toml").read_text().replace("8080", "8081"))
    sh("loginctl", "enable-linger", "op")
    sh("systemctl", "start", "user@1000.service")
    said = glmlaunch("up", "mine", "--service")
    print(said.stderr, said.stdout, glmlaunch("connect", "mine", "opencode", "--write").stdout, sep="\n")
    assert "Base URL for clients: http://127.0.0.1:8081/api/v1" in said.stdout
    assert "127.0.0.1:8081/api/v1" in (ACCOUNT / ".config/opencode/opencode.json").read_text()
    mine.await_watcher()
    assert mine["UnitFileState"] == "enabled"
    assert tokens_read(mine) == len(PROMPT)
    assert json.loads(glmlaunch("restart", "mine", "--json").stdout)["pid"] == int(mine["MainPID"])
    assert tokens_read(mine) <= 6
    assert "mine has stopped" in glmlaunch("stop", "mine").stdout
    assert mine["ActiveState"] == "inactive"


def test_profile_remove_takes_the_system_units_files():
    glmlaunch("profile", "remove", "main", "--yes")
    assert not list(Path("/var/cache/glmlaunch/main").glob("conversations-*"))
