import os
import shutil
import subprocess

import pytest

from glmlaunch.core.flags import Flag
from glmlaunch.errors import BadInput
from glmlaunch.importer.read import read_process


def test_unit_with_template_drop_ins_and_prefixes(launch):
    found = launch(
        "[Service]\nEnvironment=LLAMA_ARG_PORT=1\nExecStart=/old/llama-server -m /old.gguf\nCPUAffinity=0-3 8",
        "llm@air.service",
        beside={
            "llm@.service.d/10-run.conf": r"""
                [Service]
                Environment=
                Environment="OPTS=-c 5 --tags 'a b'" "NAME=x y"
                ExecStart=
                ExecStart=-@/new/llama-server llm -m %h/%i.gguf $OPTS $UNSET --alias ${NAME}\s100%%$$
            """,
            "llm@air.service.d/20-folder.conf": "[Service]\nWorkingDirectory=~",
        },
    )
    assert (found.binary, found.model, found.ctx, found.port) == ("/new/llama-server", "/home/op/air.gguf", 5, None)
    assert found.flags == (Flag("--tags", ("a b",)), Flag("--alias", ("x y 100%$",)))
    assert (found.folder, found.wrapper) == ("/home/op", ("taskset", "-c", "0-3,8"))


@pytest.mark.parametrize(
    "command", ["@DIR@/run.sh 7", "/bin/bash @DIR@/run.sh 7", "/bin/sh -c 'exec llama-server -m $M -c $((3+4)) >log'"]
)
def test_unit_that_starts_a_shell(launch, command):
    unit = f"[Service]\nEnvironment=M=/m.gguf\nExecStart={command}"
    found = launch(unit, "a.service", beside={"run.sh": 'llama-server -m "$M" -c ${C:-$1}'}, environ={"C": "1"})
    assert (found.model, found.ctx) == ("/m.gguf", 7)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.service", "[Service]\nExecStart=/llama-server -m ${MODEL}", "line 2: MODEL"),
        ("a@.service", "[Service]\nExecStart=/llama-server -m /%i.gguf", "line 2: INSTANCE"),
        ("a.service", "[Service]\nEnvironmentFile=/nowhere\nExecStart=/llama-server", "line 2: /nowhere"),
        ("a.yaml", "models:\n  a:\n    cmd: llama-server -m ${env.MODEL}", "line 3: MODEL"),
        ("a.yaml", "models:\n  a:\n    cmd: llama-server ${typo}", "line 3: typo"),
        ("a.yaml", "services:\n  a:\n    image: llama.cpp\n    command: -m /m/${M}", "line 4: M"),
        ("a.yaml", "models:\n  a: [\n", "not valid YAML"),
        ("a.ini", "[a]\n--model /m.gguf", "line 2"),
        ("a.ini", "[a]\nC = 1\nNGL = 9", "line 3: the router knows no key NGL"),
        ("a.ini", '[a]\nmodel = "/m.gguf"', "line 2: in a preset, quotes"),
        ("a.yaml", "include: [{path: b.yaml, env_file: c}]", "line 1: an include"),
        ("a.sh", "\n", "is empty"),
        ("a.sh", "B=$(find-it); A=$(cat args)\nexec $B $A", "may need a value for B"),
        ("a.sh", "echo hello", "does not start llama-server"),
        ("a.sh", "true\nllama-server -m 'open", "line 2: a quote is not closed"),
        ("a.sh", "true\nllama-server -ot a(1|2)=CPU", "line 2: this is not valid shell"),
    ],
)
def test_refusal_names_the_cause(read, name, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(text, name)


def test_swap_with_anchors_containers_and_other_servers(read):
    reading = read(
        """
        x-base: &base
          env: ["CUDA_VISIBLE_DEVICES=${env.GPU}"]
        models:
          local: {<<: *base, cmd: "llama-server -m /a.gguf --port ${PORT}"}
          boxed:
            cmd: docker run -p ${PORT}:8080 -v /srv:/m ghcr.io/ggml-org/llama.cpp:server -m /m/b.gguf
          speech:
            cmd: whisper-server -m /w.bin
        """,
        "config.yaml",
        settings={"GPU": "1"},
    )
    assert [(found.name, found.host_model, found.host_port, found.env) for found in reading.launches] == [
        ("local", "/a.gguf", None, {"CUDA_VISIBLE_DEVICES": "1"}),
        ("boxed", "/srv/b.gguf", None, {}),
    ]
    assert any("speech" in note.text for note in reading.left_out)


def test_compose_long_syntax_entrypoint_and_override(launch, tmp_path):
    found = launch(
        """
        services:
          llm:
            build: .
            entrypoint: [sh, -c]
            command: ['exec /app/llama-server -m "/m/$$FILE" -ncmoe ${N:-${M:-1}} --port 80']
            env_file: [llm.env, {path: absent.env, required: false}]
            environment: {LLAMA_ARG_FLASH_ATTN: on}
            volumes: [{type: bind, source: ./models, target: /m}]
            ports: [{target: 80, published: "8001"}]
        """,
        "compose.yaml",
        beside={
            ".env": "export M=3 # layers",
            "llm.env": "Q='q 4'\nFILE=\"${Q}.gguf\"\nLLAMA_ARG_CTX_SIZE=1",
            "compose.override.yaml": "services: {llm: {environment: [LLAMA_ARG_CTX_SIZE=2]}}",
        },
    )
    assert (found.name, found.binary, found.host_model) == ("llm", None, f"{tmp_path}/models/q 4.gguf")
    assert (found.ctx, found.n_cpu_moe, found.host_address, found.host_port) == (2, 3, "0.0.0.0", 8001)
    assert found.flags == (Flag("--flash-attn", ("on",)),)


def test_compose_include_is_a_project_of_its_own(launch, tmp_path):
    inner = "services: {llm: {image: llama.cpp, volumes: [./m:/m], command: '-m /m/a.gguf -c ${C} -ncmoe ${N}'}}"
    beside = {".env": "C=1", "llm/.env": "C=2\nN=3", "llm/compose.yaml": inner}
    found = launch("include: [llm/compose.yaml]", "compose.yaml", beside=beside)
    assert (found.host_model, found.ctx, found.n_cpu_moe) == (f"{tmp_path}/llm/m/a.gguf", 1, 3)


PRESETS = "[*]\njinja = true\nc = 1\n[a]\nc = 9\n[a]\nLLAMA_ARG_MODEL = /a.gguf#note\nno-jinja = true\nncmoe = 8"


def test_preset_grammar(launch):
    found = launch(PRESETS, "models.ini")
    assert (found.name, found.model, found.ctx, found.flags) == ("a", "/a.gguf", 1, (Flag("--no-jinja"),))


def test_routers_own_flags_beat_its_presets(launch):
    found = launch("llama-server --models-preset @DIR@/p.ini --models-max 1 -ncmoe 2", beside={"p.ini": PRESETS})
    assert (found.name, found.binary, found.n_cpu_moe, found.flags) == ("a", "llama-server", 2, (Flag("--no-jinja"),))


def test_running_process(tmp_path):
    # A shell under the server's name, with the server's flags, that waits for input.
    binary = shutil.copy(shutil.which("bash"), tmp_path / "llama-server")
    env = {"LLAMA_ARG_MODEL": "m.gguf", "LLAMA_API_KEY": "running-secret", "OMP_NUM_THREADS": "3"}
    with subprocess.Popen(
        [binary, "-v"], cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdin.write(b"echo up\n")
        child.stdin.flush()
        child.stdout.readline()
        reading = read_process(child.pid, settings={}, environ={})
    (found,) = reading.launches
    assert (found.binary, found.model, found.env) == (str(binary), f"{tmp_path}/m.gguf", {"OMP_NUM_THREADS": "3"})
    assert "running-secret" not in repr(reading)


@pytest.mark.parametrize(
    ("pid", "cause"), [(os.getpid(), "not llama-server"), (2**30, "no process")], ids=["other", "none"]
)
def test_process_that_is_no_server(pid, cause):
    with pytest.raises(BadInput, match=cause):
        read_process(pid, settings={}, environ={})
