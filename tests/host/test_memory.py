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
    monkeypatch.setattr(memory, "NODES", tmp_path / "node")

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
ZRAM = {
    "proc/swaps": "Filename\tType\tSize\tUsed\tPriority\n"
    f"/dev/zram0   partition\t{7000 * 1024}\t{4000 * 1024}\t100\n/swapfile   file\t{1000 * 1024}\t0\t-2"
}
SLICE = "the cgroup /system.slice"
CASES = {
    "no limit": ({}, RamRoom(50000, 54000)),
    "a parent's limit, less all but its cache": (V2, RamRoom(8000, 12000, SLICE)),
    "no swap allowed": (V2 | {"cgroup/system.slice/memory.swap.max": 0}, RamRoom(8000, 8000, SLICE)),
    "only swap is limited": (
        {"proc/self/cgroup": "0::/system.slice", "cgroup/system.slice/memory.swap.max": 0},
        RamRoom(50000, 50000, SLICE),
    ),
    "RAM and swap limited at different levels": (
        V2 | {"cgroup/system.slice/llm.service/memory.swap.max": 500 * MIB},
        RamRoom(8000, 8500, SLICE),
    ),
    "zram": (ZRAM, RamRoom(50000, 51000)),
    "a throttle": (V2 | {"cgroup/system.slice/memory.high": 5000 * MIB}, RamRoom(3000, 12000, SLICE)),
    "a limit above the machine": (V2 | {"cgroup/system.slice/memory.max": 99000 * MIB}, RamRoom(50000, 54000)),
    "v1 in a container": (V1_CONTAINER, RamRoom(8000, 9000, "the cgroup /")),
    "v1 unlimited": (
        V1_CONTAINER | {name: UNLIMITED for name in V1_CONTAINER if "limit" in name},
        RamRoom(50000, 54000),
    ),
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


def test_zram_adds_no_capacity(kernel):
    kernel(ZRAM)
    assert memory.ram_capacity() == RamRoom(64000, 65000)


def test_huge_pages_are_a_pool_apart(kernel):
    pool = "\nHugePages_Free:    3000\nHugePages_Rsvd:     500\n"
    kernel({"proc/meminfo": in_kb(MemTotal=64000, MemAvailable=20000) + pool + in_kb(Hugepagesize=2, Hugetlb=40000)})
    kernel({"proc/7/status": in_kb(VmHWM=100, RssAnon=100, HugetlbPages=34000)})
    assert memory.usage([7]).huge == 34000
    assert (memory.free_huge_pages_mib(), memory.free_huge_pages_mib([7])) == (5000, 39000)
    assert memory.ram_room([7]).resident_mib == 20100
    assert memory.ram_capacity().resident_mib == 24000
    assert memory.ram_capacity(uses_huge_pages=True).resident_mib == 64000


@pytest.mark.parametrize(
    ("cpuset", "policy", "wrapper", "nodes"),
    [
        ("0-2", "default", "", None),
        ("1", "default", "", "1"),
        ("0-2", "bind:0-1", "", "0,1"),
        ("0-2", "bind=static:2", "nice -n 5", "2"),
        ("0-2", "interleave:0", "", None),
        ("0-2", "bind:0", "numactl --interleave=all", None),
        ("0-2", "bind:0", "numactl -N 1", "0"),
        ("0-2", "bind:0", "/usr/bin/numactl --cpunodebind=1 --membind=1", "1"),
        ("0-2", "default", "numactl -m !0", "1,2"),
        ("1-2", "default", "numactl -m+1", "2"),
        ("1-2", "default", "numactl --membind all", "1,2"),
        ("0-2", "default", "numactl --preferred=0", None),
    ],
)
def test_a_numa_binding_has_only_its_nodes(kernel, cpuset, policy, wrapper, nodes):
    sizes = in_kb(MemTotal=21000, MemFree=9000, **{"Active(file)": 4000, "Inactive(file)": 3000, "Active(anon)": 99})
    kernel({f"node/node{n}/meminfo": "\n".join(f"Node {n} {row}" for row in sizes.split("\n")) for n in range(3)})
    kernel({"node/has_memory": "0-2", "proc/self/status": f"Mems_allowed:\t7\nMems_allowed_list:\t{cpuset}"})
    kernel({"proc/self/numa_maps": f"55b4276db000 {policy} file=/usr/bin/python3 mapped=2 N0=2"})
    room, capacity = memory.ram_room(wrapper=wrapper.split()), memory.ram_capacity(wrapper.split())
    if nodes is None:
        assert (room, capacity.resident_mib) == (RamRoom(50000, 54000), 64000)
    else:
        count = len(nodes.split(","))
        assert room == RamRoom(16000 * count, 16000 * count + 4000, f"the binding to NUMA node {nodes}")
        assert capacity.resident_mib == 21000 * count
