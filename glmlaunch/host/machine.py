"""The CPU and RAM, read from /proc: `serve` has no time to import psutil for two numbers."""

import hashlib
import os
import re
from pathlib import Path

from glmlaunch.host.files import text_or_empty


def proc_mib(path: str, key: str) -> int | None:
    """A `KEY: N kB` line of a /proc file."""
    found = re.search(rf"^{key}:\s+(\d+) kB", text_or_empty(path), re.MULTILINE)
    return int(found[1]) // 1024 if found else None


def total_ram_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20


def cpu_name() -> str:
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            found = re.search(r"^model name\s*: (.*)", file.read(2048), re.MULTILINE)
    except OSError:
        found = None
    return f"{found[1] if found else os.uname().machine}, {os.cpu_count()} threads"


def identity() -> str | None:
    """A digest of the machine's ID, which is itself meant to stay private. A container often has none."""
    machine_id = text_or_empty("/etc/machine-id").strip()
    return hashlib.sha256(f"glmlaunch {machine_id}".encode()).hexdigest()[:16] if machine_id else None


def gpu_nodes() -> list[str]:
    """This boot, and the GPU device files that this user can open: what a device list depends on."""
    nodes = [*Path("/dev").glob("nvidia*"), *Path("/dev/dri").glob("render*"), Path("/dev/kfd"), Path("/dev/dxg")]
    boot = text_or_empty("/proc/sys/kernel/random/boot_id")
    return [boot, *sorted(str(n) for n in nodes if os.access(n, os.R_OK))]
