"""Commands that share a rule, set against each other."""

import resource

import pytest

from glmlaunch.core.flags import Setting
from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import Sample
from glmlaunch.launch.timing import Timing
from glmlaunch.probe.slowdown import changes
from tests.service.conftest import LARGE, SMALL, setting, small, small_records  # noqa: F401
from tests.support import faulty
from tests.support.box import QUICK


@pytest.mark.parametrize(
    ("top", "args", "starts"),
    [
        ("", "", True),
        ("", "--alias = 'other'", True),
        ("", "--ubatch-size = 8", False),
        ('host = "0.0.0.0"', "", False),
        ("", "--api-key-file = '/dev/null'", False),
    ],
)
def test_what_use_accepts_serve_starts(small, old_server, tiny_qwen, top, args, starts):  # noqa: F811
    small.profile(old_server, tiny_qwen, top=top, args=f"--batch-size = 64\n{args}")
    chosen = small.run("use", SMALL, code=0 if starts else 2)
    if starts:
        with small.serving():
            assert small.run("wait", "--json").json["rung"] == SMALL
    else:
        assert small.run("serve", SMALL, "--dry-run", code=2).err == chosen.err


@pytest.mark.parametrize(("ctx", "passes"), [(500, True), (256, False), (1024, False)])
def test_what_probe_passes_wait_accepts(box, old_server, tiny_qwen, ctx, passes):
    box.profile(old_server, tiny_qwen, top=faulty.wrapper(box), args="--batch-size = 64")
    box.probe(LARGE)
    faulty.set_fault(box, "flags", "--ctx-size", ctx)
    with box.serving():
        box.run("wait", code=0 if passes else 4)
    box.probe(LARGE, code=0 if passes else 4)


@pytest.mark.slow
def test_what_tune_selects_was_tested_at_the_window_asked_for_and_is_what_use_takes(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, args="--batch-size = 64\n--parallel = 2")
    words = ("tune", "--ctx", 512, "--kv", "f16", "--tokens", 8, "--json")
    chosen = box.run(*words, "--use").json["fastest"]
    launch = box.run("serve", "--dry-run", "--json").json
    assert (launch["target"], launch["quick_tokens"], Rung.parse(launch["rung"]).ctx) == (chosen["target"], None, 1024)
    fastest = box.run(*words, "--dry-run").json["fastest"]["target"]
    assert box.run("use", "--fastest", "--min-ctx", 512, "--json").json["target"] == fastest
    assert "one request gets a context of 512" in box.run("use", "--min-ctx", 1024, code=2).err


def test_a_unit_and_llama_swap_allow_a_load_the_same_time(small):  # noqa: F811
    allowed = Timing.of(small.launcher()).ready_s
    assert f"--timeout {allowed} " in setting(small.run("unit").out, "ExecStartPost")
    assert f"healthCheckTimeout: {allowed + 15}\n" in small.run("export", "llama-swap").out


@pytest.mark.parametrize("line", ["-fa = 'off'", "-fa = 'disabled'", "-fa = 0", "--no-flash-attn = true"])
def test_every_way_to_switch_a_flag_off_reads_alike(box, ik_server, new_server, tiny_glm, line):
    box.profile(ik_server if line.startswith("--no") else new_server, tiny_glm, args=line)
    assert box.launcher().bare_command.is_off(Setting.FLASH_ATTENTION)
    assert {Rung.parse(row["rung"]).kv for row in box.run("plan", "--ctx", 256, "--json").json} == {"f16"}


def test_a_unit_may_write_where_the_forks_own_flags_do(box, ik_server, tiny_glm):
    box.profile(ik_server, tiny_glm, args="--sql-save-file = '/srv/history/chats.db'")
    assert "ReadWritePaths=-/srv/history" in box.run("unit").out


def test_the_ram_that_use_leaves_free_is_counted_within_the_gates_limits(small):  # noqa: F811
    def limited():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)

    small.run("use", "--headroom", 3000)
    assert "it leaves 1," in small.run("use", "--headroom", 3000, code=2, preexec_fn=limited).err


@pytest.mark.parametrize(("factor", "is_clear"), [(1.01, False), (2, True)])
def test_compare_use_and_an_upgrade_call_the_same_difference_clear(small, factor, is_clear):  # noqa: F811
    records = small.launcher().records
    for typed, ms in ((SMALL, 100), (LARGE, 100 * factor)):
        runs = [("code", 1), ("code", 1.002), ("prose", 1), ("prose", 1.002)]
        samples = [
            Sample(workload=w, depth=9, prompt_tokens=9, prompt_ms=1, tokens=8, decode_ms=ms * k) for w, k in runs
        ]
        record = records.read(rung := Rung.parse(typed), records.ids(rung)[0])
        records.add(record.model_copy(update={"samples": tuple(samples)}), "")
    assert small.run("compare", SMALL, LARGE, "--json").json["decode_tps"][0]["significant"] is is_clear
    assert ("beyond noise" not in small.run("use", "--fastest").out) is is_clear
    fast, slow = (records.history(Rung.parse(typed)).records[-1].speed for typed in (SMALL, LARGE))
    assert changes([fast], [slow])[0].is_loss is is_clear


def test_debug_logs_commands_requests_and_the_gate_without_secrets(box, old_server, tiny_qwen):
    secret = "hunter2-hunter2"
    box.profile(old_server, tiny_qwen, args=f"""--api-key = "{secret}"\n--webui-config = '{{"a": "{secret}"}}'""")
    env = {"GLMLAUNCH_DEBUG": "1"}
    probed, served = box.run("probe", SMALL, *QUICK, env=env).err, box.run("serve", "--dry-run", env=env).err
    assert f"{old_server} --help" in probed and "--ctx-size 256" in probed and "/completion" in probed
    assert f"{SMALL} is admitted" in served and "check port: pass" in served
    assert secret not in probed + served
    assert "check port" not in box.run("serve", "--dry-run").err
