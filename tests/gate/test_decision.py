"""The gate's rules, on records made up for each rule."""

import pytest

from glmlaunch.core.flags import FlagSpec
from glmlaunch.core.measurement import Coverage, Damaged, DeviceMemory, Failure, Memory, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.setup import BuildFile, Gpu, Setup
from glmlaunch.core.speed import Speed
from glmlaunch.core.target import Target
from glmlaunch.engine.llamacpp.flags import flag_table
from glmlaunch.gate.decision import History, decide
from glmlaunch.gate.speed import Contender, fastest

TABLE = flag_table([FlagSpec(("-ub", "--ubatch-size"), 1), FlagSpec(("-a", "--alias"), 1, env="LLAMA_ARG_ALIAS")])
SETUP = Setup(
    flags=(("-ub", "512"),),
    build=(BuildFile(role="executable", path="/a/llama-server", size=1, sha256="aa"),),
    gpus=(Gpu(device="CUDA0", name="Card", total_mib=32000, uuid="GPU-1"),),
)


def record(number, cause=None, *, depth=2048, free=32000, peak=20000, **fields):
    known = {
        "id": f"{number:02}",
        "kind": "probe",
        "rung": "4096/0/f16+none",
        "outcome": "interrupted" if cause == "interrupted" else "fail" if cause else "pass",
        "failure": cause and Failure(cause=cause, message=cause),
        "coverage": Coverage(prompt_tokens=depth, slots=1),
        "memory": Memory(devices=(DeviceMemory(name="CUDA0", vram_mib=peak, free_mib=free),)),
        "setup": SETUP,
        "speed": Speed(),
    }
    return Summary(**known | fields)


def changed(**parts):
    return SETUP.model_copy(update=parts)


@pytest.mark.parametrize(
    ("records", "deciding", "admitted"),
    [
        ([record(1), record(2)], "02", True),
        ([record(1), record(2, "crash")], "02", False),
        ([record(1, "crash"), record(2)], "02", True),
        ([record(1), record(2, "interrupted")], "01", True),
        ([record(1), record(2, "kv-cache", free=15000)], "01", True),
        ([record(1), record(2, "kv-cache")], "02", False),
        ([record(1), record(2, "crash", free=15000)], "02", False),
        ([record(1, "crash", depth=30000), record(2)], "01", False),
        ([record(1, "crash", depth=30000), record(2), record(3, depth=30000)], "03", True),
        ([record(1), record(2, "audit", kind="audit")], "01", False),
        ([record(1), record(2, "audit", kind="audit"), record(3)], "03", False),
        ([record(1), record(2, "audit", kind="audit"), record(3, kind="audit")], "01", True),
        ([record(1), record(2, "crash", setup=changed(flags=()))], "01", True),
        ([record(1, kind="audit")], None, False),
        ([record(1, "interrupted")], None, False),
    ],
)
def test_which_record_decides(records, deciding, admitted):
    decision = decide(History(tuple(records)), SETUP, TABLE)
    assert (decision.record and decision.record.id, decision.admitted) == (deciding, admitted)


def test_a_damaged_record_blocks_older_ones_only():
    damaged = (Damaged(id="02", problem="cut"),)
    assert not decide(History((record(1),), damaged), SETUP, TABLE).admitted
    assert decide(History((record(1), record(3)), damaged), SETUP, TABLE).admitted


def test_the_need_is_the_highest_peak_of_any_pass():
    assert decide(History((record(1, peak=20100), record(2, peak=20000))), SETUP, TABLE).need_mib == (20100,)


@pytest.mark.parametrize(
    "now",
    [
        changed(flags=(("--ubatch-size", "512"),)),
        changed(flags=(("-a", "mine"), ("-ub", "512"))),
        changed(env={"LLAMA_ARG_ALIAS": "mine", "LD_LIBRARY_PATH": "/b", "LLAMA_API_KEY": "***"}),
        changed(build=(BuildFile(role="executable", path="/moved/llama-server", size=1, sha256="aa"),)),
        changed(gpus=(Gpu(device="CUDA0", name="Card", total_mib=32000, uuid="GPU-2"),)),
        changed(system={"driver": "newer"}),
    ],
)
def test_what_does_not_bind(now):
    assert decide(History((record(1),)), now, TABLE).admitted


@pytest.mark.parametrize(
    ("now", "part"),
    [
        (changed(flags=(("-ub", "1024"),)), "flag"),
        (changed(flags=(("-ub", "512"), ("--flag-of-tomorrow",))), "flag"),
        (changed(env={"GGML_CUDA_DISABLE_GRAPHS": "1"}), "variable"),
        (changed(wrapper=("/usr/bin/numactl", "--interleave=all")), "wrapper"),
        (changed(gpus=(Gpu(device="CUDA0", name="Card", total_mib=24000),)), "gpu"),
        (changed(build=(BuildFile(role="executable", path="/a/llama-server", size=1, sha256="bb"),)), "build"),
    ],
)
def test_what_binds(now, part):
    decision = decide(History((record(1),)), now, TABLE)
    assert not decision.admitted
    assert [difference.part for difference in decision.differences] == [part]


