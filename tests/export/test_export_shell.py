import shutil
import subprocess

import psutil
import pytest

from glmlaunch.engine.engines import LLAMA_CPP

KEY = "sk-never-in-a-file-0123"
AWKWARD = 'it\'s "$(touch pwned)" `id` ${HOME} \\ \u201cq\u201d @ARMS@\n# line'


def exported(box, **options):
    path = box.path / "serve.sh"
    path.write_text(box.run("export", "shell", **options).out)
    return path


def check(box, script, *words, env=None):
    argv = ["bash", script, *words, "--check"]
    return subprocess.run(argv, env=box.env | (env or {}), cwd=box.path, capture_output=True, text=True)


def change(path, at):
    with path.open("r+b") as file:
        file.seek(at, 0 if at >= 0 else 2)
        byte = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte[0] ^ 1]))


def test_script_passes_shellcheck_and_becomes_the_server_that_serve_would(box, measured, running, program):
    literal = AWKWARD.replace("${", "$${")
    measured(top='default = "long"\nenv_prefix = "T"', args=f"--api-key = '{KEY}'\n--tags = '''{literal}'''")
    script = exported(box)
    assert KEY not in script.read_text()
    lint = subprocess.run([program("shellcheck"), script], capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout
    expected = box.run("serve", "--dry-run", "--json").json
    stray = {"LLAMA_ARG_N_CPU_MOE": "2", "GGML_X": "1", "port": "1", "asked": "x", "LLAMA_API_KEY": KEY}
    with running(["bash", script], env=stray, key=KEY) as (process, client):
        server = psutil.Process(process.pid)
        assert server.cmdline() == expected["argv"]
        assert AWKWARD in server.cmdline()
        assert server.cwd() == expected["cwd"]
        environment = {name: value for name, value in server.environ().items() if name not in ("_", "SHLVL", "PWD")}
        assert environment == expected["env"] | {"LLAMA_API_KEY": KEY}
        assert client.post("/completion", {"prompt": "a b c", "n_predict": 8})["timings"]["draft_n"] > 0
    assert "Not passed to the server: LLAMA_ARG_N_CPU_MOE" in (box.path / "running.log").read_text()
    assert not (box.path / "pwned").exists()
    keyless = check(box, script)
    assert keyless.returncode == 2
    assert "LLAMA_API_KEY" in keyless.stderr


def test_guard_admits_only_what_was_measured(box, measured):
    measured(top='default = "long"\nenv_prefix = "T"')
    script = exported(box)
    plain = {"T_CTX": "256", "T_NCMOE": "0", "T_KV": "f16"}
    for words, env, rung in [((), {}, "+mtp3"), (("256/0/f16",), {}, "+none"), ((), plain, "+none")]:
        assert rung in check(box, script, *words, env=env).stdout
    assert "+mtp3" in check(box, script, "512/1/Q8_0+MTP3").stdout
    assert "1024/0/f16 was not measured" in check(box, script, "1K/0/f16").stderr
    for words, env in [(("512/1/q8_0+none",), {}), (("*",), {}), ((), {"T_CTX": "1024"}), (("--bogus",), {})]:
        refusal = check(box, script, *words, env=env)
        assert refusal.returncode == 2
        assert "256/0/f16+none" in refusal.stderr
    assert check(box, script, "--port", "70000").returncode == 2


@pytest.mark.parametrize("name", ["llama-server", "libllama.so", "libggml-cpu.so"])
def test_changed_build_file_exits_3_with_both_hashes(box, measured, build_copy, name):
    measured(build_copy)
    script = exported(box)
    assert check(box, script).returncode == 0
    file = (build_copy.parent / name).resolve()
    before = subprocess.check_output(["sha256sum", file], text=True)[:64]
    change(file, -1)
    refusal = check(box, script)
    assert refusal.returncode == 3
    after = subprocess.check_output(["sha256sum", file], text=True)[:64]
    assert f"{file}: measured with SHA-256 {before}, now {after}" in refusal.stderr


def test_new_back_end_repointed_library_and_lost_files(box, measured, build_copy):
    measured(build_copy)
    script, folder = exported(box), build_copy.parent
    (folder / "libggml-cuda.so").write_bytes(b"new")
    refusal = check(box, script)
    assert (refusal.returncode, "libggml-cuda.so" in refusal.stderr) == (3, True)
    (folder / "libggml-cuda.so").unlink()
    link = folder / "libmtmd.so.1"
    shutil.copy(link, folder / "libmtmd.so.2")
    link.unlink()
    link.symlink_to("libmtmd.so.2")
    assert check(box, script).returncode == 0, "content counts, paths do not"
    change(folder / "libmtmd.so.2", -1)
    assert check(box, script).returncode == 3
    link.unlink()
    refusal = check(box, script)
    assert (refusal.returncode, "now not loaded" in refusal.stderr) == (3, True)
    build_copy.unlink()
    assert check(box, script).returncode == 75


def test_changed_or_absent_model(box, measured, tiny_glm):
    model = shutil.copy(tiny_glm, box.path / "a model.gguf")
    measured(model=model)
    script = exported(box)
    assert check(box, script).returncode == 0
    change(model, -1)
    refusal = check(box, script)
    assert (refusal.returncode, str(model) in refusal.stderr) == (3, True)
    model.unlink()
    assert check(box, script).returncode == 75


def test_system_config_is_refused_where_it_applies(box, measured):
    script, ini = exported(box), box.path / "config.ini"
    script.write_text(script.read_text().replace(f"={LLAMA_CPP.system_config}", f"={ini}"))
    ini.write_text("version = 1\n[other]\nctx-size = 1\n")
    assert check(box, script).returncode == 0
    ini.write_text("[other]\nctx-size = 1\n[ * ]\n; note\nn-cpu-moe = 9\n")
    refusal = check(box, script)
    assert (refusal.returncode, "it sets n-cpu-moe." in refusal.stderr) == (2, True)


def test_gpu_must_be_the_measured_one(box, old_server, tiny_qwen, vulkan):
    # The device is in use, and nothing is computed on it: emulated shaders take minutes.
    box.profile(old_server, tiny_qwen, args="--n-gpu-layers = 0\n--no-op-offload = true", tables=vulkan(1))
    box.probe("256/0/f16+none")
    script = exported(box)
    text = script.read_text()
    assert check(box, script).returncode == 0
    script.write_text(text.replace("'llvmpipe", "'Another card"))
    assert check(box, script).returncode == 2
    script.write_text(text.replace("GGML_VK_VISIBLE_DEVICES=0", "GGML_VK_VISIBLE_DEVICES="))
    assert check(box, script).returncode == 75
