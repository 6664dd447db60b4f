"""The gate as an operator meets it, and the exec."""

import os
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from glmlaunch.engine.client import RequestFailed
from tests.support.box import QUICK

PLAIN, MTP = "512/2/q8_0+none", "512/2/q8_0+mtp"
ROOT = Path(__file__).parents[2]


def test_the_launcher_becomes_the_probed_server(box, any_server, tiny_qwen):
    box.profile(any_server, tiny_qwen)
    box.probe(MTP)
    launcher = box.launcher()
    probed = launcher.records.read(rung := launcher.records.rungs()[0], launcher.records.ids(rung)[0]).command.argv
    with box.serving(MTP) as (process, client):
        server = psutil.Process(process.pid)
        assert server.exe() == str(any_server.resolve()) and not server.children()
        assert server.cmdline() == [*probed[: probed.index("--port") + 1], str(box.port)]
        assert probed[probed.index("--port") + 2 :][::2] == ("--slot-save-path",)
        assert client.complete("a b", 16).body["timings"]["draft_n"] > 0


def test_three_measured_values_are_not_a_measured_triple(measured):
    refusal = measured.run("serve", "1024/2/q8_0", code=2).err
    assert PLAIN in refusal and "1024/4/f16+none" in refusal
    assert refusal.splitlines()[-1] == "Measure it: glmlaunch probe p 1024/2/q8_0"


def test_a_refusal_says_when_a_rung_is_likely_to_fit(measured):
    assert "likely to fit" in measured.run("serve", "256/4/q8_0+none", code=2).err
    assert "likely to fit" not in measured.run("serve", "8192/0/f16+none", code=2).err


def test_speculation_is_per_rung(measured):
    measured.run("serve", "1024/4/f16+mtp", code=2)
    measured.run("serve", "512/2/q8_0+mtp3", code=2)
    launch = measured.run("serve", "1024/4/f16", "--dry-run", "--json")
    assert "--spec-type" not in launch.json["argv"] and "the only one that passed" in launch.err
    assert {"profile", "rung", "argv", "env", "measurement", "warnings"} <= set(launch.json)


def test_variables_replace_axes_and_a_name_settles_speculation(measured, new_server, tiny_glm):
    top, named = 'default = "1024/4/f16+none"\nenv_prefix = "T"', f'[rungs.quick]\nrung = "{MTP}"'
    measured.profile(new_server, tiny_glm, top=top, tables=named)
    axes = {"T_CTX": "512", "T_NCMOE": "2", "T_KV": "Q8_0"}
    assert measured.run("serve", "--dry-run", "--json").json["rung"] == "1024/4/f16+none"
    assert measured.run("serve", "--dry-run", "--json", env=axes).json["rung"] == MTP
    assert measured.run("serve", PLAIN, "--dry-run", "--json", env={"T_CTX": "9"}).json["rung"] == PLAIN
    assert "512/4/f16" in measured.run("serve", env={"T_CTX": "512"}, code=2).err
    assert "T_KV=q9" in measured.run("serve", env={"T_KV": "q9"}, code=2).err


def test_a_flag_that_moves_memory_binds_and_a_harmless_one_does_not(measured):
    refusal = measured.run("serve", PLAIN, "--", "-ub", "64", code=2).err
    assert "--ubatch-size: measured without it, now 64" in refusal and refusal.rstrip().endswith("-- -ub 64")
    measured.run("serve", PLAIN, "--dry-run", "--", "--alias", "mine", "--temp", "0.3")


def test_a_busy_port_exits_75_and_names_its_holder(measured):
    with socket.create_server(("127.0.0.1", measured.port)):
        assert f"PID {os.getpid()}" in measured.run("serve", PLAIN, code=75).err
        assert "is taken" in measured.run("serve", PLAIN, "--dry-run").err
        assert measured.run("verify", PLAIN, "--json").json["checks"]["port"]["status"] == "warn"


def test_wait_outlasts_a_late_mount(measured, new_server, tiny_glm):
    measured.profile(new_server, late := measured.path / "late.gguf")
    process = measured.start("serve", PLAIN, "--dry-run", "--wait", "60")
    assert "Waiting" in process.stderr.readline()
    late.symlink_to(tiny_glm)
    assert process.wait() == 0


def test_nothing_outside_the_profile_reaches_the_server(measured, new_server):
    (ini := measured.path / ".config/llama.cpp/config.ini").parent.mkdir(parents=True)
    ini.write_text("[*]\nalias = from-config\n")
    shutil.copy(new_server.with_name("libggml-cpu.so"), measured.path / "libggml-cpu-stray.so")
    stray = {"LLAMA_ARG_ALIAS": "stray", "LLAMA_ARG_N_CPU_MOE": "", "GGML_X": "1", "CUDA_VISIBLE_DEVICES": "3"}
    with measured.serving(PLAIN, env=stray) as (process, client):
        server = psutil.Process(process.pid)
        assert not set(stray) & set(server.environ()) and server.cwd() == "/"
        assert client.get("/v1/models")["data"][0]["id"].endswith("tiny-glm.gguf")
    log = (measured.path / "serve.log").read_text()
    assert "CUDA_VISIBLE_DEVICES" in log and "[env]" in log and "libggml-cpu-stray" not in log


