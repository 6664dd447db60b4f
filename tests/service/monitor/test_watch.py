"""`watch` beside a real server: what it must end, and what it must leave alone."""

import json
import os
import signal
import time

import psutil
import pytest

from glmlaunch.engine.process import Server
from glmlaunch.service.monitor.observer import Observer
from glmlaunch.service.monitor.stall import BATCHES, Patience
from tests.service.conftest import SMALL, in_background, long_prompt
from tests.support import shim
from tests.support.box import retime_prompts, until
from tests.support.models import write_projector

KEY = {"LLAMA_API_KEY": "hunter2"}


def watching(box, *words):
    watcher = box.start("watch", "--json", *words)
    assert any("Watching PID" in line for line in watcher.stderr)
    return watcher


def verdict(watcher):
    error = json.load(watcher.stdout)["error"]
    assert (watcher.wait(), error["kind"]) == (4, "hung")
    return error["message"]


def assert_left_alone(server, watcher, end=signal.SIGTERM):
    assert server.poll() is None
    server.send_signal(end)
    assert watcher.wait() == 0, watcher.stderr.read()


def test_a_stopped_server_is_killed_and_status_says_that_it_hung(small):
    with small.serving(SMALL) as (server, _):
        watcher = watching(small, "--stall", 1)
        server.send_signal(signal.SIGSTOP)
        assert "its process was stopped" in verdict(watcher)
        assert server.wait() == -signal.SIGKILL
    assert small.run("status", "--json").json["last_stop"]["cause"] == "hung"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("routes", "blocked"),
    [("", "/slots"), ("--no-slots = true\n--metrics = true", "/metrics")],
    ids=["slots", "metrics"],
)
def test_a_hang_behind_a_healthy_answer_is_ended_despite_a_key(box, any_server, tiny_qwen, routes, blocked):
    box.profile(any_server, tiny_qwen, args=f'-b = 64\n--slot-save-path = "{box.path}"\n{routes}')
    box.probe(SMALL)
    # Its main loop waits for ever to write a slot into a pipe that nobody reads.
    os.mkfifo(box.path / "pipe")
    with box.serving(SMALL, env=KEY, key="hunter2") as (server, client):
        client.complete("Hello", 2)
        assert not box.run("status", "--json").json["live"]["blocked"]
        in_background(client.post, "/slots/0?action=save", {"filename": "pipe"})
        until(lambda: "in a long batch, or it hangs" in box.run("status").out)
        assert client.is_healthy()
        watcher = watching(box, "--stall", 2)
        assert f"answered /health and not {blocked}" in verdict(watcher)
        assert server.poll() is not None


@pytest.mark.slow
@pytest.mark.parametrize("batch", [256, 8192], ids=["many batches", "one batch"])
def test_a_prefill_far_longer_than_the_stall_is_left_alone(box, every_server, tiny_glm, batch):
    box.profile(every_server, tiny_glm, args=f"-b = {batch}")
    box.probe("8192/0/f16+none")
    with box.serving() as (server, client):
        watcher, began = watching(box, "--stall", 0.2), time.monotonic()
        while time.monotonic() - began < 4:
            asked = time.monotonic()
            client.complete(long_prompt(8000), 1)
            assert time.monotonic() - asked > 0.6
        # The fork's SIGTERM handler takes its queue's lock, and can hang just after an answer.
        assert_left_alone(server, watcher, signal.SIGKILL)


def test_an_idle_server_is_left_alone_and_keeps_its_prompt_cache(small):
    with small.serving(SMALL) as (server, client):
        client.complete(long_prompt(100), 1, cache_prompt=True)
        before = client.get("/slots")
        watcher = watching(small, "--stall", 0.5)
        time.sleep(2)
        assert client.get("/slots") == before
        assert_left_alone(server, watcher)


