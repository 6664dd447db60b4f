"""RAM, on /proc and cgroup trees written from the kernel's documentation."""

import pytest

from glmlaunch.host import memory
from glmlaunch.host.memory import RamRoom

MIB = 2**20
UNLIMITED = 9223372036854771712


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """`kernel(files)` writes them beside a machine with 50,000 MiB available and 4,000 MiB of swap free."""
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({"proc/meminfo": in_kb(MemTotal=64000, MemAvailable=50000, SwapTotal=8000, SwapFree=4000)})
    return write


def in_kb(**mib):
    return "\n".join(f"{name}:\t{size * 1024:>9} kB" for name, size in mib.items())


V2 = {
    "proc/self/cgroup": "0::/system.slice/llm.service",
    "cgroup/system.slice/llm.service/memory.max": "max",
    "cgroup/system.slice/memory.max": 10000 * MIB,
    "cgroup/system.slice/memory.current": 9000 * MIB,
    "cgroup/system.slice/memory.stat": f"anon {2000 * MIB}\nactive_file {3000 * MIB}\ninactive_file {4000 * MIB}",
}
V1_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc",
    "cgroup/memory/memory.limit_in_bytes": 10000 * MIB,
    "cgroup/memory/memory.memsw.limit_in_bytes": 11000 * MIB,
    "cgroup/memory/memory.usage_in_bytes": 9000 * MIB,
    "cgroup/memory/memory.stat": f"total_inactive_file {7000 * MIB}",
}
SLICE = "the cgroup /system.slice"
CASES = {
    "no limit": ({}, RamRoom(50000, 54000)),
    "a parent's limit, less all but its cache": (V2, RamRoom(8000, 12000, SLICE)),
    "no swap allowed": (V2 | {"cgroup/system.slice/memory.swap.max": 0}, RamRoom(8000, 8000, SLICE)),
    "a throttle": (V2 | {"cgroup/system.slice/memory.high": 5000 * MIB}, RamRoom(3000, 12000, SLICE)),
    "a limit above the machine": (V2 | {"cgroup/system.slice/memory.max": 99000 * MIB}, RamRoom(50000, 54000)),
    "v1 in a container": (V1_CONTAINER, RamRoom(8000, 9000, "the cgroup /")),
    "v1 unlimited": (V1_CONTAINER | {"cgroup/memory/memory.limit_in_bytes": UNLIMITED}, RamRoom(50000, 54000)),
    "ZFS's cache": (
        {"proc/spl/kstat/zfs/arcstats": f"name type data\nc_min   4   {1000 * MIB}\nsize   4   {6000 * MIB}"},
        RamRoom(55000, 59000),
    ),
}


@pytest.mark.parametrize(("files", "room"), CASES.values(), ids=CASES)
def test_the_room_is_the_tightest_limit(kernel, files, room):
    kernel(files)
    assert memory.ram_room() == room


def test_a_server_that_is_replaced_frees_all_but_its_mapped_weights(kernel):
    kernel(V2 | {"proc/7/status": in_kb(VmLck=0, RssAnon=1500, RssFile=7000, RssShmem=0)})
    assert memory.ram_room(leaving=[7]) == RamRoom(9500, 13500, SLICE)


def test_the_capacity_counts_nobody_elses_use(kernel):
    kernel(V2)
    assert memory.ram_capacity() == RamRoom(10000, 18000, SLICE)


@pytest.mark.parametrize(("anonymous", "mapped", "locked_files"), [(100, 5050, 5000), (5100, 50, 0)])
def test_locked_weights_count_once(kernel, anonymous, mapped, locked_files):
    kernel({"proc/7/status": in_kb(VmLck=5000, RssAnon=anonymous, RssFile=mapped)})
    assert memory.usage([7]).locked_files == locked_files
