"""`up`, from a file to an answer."""

import contextlib
import signal

import pytest

from glmlaunch.engine.client import Client
from glmlaunch.tune.first_run import default_name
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
        assert "--fit on" in said
        assert "only a quick probe" not in said
    records = box.records()
    assert baseline in records

    with running_up(box, tiny_glm):
        assert box.records() == records

    with build_copy.open("ab") as binary:
        binary.write(b"rebuilt")
    with running_up(box, tiny_glm) as said:
        assert "tested again" in said
        assert len(box.records()) == len(records) + 1
    assert profile.read_text() == written


def test_a_choice_with_only_a_quick_probe_gets_a_full_one(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='--alias = "tiny-glm"')
    box.probe("512/0/f16+none")
    box.run("use", "512/0/f16+none")
    with running_up(box, tiny_glm, "--name", "p") as said:
        assert "The full test of 512/0/f16+none: passed" in said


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
