import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.box import Box

SMALL, LARGE = "256/0/f16+none", "512/0/f16+none"


def long_prompt(tokens):
    return [300 + index % 200 for index in range(tokens)]


def in_background(function, *arguments, **options):
    return ThreadPoolExecutor(1).submit(function, *arguments, **options)


@pytest.fixture
def analyze(program, tmp_path):
    def run(text, *words, env=None, name="glmlaunch@p.service"):
        path = tmp_path / name
        path.write_text(text)
        done = subprocess.run(
            [program("systemd-analyze"), *words, path],
            env={"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path), **(env or {})},
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    return run


def exposure(report):
    return float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1])


def setting(text, name):
    return re.search(rf"^{name}=(.*)", text, re.MULTILINE)[1]


@pytest.fixture
def child():
    """`child("sleep", 9)` is a process that ends with the test at the latest."""
    started = []

    def start(*words):
        started.append(subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def small_records(tmp_path_factory, old_server, tiny_qwen):
    box = Box(tmp_path_factory.mktemp("small"))
    box.profile(old_server, tiny_qwen, args="--batch-size = 64")
    box.probe(SMALL, LARGE)
    box.close()
    return box.home / "measurements"


@pytest.fixture
def small(box, small_records, old_server, tiny_qwen):
    """A box whose profile has two rungs that passed, on the older build. The smaller one is the fallback."""
    box.profile(old_server, tiny_qwen, top=f'fallback = ["{SMALL}"]', args="--batch-size = 64")
    shutil.copytree(small_records, box.home / "measurements")
    return box


@pytest.fixture
def measured(box, build_copy, tiny_qwen):
    """A box whose profile has two rungs that passed, on a build that the test may change."""
    box.profile(build_copy, tiny_qwen, args="--batch-size = 64")
    box.probe(SMALL, LARGE)
    return box
