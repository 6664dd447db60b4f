"""Host RAM at launch, on a real server."""

import resource

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.errors import NotNow
from glmlaunch.host import memory
from glmlaunch.host.memory import RamRoom
from glmlaunch.launch.admission import admit
from glmlaunch.launch.ram import RamNeed, ram_warning
from tests.support.box import QUICK

RUNG = "512/2/q8_0+none"
# Its KV cache is anonymous memory, and more than Python itself takes.
LARGE = "262144/0/f16+none"


def capped(mib):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (mib * 2**20, mib * 2**20))}


@pytest.mark.slow
def test_a_cap_below_what_the_rung_holds_exits_75_and_takes_no_rung_away(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--parallel = 8\n--batch-size = 64")
    box.probe(LARGE)
    held = box.launcher().records.history(Rung.parse(LARGE)).records[0].memory.ram_held_mib
    refusal = box.run("serve", "--json", code=75, **capped(held - 10)).json["error"]
    assert refusal["kind"] == "ram"
    assert "ulimit -d" in refusal["message"]

    box.run("probe", LARGE, *QUICK, code=75, **capped(held - 10))
    assert len(box.records()) == 1

    # The cap also counts memory that is reserved and never touched, so this load starts, and fails.
    box.run("probe", LARGE, *QUICK, "--anyway", code=4, **capped(held + 1))
    assert len(box.records()) == 2
    box.run("serve", "--dry-run")


def with_memory(box, **figures):
    records, rung = box.launcher().records, Rung.parse(RUNG)
    record = records.read(rung, records.ids(rung)[0])
    records.path(rung, records.ids(rung)[0]).unlink()
    records.add(record.model_copy(update={"memory": record.memory.model_copy(update=figures)}), "")


MAPPED = {"ram_mib": 90000, "ram_held_mib": 2000}
CASES = {
    "room for all": (MAPPED, RamRoom(100000, 100000), None),
    "mapped weights only warn": (MAPPED, RamRoom(30000, 30000), "expect paging"),
    "swap counts as free": (MAPPED, RamRoom(1000, 2000), "expect paging"),
    "the first release's figure only warns": ({"ram_mib": 90000, "ram_held_mib": None}, RamRoom(9, 9), "expect paging"),
    "the prompt cache only warns": ({"ram_mib": 2000, "ram_held_mib": 2000}, RamRoom(3000, 3000), "--cache-ram"),
}


@pytest.mark.parametrize(("figures", "room", "warning"), CASES.values(), ids=CASES)
def test_what_does_not_refuse(measured, monkeypatch, figures, room, warning):
    with_memory(measured, **figures)
    monkeypatch.setattr(memory, "ram_room", lambda *_: room)
    warnings = admit(measured.launcher(), RUNG).warnings
    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("figures", "said"),
    [({"ram_held_mib": 9001}, "9,001 MiB of RAM or swap"), ({"ram_locked_mib": 1001}, "can't be swapped")],
    ids=["anonymous", "locked"],
)
def test_what_refuses(measured, monkeypatch, figures, said):
    with_memory(measured, **figures)
    monkeypatch.setattr(memory, "ram_room", lambda *_: RamRoom(1000, 9000))
    with pytest.raises(NotNow, match=said):
        admit(measured.launcher(), RUNG)
    assert said in admit(measured.launcher(), RUNG, strict=False).warnings[0]


@pytest.mark.slow
def test_weights_are_held_only_when_they_are_not_mapped(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    for mode in ("mmap", "none"):
        box.probe(RUNG, "--", "--load-mode", mode, "--no-repack")
    mapped, read = (record.memory for record in box.launcher().records.history(Rung.parse(RUNG)).records)
    assert read.ram_held_mib - mapped.ram_held_mib > tiny_glm.stat().st_size / 2**20 / 2


def test_a_short_pool_of_huge_pages_warns(monkeypatch):
    need = RamNeed([])
    need.huge = 5000
    monkeypatch.setattr(memory, "free_huge_pages_mib", lambda _: 4999)
    assert "huge pages" in ram_warning(need, 0)
    need.huge = 4999
    assert ram_warning(need, 0) is None