@pytest.mark.slow
def test_neither_watch_nor_status_keeps_a_server_awake_or_wakes_it(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen, args="-b = 64\n--sleep-idle-seconds = 3\n--metrics = true")
    box.probe(SMALL)
    log = box.path / "serve.log"
    with box.serving(SMALL) as (server, client):
        watcher, viewer = watching(box, "--stall", 1), box.start("status", "--watch")
        next(line for line in viewer.stdout if line.startswith("server"))
        client.complete("Hello", 200)
        until(lambda: client.get("/props")["is_sleeping"], 10)
        wakings = log.read_text().count("exiting sleeping state")
        assert box.run("status", "--json").json["live"]["asleep"]
        time.sleep(8)
        assert log.read_text().count("exiting sleeping state") == wakings
        client.complete("Hello", 2)
        assert log.read_text().count("exiting sleeping state") > wakings
        assert_left_alone(server, watcher)


@pytest.mark.slow
def test_a_load_far_longer_than_the_stall_is_left_alone(box, any_server, tiny_qwen, child):
    box.profile(any_server, tiny_qwen)
    # It waits for its model, as on a disk that is slow to answer.
    os.mkfifo(model := box.path / "slow.gguf")
    server = child(any_server, "-m", model, "--port", box.port)
    watcher = watching(box, "--pid", server.pid, "--stall", 0.2)
    time.sleep(3)
    assert_left_alone(server, watcher)


def test_without_slots_or_metrics_it_says_so_and_still_sees_a_stop(box, old_server, tiny_qwen, child):
    box.profile(old_server, tiny_qwen)
    server = child(old_server, "-m", tiny_qwen, "--port", box.port, "-c", 256, "-t", 1, "--no-slots")
    watcher = watching(box, "--stall", 1)
    assert "only /health and the process's state" in watcher.stderr.readline()
    server.send_signal(signal.SIGSTOP)
    assert "its process was stopped" in verdict(watcher)


@pytest.mark.slow
def test_a_watcher_that_was_itself_stopped_blames_no_server(small):
    with small.serving(SMALL) as (server, _):
        watcher = watching(small, "--stall", 0.5)
        watcher.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        watcher.send_signal(signal.SIGCONT)
        time.sleep(1)
        assert_left_alone(server, watcher)


def test_a_watcher_that_is_told_to_stop_goes_quietly_and_leaves_the_server(small):
    with small.serving(SMALL) as (server, _):
        watcher = watching(small)
        watcher.terminate()
        assert (watcher.wait(), watcher.stderr.read()) == (-signal.SIGTERM, "")
        assert server.poll() is None


def test_a_crash_ends_it_with_0_and_is_counted(small):
    with small.serving(SMALL) as (server, _):
        watcher = watching(small, "--pid", server.pid)
        server.kill()
        assert watcher.wait() == 0
    assert small.run("show", SMALL, "--json").json["crashes"] == 1


def test_a_process_that_is_no_server_is_never_signalled(small, child):
    other = child("sh", "-c", "kill -STOP $$")
    watcher = small.start("watch", "--pid", other.pid, "--stall", 0.1)
    assert "to become a server" in watcher.stderr.readline()
    time.sleep(1)
    assert psutil.Process(other.pid).status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("words", [("--pid", 2**22 + 1), ("--pid", 2**70), ("--stall", "nan"), ("--stall", 0), ("q",)])
def test_bad_calls(box, old_server, tiny_qwen, words):
    box.profile(old_server, tiny_qwen)
    assert box.run("watch", *words, "--json", code=2).json["error"]["hint"]