def test_a_reported_record_admits_only_when_trusted_and_matching():
    history = History((record(1, reported=True, setup=Setup(build=SETUP.build)),))
    assert not decide(history, SETUP, TABLE).admitted
    assert decide(history, SETUP, TABLE, trust_reported=True).admitted
    assert not decide(history, changed(build=()), TABLE, trust_reported=True).admitted


def test_a_failed_probe_outweighs_a_reported_pass():
    history = History((record(1, "crash"), record(2, reported=True)))
    assert not decide(history, SETUP, TABLE, trust_reported=True).admitted


@pytest.mark.parametrize(("runs", "winner"), [([13.0, 13.1], "mtp"), ([9.0, 12.5], "none"), ([7.0, 7.1], "none")])
def test_speculation_must_be_faster_beyond_noise(runs, winner):
    def launch(spec, speeds):
        speed = Speed(decode_tps=sum(speeds) / 2, by_prompt={"code": speeds, "prose": speeds})
        return Contender(Target(Rung.parse(f"4096/0/f16+{spec}")), record(1, speed=speed))

    assert str(fastest([launch("none", [10.0, 10.1]), launch("mtp", runs)]).rung.spec) == winner


HERE, TWIN = changed(machine="here"), changed(machine="there")
SMALLER = changed(system={"RAM": "16 GiB"})
KILLED = Failure(cause="crash", message="the server was killed (SIGKILL)", signal=9)
MACHINES = {
    "a failure here outweighs a roomier pass elsewhere": (
        [record(1, setup=TWIN), record(2, "kv-cache", free=15000, setup=HERE)],
        False,
    ),
    "and a newer one": ([record(1, "crash", setup=HERE), record(2, setup=TWIN)], False),
    "a pass here outweighs a newer failure elsewhere": ([record(1, setup=HERE), record(2, "crash", setup=TWIN)], True),
    "and a failed audit elsewhere": ([record(1, setup=HERE), record(2, "audit", kind="audit", setup=TWIN)], True),
    "and the first release's OOM kill on a smaller machine": (
        [record(1, setup=HERE), record(2, "crash", failure=KILLED, setup=SMALLER)],
        True,
    ),
    "a pass elsewhere admits where nothing was probed here": ([record(1, setup=TWIN)], True),
    "but not past a failed audit here": ([record(1, "audit", kind="audit", setup=HERE), record(2, setup=TWIN)], False),
}


@pytest.mark.parametrize(("records", "admitted"), MACHINES.values(), ids=MACHINES)
def test_this_machines_records_decide(records, admitted):
    now = changed(machine="here", system={"RAM": "64 GiB"})
    assert decide(History(tuple(records)), now, TABLE).admitted == admitted


def ended(failure, ram_free_mib=60000, **memory):
    return record(2, failure.cause, failure=failure, memory=Memory(ram_free_mib=ram_free_mib, **memory))


CRASH = Failure(cause="crash", message="SIGSEGV")
EXCUSES = {
    "killed with less RAM free": (ended(KILLED, 8000), True),
    "killed with as much": (ended(KILLED), False),
    "a crash under a cap": (ended(CRASH, 8000, ram_cap="ulimit -d"), True),
    "a crash with less free and no cap": (ended(CRASH, 8000), False),
    "a timeout shorter than the load": (ended(Failure(cause="timeout", message="", waited_s=5)), True),
    "a timeout of many times the load": (ended(Failure(cause="timeout", message="", waited_s=1800)), False),
    "a lost worker": (ended(Failure(cause="worker", message="")), True),
}


@pytest.mark.parametrize(("failed", "admitted"), EXCUSES.values(), ids=EXCUSES)
def test_a_failure_for_want_of_what_a_pass_had_takes_no_rung_away(failed, admitted):
    passed = record(1, load_s=30, memory=Memory(ram_free_mib=60000))
    assert decide(History((passed, failed)), SETUP, TABLE).admitted == admitted


def on_worker(address="a:1", protocol="10.0.2"):
    gpu = Gpu(device="RPC0", total_mib=8000, worker=address, worker_device=0, protocol=protocol)
    return changed(gpus=(gpu,), flags=(("--rpc", address), ("-ot", f"exps=RPC0[{address}]")))


def test_a_workers_protocol_binds_and_its_address_does_not():
    history = History((record(1, setup=on_worker()),))
    assert decide(history, on_worker(address="b:2"), TABLE).admitted
    assert not decide(history, on_worker(protocol="10.1.0"), TABLE).admitted
