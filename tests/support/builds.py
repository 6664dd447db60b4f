"""The real servers that the tests run."""

import hashlib
import os
import subprocess
from pathlib import Path

from glmlaunch.demo.conda import install_llama_cpp
from glmlaunch.host.cache import xdg_folder

DEV_CACHE = Path(
    os.environ.get("GLMLAUNCH_DEV_CACHE") or xdg_folder(os.environ, "XDG_CACHE_HOME", ".cache") / "glmlaunch-dev"
)
NEW_SERVER = DEV_CACHE / "llama-f5e6915c2" / "bin" / "llama-server"
IK_SERVER = DEV_CACHE / "ik-2026-04" / "bin" / "llama-server"


def old_server():
    """conda-forge's b9222: MTP for qwen35moe and not for glm4moe."""
    return install_llama_cpp(DEV_CACHE / "llama-b9222", "llama.cpp ==9222 cpu*")


def emulated_gpu():
    """A back end that gives the newer build any GPUs, on the CPU. It says nothing about speed."""
    source, ggml = Path(__file__).with_name("emulated-gpu.c"), NEW_SERVER.parents[1] / "src" / "ggml"
    library = DEV_CACHE / f"emulated-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}" / "libggml-emulated.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-O1", "-I", ggml / "include", "-I", ggml / "src", source, "-o", draft],
            check=True,
        )
        draft.rename(library)
    return library


def emulated_env(gpus):
    return f'[env]\nGGML_BACKEND_PATH = "{emulated_gpu()}"\nGGML_EMULATED_GPUS = "{gpus}"\n'
