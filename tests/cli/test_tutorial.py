"""The tutorial's commands, as they stand on its page."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from glmlaunch.engine.client import Client
from tests.support.box import until

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
STOP = "Stop the server with Ctrl-C"
SERVES = re.compile(r"glmlaunch (up .*|serve)")


def steps():
    """Each command of a `sh` block, and STOP where the text says so."""
    for found in re.finditer(rf"```sh\n(.*?)```|{STOP}", PAGE.read_text(), re.DOTALL):
        yield from found[1].replace("\\\n", "").splitlines() if found[1] else [STOP]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_tutorial_runs_from_top_to_bottom(box, new_server, tiny_glm, program, one_cpu):
    shutil.copy(tiny_glm, box.path / "model.gguf")
    box.env["PATH"] = f"{new_server.parent}:{Path(program('curl')).parent}:{box.env['PATH']}"
    del box.env["GLMLAUNCH_HOME"]
    log, server, printed = box.path / "server.log", None, {}
    for step in steps():
        line = step.replace("8081", str(box.port))
        if step == STOP:
            server.send_signal(signal.SIGINT)
            server.wait()
        elif SERVES.fullmatch(line):
            with log.open("w") as file, Client(f"http://127.0.0.1:{box.port}") as client:
                server = box.start(*line.split()[1:], stdout=file, stderr=file)
                until(lambda: server.poll() is not None or client.is_healthy(), 900)  # noqa: B023
            assert server.poll() is None, log.read_text()
        else:
            done = subprocess.run(["bash", "-c", line], env=box.env, cwd=box.path, capture_output=True, text=True)
            assert done.returncode == int(line.partition("# exits ")[2] or 0), f"{line}\n{done.stdout}{done.stderr}"
            printed[line.split()[0]] = done.stdout
    assert json.loads(printed["curl"])["usage"]["completion_tokens"] > 0
    assert "<svg" in (box.path / "model.html").read_text()
    assert not list(box.path.glob(".config/glmlaunch/profiles/*"))
