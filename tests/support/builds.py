"""The two real servers that the tests run."""

import os
from pathlib import Path

from glmlaunch.demo.conda import install_llama_cpp
from glmlaunch.host.cache import xdg_folder

DEV_CACHE = Path(
    os.environ.get("GLMLAUNCH_DEV_CACHE") or xdg_folder(os.environ, "XDG_CACHE_HOME", ".cache") / "glmlaunch-dev"
)
NEW_SERVER = DEV_CACHE / "llama-f5e6915c2" / "bin" / "llama-server"


def old_server():
    """conda-forge's b9222: MTP for qwen35moe and not for glm4moe."""
    return install_llama_cpp(DEV_CACHE / "llama-b9222", "llama.cpp ==9222 cpu*")
