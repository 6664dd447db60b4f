"""Run tests/guest/*_scenarios.py under a real systemd, in emulated guests side by side.

    test_systemd.py [hangs | switches | conversations] [PYTEST'S OPTIONS]

Needs root, `make llama`, and Debian's qemu-system-x86, mmdebstrap and e2fsprogs.
"""

import compileall
import hashlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from glmlaunch.demo.model import Geometry, write_tiny  # noqa: E402
from tests.support import shim  # noqa: E402
from tests.support.builds import DEV_CACHE, NEW_SERVER, emulated_gpu  # noqa: E402

CACHE = DEV_CACHE / "guest"
GUEST_PYTHON = "3.11"
GUEST_PLATFORMS = ("manylinux_2_34_x86_64", "manylinux_2_28_x86_64", "manylinux2014_x86_64")
NOTHING_SELECTED = 5
# Emulated arithmetic is slow. The many experts cost none, and make rungs differ by whole MiB.
GEOMETRY = Geometry(layers=2, embd=64, heads=1, ff=64, ff_exp=32, experts=128, ctx=2**18)
# Each guest's files, in order. The first sets the machine up. A boot is dear, so there are few.
GUESTS = {"hangs": ("watch", "other_unit"), "switches": ("unit", "switch"), "conversations": ("conversation",)}
TOOLS = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "debugfs": "e2fsprogs"}
RUN = """#!/bin/sh -e
cd /opt/payload
python3 -m venv --without-pip venv
echo /opt/payload/site >venv/lib/python{python}/site-packages/payload.pth
printf '#!/opt/payload/venv/bin/python\\nfrom glmlaunch.cli.main import main\\nmain()\\n' >venv/bin/glmlaunch
chmod +x venv/bin/glmlaunch
cd guest
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
exec ../venv/bin/python -u -m pytest -v -s --color=no --tb=short --durations=5 -p no:cacheprovider -p plugin {words}
"""


def dependencies() -> Path:
    """The project's dependencies and pytest, as wheels for the guest's Python."""
    wanted = [*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], "pytest"]
    folder = CACHE / f"site-{hashlib.sha256(' '.join(wanted).encode()).hexdigest()[:8]}"
    if not folder.exists():
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        options = ["--quiet", "--target", str(draft), "--python-version", GUEST_PYTHON, "--only-binary=:all:"]
        platforms = [f"--platform={platform}" for platform in GUEST_PLATFORMS]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *platforms, *wanted], check=True)
        draft.rename(folder)
    return folder


def fill(payload: Path, words: list[str]) -> None:
    uncompiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(dependencies(), payload / "site")
    shutil.copytree(ROOT / "glmlaunch", payload / "site" / "glmlaunch", ignore=uncompiled)
    compileall.compile_dir(payload / "site" / "glmlaunch", quiet=2)
    shutil.copytree(ROOT / "tests" / "guest", payload / "guest", ignore=uncompiled)
    shutil.copytree(ROOT / "systemd", payload / "systemd")
    shutil.copytree(NEW_SERVER.parent, payload / "llama", symlinks=True)
    shutil.copytree(emulated_gpu().parent, payload / "emulated")
    shutil.copy(shim.library(), payload / "shim.so")
    write_tiny(payload / "tiny.gguf", "glm4moe", geometry=GEOMETRY)
    (payload / "run").write_text(RUN.format(python=GUEST_PYTHON, words=shlex.join(words)))
    (payload / "run").chmod(0o755)


def run_guest(name: str, options: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="glmlaunch-guest-") as folder:
        payload, began = Path(folder) / "payload", time.monotonic()
        fill(payload, [*(f"{file}_scenarios.py" for file in GUESTS[name]), *options])
        argv = ["bash", ROOT / "scripts" / "systemd-guest.sh", CACHE, payload]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, errors="replace") as guest:
            for line in filter(str.strip, guest.stdout):
                print(f"[{name} {time.monotonic() - began:.0f} s] {line}", end="", flush=True)
        return guest.returncode


def main() -> int:
    lacking = [f"the Debian package {package}" for tool, package in TOOLS.items() if not shutil.which(tool)]
    lacking += ["root"] if os.geteuid() else []
    lacking += [] if NEW_SERVER.exists() else ["the newer llama.cpp (make llama)"]
    if lacking:
        print(f"The systemd test needs {', '.join(lacking)}.", file=sys.stderr)
        return 2
    os.umask(0o022)
    # Before the guests' threads, which would all make them.
    dependencies()
    emulated_gpu()
    shim.library()
    names = list(itertools.takewhile(GUESTS.__contains__, sys.argv[1:]))
    options = sys.argv[1 + len(names) :]
    with ThreadPoolExecutor() as pool:
        statuses = list(pool.map(lambda name: run_guest(name, options), names or GUESTS))
    # With -k, one guest may have nothing to run.
    return int(set(statuses) - {NOTHING_SELECTED} != {0})


if __name__ == "__main__":
    sys.exit(main())
