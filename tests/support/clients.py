"""The real coding agents that the tests run, at pinned versions."""

import asyncio
import fcntl
import hashlib
import os
import platform
import subprocess

from glmlaunch.demo.conda import _install
from tests.support.builds import DEV_CACHE

NODE = "nodejs 22.*"
_PROCESSOR = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
# opencode-ai itself is only an install script that picks one of these packages.
PACKAGES = ("@mariozechner/pi-coding-agent@0.73.1", f"opencode-linux-{_PROCESSOR}@1.19.5", "@openai/codex@0.177.3")


def agents_path():
    """A PATH with node, pi, opencode and codex, which are installed first if they are not there."""
    folder = DEV_CACHE / f"agents-{hashlib.sha256(repr((NODE, PACKAGES)).encode()).hexdigest()[:8]}"
    modules, complete = folder / "node_modules", folder / ".complete"
    path = f"{folder}/bin:{modules}/.bin:{modules}/opencode-linux-{_PROCESSOR}/bin:{os.defpath}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            asyncio.run(_install(folder, NODE))
            npm = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund", *PACKAGES]
            subprocess.run(npm, env=os.environ | {"PATH": path}, check=True)
            complete.touch()
    return path
