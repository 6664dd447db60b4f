"""An operator's world for one test: a home, a cache, and the real command line."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from glmlaunch.core.measurement import Measurement
from glmlaunch.engine.client import Client
from glmlaunch.home import Home
from glmlaunch.host.ports import free_port
from glmlaunch.launch.launcher import Launcher
from tests.support import forked

QUICK = ("--quick", "--tokens", "8")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        return self.out + self.err


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def retime_prompts(path, milliseconds):
    """Rewrite a record, as if each sample's prompt had taken `milliseconds(sample)`."""
    record = Measurement.from_toml(path.read_bytes(), path)
    samples = tuple(each.model_copy(update={"prompt_ms": milliseconds(each)}) for each in record.samples)
    path.write_text(record.model_copy(update={"samples": samples}).to_toml())


class Box:
    """With `forks`, a plain `run` skips Python's start. Whatever times a command needs a box without."""

    def __init__(self, path, *, forks=False):
        self.path, self.forks = path, forks
        self.home = path / "home"
        self.port = free_port()
        self.env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}",
            "HOME": str(path),
            "LANG": "C.UTF-8",
            "GLMLAUNCH_HOME": str(self.home),
            # A model's path that is mistyped reads as a name on Hugging Face.
            "HF_HUB_OFFLINE": "1",
            # Tests run side by side, so each has a lock of its own.
            "GLMLAUNCH_LOCK": os.urandom(8).hex(),
        }
        # The words that run a command on the box's machine, where that is not this one.
        self.enter = []
        self._started = []

    def profile(self, binary, model, *, name="p", top="", args="", tables=""):
        """Write a profile. One thread: several spin against each other on a busy machine."""
        path = self.home / "profiles" / f"{name}.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f"format = 1\nbinary = {json.dumps(str(binary))}\nmodel = {json.dumps(str(model))}\nport = {self.port}\n"
            f"{top}\n[args]\n--threads = 1\n{args}\n{tables}\n"
        )
        return path

    def start(self, *words, env=None, **options):
        """A glmlaunch process that ends with the test at the latest."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        process = subprocess.Popen(
            [*self.enter, sys.executable, "-m", "glmlaunch", *map(str, words)],
            env=self.env | (env or {}),
            cwd=options.pop("cwd", self.path),
            text=True,
            **options,
        )
        self._started.append(process)
        return process

    def run(self, *words, code=0, env=None, input=None, **options):
        """Run glmlaunch and require the exit `code` (None for any) and no traceback."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        if self.forks and not (options or self.enter or any(name.startswith("PYTHON") for name in env or ())):
            result = Result(*forked.run([*map(str, words)], self.env | (env or {}), self.path))
        else:
            process = self.start(*words, env=env, **options)
            out, err = process.communicate(input)
            result = Result(process.returncode, out, err)
        assert "Traceback" not in result.err and "glmlaunch has a bug" not in result.err, result.err
        assert code in (None, result.code), f"exit {result.code}\n{result.out}\n{result.err}"
        return result

    def probe(self, *words, code=0, env=None):
        """A quick probe; its rows."""
        return self.run("probe", "--json", *QUICK, *words, code=code, env=env).json

    @contextlib.contextmanager
    def serving(self, *words, env=None, key=None, **options):
        """`glmlaunch serve` on the profile's port, once healthy: its process and a client."""
        log = self.path / "serve.log"
        with log.open("w") as file, Client(f"http://127.0.0.1:{self.port}", key=key) as client:
            process = self.start("serve", *words, env=env, stdout=file, stderr=file, **options)
            until(lambda: process.poll() is not None or client.is_healthy())
            assert process.poll() is None, log.read_text()
            try:
                yield process, client
            finally:
                process.kill()
                process.wait()

    def launcher(self, name=None, **options):
        return Launcher(Home(environ=self.env), name, **options)

    def records(self, pattern="*/*/*.toml"):
        return sorted((self.home / "measurements").glob(pattern))

    def processes(self):
        """The live processes that this box has started, and theirs."""
        found = []
        for process in psutil.process_iter(["name", "status"]):
            with contextlib.suppress(psutil.Error):
                alive = process.info["status"] != psutil.STATUS_ZOMBIE
                if alive and process.environ().get("HOME") == str(self.path):
                    found.append(process)
        return found

    def servers(self):
        return [process for process in self.processes() if process.info["name"] == "llama-server"]

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()
