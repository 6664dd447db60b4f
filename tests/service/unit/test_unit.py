import json
import re
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmlaunch.host.unitsyntax import parse_environment_file
from glmlaunch.launch import timing
from glmlaunch.launch.timing import Timing
from glmlaunch.service.unit.unitfile import templates
from tests.service.conftest import exposure, setting

TEMPLATES = Path(__file__).parents[3] / "systemd"
AWKWARD = """it's "a" 100%i $HOME \\x"""


@pytest.mark.parametrize("name", ["glmlaunch@.service", "glmlaunch-watch@.service"])
@pytest.mark.parametrize("scope", ["system", "user"])
def test_the_shipped_template_is_the_generators_and_is_sound(scope, name, analyze, tmp_path):
    text = (TEMPLATES / scope / name).read_text()
    assert text == templates(user=scope == "user")[name], "run scripts/unit_templates.py"
    shutil.copy(TEMPLATES / scope / "glmlaunch@.service", tmp_path)
    assert analyze(text, "verify", f"--{scope}", name=name.replace("@", "@p")) == ""
    if scope == "system":
        assert exposure(analyze(text, "security", "--offline=true")) <= 3


@pytest.mark.parametrize("run_as", ["root", "daemon"])
def test_a_generated_unit_is_sound_and_hardened(box, old_server, tiny_qwen, analyze, run_as):
    box.profile(old_server, tiny_qwen, args='--slot-save-path = "/srv/slots"')
    text = box.run("unit", "--run-as", run_as).out
    assert analyze(text, "verify") == ""
    assert exposure(analyze(text, "security", "--offline=true")) <= 3
    assert (setting(text, "User"), setting(text, "ReadWritePaths")) == (run_as, "-/srv/slots")
    assert analyze(box.run("unit", "--user").out, "verify", "--user") == ""


def test_a_unit_allows_the_priority_that_its_profile_asks_for(box, old_server, tiny_qwen, analyze):
    box.profile(old_server, tiny_qwen, args="--prio = 2")
    text = box.run("unit").out
    assert (setting(text, "LimitNICE"), setting(text, "LimitRTPRIO")) == ("-20", "90")
    assert "RestrictRealtime" not in text
    assert exposure(analyze(text, "security", "--offline=true")) <= 3


def test_under_a_unit_that_forbids_the_priority_serve_warns(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args="-b = 64\n--prio = 1")
    box.probe("256/0/f16+none")
    forbid = partial(resource.setrlimit, resource.RLIMIT_RTPRIO, (0, 0))
    result = box.run("serve", "--dry-run", env={"GLMLAUNCH_STOP_NOTE": str(box.path / "note")}, preexec_fn=forbid)
    assert "This unit forbids --prio" in result.err


def test_systemd_reads_awkward_text_back_as_it_was(box, old_server, tiny_qwen, analyze):
    box.home = box.path / AWKWARD
    slots = f"/srv/{AWKWARD}"
    box.profile(old_server, tiny_qwen, args=f'--slot-save-path = {json.dumps(slots)}\n--alias = "${{ALIAS}}"')
    text = box.run("unit", "--home", box.home, env={"ALIAS": AWKWARD}).out
    assert analyze(text, "verify") == ""
    dump = analyze(text, "verify", env={"SYSTEMD_LOG_LEVEL": "debug"})
    assert f"Environment: ALIAS={AWKWARD}\n" in dump
    assert f"ReadWritePaths: -{slots}\n" in dump
    command = re.search(r"Command Line: (.* serve .*)", dump)[1]
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True).stdout
    assert words.splitlines()[-1] == str(box.home).replace("$", "$$")


def test_a_line_break_cannot_add_a_setting(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args='--alias = "${ALIAS}"')
    assert "control character" in box.run("unit", env={"ALIAS": "a\nUser=root"}, code=2).err


def test_variables_go_into_the_unit_and_secrets_do_not(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, top='env_prefix = "P"', args='--api-key = "k-${MINE:-}"\n-ub = "${UB:-16}"')
    result = box.run("unit", env={"MINE": "hunter2", "UB": "32", "P_CTX": "512"})
    assert "Environment=UB=32\n" in result.out
    assert "hunter2" not in result.text and "P_CTX" not in result.out
    assert "lacks MINE" in result.err and "would not start" in result.err


def test_the_times_follow_the_measured_load(measured):
    measured.run("use", "256/0/f16")
    result, times = measured.run("unit"), Timing.of(measured.launcher())
    assert 0 < times.load_s < 60 and times.ready_s < Timing(180, times.size).ready_s
    assert int(setting(result.out, "TimeoutStartSec")) > times.patience_s + times.ready_s
    assert f"--timeout {times.ready_s} " in setting(result.out, "ExecStartPost")
    assert result.err == ""


def reaches_limit(times, cycle_s):
    """systemd's rate limit: a window opens at a start, and holds START_BURST of them."""
    opened, count = 0, 0
    for start in range(100):
        if start * cycle_s - opened > times.limit_interval_s:
            opened, count = start * cycle_s, 0
        if (count := count + 1) > timing.START_BURST:
            return True
    return False


@given(st.floats(0, 3600), st.floats(1e6, 1e12))
def test_failing_loads_reach_the_start_limit_and_waiting_never_does(load_s, size):
    times = Timing(load_s, size)
    assert reaches_limit(times, load_s + timing.RESTART_DELAY_S)
    assert reaches_limit(times, times.ready_s + timing.STOP_S + timing.RESTART_DELAY_S)
    assert not reaches_limit(times, times.patience_s + timing.RESTART_DELAY_S)


def test_install_without_a_manager_says_so_and_spares_a_foreign_file(box, old_server, tiny_qwen, program):
    program("systemctl")
    box.profile(old_server, tiny_qwen)
    path = box.path / ".config/systemd/user/glmlaunch@p.service"
    assert f"Wrote {path}, but" in box.run("unit", "--user", "--install", code=75).err
    assert path.read_text() == box.run("unit", "--user").out
    assert path.with_name("glmlaunch-watch@p.service").read_text() == box.run("unit", "--user", "--watcher").out
    path.write_text("[Service]\n")
    assert "did not write it" in box.run("unit", "--user", "--install", code=2).err


@pytest.mark.parametrize("words", [("--run-as", "no-such-user"), ("--user", "--run-as", "root"), ("q",)])
def test_bad_calls(box, old_server, tiny_qwen, words):
    box.profile(old_server, tiny_qwen)
    assert box.run("unit", *words, "--json", code=2).json["error"]["hint"]


def test_environment_files_follow_systemds_rules():
    text = '# A=1\n;B=2\nC = \'x y\' \nD="q\\"$E"\nF=a #b\nG=one\\\ntwo\nexport H=1\n'
    assert parse_environment_file(text) == {"C": "x y", "D": 'q"$E', "F": "a #b", "G": "onetwo"}
