"""A probe that is stopped, crowded or out of disk."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import sys
import threading
import time

import pytest

from glmlaunch.engine.client import Client, RequestFailed
from tests.support.box import QUICK, until
from tests.support.usage import measure

RUNG = "32768/0/f16+none"


def probe_until(box, step):
    """A long probe that has reached `step`."""
    process = box.start("probe", RUNG, "--tokens", "4", "--runs", "1")
    assert any(step in line for line in process.stderr)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("step", ["planner", "loading", "depth"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_server_and_no_record(box, new_server, tiny_glm, step, number):
    # The wrapper forks, and holds the load open.
    box.profile(new_server, tiny_glm, top="""wrapper = ["sh", "-c", 'sleep 0.3; "$@"; exit', "sh"]""")
    process = probe_until(box, step)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not box.processes(), 10)
    assert not [path for path in box.records("**/*") if path.is_file()]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT], ids=lambda number: number.name)
def test_a_server_that_dies_is_a_recorded_crash(box, new_server, tiny_glm, number):
    box.profile(new_server, tiny_glm)
    process = probe_until(box, "depth")
    box.servers()[0].send_signal(number)
    assert process.wait() == 4
    shown = box.run("show", RUNG, "--json").json
    assert shown["failure"]["cause"] == "crash" and number.name in shown["failure"]["message"]
    # A quick pass covers less than the crash did.
    assert box.probe(RUNG)[0]["status"] == "failed"
    box.run("serve", RUNG, code=2)


def test_one_probe_at_a_time(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    first = probe_until(box, "warm-up")
    assert f"PID {first.pid}" in box.run("probe", "512/0/f16+none", code=75).err
    first.kill()
    first.wait()
    assert box.probe("512/0/f16+none")[0]["status"] == "ok"


def test_a_full_disk_is_found_before_the_load(measured):
    before = {path: path.read_bytes() for path in measured.records("*/*/*")}
    result = measured.run(
        "probe", "512/2/q8_0+none", code=75, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    )
    assert "Free some space" in result.err and "loading" not in result.err
    assert {path: path.read_bytes() for path in measured.records("**/*") if path.is_file()} == before
    measured.run("serve", "512/2/q8_0+none", "--dry-run")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("wrapper", ['["timeout", "1h"]', """["sh", "-c", 'timeout 1h "$@"; exit', "sh"]"""])
def test_a_wrapper_with_a_process_group_of_its_own_ends_too(box, new_server, tiny_glm, wrapper, number):
    box.profile(new_server, tiny_glm, top=f"wrapper = {wrapper}")
    process = probe_until(box, "warm-up")
    process.send_signal(number)
    process.wait(10)
    until(lambda: not box.processes(), 10)


@pytest.mark.slow
@pytest.mark.parametrize("parting", ["timeout 1h", "setsid --fork --wait"])
def test_a_process_group_that_a_killed_probe_never_saw_ends_too(box, new_server, tiny_glm, parting):
    box.profile(new_server, tiny_glm, top=f"""wrapper = ["sh", "-c", 'sleep 1; {parting} "$@"; exit', "sh"]""")
    process = probe_until(box, "loading")
    process.send_signal(signal.SIGSTOP)
    # Once it listens it has little left to log, so a closed pipe won't end it.
    until(lambda: any(server.net_connections() for server in box.servers()))
    process.kill()
    until(lambda: not box.processes(), 10)


def test_a_model_replaced_during_its_probe_records_nothing(box, new_server, tiny_glm, tiny_qwen):
    model = shutil.copy(tiny_glm, box.path / "model.gguf")
    box.profile(new_server, model)
    process = box.start("probe", "512/0/f16+none", "--quick")
    assert any("warm-up" in line for line in process.stderr)
    os.replace(shutil.copy(tiny_qwen, box.path / "next.gguf"), model)
    assert "changed during the run" in process.communicate()[1]
    assert process.returncode == 75
    assert not box.records()
    assert not (box.home / "references").exists()


def test_too_short_a_timeout_revokes_nothing(measured):
    assert "stays admitted" in measured.run("probe", "512/2/q8_0+none", "--timeout", "0.001", code=4).out


def test_a_wrapper_that_rejects_its_arguments_is_no_failed_rung(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top='wrapper = ["nice", "--no-such-option"]')
    assert "--no-such-option" in box.run("probe", RUNG, code=2).err
    assert not box.records()


def test_a_log_line_without_an_end_takes_no_memory(box, new_server, tiny_glm):
    flood = 'case "$*" in *"--fit off"*) head -c 600000000 /dev/zero; echo;; esac; exec "$@"'
    box.profile(new_server, tiny_glm, top=f"wrapper = {json.dumps(['sh', '-c', flood, 'sh'])}")
    code, _, peak_mib = measure([sys.executable, "-m", "glmlaunch", "probe", "512/0/f16+none", *QUICK], box.env)
    assert code == 0
    assert peak_mib < 400


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_a_dripping_answer_runs_out_of_time(streams):
    def drip(listener):
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                connection.sendall(b" ")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=(listener,), daemon=True).start()
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout_s=0.3)
        with client, pytest.raises(RequestFailed) as failed:
            list(client.stream("/drip", {})) if streams else client.post("/drip", {})
    assert failed.value.timed_out


def test_a_hang_in_the_planners_run_ends_with_the_timeout(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, top="""wrapper = ["sh", "-c", 'sleep 600', "sh"]""")
    process = box.start("probe", RUNG, "--timeout", "1")
    assert process.wait(30) == 4
