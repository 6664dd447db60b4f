"""`up`, from a file to an answer."""

import contextlib
import signal

import pytest
from gguf import GGMLQuantizationType

from glmlaunch.demo.model import Geometry, write_model
from glmlaunch.engine.client import Client
from glmlaunch.gate.speed import Goal
from glmlaunch.progress import Progress
from glmlaunch.tune.first_profile import default_name
from glmlaunch.tune.first_search import Request, first_search
from tests.probe.test_conversation import with_template
from tests.support import shim
from tests.support.box import until


@contextlib.contextmanager
def running_up(box, *words):
    """Its output up to the server's start, once that answers."""
    log = box.path / "up.log"
    with log.open("w") as file, Client(f"http://127.0.0.1:{box.port}") as client:
        process = box.start("up", *words, stdout=file, stderr=file)
        until(lambda: process.poll() is not None or client.is_healthy(), 600)
        assert process.poll() is None, log.read_text()
        assert client.get("/v1/models")["data"][0]["id"] == "tiny-glm"
        yield log.read_text()
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.usefixtures("one_cpu")
def test_up_tunes_resumes_serves_at_once_and_tests_a_rebuild(box, build_copy, tiny_glm):
    words = (tiny_glm, "--binary", build_copy, "--ctx", "512", "--port", box.port)
    process = box.start("up", *words)
    assert any("That should take about" in line for line in process.stderr)
    assert any(line.startswith("load 2") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    (baseline,) = box.records()
    profile = box.home / "profiles" / "tiny-glm.toml"
    written = profile.read_text()

    with running_up(box, *words) as said:
        assert f"Base URL for clients: http://127.0.0.1:{box.port}/v1" in said
        assert all(part in said for part in ("glmlaunch connect", "Nothing will restart the server", "now pinned"))
        assert said.count("drops tools") == 1
        again = box.run("up", "tiny-glm").out
        assert all(part in again for part in ("already running", f"127.0.0.1:{box.port}"))
        assert "already running" in box.run("up", "tiny-glm", "--port", box.port).out
        for other in (("--port", box.port + 1), ("--host", "0.0.0.0")):
            assert f"was not started with {other[0]}" in box.run("up", "tiny-glm", *other, code=75).err
        assert "only a quick probe" not in said
    records = box.records()
    assert baseline in records

    with running_up(box, "tiny-glm"):
        assert box.records() == records

    with build_copy.open("ab") as binary:
        binary.write(b"rebuilt")
    with running_up(box, tiny_glm) as said:
        assert "tested against the pinned one" in said
        assert len(box.records()) == len(records) + 1
    assert profile.read_text() == written


def test_a_choice_with_only_a_quick_probe_gets_a_full_one(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='--alias = "tiny-glm"')
    box.probe("512/0/f16+none")
    box.run("use", "512/0/f16+none")
    with running_up(box, tiny_glm, "--name", "p") as said:
        assert "The full test of 512/0/f16+none: passed" in said


@pytest.mark.slow
def test_a_probed_launch_is_pinned_and_a_rebuild_that_failed_is_not_tested_again(box, build_copy, tiny_glm):
    with_template(box, build_copy, tiny_glm, args='--alias = "tiny-glm"', tables=f"[env]\n{shim.variables(box)}")
    box.run("probe", "1024/0/f16+none", "--tokens", "4")
    with running_up(box, "p") as said:
        assert "now pinned" in said
    with build_copy.open("ab") as binary:
        binary.write(b"rebuilt")
    shim.switch(box, "fatal-tools")
    for expected in ("tested against the pinned one", "failed its test, so the pinned build stays"):
        with running_up(box, "p") as said:
            assert expected in said


@pytest.mark.slow
def test_another_kv_type_keeps_the_goal_and_the_context(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='--alias = "tiny-glm"')
    box.run("probe", "512/0/f16+none", "--tokens", "4")
    for words in (("--for", "agent", "--ctx", "512"), ("--kv", "q8_0")):
        with running_up(box, "p", *words, "--budget", "1s") as said:
            assert "Tuning p for agent, with a context of 512 " in said


def test_a_key_that_this_shell_lacks_is_missed_before_any_load(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='--api-key = "${MY_KEY}"')
    assert "MY_KEY" in box.run("up", "p", code=2).err
    assert not box.records()


def test_the_shells_gpu_choice_the_flags_and_a_key_go_with_a_new_profile(box, new_server, tiny_glm):
    """The context is refused before any load, so nothing listens on the open address."""
    words = ("up", tiny_glm, "--binary", new_server, "--ctx", "64k", "--host", "0.0.0.0", "--port", box.port, "--")
    said = box.run(*words, "-t", "1", code=2, env={"CUDA_VISIBLE_DEVICES": "1"}).text
    profile, key = box.launcher().profile, box.path / ".config/glmlaunch.d/tiny-glm.key"
    assert (profile.env, profile.host, "-t" in profile.args) == ({"CUDA_VISIBLE_DEVICES": "1"}, "0.0.0.0", True)
    assert (key.stat().st_mode & 0o777, str(key) in said, (secret := key.read_text()).strip() in said) == (
        0o600,
        True,
        False,
    )
    assert "exceeds the model's" in box.run(*words, "-t", "1", code=2).err
    assert "was not written with this -t" in box.run(*words, "-t", "2", code=2).err
    assert key.read_text() == secret


@pytest.mark.parametrize(("card_mib", "window"), [(4096, 131072), (1200, 65536), (1100, 32768)])
def test_an_agent_gets_the_longest_context_that_costs_little(box, new_server, emulated, card_mib, window):
    geometry = Geometry(layers=6, ff_exp=1024, experts=16, ctx=200_000)
    write_model(model := box.path / "long.gguf", "glm4moe", geometry, lambda *_: GGMLQuantizationType.F32, None)
    box.profile(new_server, model, tables=emulated(f"G:Card:{card_mib}"))
    said = []
    progress = Progress()
    progress.note = progress.warn = said.append
    search = first_search(box.launcher(), Request(None, None, Goal.AGENT, 60), progress)
    assert search.cells[0].ctx == window
    assert any(("struggle" if window < 65536 else "a session takes") in line for line in said)


def test_a_longer_context_is_not_bought_with_a_coarse_kv_cache(box, new_server, emulated, monkeypatch):
    geometry = Geometry(layers=6, ff_exp=1024, experts=16, ctx=200_000)
    write_model(model := box.path / "long.gguf", "glm4moe", geometry, lambda *_: GGMLQuantizationType.F32, None)
    box.profile(new_server, model, tables=emulated("G:Card:4096"))
    monkeypatch.setattr(
        "glmlaunch.tune.first_search.kv_with_room", lambda _, ctx: ("q4_0" if ctx > 100_000 else "q8_0",) * 2
    )
    (cell,) = first_search(box.launcher(), Request(None, None, Goal.AGENT, 60), Progress()).cells
    assert (cell.ctx, cell.kv) == (98_304, ("q8_0", "q8_0"))


def test_without_a_server_it_says_how_to_get_one(box, tiny_glm):
    assert "github.com/ggml-org/llama.cpp" in box.run("up", tiny_glm, code=2, env={"PATH": "/nowhere"}).err
    assert not box.home.exists()


def test_a_profile_of_another_model_is_left_alone(box, new_server, tiny_glm, tiny_qwen):
    written = box.profile(new_server, tiny_qwen, name="tiny-glm").read_text()
    assert "--name" in box.run("up", tiny_glm, code=2).err
    assert (box.home / "profiles" / "tiny-glm.toml").read_text() == written


def test_a_context_beyond_the_models_is_refused_before_any_load(box, new_server, tiny_glm):
    refusal = box.run("up", tiny_glm, "--binary", new_server, "--ctx", "64k", "--port", box.port, code=2).err
    assert "exceeds the model's 32,768" in refusal
    assert not box.records()


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("/m/GLM-4.7-Q3_K_M-00001-of-00003.gguf", "glm-4.7-q3_k_m"),
        ("org/Air-GGUF:Q4_K_M", "air-q4_k_m"),
        ("My Model (v2).GGUF", "my-model-v2"),
        ("模型.gguf", "model"),
    ],
)
def test_the_profile_is_named_after_the_model(model, name):
    assert default_name(model) == name


@pytest.mark.parametrize(("flags", "has_jinja"), [((), True), (("--chat-template", "llama3"), False)])
def test_a_new_profile_of_the_fork_can_call_tools(box, ik_server, tiny_glm, flags, has_jinja):
    box.run("init", "p", "--binary", ik_server, "--model", tiny_glm, "--", *flags)
    assert ("--jinja" in box.launcher().profile.args) == has_jinja
