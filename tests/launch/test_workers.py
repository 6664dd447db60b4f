"""RPC workers on loopback: what binds, and what the commands say of a worker that is absent, busy or full."""

import contextlib
import signal
import socket
import threading
import time

import pytest

from glmlaunch.engine import rpc
from glmlaunch.engine.server import ChildServer
from glmlaunch.host import connections, processes
from glmlaunch.host.ports import free_port
from glmlaunch.launch.admission import admit
from glmlaunch.launch.targets import resolve
from glmlaunch.probe.run import Options, probe
from tests.support.box import until
from tests.support.relay import Relay
from tests.support.workers import Worker, workers_line

RUNG = "512/0/f16+none"
ALL_LAYERS = "-ngl = 99"


@pytest.fixture
def worker(box, new_server):
    """`worker("G:Card:64")` starts one."""
    started = []

    def start(gpus=None, **env):
        started.append(Worker(box.path, gpus).start(**env))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def pair(box, worker, new_server, tiny_glm):
    """A rung that has passed on a worker with one card and a worker with two."""
    workers = worker("G:Card:64"), worker("G:Card:96,G:Card:128")
    box.profile(new_server, tiny_glm, top=workers_line(*workers), args=ALL_LAYERS)
    box.probe(RUNG)
    return workers


def test_a_probe_records_each_device_and_the_round_trip(box, pair):
    (row,) = box.run("rungs", "--json").json
    assert [device["name"] for device in row["devices"]] == ["RPC0", "RPC1", "RPC2"]
    assert [device["free_mib"] for device in row["devices"]] == [64, 96, 128]
    assert all(device["vram_mib"] > 0 for device in row["devices"])
    assert all(device["round_trip_ms"] > 0 for device in row["devices"])
    assert box.records()[0].read_text().startswith("format = 2")

    checks = box.run("verify", "--json").json["checks"]
    assert f"RPC2 ({pair[1].address}) needs" in checks["memory"]["detail"]
    assert "can't be hashed" in checks["worker_builds"]["detail"]

    report = box.run("report", "--format", "md").out
    assert "RPC2, 128 MiB" in report
    assert pair[0].address not in report


@pytest.mark.slow
def test_order_and_memory_bind_and_addresses_do_not(box, pair, worker, new_server, tiny_glm):
    def serve_on(*workers, code):
        box.profile(new_server, tiny_glm, top=workers_line(*workers), args=ALL_LAYERS)
        return box.run("serve", "--dry-run", code=code)

    moved = worker("G:Card:64")
    assert f"--rpc {moved.address},{pair[1].address}" in serve_on(moved, pair[1], code=0).out
    assert "GPU 0" in serve_on(pair[1], pair[0], code=2).err
    assert "80 MiB" in serve_on(worker("G:Card:80"), pair[1], code=2).err
    assert "now none" in serve_on(pair[0], code=2).err


def test_a_worker_that_is_gone_or_full_exits_75_by_name(box, pair):
    pair[0].stop()
    for words in (["serve"], ["verify"], ["probe", RUNG], ["plan"], ["tune"], ["probe", "512/auto/f16+none"]):
        assert f"{pair[0].address} is unreachable" in box.run(*words, code=75).text
    assert len(box.records()) == 1

    (taken := box.path / "taken").write_text("64")
    pair[0].start(GGML_EMULATED_TAKEN=str(taken))
    assert f"on RPC0 ({pair[0].address}), and 0 MiB are free" in box.run("serve", code=75).err


@pytest.mark.slow
def test_no_command_hangs_on_the_workers_of_our_own_server(box, pair):
    with box.serving() as (process, client):
        status = box.run("status", "--json").json
        assert [worker["state"] for worker in status["workers"]] == ["in-use", "in-use"]
        assert [worker["total_mib"] for worker in status["workers"]] == [64, 224]
        assert status["restart"]["admitted"]
        assert box.run("verify", "--json").json["checks"]["workers"]["status"] == "warn"
        assert box.run("rungs", "--json").json[0]["status"] == "ok"
        assert box.run("plan", RUNG, "--json").json[0]["rung"] == RUNG
        for words in (["probe", RUNG], ["audit", RUNG], ["serve", "--port", free_port()]):
            assert f"is busy: PID {process.pid}" in box.run(*words, code=75).err
        assert len(client.complete("a", 2).tokens) == 2
        launcher = box.launcher()
        target = admit(launcher, leaving=[process.pid]).target
    # As in an upgrade, which stops the service once the gate has looked.
    assert probe(launcher, target, Options(quick=True, tokens=8)).passed


@pytest.mark.slow
def test_a_worker_outlives_being_asked_while_another_client_has_it(box, pair):
    with socket.create_connection((pair[0].host, pair[0].port)):
        for _ in range(4):
            refusal = box.run("serve", code=75).err
            assert pair[0].address in refusal
            assert "busy" in refusal
    box.run("serve", "--dry-run", "--wait", 30)
    assert pair[0].process.poll() is None


def test_a_port_that_is_no_worker_is_named(measured, new_server, tiny_glm):
    address = f"127.0.0.1:{measured.port}"
    measured.profile(new_server, tiny_glm, name="other", top=f'workers = ["{address}"]')
    with measured.serving("p", "1024/4/f16+none"):
        assert address in measured.run("probe", "other", RUNG, code=75).err


def test_a_build_without_rpc_says_so(box, worker, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, top=workers_line(worker()))
    assert "-DGGML_RPC=ON" in box.run("probe", RUNG, code=2).err


@pytest.mark.slow
def test_a_launch_warns_of_a_much_longer_round_trip(box, worker, new_server, tiny_glm):
    with contextlib.closing(Relay(worker("G:Card:64"))) as link:
        box.profile(new_server, tiny_glm, top=workers_line(link), args=ALL_LAYERS)
        box.probe(RUNG)
        link.delay_ms = 100
        (warning,) = box.run("serve", "--dry-run", "--json").json["warnings"]
    assert f"A round trip to {link.address} takes 10" in warning


@pytest.mark.slow
def test_a_worker_that_the_launch_leaves_out_is_not_lost(box, worker, new_server, tiny_glm):
    workers = worker("G:Card:64"), worker("G:Card:96")
    box.profile(new_server, tiny_glm, top=workers_line(*workers), args=f'{ALL_LAYERS}\n--device = "RPC1"')
    box.probe(RUNG)
    with box.serving():
        assert [each["state"] for each in box.run("status", "--json").json["workers"]] == ["free", "in-use"]


def test_a_split_with_too_few_shares_names_the_empty_device(box, pair):
    assert "no share for RPC2" in box.run("probe", RUNG, "--quick", "--tokens", "8", "--", "-ts", "1,4").err


def test_a_server_that_is_cut_short_in_a_question_leaves_its_worker_alive(box, worker, new_server, tiny_glm):
    remote = worker("G:Card:64")
    box.profile(new_server, tiny_glm, top=workers_line(remote), args=ALL_LAYERS)
    launcher = box.launcher()
    command = launcher.measurable(resolve(launcher, RUNG)).command

    def let_it_answer():
        until(lambda: server.process.returncode is not None or processes.usage(server.pid).is_stopped)
        remote.process.send_signal(signal.SIGCONT)

    remote.process.send_signal(signal.SIGSTOP)
    with ChildServer(command, patience_s=0) as server:
        until(lambda: connections.is_connected(remote.host, remote.port))
        time.sleep(0.1)
        answering = threading.Thread(target=let_it_answer)
        answering.start()
    answering.join()
    assert rpc.ask(remote.address).is_free
