import json
import signal
import socket
import subprocess

import pytest

from glmlaunch.core.measurement import Task
from glmlaunch.engine.answers import encode
from glmlaunch.engine.client import Client
from tests.probe.test_output import all_nan, all_zero, one_token, spoiled
from tests.support.box import until
from tests.support.models import write_encoder

SMALL = "256/0/f16+none"


@pytest.mark.parametrize("key", ['--api-key = "${KEY}"', '--api-key-file = "keys"'])
def test_wait_finds_key_prefix_and_socket_in_the_process(box, any_server, tiny_qwen, tmp_path_factory, key):
    path = tmp_path_factory.mktemp("s") / "a b.sock"
    box.profile(any_server, tiny_qwen, top=f'host = "{path}"', args=f'-b = 64\n--api-prefix = "/x"\n{key}')
    (box.home / "keys").write_text("hunter2\n")
    box.probe(SMALL)
    server = box.start("serve", SMALL, env={"KEY": "hunter2"}, stderr=subprocess.DEVNULL)
    result = box.run("wait", "--json", "--timeout", 60)
    assert (result.json["pid"], result.json["rung"], result.json["address"]) == (server.pid, SMALL, str(path))
    assert "hunter2" not in result.text


def test_a_healthy_server_that_crashes_on_its_first_request_is_not_ready(box, old_server, tiny_glm, child):
    box.profile(old_server, tiny_glm)
    server = child(old_server, "-m", tiny_glm, "--port", box.port, "-c", 256, "-t", 1, "--spec-type", "draft-mtp")
    with Client(f"http://127.0.0.1:{box.port}") as client:
        until(client.is_healthy)
    assert box.run("wait", "--json", code=4).json["error"]["kind"] == "server-ended"
    assert server.wait() == -signal.SIGABRT


def test_another_server_on_the_port_does_not_count(measured, tiny_qwen, child):
    box = measured
    # It stands for a server that has not yet found out that its port is taken.
    ours = child("sh", "-c", "kill -STOP $$", "--model", tiny_qwen, "--port", box.port)
    with box.serving(SMALL):
        assert box.run("wait", "--pid", ours.pid, "--timeout", 1, "--json", code=4).json["error"]["kind"] == "timeout"


def test_it_ends_at_once_when_the_process_dies_during_a_request(measured):
    with measured.serving(SMALL) as (server, _):
        server.send_signal(signal.SIGSTOP)
        waiter = measured.start("wait", "--json", "--timeout", 3600, env={"MAINPID": str(server.pid)})
        next(line for line in waiter.stderr if "loading" in line)
        server.kill()
        assert json.load(waiter.stdout)["error"]["kind"] == "server-ended" and waiter.wait() == 4


def test_in_a_unit_it_outlasts_serve_and_tells_systemd_the_refusal(box, old_server, tiny_qwen, child):
    box.profile(old_server, tiny_qwen, top="colour = 1")
    main = child("sleep", 60)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{box.env['GLMLAUNCH_LOCK']}")
        env = {"MAINPID": str(main.pid), "INVOCATION_ID": "1", "NOTIFY_SOCKET": f"@{box.env['GLMLAUNCH_LOCK']}"}
        waiter = box.start("wait", "p", "--timeout", 0.1, env=env)
        assert systemd.recv(4096) == b"STATUS=waiting for the gate"
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(1)
        main.kill()
        assert b"unknown key colour" in systemd.recv(4096)
    assert waiter.wait() == 4


def test_without_a_server_it_gives_up(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    assert "glmlaunch serve p" in box.run("wait", "--timeout", 0.3, code=4).err


def test_a_stopped_server_is_called_stopped(small):
    with small.serving(SMALL) as (server, _):
        server.send_signal(signal.SIGSTOP)
        assert "the process is stopped" in small.run("wait", "--timeout", 1, code=4).err


@pytest.mark.parametrize("window", [256, 1024])
def test_wait_and_status_see_a_window_that_the_wrapper_changed(box, old_server, tiny_qwen, window):
    wrapper, settings = box.path / "wrapper", box.path / "settings"
    wrapper.write_text(f'#!/bin/sh\n. {settings}\nexec "$@" $MORE\n')
    wrapper.chmod(0o755)
    settings.write_text("")
    box.profile(old_server, tiny_qwen, top=f'wrapper = ["{wrapper}"]', args="-b = 64")
    box.probe("512/0/f16+none")
    settings.write_text(f'MORE="--ctx-size {window}"')
    difference = f"has a window of {window:,} tokens, and 512/0/f16+none was measured with 512"
    with box.serving():
        assert difference in box.run("wait", code=4).err
        assert difference in box.run("status").out


@pytest.mark.slow
def test_a_window_that_the_server_rounds_up_is_no_difference(box, every_server, tiny_glm):
    # The fork's flash attention aborts with several slots.
    box.profile(every_server, tiny_glm, args='-b = 64\n-np = 3\n--flash-attn = "off"')
    box.probe("1000/0/f16+none")
    with box.serving():
        assert box.run("wait", "--json").json["ready"]


def serve_by_hand(box, child, binary, model, *flags, top=""):
    """The gate admits none of these."""
    box.profile(binary, model, top=top)
    return child(binary, "-m", model, "--port", box.port, "-c", 256, "-t", 1, *flags)


@pytest.mark.parametrize(
    ("change", "top", "code"),
    [
        pytest.param(all_nan, "", 4, id="NaN logits"),
        pytest.param(all_zero, "", 4, id="flat logits"),
        pytest.param(all_zero, "check_output = false", 0, id="flat logits, unchecked"),
        pytest.param(one_token, "", 4, id="one token for ever"),
    ],
)
def test_broken_output_fails_it(box, old_server, tiny_glm, child, change, top, code):
    server = serve_by_hand(box, child, old_server, spoiled(box.path / "bad.gguf", tiny_glm, change), top=top)
    answer = box.run("wait", "--pid", server.pid, "--json", code=code).json
    assert answer["error"]["kind"] == "output" if code else answer["ready"]


@pytest.mark.parametrize("flag", ["--embeddings", "--reranking"])
def test_an_encoder_is_awaited_and_watched_on_its_own_route(box, new_server, child, flag):
    write_encoder(model := box.path / "encoder.gguf", ranks=flag == "--reranking")
    server = serve_by_hand(box, child, new_server, model, flag)
    assert " answers on " in box.run("wait", "--pid", server.pid).out
    watcher = box.start("watch", "--stall", 0.5)
    assert "Watching" in watcher.stderr.readline()
    with Client(f"http://127.0.0.1:{box.port}") as client:
        for _ in range(50):
            encode(client, Task.RERANK if flag == "--reranking" else Task.EMBEDDING, ["Hello"] * 8)
    assert server.poll() is None
    server.send_signal(signal.SIGSTOP)
    assert watcher.wait() == 4
