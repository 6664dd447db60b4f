"""The demo's steps, each a real glmlaunch command as an operator would type it."""

import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.demo.conda import install_llama_cpp
from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.client import Client
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.engine.server import ChildServer
from glmlaunch.errors import Refused, RunFailed
from glmlaunch.home import Home
from glmlaunch.host import ports
from glmlaunch.host.cache import cache_folder

PROFILE, RUNG, UNMEASURED = "demo", "4096/2/q8_0", "8192/2/q8_0"
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Result:
    binary: str
    rung: str
    refused: str
    answer: str


def run_demo(home: Home, binary: str | None, tell: Callable[[str], None], output: int) -> Result:
    """`tell` gets the commentary; the commands write to the file descriptor `output`."""
    program = (sys.executable, "-m", "glmlaunch")
    env = {**home.environ, "GLMLAUNCH_HOME": str(home.path)}

    def run(*words: str, expect: int = 0) -> None:
        tell(f"\n$ {shlex.join(['glmlaunch', *words])}")
        status = subprocess.run([*program, *words], env=env, stdout=output, check=False).returncode
        if status != expect:
            raise RunFailed(f"The demo's `{words[0]}` exited with {status}, not {expect}.", "Its message is above.")

    binary = binary or shutil.which("llama-server", path=home.environ.get("PATH"))
    if binary is None:
        prefix = cache_folder(home.environ) / "llama.cpp"
        tell(f"No llama-server is on PATH: using conda-forge's, in {prefix} (about 1 GB, fetched once).")
        binary = str(install_llama_cpp(prefix))
    model = home.path / "tiny-qwen.gguf"
    tell(f"Generating {model}: a 7 MB mixture of experts with an MTP head. Its words are nonsense.")
    home.path.mkdir(parents=True, exist_ok=True)
    write_tiny(model)
    run("init", PROFILE, "--binary", binary, "--model", str(model), "--", "--threads", "1")
    run("probe", PROFILE, RUNG, "--quick")
    run("serve", PROFILE, UNMEASURED, expect=Refused.exit_code)
    port = ports.free_port()
    words = ("serve", PROFILE, RUNG, "--port", str(port))
    tell(f"\n$ glmlaunch {' '.join(words)}")
    # As a wrapper's arguments, the words get the child server's promise of never outliving us.
    with ChildServer(Command((*program, *words[:-1]), words[-1], (), env, BY_NAME)) as server:
        answer = _ask(server, port, env.get("LLAMA_API_KEY"))
        tell(next(line for line in server.log.splitlines() if line.startswith("Serving")))
        tell(f"PID {server.pid} is now {Path(f'/proc/{server.pid}/exe').resolve()}")
    tell(f"Its answer to a chat request:{answer}")
    return Result(binary, RUNG, UNMEASURED, answer)


def _ask(server: ChildServer, port: int, keys: str | None) -> str:
    deadline = time.monotonic() + _START_TIMEOUT_S
    with Client(f"http://127.0.0.1:{port}", key=keys and keys.split(",")[0]) as client:
        while not client.is_healthy():
            if server.wait(0.1) is not None or time.monotonic() > deadline:
                raise RunFailed("The demo's server did not come up.", server.log[-2000:])
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16, "temperature": 0}
        return str(client.post("/v1/chat/completions", body)["choices"][0]["message"]["content"])