def test_a_key_works_and_shows_nowhere(box, any_server, tiny_qwen):
    key = "sk-very-secret-9f3c"
    box.profile(any_server, tiny_qwen, args=f'--api-key = "{key}"', tables=f'[env]\nHF_TOKEN = "{key}"')
    calls = [("probe", *QUICK), ("show",), ("show", "--json"), ("verify",), ("serve", "--dry-run"), ("plan",)]
    shown = "".join(box.run(*words, PLAIN).text for words in [*calls, ("serve", "--dry-run", "--json")])
    with box.serving(PLAIN) as (process, client):
        assert key not in " ".join(psutil.Process(process.pid).cmdline())
        with pytest.raises(RequestFailed, match="401"):
            client.complete("a", 1)
    with box.serving(PLAIN, key=key) as (_, client):
        assert len(client.complete("a", 2).tokens) == 2
    written = [path for path in box.path.rglob("*") if path.is_file() and path.parent.name != "profiles"]
    assert key not in shown and not [path for path in written if key.encode() in path.read_bytes()]


def test_a_typed_open_address_needs_a_key_too(measured):
    words = ("serve", PLAIN, "--dry-run", "--json", "--host", "0.0.0.0")
    assert "without an API key" in measured.run(*words, code=2).json["error"]["message"]
    assert measured.run(*words, env={"LLAMA_API_KEY": "k"}).json["warnings"] == []


def test_a_key_that_is_not_set_stops_serve(measured, new_server, tiny_glm):
    measured.profile(new_server, tiny_glm, args='--api-key = "${MY_KEY}"')
    assert "MY_KEY" in measured.run("serve", PLAIN, code=2).err


def test_verify_lists_every_check_and_notices_unmeasured_mtp(measured):
    assert measured.run("verify", PLAIN, "--json").json["verdict"] == "pass"
    shutil.rmtree(measured.home / "measurements/p/512-2-q8_0+mtp")
    report = measured.run("verify", PLAIN, "--json").json
    assert report["verdict"] == "warn" and f"probe p {MTP}" in report["checks"]["mtp_unmeasured"]["detail"]
    refused = measured.run("verify", MTP, "--json", code=2).json
    assert list(refused["checks"]) == list(report["checks"])
    assert [refused["checks"][name]["status"] for name in ("rung", "mtp")] == ["fail", "pass"]


def test_show_gives_the_command_and_the_history(measured):
    shown = measured.run("show", MTP).out
    assert "--spec-type draft-mtp" in shown and measured.records("*/*mtp/*.toml")[0].stem in shown
    assert "Not admitted" in measured.run("show", "64/0/f16+none").out


def test_glm_47_is_judged_before_its_files(box):
    env = {"GLM47_CTX": "131072", "GLM47_NCMOE": "92", "GLM47_KV": "q8_0"}
    refusal = box.run("serve", "glm-4.7", "--home", ".", env=env, cwd=ROOT, code=2).err
    assert "25,024 MiB" in refusal and "131072/93/q5_1+mtp" in refusal
    rows = {row["rung"]: row for row in box.run("rungs", "--home", ROOT, "--json").json}
    default = rows["131072/93/q5_1+mtp"]
    assert [default[key] for key in ("status", "selected", "vram_mib", "decode_tps")] == ["reported", True, 31000, 7.02]
    assert sorted(row["status"] for row in rows.values()) == ["failed"] * 3 + ["reported"] * 7


def test_reported_figures_do_not_admit_another_machine(box, new_server, twin):
    env = {"GLM47_BIN_DIR": str(new_server.parent), "GLM47_MODEL": str(twin)}
    assert "was measured on a card (CUDA0" in box.run("serve", "--home", ROOT, "--dry-run", env=env, code=75).err


def test_an_open_rung_names_the_variant_that_damage_rules_out(measured):
    (record,) = measured.records("*/*mtp/*.toml")
    record.write_text(record.read_text()[:900])
    result = measured.run("serve", "512/2/q8_0", "--dry-run", "--json")
    assert result.json["rung"] == PLAIN and record.name in result.err


def test_a_second_name_is_unmeasured_until_its_args_are_probed(measured, new_server, tiny_glm):
    names = f'[rungs.old]\nrung = "{PLAIN}"\n[rungs.new]\nrung = "{PLAIN}"\nargs = {{ -ub = 64 }}'
    measured.profile(new_server, tiny_glm, tables=names)
    rows = {row["name"]: row["status"] for row in measured.run("rungs", "--json").json}
    assert (rows["old"], rows["new"]) == ("ok", "unmeasured")


def test_verify_does_not_call_reported_figures_a_probe(box):
    checks = box.run("verify", "--home", ROOT, "--json", code=75).json["checks"]
    assert "has reported figures" in checks["rung"]["detail"]
