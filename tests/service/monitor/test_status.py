import signal
import socket

import pytest

from glmlaunch.core.measurement import Memory
from glmlaunch.core.rung import Rung
from glmlaunch.engine.process import Server
from glmlaunch.host.ports import free_port
from glmlaunch.host.systemd import Manager, UnitState
from glmlaunch.service.runs.stops import explain
from glmlaunch.service.unit.managed import Service

SMALL, LARGE = "256/0/f16+none", "512/0/f16+none"


def test_status_tells_the_running_rung_from_the_saved_one_and_sees_changed_files(measured, build_copy):
    box = measured
    box.run("use", LARGE)
    idle = box.run("status", "--json").json
    assert (idle["running"], idle["unit"], idle["restart"]["admitted"]) == (False, None, True)
    with box.serving(SMALL) as (process, _):
        found = box.run("status", "--json").json
        assert (found["pid"], found["rung"], found["health"]) == (process.pid, SMALL, "ok")
        assert 0 < found["uptime_s"] < 60 and found["ram_mib"] and found["changed_files"] == []
        assert f"admitted: {LARGE}, which is not what runs now" in box.run("status").out
        library = build_copy.with_name("libmtmd.so.1").resolve()
        content = library.read_bytes()
        library.unlink()
        library.write_bytes(content + b"rebuilt")
        found = box.run("status", "--json").json
        assert found["changed_files"] == [{"path": str(library), "how": "replaced"}]
        assert (found["rung"], found["restart"]["exit"]) == (SMALL, 3)


def test_a_new_pin_is_no_changed_file_and_another_binary_is(measured, new_server, tiny_qwen):
    box = measured
    with box.serving(SMALL):
        box.run("pin")
        assert box.run("status", "--json").json["changed_files"] == []
        box.run("pin", "--off")
        profile = box.profile(new_server, tiny_qwen)
        changes = {change["path"]: change["how"] for change in box.run("status", "--json").json["changed_files"]}
        assert changes == {str(new_server.resolve()): "not loaded", str(profile): "modified"}


def test_the_old_tree_is_watched_until_the_pin_runs(measured, build_copy):
    library = build_copy.with_name("libmtmd.so.1").resolve()
    with measured.serving(SMALL):
        measured.run("pin")
        library.rename(f"{library}.kept")
        library.write_bytes(b"half a library")
        assert measured.run("status", "--json").json["changed_files"] == [{"path": str(library), "how": "modified"}]


def test_a_profile_that_was_edited_while_serve_waited_has_not_changed_under_the_server(small):
    with socket.create_server(("127.0.0.1", small.port)):
        server = small.start("serve", SMALL, "--wait", 60)
        assert "Waiting" in server.stderr.readline()
        (small.home / "profiles/p.toml").touch()
    small.run("wait", "--pid", server.pid)
    assert small.run("status", "--json").json["changed_files"] == []


def test_a_frozen_server_does_not_hang_it(measured):
    with measured.serving(SMALL) as (process, _):
        process.send_signal(signal.SIGSTOP)
        assert "not answering" in measured.run("status").out


def test_names_that_share_a_rung_are_told_apart(box, old_server, tiny_qwen):
    tables = "".join(f'[rungs.ub{size}]\nrung = "{SMALL}"\nargs = {{ -ub = {size} }}\n' for size in (16, 32))
    box.profile(old_server, tiny_qwen, args="-b = 32", tables=tables)
    box.probe("ub32")
    with box.serving("ub32"):
        assert box.run("status", "--json").json["name"] == "ub32"


def test_a_broken_profile_is_reported_beside_the_others(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, name="a", top="colour = 1")
    box.profile(old_server, tiny_qwen, name="b")
    first, second = box.run("status", "--json").json["profiles"]
    assert "unknown key" in first["restart"]["reason"] and second["profile"] == "b"


