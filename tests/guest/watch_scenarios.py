"""Hangs and fallbacks under a real systemd. Runs only inside a guest, in this order."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest
from machine import (
    CARD_MIB,
    HOME,
    NARROW,
    PAYLOAD,
    TAKEN,
    WIDE,
    drop_in,
    glmlaunch,
    main,
    set_up,
    sh,
    status,
    sudo_glmlaunch,
    until,
)

STALL_S = 2
ON_A_CARD = f"""--n-gpu-layers = 99
--prio = 1
[env]
GGML_BACKEND_PATH = "{PAYLOAD}/emulated/libggml-emulated.so"
GGML_EMULATED_GPUS = "G:Card:{CARD_MIB}"
GGML_EMULATED_TAKEN = "{TAKEN}"
"""


@pytest.fixture(scope="module", autouse=True)
def installed_twice():
    TAKEN.write_text("0")
    set_up(WIDE, NARROW, more=ON_A_CARD)
    profile = HOME / "profiles/main.toml"
    profile.write_text(f'fallback = ["{NARROW}"]\n{profile.read_text()}')
    Path("/etc/glmlaunch.d/main.env").write_text(f"GLMLAUNCH_STALL={STALL_S}\n")
    # Two starts fill the limit, unless a first token clears it.
    drop_in(main.name, "[Unit]\nStartLimitIntervalSec=1d\nStartLimitBurst=2\n[Service]\nRestartSec=1\n")
    # The rungs were measured with the UBATCH of the operator's shell, which sudo forgets.
    assert "UBATCH stays as in the installed unit" in sudo_glmlaunch("unit", "main", "--install").stderr
    main.systemctl("enable", "--now")


def test_the_watcher_starts_with_the_server_and_both_are_hardened(running):
    main.await_watcher()
    assert main.proc("comm").read_text() == "llama-server\n"
    assert sh("systemd-analyze", "verify", main.watcher.name).stderr == ""
    assert main.exposure <= 3
    assert main.watcher.exposure <= 3


def test_the_server_gets_its_priority(running):
    assert psutil.Process(int(main["MainPID"])).nice() == -5


def test_prefill_under_a_short_stall_is_left_alone(running):
    pid, began = main["MainPID"], time.monotonic()
    prompt = [300 + index % 200 for index in range(400)]
    # Emulated attention slows down with depth far more than real attention, so the prompt is repeated, not longer.
    while time.monotonic() - began < 5 * STALL_S:
        main.post("/completion", {"prompt": prompt, "n_predict": 1, "cache_prompt": False})
    assert (main["MainPID"], main.watcher["ActiveState"]) == (pid, "active")


def test_a_stopped_process_comes_back_by_itself(running):
    main.returns_after(signal.SIGSTOP)
    assert main.answers()
    main.await_watcher()
    found = status("main")
    assert (found["last_stop"]["cause"], found["unit"]["watched"], found["stops"]["hung"]) == ("hung", True, 1)
    assert ": its process was stopped" in sudo_glmlaunch("logs", "main").stdout


def test_a_rung_that_keeps_crashing_gives_way_and_the_start_limit_stays_clear(running):
    main.returns_after(signal.SIGKILL)
    assert main.ctx == 2048
    main.returns_after(signal.SIGKILL)
    assert main.ctx == 256
    assert main.answers()
    assert status("main")["fallback"]["why"] == f"{WIDE} crashed or hung 3 times within an hour."
    assert f"To go back: glmlaunch use main {WIDE} --restart" in sh("journalctl", "-u", main.name).stdout
    assert json.loads(glmlaunch("show", "main", WIDE, "--json").stdout)["crashes"] == 3


def test_use_clears_the_count(running):
    sudo_glmlaunch("use", "main", WIDE, "--restart")
    assert main.ctx == 2048


def test_a_taken_card_starts_the_fallback(running):
    needs = {row["rung"]: row["vram_mib"] for row in json.loads(glmlaunch("rungs", "main", "--json").stdout)}
    TAKEN.write_text(str(CARD_MIB - needs[WIDE] + 1))
    main.restart()
    assert main.ctx == 256
    assert main.answers()
    assert f"{WIDE} needs {needs[WIDE]} MiB" in status("main")["fallback"]["why"]


def test_a_switch_that_lands_on_the_fallback_has_failed(running):
    # This card does not say who holds its memory, so `use` can't know beforehand.
    assert "the unit started the fallback" in sudo_glmlaunch("use", "main", WIDE, "--restart", code=5).stderr
    assert main.answers()


def test_stop_names_systemctl_and_the_watcher_ends_with_the_server(running):
    assert "sudo systemctl stop glmlaunch@main.service" in glmlaunch("stop", "main", code=2).stderr
    main.await_watcher()
    main.systemctl("stop")
    until(lambda: main.watcher["ActiveState"] == "inactive", 60)
