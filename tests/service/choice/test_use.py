import os
import pty
import select
import signal
import termios
import tomllib

import pytest

from tests.support.box import until

SMALL, LARGE = "256/0/f16+none", "512/0/f16+none"


def saved(box):
    return tomllib.loads((box.home / "selected/p.toml").read_text())


def test_use_saves_only_what_the_gate_admits_and_previous_goes_back(measured, build_copy):
    box = measured
    assert box.run("use", "--previous", "--json", code=2).json["error"]["kind"] == "no-previous"
    box.run("use", "1024/0/f16+none", code=2)
    assert not (box.home / "selected").exists()
    assert box.run("use", "256/0/F16", "--json").json["rung"] == SMALL
    box.run("use", "p", LARGE)
    box.run("use", "p", LARGE)
    assert box.run("use", "--previous", "--json").json["rung"] == SMALL
    assert box.run("serve", "--dry-run", "--json").json["rung"] == SMALL
    with build_copy.open("ab") as file:
        file.write(b"rebuilt")
    box.run("use", "--previous", code=3)
    assert (saved(box)["rung"], saved(box)["previous"]["rung"]) == (SMALL, LARGE)


def test_wishes_choose_among_admitted_rungs_and_say_why(measured):
    box = measured
    fastest = max(box.run("rungs", "--json").json, key=lambda row: row["decode_tps"])
    chosen = box.run("use", "--fastest", "--json").json
    assert chosen["rung"] == fastest["rung"] and "tok/s on a short prompt, against" in chosen["why"]
    assert "512 tokens against 256" in box.run("use", "--longest").out
    assert box.run("use", "--min-ctx", "300", "--headroom", "1", "--json").json["rung"] == LARGE
    assert "one request gets a context of 512" in box.run("use", "--min-ctx", "64k", code=2).err
    assert "it leaves" in box.run("use", "--headroom", 10**9, code=2).err


def test_without_a_terminal_it_lists_the_rungs(measured):
    result = measured.run("use", code=2)
    assert SMALL in result.err and LARGE in result.err


@pytest.mark.parametrize(("keys", "code", "rung"), [(b"\x1bOB\x1b[A\x1b[B\r", 0, SMALL), (b"\x1b[B\x1b", 130, LARGE)])
def test_on_a_terminal_the_arrow_keys_pick(measured, keys, code, rung):
    measured.run("use", LARGE)
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    process = measured.start("use", stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    screen = bytearray()

    def read():
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return screen

    until(lambda: SMALL.encode() in read())
    os.write(ours, keys)
    until(lambda: read() and process.poll() is not None)
    assert termios.tcgetattr(theirs) == before
    os.close(ours), os.close(theirs)
    assert (process.returncode, saved(measured)["rung"]) == (code, rung)


def test_calls_at_once_and_killed_calls_leave_a_whole_choice(measured):
    box = measured
    calls = [box.start("use", rung) for rung in (SMALL, LARGE)]
    assert [call.wait() for call in calls] == [0, 0]
    assert {saved(box)["rung"], saved(box)["previous"]["rung"]} == {SMALL, LARGE}
    victim = box.start("use", "--previous")
    until(lambda: victim.poll() is not None or f" {victim.pid} " in open("/proc/locks").read())  # noqa: SIM115
    victim.send_signal(signal.SIGKILL)
    victim.wait()
    assert box.run("use", "--previous", "--json").json["rung"] in (SMALL, LARGE)


def test_the_running_servers_port_counts_as_free(measured):
    with measured.serving(SMALL):
        assert measured.run("use", LARGE, "--json").json["warnings"] == []


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ((SMALL, "--restart"), "no-unit"),
        ((SMALL, "--fastest"), "usage"),
        (("--fastest", "--longest"), "usage"),
        (("--previous", "--min-ctx", "1"), "usage"),
        (("--min-ctx", "lots"), "bad-input"),
        ((SMALL, "--replace", "q"), "no-profile"),
        (("--fastest",), "no-rung"),
    ],
)
def test_bad_calls(box, old_server, tiny_qwen, words, kind):
    box.profile(old_server, tiny_qwen)
    assert box.run("use", *words, "--json", code=2).json["error"]["kind"] == kind
