import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest

from glmlaunch.engine.client import Client

SAMPLES = sorted(path.parent for path in (Path(__file__).parent / "launches").glob("*/expected.json"))
KEY = "sk-never-in-a-file-0123"


def profiles(box):
    return {path.stem: tomllib.loads(path.read_text()) for path in sorted(box.home.glob("profiles/*"))}


@pytest.fixture
def imported(box, new_server, tiny_glm):
    """Imports a script in which $S is a real server and $M a model: the run, and the profile if there is one."""

    def run(script, *words, server=new_server, **options):
        (box.path / "start.sh").write_text(f"S={server}\nM={tiny_glm}\n{script}\n")
        result = box.run("import", "start.sh", *words, **options)
        return result, profiles(box).get("start")

    return run


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_sample_reads_without_its_machine_and_becomes_profiles(box, sample, new_server, tiny_glm):
    expected = json.loads((sample / "expected.json").read_text())
    file = shutil.copytree(sample, box.path / "sample") / expected["file"]
    file.write_bytes(file.read_bytes().replace(b"@DIR@", bytes(file.parent)))
    env = {"HOME": "/home/op", "XDG_CACHE_HOME": str(box.path / ".cache")}
    refused = expected["refuse_naming"]
    args = expected.get("args", [])
    dry = box.run("import", file, *args, "--dry-run", "--json", env=env, code=2 if refused else 0)
    if refused:
        assert refused in dry.json["error"]["message"]
        return
    nothing = dict.fromkeys(dry.json["launches"][0])
    assert dry.json == {"launches": [nothing | launch for launch in expected["launches"]]}
    assert expected.get("stderr_naming", "") in dry.err
    assert not box.home.exists()
    first = ("--only", expected["launches"][0]["name"]) if len(expected["launches"]) > 1 else args
    real = box.run("import", file, *first, "--binary", new_server, "--model", tiny_glm, "--json", env=env)
    (written,) = real.json["profiles"]
    profile = tomllib.loads(Path(written["path"]).read_text())
    assert {key: profile.get(key) for key in expected.get("profile", ())} == expected.get("profile", {})
    everything = dry.text + real.text + Path(written["path"]).read_text()
    assert not [secret for secret in expected["secrets"] if secret in everything]
    assert list(written["rungs"].values()) == (expected["launches"][0].get("rungs") or [])


def test_script_is_imported_probed_and_served(box, imported, new_server):
    script = f"""touch ran
CTX=${{CTX:-512}}; KV=${{KV:-q8_0}}
case "$CTX/$KV" in
  512/q8_0) EXTRA=(--spec-type draft-mtp -ot 'own=CPU') ;;
  256/f16) EXTRA=(-ub 64) ;;
  *) exit 1 ;;
esac
export GGML_OP_OFFLOAD_MIN_BATCH=64
nohup nice -n 1 "$S" "${{EXTRA[@]}}" -ot 'shared=CPU' -m "$M" -c "$CTX" -ctk "$KV" -ctv "$KV" -ncmoe 1 -t 1 -np 1 \\
  --no-mmap --api-key {KEY} --port {box.port} > log 2>&1 &"""
    result, profile = imported(script)
    assert not (box.path / "ran").exists()
    assert KEY not in result.text + json.dumps(profile)
    assert "dropped --no-mmap. Use --load-mode none" in result.err
    assert "the wrapper nohup" in result.err
    assert "this build's default, 3" in result.err
    words = result.out.splitlines()[-1].partition("glmlaunch probe")[2].split()
    assert words == ["start", "512-1-q8_0-mtp3", "256-1-f16-none"]
    box.run("serve", code=2)
    assert [row["status"] for row in box.probe(*words)] == ["ok", "ok"]
    assert "LLAMA_API_KEY" in box.run("serve", code=2).err
    with box.serving(env={"LLAMA_API_KEY": KEY}, key=KEY) as (process, client):
        server = psutil.Process(process.pid)
        assert "own=CPU shared=CPU" in " ".join(word for word in server.cmdline() if "=CPU" in word)
        assert "--load-mode none" in " ".join(server.cmdline())
        assert (server.nice() - os.nice(0), server.environ()["GGML_OP_OFFLOAD_MIN_BATCH"]) == (1, "64")
        assert client.post("/completion", {"prompt": "a b c", "n_predict": 8})["timings"]["draft_n"] > 0


