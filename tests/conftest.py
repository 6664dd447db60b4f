import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import settings

from glmlaunch.demo.model import write_tiny, write_twin
from tests.support import builds
from tests.support.box import Box
from tests.support.models import write_medium

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def lacking(what):
    """CI has everything, so there a gap is a failure."""
    (pytest.fail if os.environ.get("GLMLAUNCH_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def old_server():
    return builds.old_server()


@pytest.fixture(scope="session")
def new_server():
    if not builds.NEW_SERVER.exists():
        lacking("the newer llama.cpp: make llama")
    return builds.NEW_SERVER


@pytest.fixture(scope="session")
def ik_server():
    if not builds.IK_SERVER.exists():
        lacking("ik_llama.cpp: make ik")
    return builds.IK_SERVER


@pytest.fixture(params=["old_server", "new_server"])
def any_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def program():
    """`program("shellcheck")` is its path."""
    return lambda name: shutil.which(name) or lacking(name)


@pytest.fixture(scope="session")
def vulkan(old_server):
    """`vulkan(2)` is an [env] table under which `old_server` has two real GPU devices, emulated by Mesa."""
    listed = subprocess.run([old_server, "--list-devices"], env={"GGML_VK_VISIBLE_DEVICES": "0"}, capture_output=True)
    if b"llvmpipe" not in listed.stdout:
        lacking("Mesa's software Vulkan device: mesa-vulkan-drivers")
    return lambda count=1: f'[env]\nGGML_VK_VISIBLE_DEVICES = "{",".join("0" * count)}"\n'


@pytest.fixture(scope="session")
def emulated(new_server):
    """`emulated("G:Card:64,I:Integrated:512")` is an [env] table under which `new_server` has those GPUs."""
    return builds.emulated_env


@pytest.fixture(params=["old_server", "new_server", "ik_server"])
def every_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def tiny_qwen(models):
    write_tiny(models / "tiny-qwen.gguf", "qwen35moe")
    return models / "tiny-qwen.gguf"


@pytest.fixture(scope="session")
def tiny_glm(models):
    write_tiny(models / "tiny-glm.gguf", "glm4moe")
    return models / "tiny-glm.gguf"


@pytest.fixture(scope="session")
def medium_glm(models):
    return write_medium(models)


@pytest.fixture(scope="session")
def twin(models):
    """145 GB, sparse. Never copy it, read it whole or load it on the CPU."""
    write_twin(models / "twin.gguf")
    return models / "twin.gguf"


@pytest.fixture
def box(tmp_path):
    box = Box(tmp_path, forks=True)
    yield box
    box.close()


@pytest.fixture
def one_cpu():
    """For a server that picks its own threads. OpenMP's spin on a busy machine, unless they must share a CPU."""
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(every)[os.getpid() % len(every)]})
    yield
    os.sched_setaffinity(0, every)


@pytest.fixture
def build_copy(new_server, tmp_path):
    """The newer build in a folder that the test may change."""
    shutil.copytree(new_server.parent, tmp_path / "build" / "bin", symlinks=True)
    return tmp_path / "build" / "bin" / "llama-server"


@pytest.fixture(scope="session")
def measurements(tmp_path_factory, new_server, tiny_glm):
    box = Box(tmp_path_factory.mktemp("measured"))
    box.profile(new_server, tiny_glm)
    box.probe("512/2/q8_0", "1024/4/f16+none")
    box.close()
    return box.home / "measurements"


@pytest.fixture
def measured(box, measurements, new_server, tiny_glm):
    """tiny-glm on the newer build, with passes of 512/2/q8_0+none, 512/2/q8_0+mtp and 1024/4/f16+none."""
    box.profile(new_server, tiny_glm)
    shutil.copytree(measurements, box.home / "measurements")
    return box
