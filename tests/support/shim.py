"""Faults for a real server, from shim.c."""

import hashlib
import os
import subprocess
from pathlib import Path

from tests.support.builds import DEV_CACHE


def library():
    sources = sorted(Path(__file__).parent.glob("shim*.c"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    built = DEV_CACHE / f"shim-{digest[:8]}" / "shim.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        draft = built.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", *sources, "-o", draft, "-ldl"], check=True)
        draft.rename(built)
    return built


def variables(box):
    """Lines for a profile's [env]."""
    return f'LD_PRELOAD = "{library()}"\nGGML_SHIM_FAULTS = "{box.path}"\n'


def switch(box, fault, on=True):
    (box.path / fault).touch() if on else (box.path / fault).unlink(missing_ok=True)
