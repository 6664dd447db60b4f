"""A server and two real workers, each in a network namespace of its own."""

import contextlib
import signal

import pytest

from glmlaunch.engine.client import Client, RequestFailed
from tests.support.box import QUICK, until
from tests.support.workers import Network, workers_line

pytestmark = pytest.mark.slow
MTP = "512/0/f16+mtp"


@pytest.fixture
def network(box, new_server, tiny_glm, program):
    """With a pass of `MTP` on both workers. The server listens on a Unix socket, which reaches the test."""
    program("ip")
    with contextlib.closing(Network(box.path)) as network:
        box.enter = network.enter
        workers = [network.add_worker(gpus).start() for gpus in ("G:Card:128", "G:Card:192")]
        top = f'{workers_line(*workers)}\nhost = "{box.path}/s.sock"'
        box.profile(new_server, tiny_glm, top=top, args="-ngl = 99")
        box.probe(MTP)
        yield network


@contextlib.contextmanager
def serving(box, *words):
    """A `serve` that may still be waiting, and a client."""
    log = box.path / "serve.log"
    with log.open("w") as file, Client("http://localhost", socket=f"{box.path}/s.sock", timeout_s=5) as client:
        process = box.start("serve", *words, stdout=file, stderr=file)
        yield process, client
        process.kill()
        process.wait()


def states(box):
    return [worker["state"] for worker in box.run("status", "--json").json["workers"]]


def test_mtp_drafts_over_two_workers(box, network):
    (row,) = box.run("rungs", "--json").json
    assert row["acceptance"] > 0
    assert all(device["vram_mib"] > 0 for device in row["devices"])
    with serving(box) as (_, client):
        until(client.is_healthy)
        assert client.complete("a b", 16).body["timings"]["draft_n"] > 0
        assert states(box) == ["in-use", "in-use"]


def test_serve_waits_for_a_late_worker(box, network):
    late = network.workers[1]
    late.stop()
    assert late.address in box.run("serve", code=75).err
    with serving(box, "--wait", 120) as (_, client):
        until(lambda: f"Waiting: The worker {late.address}" in (box.path / "serve.log").read_text())
        late.start()
        until(client.is_healthy)
        assert len(client.complete("a", 4).tokens) == 4


def test_a_worker_dies_in_service_and_returns(box, network):
    dying = network.workers[0]
    with serving(box) as (process, client):
        until(client.is_healthy)
        # A healthy server still asks its workers for their memory. Only then does its main loop answer.
        client.get("/slots")
        dying.stop()
        assert states(box) == ["lost", "in-use"]
        dying.start()
        assert states(box) == ["lost", "in-use"]
        with pytest.raises(RequestFailed):
            client.complete("a", 4)
        assert process.wait(60) == -signal.SIGABRT
    with serving(box, "--wait", 60) as (_, client):
        until(client.is_healthy)
        assert len(client.complete("a", 4).tokens) == 4


def test_a_partition_is_named_and_then_waited_out(box, network):
    far = network.workers[1]
    network.cut_off(far)
    assert f"{far.address} is unreachable" in box.run("serve", code=75).err
    assert states(box) == ["free", "unreachable"]
    with serving(box, "--wait", 120) as (_, client):
        until(lambda: "Waiting" in (box.path / "serve.log").read_text())
        network.heal(far)
        until(client.is_healthy)


def test_no_command_hangs_in_a_partition_during_service(box, network):
    far = network.workers[1]
    with serving(box) as (process, client):
        until(client.is_healthy)
        network.cut_off(far)
        with pytest.raises(RequestFailed):
            client.complete("a", 4)
        assert box.run("status", "--json").json["pid"] == process.pid
    assert far.address in box.run("serve", code=75).err


@pytest.mark.parametrize("how", ["dies", "is cut off"])
def test_a_worker_lost_in_a_probe_takes_no_rung_away(box, network, how):
    lost = network.workers[0]
    probe = box.start("probe", MTP, *QUICK, "--tokens", 400, "--timeout", 15, "--json")
    assert any("a long prompt" in line for line in probe.stderr)
    lost.stop() if how == "dies" else network.cut_off(lost)
    probe.communicate()
    assert probe.returncode == 4
    newest = box.run("show", MTP, "--json").json
    assert newest["history"][-1]["failure"]["cause"] == "worker"
    assert lost.address in newest["history"][-1]["failure"]["message"]
    assert newest["admitted"]
