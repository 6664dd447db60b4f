import re
import shlex
import shutil

import pytest
import yaml

from glmlaunch.core.flags import split_words
from glmlaunch.core.measurement import Measurement

FORMATS = ("llama-swap", "router", "shell")
KEY = "sk-never-in-a-file-0123"


def as_llama_swap_runs(cmd, port):
    """It expands macros wherever they stand, refuses unknown ones, and then splits by POSIX quoting."""
    cmd = cmd.replace("${PORT}", str(port))
    assert not re.search(r"\$\{[\w.-]+\}", cmd)
    return shlex.split(cmd)


def test_llama_swap_model_starts_through_the_gate(box, measured, running):
    measured(args='--alias = "${ALIAS}"\n--api-prefix = "/llm"')
    home = box.home.rename(box.path / "it's ${env.HOME} #1")
    result = box.run("export", "llama-swap", "--home", home, env={"ALIAS": "a ${b}"})
    models = yaml.safe_load(result.out)["models"]
    assert list(models) == ["p-long", "p-256-0-f16-none"]
    assert models["p-long"]["proxy"] == "http://127.0.0.1:${PORT}/llm"
    assert models["p-long"]["cmd"].endswith("--port ${PORT}")
    argv = as_llama_swap_runs(models["p-long"]["cmd"], box.port)
    with running(argv, prefix="/llm", cwd="/") as (_, client):
        assert client.get("/props")["model_alias"] == "a ${b}"
        assert client.post("/completion", {"prompt": "a b c", "n_predict": 8})["timings"]["draft_n"] > 0
    assert "has a profile already" in box.run("import", "-", input=result.out, code=2).err
    shutil.rmtree(home / "measurements")
    with pytest.raises(AssertionError, match="no passing measurement"), running(argv):
        pass


def test_llama_swap_reaches_a_server_with_a_certificate_by_https(box, measured):
    (pem := box.path / "server.pem").touch()
    measured(args=f'--ssl-key-file = "{pem}"\n--ssl-cert-file = "{pem}"')
    result = box.run("export", "llama-swap")
    assert yaml.safe_load(result.out)["models"]["p-long"]["proxy"] == "https://127.0.0.1:${PORT}"
    assert "must trust a certificate" in result.err


@pytest.mark.parametrize(
    ("key", "named"), [('workers = ["127.0.0.1:1"]', "workers"), ('fallback = ["long"]', "fallbacks")]
)
def test_a_shell_script_refuses_what_it_cannot_check(box, measured, key, named):
    measured(top=key)
    assert f"can't check {named}" in box.run("export", "shell", code=2).err


def test_ik_llama_cpp_has_neither_a_shell_script_nor_a_router(box, ik_server, tiny_glm):
    box.profile(ik_server, tiny_glm)
    assert "can't check ik_llama.cpp" in box.run("export", "shell", code=2).err
    assert "has no router" in box.run("export", "router", code=2).err


def test_health_timeout_follows_the_load_time(box, measured):
    assert yaml.safe_load(box.run("export", "llama-swap").out)["healthCheckTimeout"] < 200
    path = box.records()[0]
    path.write_text(Measurement.from_toml(path.read_bytes(), path).model_copy(update={"load_s": 180.0}).to_toml())
    assert yaml.safe_load(box.run("export", "llama-swap").out)["healthCheckTimeout"] == 120 + 3 * 180 + 10 + 15


def test_llama_swap_takes_every_profile_that_has_an_admitted_rung(box, measured, new_server, tiny_glm):
    shutil.copy(box.home / "profiles/p.toml", box.home / "profiles/q.toml")
    shutil.copytree(box.home / "measurements/p", box.home / "measurements/q")
    box.profile(new_server, tiny_glm, name="new")
    found = box.run("export", "llama-swap", "--json").json
    assert [rung["profile"] for rung in found["rungs"]] == ["p", "p", "q", "q"]
    assert found["warnings"] == ["new has no admitted rung to export."]
    assert "several profiles" in box.run("export", "router", code=2).err


def test_real_router_starts_the_measured_command(box, any_server, tiny_qwen, running):
    args = '-ot = ["a=CPU", "b=CPU"]\n--no-warmup = true\n--tags = "x;y"\n--api-key = "${KEY}"'
    box.profile(any_server, tiny_qwen, args=args, tables='[env]\nLLAMA_ARG_UBATCH = "128"')
    box.probe("256/0/f16+none", "256/1/q8_0+mtp3")
    result = box.run("export", "router", env={"KEY": KEY})
    assert KEY not in result.text
    for said in ("gate does not apply", "--tags is left out", "after the rung's CPU experts"):
        assert said in result.out
        assert said in result.err
    (box.path / "preset.ini").write_text(result.out)
    start = shlex.split(
        re.search(r"(?m)^# +(env .*)", result.out)[1].replace("/path/of/this/file", f"{box.path}/preset.ini")
    )
    table = box.launcher().build.table
    with running(start, env={"LLAMA_API_KEY": KEY}, key=KEY) as (_, client):
        models = {model["id"]: model["status"]["args"] for model in client.get("/models")["data"]}
        assert sorted(models) == ["p-256-0-f16-none", "p-256-1-q8_0-mtp3"]
        request = {"model": "p-256-1-q8_0-mtp3", "prompt": "a b c", "n_predict": 8}
        assert client.post("/completion", request)["timings"]["draft_n"] > 0
    served = box.run("serve", "256/1/q8_0+mtp3", "--dry-run", "--json").json["argv"]
    ours, theirs = (
        {table.canonical(flag.name): flag.values for flag in split_words(argv[1:], table)}
        for argv in (served, models["p-256-1-q8_0-mtp3"])
    )
    assert list(theirs).index("--n-cpu-moe") < list(theirs).index("--override-tensor"), "as the preset warns"
    for name in ("--host", "--port", "--alias", "--tags", "--log-colors"):
        ours.pop(name, None), theirs.pop(name, None)
    assert theirs == ours | {"--override-tensor": ("a=CPU,b=CPU",), "--ubatch-size": ("128",)}


def test_router_refuses_a_model_path_that_a_preset_would_cut(box, measured, tiny_glm):
    measured(model=shutil.copy(tiny_glm, box.path / "take #2.gguf"))
    assert "can't hold --model" in box.run("export", "router", code=2).err


@pytest.mark.parametrize("kind", FORMATS)
def test_only_admitted_rungs_are_exported(box, measured, kind):
    profile = measured()
    profile.write_text(profile.read_text().replace("--ubatch-size = 128", "--ubatch-size = 64"))
    found = box.run("export", kind, "p", "--json").json
    assert [rung["rung"] for rung in found["rungs"]] == ["256/0/f16+none"]
    assert "mtp" not in found["text"].replace("mtmd", "")
    assert any("(long) is left out" in warning for warning in found["warnings"])


def test_nothing_admitted_is_refused_as_serve_would(box, measured, tiny_qwen):
    measured(model=tiny_qwen)
    assert box.run("export", "shell", code=3).out == ""
    shutil.rmtree(box.home / "measurements")
    assert "glmlaunch probe p" in box.run("export", "llama-swap", code=2).err
    assert "Did you mean shell?" in box.run("export", "shel", code=2).err


def test_secret_in_an_ordinary_flag_is_not_exported(box, measured):
    measured(args='--tags = "${MY_TOKEN}"')
    result = box.run("export", "shell", env={"MY_TOKEN": KEY}, code=2)
    assert "MY_TOKEN" in result.err
    result = box.run("export", "llama-swap", env={"MY_TOKEN": KEY})
    assert (KEY in result.text, "must have MY_TOKEN" in result.err) == (False, True)
