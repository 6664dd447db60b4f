"""Real clients against a real server, in a network namespace with only loopback, from what `connect` prints alone."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.box import until
from tests.support.clients import agents_path
from tests.support.tool_model import ANSWER, WORD, write_tool_model
from tests.support.workers import Network

SDK = shlex.join([sys.executable, str(Path(__file__).with_name("sdk_round_trip.py"))])
# The tool that the model calls, its arguments, and what follows the lines that `connect` prints.
CLIENTS = {
    "pi": ("bash", {"command": "cat note.txt"}, " --print 'Read the note.'"),
    "opencode": ("bash", {"command": "cat note.txt"}, " run 'Read the note.'"),
    "codex": (
        "exec_command",
        {"cmd": "cat note.txt"},
        " exec --strict-config --skip-git-repo-check --sandbox danger-full-access 'Read the note.'",
    ),
    "openai": ("read_note", {}, f"\n{SDK} openai model"),
    "anthropic": ("read_note", {}, f"\n{SDK} anthropic model"),
}
OFFLINE = {"PI_OFFLINE": "1"} | {
    f"OPENCODE_DISABLE_{part}": "1" for part in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
}


@pytest.fixture
def isolated(box):
    network = Network(box.path)
    box.enter = network.enter
    yield box
    for process in box.processes():
        process.kill()
    network.close()


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_runs_a_tool_and_its_second_step_reuses_the_first(isolated, new_server, client):
    box, (tool, arguments, rest) = isolated, CLIENTS[client]
    model = write_tool_model(box.path / "model.gguf", tool, arguments)
    args = '--api-prefix = "/api"\n--alias = "org/it\'s \\"mine\\" $HOME"'
    box.profile(new_server, model, name="glm-4.7", top="check_output = false", args=args)
    box.probe("65536/0/f16+none")
    (keys := box.path / ".config" / "glmlaunch.d").mkdir(parents=True)
    (keys / "glm-4.7.key").write_text("\ufeff# For the tests\r\nopen-sesame\r\n")
    (project := box.path / "project").mkdir()
    (project / "note.txt").write_text(WORD)
    log = box.path / "serve.log"
    with log.open("w") as file:
        box.start("serve", "--host", "0.0.0.0", "--port", 8123, stdout=file, stderr=file)
    until(lambda: "listening on" in log.read_text())

    printed = box.run("connect", client, "--write").out
    script = printed.split("Start the client with:\n")[-1].rstrip() + rest
    env = {"HOME": str(box.path), "TMPDIR": str(keys), "PATH": agents_path(), **OFFLINE}
    ran = subprocess.run(
        [*box.enter, "sh", "-c", script], env=env, cwd=project, input="", capture_output=True, text=True, timeout=200
    )

    assert ANSWER in ran.stdout, ran.stdout + ran.stderr + log.read_text()[-3000:]
    assert "unsupported Responses tool" not in log.read_text()
    read = [int(tokens) for tokens in re.findall(r"prompt eval time = .*?/ +(\d+) tokens", log.read_text())]
    # One long read, then the tool's result, and from opencode a request for a title.
    assert len(read) >= 2 and sum(read) < 1.2 * max(read), read