@pytest.mark.parametrize(
    ("flags", "rung"),
    [
        ("--ctx-size 512 --cpu-moe --cache-type-k q8_0 --cache-type-v q4_0", "512/all/q8_0:q4_0+none"),
        ("-c 512 -ncmoe 3 --spec-type draft-mtp,ngram-mod --spec-draft-n-max 3", "512/3/f16+mtp3+ngram-mod"),
        ("-c 512 --n-cpu-moe 9 -ncmoe 3", "512/9/f16+none"),
        ("--port 1", "None"),
    ],
)
def test_the_rung_of_a_command_line(flags, rung):
    assert str(Server(1, ("llama-server", *flags.split())).rung) == rung


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("oom-kill killed KILL", "oom"),
        ("signal killed 9", "crash"),
        ("core-dump dumped ABRT", "crash"),
        ("exit-code exited 1", "crash"),
        ("exit-code exited 3", "refused"),
        ("exit-code exited 75", "unavailable"),
        ("exit-code exited 203", "setup"),
        ("success exited 0", "stopped"),
        ("timeout killed TERM", "timeout"),
    ],
)
def test_why_a_unit_stopped(ending, cause):
    assert explain(*ending.split())[0] == cause


@pytest.mark.parametrize(
    ("words", "rung"),
    [("--wait 5 --home /a b", None), ("long --wait 5 --home /a", "long"), ("--wait 5 long", "long"), ("", None)],
)
def test_a_rung_on_the_units_command_line_is_noticed(box, words, rung):
    line = f"{{ path=/g ; argv[]=/g serve p {words} ; ignore_errors=no ; pid=0 }}"
    assert Service(None, "p", Manager(False, {}), UnitState({"ExecStart": [line]})).fixed_rung == rung


def test_a_server_on_another_port_and_with_another_shells_key_raises_no_alarm(small, old_server, tiny_qwen):
    small.profile(old_server, tiny_qwen, top=f'host = "${{WHERE}}"\ndefault = "{SMALL}"', args="--batch-size = 64")
    small.port = free_port()
    with small.serving("--port", small.port, env={"WHERE": "127.0.0.1"}) as (server, _):
        found = small.run("status", "--json").json
        assert (found["pid"], found["restart"]["admitted"]) == (server.pid, None)
        assert small.run("wait", "--json", env={"WHERE": "127.0.0.1"}).json["pid"] == server.pid


def test_the_peak_is_that_of_the_record_that_admitted_the_server(small):
    with small.serving(SMALL):
        before = small.run("status", "--json").json["peak_ram_mib"]
        records, rung = small.launcher().records, Rung.parse(SMALL)
        newer = records.read(rung, records.ids(rung)[0])
        records.add(newer.model_copy(update={"memory": Memory(ram_mib=before + 500)}), "")
        assert small.run("status", "--json").json["peak_ram_mib"] == before


@pytest.mark.slow
def test_a_prompt_cache_that_fills_is_no_excess(box, old_server, tiny_glm):
    box.profile(old_server, tiny_glm, args="--batch-size = 64")
    box.probe("1024/0/f16+none")
    with box.serving() as (_, client):
        for first in range(300, 312):
            client.complete([first] * 800, 1, cache_prompt=True)
        found = box.run("status", "--json").json
        assert found["ram_mib"] > found["peak_ram_mib"] and found["ram_excess_mib"] == 0
        assert "exceeded" not in box.run("status").out


@pytest.mark.slow
def test_a_server_starts_again_at_once_after_a_request(box, every_server, tiny_glm):
    box.profile(every_server, tiny_glm, args="--batch-size = 64")
    box.probe(SMALL)
    for _ in range(2):
        with box.serving(), socket.create_connection(("127.0.0.1", box.port)) as connection:
            # The side that closes first keeps the port for a minute.
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            assert b"200" in connection.makefile("rb").read()
            assert "is taken by PID" in box.run("serve", code=75).err


def test_a_variable_that_the_servers_shell_had_is_no_alarm(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args='--ubatch-size = "${UB:-512}"')
    box.probe(SMALL, env={"UB": "128"})
    with box.serving(env={"UB": "128"}):
        assert box.run("status", "--json").json["restart"]["admitted"] is None