def test_running_server_comes_back_as_it_ran(box, any_server, tiny_qwen, running):
    def seen(client):
        props, slots = client.get("/props"), client.get("/slots")
        return props["model_alias"], props["model_path"].rpartition("/")[2], [slot["n_ctx"] for slot in slots]

    argv = [any_server, "-m", tiny_qwen.name, "-c", "512", "-t", "1", "-a", "Tiny One", "--api-key", KEY]
    with running(argv, env={"LLAMA_ARG_PORT": str(box.port)}, key=KEY, cwd=tiny_qwen.parent) as (process, client):
        before = seen(client)
        result = box.run("import", "--pid", process.pid)
    assert KEY not in result.text + json.dumps(profiles(box))
    assert "llama-server's 4, which share the context" in result.err
    box.probe("Tiny-One", "512/0/f16+none")
    with box.serving(env={"LLAMA_API_KEY": KEY}, key=KEY) as (_, client):
        assert seen(client) == before == ("Tiny One", tiny_qwen.name, [512] * 4)
        with Client(f"http://127.0.0.1:{box.port}") as stranger, pytest.raises(Exception, match=r"401|key"):
            stranger.get("/slots")


def test_running_server_keeps_its_memory_policy(box, old_server, tiny_qwen, running, program):
    numactl = [program("numactl"), "--interleave=0"]
    if subprocess.run([*numactl, "true"], capture_output=True).returncode:
        pytest.skip("this kernel or sandbox allows no memory policy")
    with running([*numactl, old_server, "-m", tiny_qwen, "-c", "256", "-t", "1", "--port", str(box.port)]) as (
        server,
        _,
    ):
        box.run("import", "--pid", server.pid, "--name", "p")
    assert profiles(box)["p"]["wrapper"] == ["numactl", "--interleave=0"]


def test_keys_of_the_users_config_file_are_named(box, imported):
    (box.path / ".config/llama.cpp").mkdir(parents=True)
    (box.path / ".config/llama.cpp/config.ini").write_text("[*]\nubatch-size = 64\n[other]\nthreads = 1\n")
    assert "config.ini adds to this launch: ubatch-size." in imported("$S -m $M -c 512")[0].err


def test_defaults_come_from_the_build_and_the_model(box, imported, old_server):
    result, profile = imported("$S -m $M --spec-type draft-mtp", "--json")
    training = box.launcher().model.training_ctx
    assert (profile["default"], profile["port"]) == (f"{training}/0/f16+mtp3", 9931)
    assert profile["args"] == {"--parallel": 4, "--kv-unified": True}
    assert len(result.json["filled"]) == 4
    assert result.json["launches"][0]["ctx"] is None
    imported("$S -m $M -c 512 -np 2 --no-mmap --spec-type draft-mtp", "--name", "old", server=old_server)
    old = profiles(box)["old"]
    assert (old["default"], old["port"], old["args"]) == ("512/0/f16+mtp16", 8080, {"--parallel": 2, "--no-mmap": True})


def test_default_that_cannot_be_known_is_asked_for(imported):
    result, profile = imported("/absent/llama-server -m $M -c 512 --spec-type draft-mtp", code=2)
    assert ("--binary" in result.err, profile) == (True, None)
    result, profile = imported("$S -m /absent/m.gguf", code=2)
    assert ("--model" in result.err, profile) == (True, None)
    result, profile = imported("/absent/llama-server -m /absent/m.gguf -c 512")
    assert result.err.count("is absent") == 2
    assert profile["default"] == "512/0/f16+none"


def test_flags_that_a_profile_cannot_have_are_replaced_or_listed(imported):
    line = (
        "$S -m $M -c 512 -np 1 --no-mmap --mlock --draft-min 1 --no-such-flag 3 --models-dir /d --fit on --tags '${X}'"
    )
    result, profile = imported(line, "--json")
    assert profile["args"] == {"--parallel": 1, "--spec-draft-n-min": 1, "--tags": "$${X}", "--load-mode": "mlock"}
    assert [text.split(",")[0] for text in result.json["left_out"]] == ["--no-such-flag", "--models-dir"]


def test_secrets_become_references(box, imported):
    (box.path / "key").write_text(KEY)
    line = f'HF_TOKEN=hf_{KEY} $S -m $M -c 512 -np 1 --api-key "$(cat {box.path}/key)" --api-key "$TEAM_KEY"'
    result, profile = imported(line, env={"TEAM_KEY": f"team-{KEY}"})
    assert profile["args"] == {"--parallel": 1, "--api-key-file": f"{box.path}/key", "--api-key": "${TEAM_KEY}"}
    assert KEY not in result.text + (box.home / "profiles/start.toml").read_text()


