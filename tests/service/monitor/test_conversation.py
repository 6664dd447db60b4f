"""What `status`, `watch` and `wait` do for a conversation, and what they must not do to it."""

import time

import psutil
import pytest

from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.service.monitor.observer import Observer
from tests.service.conftest import SMALL, in_background
from tests.service.monitor.test_watch import assert_left_alone, verdict, watching
from tests.service.runs.test_keeping import CONVERSATION, RUNG, SIDE_REQUEST, read
from tests.support import shim
from tests.support.box import until


def measure(box, server, model, args=""):
    box.profile(server, model, args=f"-b = 64\n--metrics = true\n{args}", tables=f"[env]\n{shim.variables(box)}")
    box.probe(RUNG)


@pytest.mark.parametrize("cache", [0, 100])
def test_status_counts_tokens_and_says_when_they_are_read_again(box, new_server, tiny_glm, cache):
    measure(box, new_server, tiny_glm, f"--cache-ram = {cache}")
    with box.serving() as (_, client):
        counts = [read(client, prompt) for prompt in (CONVERSATION, SIDE_REQUEST) * 3]
        live, screen, metrics = (
            box.run("status", "--json").json["live"],
            box.run("status"),
            box.run("status", "--prometheus"),
        )
    assert live["prompt_tokens_read"] == sum(counts)
    assert live["prompt_tokens_read"] + live["prompt_tokens_reused"] >= 3 * (counts[0] + counts[1])
    assert 0 < live["prefill_share"] == pytest.approx(1 - live["decode_share"])
    assert f'glmlaunch_prompt_tokens_read_total{{profile="p"}} {sum(counts)}' in metrics.out
    assert ("read again" in screen.out and "--cache-ram" in screen.out) == (cache == 0)


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["Hi", CONVERSATION * 2], ids=["short", "several batches"])
def test_a_server_on_which_every_request_fails_is_ended(box, any_server, tiny_glm, prompt):
    measure(box, any_server, tiny_glm)
    with box.serving() as (_, client):
        read(client, SIDE_REQUEST)
        watcher = watching(box, "--stall", 2)
        time.sleep(0.7)
        shim.switch(box, "lost-device")
        with pytest.raises(RequestFailed, match="500"):
            read(client, prompt)
        assert "every request failed" in verdict(watcher)


@pytest.mark.slow
@pytest.mark.parametrize("args", ["", "--cache-ram = 0"])
def test_neither_bad_requests_nor_wait_cost_the_server_or_its_cache(box, any_server, tiny_glm, args):
    measure(box, any_server, tiny_glm, args)
    with box.serving() as (server, client):
        watcher = watching(box, "--stall", 2)
        read(client)
        for body in ({"prompt": CONVERSATION * 9}, {"prompt": [10**7]}, {"prompt": CONVERSATION * 9}, {}):
            with pytest.raises(RequestFailed):
                client.post("/completion", body)
            time.sleep(0.6)
        box.run("wait")
        assert read(client) < 5
        assert_left_alone(server, watcher)


def test_wait_fails_a_server_that_has_come_to_write_one_token(box, any_server, tiny_glm):
    # As with a large model, this cache holds the window and is far smaller than the server.
    measure(box, any_server, tiny_glm, "--cache-ram = 4")
    with box.serving() as (_, client):
        read(client)
        box.run("wait")
        assert read(client) < 5
        shim.switch(box, "one-token")
        assert "one token, over and over" in box.run("wait", code=4).err


@pytest.mark.slow
@pytest.mark.parametrize("args", ["", "--no-slots = true"], ids=["sees the client", "queues behind it"])
def test_a_wait_that_gives_up_leaves_the_forks_running_request_alone(box, ik_server, tiny_glm, args):
    measure(box, ik_server, tiny_glm, args)
    with box.serving() as (_, client):
        shim.switch(box, "slow-batch")
        answer = in_background(
            client.post, "/completion", {"prompt": CONVERSATION * 3, "n_predict": 50, "ignore_eos": True}
        )
        time.sleep(0.2)
        box.run("wait", "--timeout", 1, code=4)
        assert answer.result(30)["tokens_predicted"] == 50
        until(lambda: not [process for process in box.processes() if process.info["name"] == "cat"], 20)


@pytest.mark.slow
def test_the_fork_in_a_long_batch_is_busy_and_is_asked_once(box, ik_server, tiny_glm):
    measure(box, ik_server, tiny_glm)
    with box.serving() as (server, client):
        shim.switch(box, "spin")
        in_background(read, client)
        observer = Observer(Server.under(server.pid))
        until(lambda: observer.look(0.5).blocked)
        connections = {each.laddr for each in psutil.Process().net_connections()}
        assert {(look.health, look.blocked) for look in map(observer.look, [0.5, 0.5])} == {("ok", "/slots")}
        assert {each.laddr for each in psutil.Process().net_connections()} == connections
        assert " busy on " in box.run("status").out
        # Each question that is left unanswered holds one of the server's few threads.
        for _ in range(3):
            assert 'glmlaunch_healthy{profile="p"} 1' in box.run("status", "--prometheus").out


def test_status_says_what_is_being_measured(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm, tables=f"[env]\n{shim.variables(box)}")
    shim.switch(box, "slow-batch")
    probe = box.start("probe", SMALL)
    until(lambda: f"(PID {probe.pid}) is measuring {SMALL} of tiny-glm.gguf" in box.run("status").out)
    assert "glmlaunch use" not in box.run("status").out
    probe.terminate()
    probe.wait()
