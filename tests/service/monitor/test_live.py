"""What `status` says of a server's work."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from glmlaunch.core.setup import Gpu
from glmlaunch.engine.client import RequestFailed
from glmlaunch.host.processes import Usage
from glmlaunch.service.monitor import live, prometheus
from glmlaunch.service.monitor.expected import Curve, prefill_curve
from glmlaunch.service.monitor.observer import Look
from tests.service.conftest import SMALL, long_prompt
from tests.support.box import until


def keep_busy(client, prompt, tokens):
    """Until the server ends."""

    def ask():
        with contextlib.suppress(RequestFailed):
            while True:
                client.complete(prompt, tokens)

    threading.Thread(target=ask, daemon=True).start()


def live_of(box):
    return box.run("status", "--json").json["live"]


def while_decoding(box):
    """A reading that falls between two requests has no speed."""
    return until(lambda: found if (found := live_of(box))["decode"] else None)


def test_an_idle_server_shows_its_slots_window_and_drafts(box, new_server, tiny_qwen):
    box.profile(new_server, tiny_qwen, args="-b = 64\n-np = 2\n--metrics = true")
    box.probe("1024/0/f16+mtp")
    with box.serving(env={"LLAMA_API_KEY": "hunter2"}, key="hunter2") as (_, client):
        timings = client.complete(long_prompt(100), 50).body["timings"]
        found = live_of(box)
    assert (found["busy_slots"], found["idle_slots"], found["window"]) == (0, 2, 512)
    assert found["window_used"] == pytest.approx(150, abs=3)
    assert found["acceptance"] == pytest.approx(timings["draft_n_accepted"] / timings["draft_n"])
    assert (found["decode"], found["slower"]) == (None, False)


@pytest.mark.slow
def test_a_server_that_shares_its_core_is_slower_and_says_why(box, every_server, tiny_glm, child):
    box.profile(every_server, tiny_glm, args="-b = 64")
    box.probe("2048/0/f16+none")
    with box.serving() as (server, client):
        keep_busy(client, "Hello", 2000)
        alone = while_decoding(box)
        for process in (server, *(child("sh", "-c", "while :; do :; done") for _ in range(3))):
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
        os.setpriority(os.PRIO_PROCESS, server.pid, 5)
        crowded = while_decoding(box)
    assert alone["decode"]["tps"] > crowded["decode"]["tps"]
    assert crowded["slower"]
    assert "waits for a core" in crowded["causes"][-1]


@pytest.mark.slow
def test_a_prefill_is_timed_at_its_depth(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="-b = 64")
    box.probe("32768/0/f16+none")
    with box.serving() as (_, client):
        keep_busy(client, long_prompt(32000), 1)
        found = live_of(box)
    assert found["busy_slots"] == 1
    assert found["prefill"]["tps"] > 0
    assert found["prefill"]["depth"] == found["window_used"]


def test_a_stopped_process_is_named_as_the_cause(small):
    with small.serving(SMALL) as (server, _):
        server.send_signal(signal.SIGSTOP)
        assert f"resume it with kill -CONT {server.pid}" in small.run("status").out


def test_a_shared_and_throttled_card_and_paging_are_causes(monkeypatch):
    monkeypatch.setattr(live.host_gpu, "computing_pids", lambda gpu: {7, os.getpid()})
    monkeypatch.setattr(live.host_gpu, "throttling", lambda gpu: ["heat"])
    looks = [Look(0, Usage(), True, "ok"), Look(2, Usage(major_faults=500), True, "ok")]
    shared, throttled, paging = live.causes(looks, [Gpu(device="CUDA0", total_mib=1)], 7)
    assert shared.startswith(f"CUDA0 is shared with PID {os.getpid()} ")
    assert throttled == "CUDA0 is throttled by heat"
    assert "250 times a second" in paging


@pytest.mark.parametrize(
    ("tps", "depth", "is_slow"),
    [
        pytest.param(9, 0, True, id="under half at the start"),
        pytest.param(9, 30000, False, id="the same speed is usual deep down"),
        pytest.param(1, 120000, False, id="no verdict far beyond the deepest measurement"),
        pytest.param(6, None, False, id="an unknown depth may be the deepest"),
    ],
)
def test_slow_is_judged_at_the_depth(tps, depth, is_slow):
    assert live.Pace.against(Curve({0: 20, 30000: 10}), tps, depth, 32768).is_slow == is_slow


def test_prometheus_gets_the_same_and_promtool_accepts_it(small, program):
    small.run("use", SMALL)
    with small.serving(SMALL):
        text = small.run("status", "--prometheus").out
    checked = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    assert values["glmlaunch_rung_info", "", SMALL, SMALL, "p"] == 1
    assert values["glmlaunch_restart_admitted", "p"] == 1
    assert values["glmlaunch_restarts_total", "hung", "p"] == 0
    assert values["glmlaunch_memory_peak_bytes", "p", "ram"] > 2**20
    assert 'glmlaunch_running{profile="p"} 0.0' in small.run("status", "--prometheus").out


def test_the_manuals_alert_rules_are_valid_and_name_real_metrics(program, tmp_path):
    manual = (Path(__file__).parents[3] / "docs/how-to/monitor.md").read_text()
    rules = manual.partition("```yaml\n")[2].partition("```")[0]
    (tmp_path / "rules.yaml").write_text(rules)
    assert "3 rules found" in subprocess.check_output(
        [program("promtool"), "check", "rules", tmp_path / "rules.yaml"], text=True
    )
    assert set(re.findall(r"glmlaunch_(\w+)", rules)) <= set(prometheus._HELP)


def test_watching_goes_on_through_a_start_and_ends_quietly(small):
    viewer = small.start("status", "--watch")
    assert any("not running" in line for line in viewer.stdout)
    with small.serving(SMALL):
        assert any("healthy" in line for line in viewer.stdout)
    viewer.send_signal(signal.SIGINT)
    assert (viewer.wait(), viewer.stderr.read()) == (0, "")


def test_a_full_probe_times_prefill_beyond_its_first_batch(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="-b = 64\n-ub = 32")
    box.run("probe", "1024/0/f16+none", "--tokens", "8")
    records = box.launcher().records
    (record,) = records.history(records.rungs()[0]).records
    assert prefill_curve(records, record).deepest > 400