def test_relative_paths_start_at_the_file(box, imported, tiny_glm):
    shutil.copy(tiny_glm, box.path / "m.gguf")
    assert "--model" in imported("$S -m other.gguf -c 512", code=2)[0].err
    _, profile = imported("LD_LIBRARY_PATH=lib $S -m m.gguf -c 512 --slot-save-path slots/")
    assert (profile["model"], profile["env"]) == ("~/m.gguf", {"LD_LIBRARY_PATH": f"{box.path}/lib"})
    assert profile["args"]["--slot-save-path"] == f"{box.path}/slots/"


def test_hub_model_is_found_in_the_cache_or_asked_for(box, imported, tiny_glm):
    line = "$S -hf org/tiny-GGUF:Q8_0 -hfd org/tiny-GGUF:Q4_0 --spec-type draft-simple -c 512"
    assert "-hf org/tiny-GGUF:Q8_0" in imported(line, "--dry-run")[0].out
    assert "--model" in imported(line, code=2, env={"HF_HUB_OFFLINE": "1"})[0].err
    repo = box.path / ".cache/huggingface/hub/models--org--tiny-GGUF"
    for folder in ("refs", "snapshots/abc"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text("abc")
    files = [repo / "snapshots/abc" / name for name in ("tiny-Q8_0.gguf", "tiny-Q4_0.gguf", "mmproj-F16.gguf")]
    for file in files:
        file.symlink_to(tiny_glm)
    _, profile = imported(line)
    named = [profile["model"], profile["args"]["--model-draft"], profile["args"]["--mmproj"]]
    assert [box.path / path.removeprefix("~/") for path in named] == files


def test_container_needs_a_binary_and_takes_the_host_side(box, imported, new_server, tiny_glm):
    line = (
        f"docker run -p 127.0.0.1:9000:8000 -v {tiny_glm.parent}:/m ghcr.io/ggml-org/llama.cpp:server "
        f"-m /m/{tiny_glm.name} -c 512 --host 0.0.0.0 --port 8000"
    )
    assert "--binary" in imported(line, code=2)[0].err
    _, profile = imported(line, "--binary", new_server)
    assert (profile["model"], profile["host"], profile["port"]) == (str(tiny_glm), "127.0.0.1", 9000)


def test_several_launches_are_written_all_or_not_at_all(box, new_server, tiny_glm, tiny_qwen):
    preset = f"[*]\nc = 512\n[org/a:Q8]\nmodel = {tiny_glm}\n[b]\nmodel = {tiny_qwen}\n"
    words = ("import", "-", "--binary", new_server)
    mine = box.profile("mine", "mine", name="b")
    before = mine.read_text()
    assert "No profile was written" in box.run(*words, input=preset, code=2).err
    assert (list(profiles(box)), mine.read_text()) == (["b"], before)
    assert "--only" in box.run(*words, "--model", tiny_glm, input=preset, code=2).err
    box.run(*words, "--only", "org/a:Q8", input=preset)
    box.run(*words, "--name", "new", input=preset)
    assert list(profiles(box)) == ["b", "new-b", "new-org-a-Q8", "org-a-Q8"]


def test_dry_run_shows_the_very_profile(box, imported):
    line = 'exec $S -m $M -c "$(nproc)"'
    assert "--set" in imported(line, code=2)[0].err
    shown, profile = imported(line, "--set", "LINE_3=512", "--dry-run")
    assert profile is None
    imported(line, "--set", "LINE_3=512")
    assert shown.out.partition("\n")[2] == (box.home / "profiles/start.toml").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "either a file or --pid"),
        (("start.sh", "--pid", "1"), "either a file or --pid"),
        (("nothing.sh",), "can't be read"),
        (("--pid", os.getpid()), "is not llama-server"),
        (("-",), "is empty"),
        (("start.sh", "--set", KEY), "NAME=VALUE"),
        (("start.sh", "--name", "../x"), "can't name a profile"),
        (("start.sh", "--only", "strat"), "Did you mean start?"),
        (("start.sh", "--binary", "start.sh"), "--binary"),
        (("start.sh", "--model", "absent.gguf"), "is absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_call_is_refused_and_writes_nothing(box, new_server, tiny_glm, words, said):
    (box.path / "start.sh").write_text(f"{new_server} -m {tiny_glm} -c 512\n")
    result = box.run("import", *words, code=2)
    assert (said in result.err, KEY in result.text, box.home.exists()) == (True, False, False)


def test_without_its_binary_a_flag_that_no_known_build_has_is_kept(imported):
    _, profile = imported("$S -m $M -c 512 -mla 3 -fidx", server="/opt/ik_llama.cpp/bin/llama-server")
    assert profile["args"] == {"--mla-use": 3, "-fidx": True}