def test_only_the_watcher_asks_a_server_that_is_overdue_for_its_sleep(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--sleep-idle-seconds = 600")
    box.probe(SMALL)
    with box.serving(SMALL) as (process, _):
        for asks in (False, True):
            observer = Observer(Server.under(process.pid), ask_when_overdue=asks)
            observer.sleeps_after_s = -10
            assert (observer.look(5).slots is not None) == asks


def test_the_stall_allows_for_the_probes_image(box, new_server, tiny_qwen):
    write_projector(projector := box.path / "mmproj.gguf")
    box.profile(new_server, tiny_qwen, args=f'--mmproj = "{projector}"')
    box.probe("1024/0/f16+none")
    (path,) = box.records()
    retime_prompts(path, lambda sample: 200_000.0 if sample.workload == "image" else sample.prompt_ms)
    with box.serving() as (process, _):
        assert Patience.of(box.launcher(), Server.under(process.pid)).stall_s == BATCHES * 200


@pytest.fixture
def shimmed(box, old_server, tiny_glm):
    box.profile(
        old_server, tiny_glm, args=f'-b = 64\n--slot-save-path = "{box.path}"', tables=f"[env]\n{shim.variables(box)}"
    )
    box.probe(SMALL)
    return box


@pytest.mark.slow
def test_a_server_that_spins_is_ended(shimmed):
    with shimmed.serving() as (_, client):
        watcher = watching(shimmed, "--stall", 1)
        shim.switch(shimmed, "spin")
        in_background(client.complete, "Hello", 2)
        assert "answered /health and not /slots" in verdict(watcher)


@pytest.mark.slow
def test_a_slow_save_is_progress(shimmed):
    with shimmed.serving() as (server, client):
        client.complete(long_prompt(100), 1, cache_prompt=True)
        watcher, began = watching(shimmed, "--stall", 0.5), time.monotonic()
        shim.switch(shimmed, "slow-disk")
        assert client.post("/slots/0?action=save", {"filename": "slot"})["n_saved"] >= 100
        assert time.monotonic() - began > 3
        assert_left_alone(server, watcher)


@pytest.mark.parametrize("key", ["hunter2\r", "hunter\n2"])
@pytest.mark.slow
def test_a_request_that_cannot_be_sent_is_no_silence(small, key):
    with small.serving(SMALL) as (server, _):
        watcher = small.start("watch", "--stall", 0.3, env={"LLAMA_API_KEY": key})
        watcher.stderr.readline()
        time.sleep(2)
        assert_left_alone(server, watcher)


@pytest.mark.slow
def test_a_pause_of_both_in_a_long_batch_does_not_count(shimmed):
    with shimmed.serving() as (server, client):
        watcher = watching(shimmed, "--stall", 4)
        shim.switch(shimmed, "spin")
        in_background(client.complete, "Hello", 2)
        time.sleep(1.5)
        for number, seconds in ((signal.SIGSTOP, 5), (signal.SIGCONT, 1.5)):
            for process in (watcher, server):
                process.send_signal(number)
            time.sleep(seconds)
        assert (server.poll(), watcher.poll()) == (None, None)
        verdict(watcher)


@pytest.mark.slow
def test_a_server_that_waits_for_the_cpu_gets_more_time_and_is_called_slow(shimmed, one_cpu, child):
    with shimmed.serving(preexec_fn=lambda: os.nice(19)) as (server, client):
        watcher = watching(shimmed, "--stall", 2)
        child("sh", "-c", "while :; do :; done")
        shim.switch(shimmed, "spin")
        in_background(client.complete, "Hello", 2)
        assert "waits for a CPU" in watcher.stderr.readline()
        assert "waits for a core" in shimmed.run("status").out
        time.sleep(4)
        assert (server.poll(), watcher.poll()) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT], [signal.SIGINT] * 2, [signal.SIGTERM] * 2])
def test_a_stop_with_a_request_in_flight_is_no_fault(box, every_server, tiny_glm, signals):
    box.profile(every_server, tiny_glm, args="-b = 256")
    box.probe("8192/0/f16+none")
    with box.serving() as (server, client):
        box.run("wait")
        watcher = watching(box, "--stall", 1)
        in_background(client.complete, long_prompt(4000), 4000)
        for number in signals:
            time.sleep(0.3)
            server.send_signal(number)
        assert watcher.wait() == 0, watcher.stderr.read()
    assert box.run("status", "--json").json["stops"] == {"stopped": 1}
