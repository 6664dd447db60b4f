"""AMD and Intel GPUs, through the kernel's files: drm-usage-stats.rst describes those of a process."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from glmlaunch.host import memory
from glmlaunch.host.files import text_or_empty
from glmlaunch.host.gpu.reading import Card, Reading

SYS, PROC = Path("/sys"), Path("/proc")
_MIB = 2**20
_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}
_MAKERS = {"amdgpu": "AMD", "i915": "Intel", "xe": "Intel"}
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"
_DEVICE_REGION, _HOST_REGION = re.compile(r"(vram|local)\d*"), re.compile(r"gtt|system\d*")


@dataclass(frozen=True)
class _Held:
    """One process's bytes on one GPU."""

    on_device: int
    in_ram: int
    evicted: int


def cards() -> list[Card]:
    """In PCI order. Their names are only the makers'."""
    return [_card(pci, folder) for pci, folder in sorted(_folders().items())]


def read(pci: str, total_mib: int, *, integrated: bool, pids: Collection[int] | None = None) -> Reading | None:
    """Of `pids`, or of every process that this user can look into. `total_mib` is for drivers that tell none."""
    if (folder := _folders().get(pci)) is None:
        return None
    if pids is None:
        pids = [int(name) for name in os.listdir(PROC) if name.isdecimal()]
    held = {pid: found for pid in pids if (found := _held(pid, pci, integrated))}
    used = {pid: _mib(own.on_device + own.in_ram if integrated else own.on_device) for pid, own in held.items()}
    on_card, mappable = _free_mib(folder, "vram"), _free_mib(folder, "gtt")
    if integrated:
        # What the firmware set aside is no part of the RAM that the kernel counts.
        free = (on_card or 0) + min(total_mib if mappable is None else mappable, memory.machine_room().resident_mib)
    else:
        free = total_mib - sum(used.values()) if on_card is None else on_card
    in_ram = {pid: _mib(own.in_ram) for pid, own in held.items()}
    # Rounded down, since a healthy client can show a few KiB.
    return Reading(free, dict(used), in_ram, {pid: own.evicted // _MIB for pid, own in held.items()})


def _folders() -> dict[str, Path]:
    """Each GPU's folder, by its PCI address."""
    devices = (link.resolve() for link in SYS.glob("class/drm/card*/device"))
    return {folder.name: folder for folder in devices if _driver(folder) in _MAKERS}


def _driver(folder: Path) -> str:
    return (folder / "driver").resolve().name


def _card(pci: str, folder: Path) -> Card:
    if _driver(folder) == "amdgpu":
        # amdgpu has neither file for an APU, and at least one for a card.
        integrated = not any((folder / name).exists() for name in ("mem_info_vram_vendor", "mem_busy_percent"))
    else:
        integrated = pci == _INTEL_INTEGRATED_SLOT
    total = _number(folder / "mem_info_vram_total")
    return Card(_MAKERS[_driver(folder)], "", pci, total and total // _MIB, integrated)


def _free_mib(folder: Path, region: str) -> int | None:
    total, used = (_number(folder / f"mem_info_{region}_{what}") for what in ("total", "used"))
    return None if total is None or used is None else max(total - used, 0) // _MIB


def _held(pid: int, pci: str, integrated: bool) -> _Held | None:
    # Descriptors that were duplicated or inherited show one client again.
    clients = {info.get("drm-client-id"): info for info in _fdinfos(pid) if info.get("drm-pdev") == pci}.values()
    if not clients:
        return None
    on_device = sum(_resident(info, _DEVICE_REGION) for info in clients)
    in_ram = sum(_resident(info, _HOST_REGION) for info in clients)
    evicted = sum(_bytes(info.get("amd-evicted-vram", "")) for info in clients)
    # On an APU, what ROCm calls VRAM can lie in RAM.
    by_rocm = _rocm_bytes(pid, pci) - (in_ram if integrated else 0)
    return _Held(max(on_device, by_rocm), in_ram, evicted)


def _fdinfos(pid: int) -> Iterator[dict[str, str]]:
    with contextlib.suppress(OSError):
        for number in os.listdir(PROC / str(pid) / "fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"{PROC}/{pid}/fd/{number}").startswith("/dev/dri/"):
                    text = (PROC / str(pid) / "fdinfo" / number).read_text(errors="replace")
                    yield dict(re.findall(r"^([\w-]+):[ \t]*(.*)$", text, re.MULTILINE))


def _resident(info: dict[str, str], region: re.Pattern[str]) -> int:
    """`drm-memory-` is amdgpu's older name for `drm-resident-`, and newer kernels write both."""
    for prefix in ("drm-resident-", "drm-memory-"):
        if sizes := [size for key, size in info.items() if region.fullmatch(key.removeprefix(prefix))]:
            return sum(map(_bytes, sizes))
    return 0


def _rocm_bytes(pid: int, pci: str) -> int:
    """ROCm allocates through /dev/kfd, which on some kernels fdinfo doesn't count."""
    domain, bus, slot, function = (int(part, 16) for part in re.split(r"[:.]", pci))
    place = {f"domain {domain}", f"location_id {bus << 8 | slot << 3 | function}"}
    for node in SYS.glob("class/kfd/kfd/topology/nodes/*"):
        if place <= set(text_or_empty(node / "properties").splitlines()):
            return _number(SYS / f"class/kfd/kfd/proc/{pid}/vram_{_number(node / 'gpu_id')}") or 0
    return 0


def _bytes(value: str) -> int:
    found = re.fullmatch(r"(\d+) ?(KiB|MiB|)", value.strip())
    return int(found[1]) * _UNITS[found[2]] if found else 0


def _mib(size: int) -> int:
    return math.ceil(size / _MIB)


def _number(path: Path) -> int | None:
    text = text_or_empty(path).strip()
    return int(text) if text.isdecimal() else None
