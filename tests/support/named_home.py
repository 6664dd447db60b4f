"""Fixtures for imports, exports and reports: a home with a named rung, and warm caches."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from glmlaunch.engine.client import Client
from tests.support.box import Box, until

NAMED = '[rungs.long]\nrung = "512/1/q8_0+mtp3"\nargs = { --ubatch-size = 128 }\n'


@pytest.fixture
def box(box, tmp_path_factory):
    """With warm caches: hashing the build and listing the fonts anew for each test is slow."""
    (box.path / ".cache").mkdir(exist_ok=True)
    for name in ("glmlaunch", "matplotlib"):
        (shared := tmp_path_factory.getbasetemp() / f"convert-cache-{name}").mkdir(exist_ok=True)
        (box.path / ".cache" / name).symlink_to(shared)
    return box


@pytest.fixture(scope="session")
def probed_once(new_server, tiny_glm, tmp_path_factory):
    box = Box(tmp_path_factory.mktemp("probed"))
    box.profile(new_server, tiny_glm, tables=NAMED)
    box.probe("long", "256/0/f16+none")
    box.close()
    return box


@pytest.fixture
def measured(box, probed_once, new_server, tiny_glm):
    """Gives `box` a profile in which `long` and 256/0/f16+none have passed, as long as its changes are harmless."""
    shutil.copytree(probed_once.home / "measurements", box.home / "measurements")

    def profile(binary=new_server, model=tiny_glm, *, top='default = "long"', args="", tables=""):
        return box.profile(binary, model, top=top, args=args, tables=NAMED + tables)

    profile()
    return profile


@pytest.fixture
def running(box):
    """Starts a command that becomes a server on the box's port: its process and a client, once it is healthy."""

    @contextlib.contextmanager
    def start(argv, *, env=None, key=None, prefix="", cwd=None):
        log = box.path / "running.log"
        with log.open("w") as file, Client(f"http://127.0.0.1:{box.port}{prefix}", key=key) as client:
            options = {"env": box.env | (env or {}), "cwd": cwd or box.path, "start_new_session": True}
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
            try:
                until(lambda: process.poll() is not None or client.is_healthy())
                assert process.poll() is None, log.read_text()
                yield process, client
            finally:
                # The group, since a router has children.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    return start
