"""An upgrade under a unit of the first release. Runs only inside a guest of scripts/test_systemd.py, in this order."""

import signal
from pathlib import Path

import pytest
from machine import CARD_MIB, NARROW, PAYLOAD, TAKEN, WIDE, main, set_up, status, sudo_glmlaunch

UNIT_FILE = Path("/etc/systemd/system") / main.name
ON_A_CARD = f"""--n-gpu-layers = 99
--prio = 1
[env]
GGML_BACKEND_PATH = "{PAYLOAD}/emulated/libggml-emulated.so"
GGML_EMULATED_GPUS = "G:Card:{CARD_MIB}"
GGML_EMULATED_TAKEN = "{TAKEN}"
"""


@pytest.fixture(scope="module", autouse=True)
def upgraded():
    """The release probes, chooses, installs the unit and starts it. Then the package is replaced."""
    [paths] = PAYLOAD.glob("venv/lib/*/site-packages/payload.pth")
    current = paths.read_text()
    paths.write_text(f"{PAYLOAD}/released\n{current}")
    TAKEN.write_text("0")
    set_up(NARROW, WIDE, more=ON_A_CARD)
    main.systemctl("enable", "--now")
    paths.write_text(current)


def test_the_releases_unit_keeps_working_unchanged():
    assert "watch" not in UNIT_FILE.read_text()
    assert status("main")["rung"] == NARROW
    main.returns_after(signal.SIGKILL)
    assert main.answers()
    found = status("main")
    assert (found["last_stop"]["cause"], found["unit"]["restarts"], found["unit"]["watched"]) == ("crash", 1, False)
    sudo_glmlaunch("use", "main", WIDE, "--restart")
    assert main.ctx == 2048
