"""Kinds of launch that were once misread: each in other shapes than its sample's."""

import pytest

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import read_text

RUN = "llama-server -m /m.gguf"
IMAGE = "ghcr.io/ggml-org/llama.cpp:server"


def test_a_quadlet_with_its_side_files(launch, tmp_path):
    found = launch(
        f"""
        [Container]
        Image={IMAGE}
        Volume=./my models:/m:Z
        EnvironmentFile=llm.env
        Environment=GGML_CUDA_NO_PINNED=1 "LLAMA_ARG_ALIAS=a b"
        Entrypoint=["/app/llama-server", "--jinja"]
        PodmanArgs=--gpus=device=2 -p 9000:8080
        Exec=-m /m/%i.gguf \\
          -c ${{CTX}}
        [Service]
        Environment=CTX=512
        """,
        "llm@air.container",
        beside={"llm.env": "LLAMA_ARG_N_CPU_MOE=3", "llm@.container.d/a.conf": "[Container]\nEnvironment=OMP_X=1"},
    )
    assert found.host_model == f"{tmp_path}/my models/air.gguf"
    assert (found.ctx, found.n_cpu_moe, found.host_port) == (512, 3, 9000)
    assert [flag.words for flag in found.flags] == [("--alias", "a b"), ("--jinja",)]
    assert found.env == {"GGML_CUDA_NO_PINNED": "1", "OMP_X": "1", "CUDA_VISIBLE_DEVICES": "2"}


@pytest.mark.parametrize(
    "text",
    [
        f"[Container]\nImage={IMAGE}\nSecret=key,type=env,target=LLAMA_API_KEY\nExec=-m /m.gguf",
        f"docker run -e LLAMA_API_KEY -e GITHUB_TOKEN {IMAGE} -m /m.gguf",
        f"services:\n  a:\n    image: {IMAGE}\n    environment: [LLAMA_API_KEY]",
        f"services:\n  a:\n    image: {IMAGE}\n    environment:\n      LLAMA_API_KEY: ${{LLAMA_API_KEY}}",
    ],
    ids=["Podman's secret", "docker run", "compose, by name", "compose, by reference"],
)
def test_a_key_that_is_set_where_the_container_starts_still_guards_the_server(text):
    (found,) = read_text(text, settings={}, environ={}).launches
    assert [secret.variable for secret in found.secrets] == ["LLAMA_API_KEY"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("a.bat", RUN, id="by its suffix"),
        pytest.param("a.txt", r".\llama-server -m models\a.gguf", id="a relative path"),
        pytest.param("a.txt", f"{RUN} ^\n -c 512", id="a caret"),
        pytest.param("a.txt", f"{RUN} `\n -c 512", id="PowerShell's backtick"),
        pytest.param("a.txt", "llama-server -m %MODEL%", id="a variable"),
        pytest.param("a.sh", "/mnt/c/llama-server.exe -m a.gguf", id="from WSL"),
        pytest.param("a.yaml", "models:\n  a:\n    cmd: llama-server -m D:\\m\\a.gguf", id="in llama-swap"),
        pytest.param("a.ini", "[a]\nmodel = D:/m/a.gguf", id="in a preset"),
    ],
)
def test_windows_is_refused_by_name(read, name, text):
    with pytest.raises(BadInput, match="Windows"):
        read(text, name)


@pytest.mark.parametrize("flag", ["""--chat-template-kwargs '{"a":"Q:\\nA"}'""", "-r 'Q:\\n'"])
def test_a_letter_before_a_line_break_is_no_drive(launch, flag):
    assert launch(f"{RUN} {flag}", "a.txt").model == "/m.gguf"


def test_a_quadlets_optional_gpu_is_kept(launch):
    text = f"[Container]\nImage={IMAGE}\nAddDevice=-nvidia.com/gpu=1\nExec=-m /m.gguf"
    assert launch(text, "a.container").env["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_variable_with_a_default_of_its_own_is_kept(launch):
    found = launch(f"export DRI_PRIME=${{DRI_PRIME:-1}} CTX=${{CTX:-512}}\n{RUN} -c $CTX")
    assert found.env == {"DRI_PRIME": "1"}


def test_backslashes_and_carets_of_a_linux_command_are_not_windows(launch):
    assert launch(f"{RUN} -ot '^blk\\.1\\.=CPU' -r 'User:\\n' # was llama-server.exe", "a.txt").model == "/m.gguf"


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        pytest.param("p.toml", 'format = 1\nbinary = "/b"\nmodel = "/m"', "a glmlaunch profile", id="a profile"),
        pytest.param("a.toml", "threads = 4\nctx-size = 512", "no router preset", id="TOML with like keys"),
        pytest.param("a.timer", "[Unit]\nDescription=x\n[Timer]\nOnBootSec=1", "no router preset", id="a timer"),
        pytest.param("a.ini", "[db]\nhost = a\nport = 5432", "no router preset", id="another server's"),
        pytest.param("a.conf", f"[program:a]\ncommand={RUN}\nuser=a", "no router preset", id="supervisor's"),
    ],
)
def test_other_settings_are_not_read_as_a_preset(read, name, text, says):
    with pytest.raises(BadInput, match=says):
        read(text, name)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(f"models:\n  bad: {{cmd: '{RUN} ${{typo}}'}}\n  good: {{cmd: {RUN}}}", id="a value"),
        pytest.param(f'models:\n  bad: {{cmd: "{RUN} \'"}}\n  good: {{cmd: {RUN}}}', id="a quote"),
        pytest.param(f"services:\n  bad: {{extends: none}}\n  good: {{image: {IMAGE}}}", id="compose"),
        pytest.param("[bad]\nNGL = 1\nc = x\n[good]\nmodel = /m.gguf", id="a preset"),
    ],
)
def test_a_broken_entry_stops_only_an_import_that_wants_it(text):
    reading = read_text(text, settings={}, environ={}, only=["good"])
    assert [found.name for found in reading.launches] == ["good"]
    with pytest.raises(BadInput):
        read_text(text, settings={}, environ={}, only=["good", "bad"])


@pytest.mark.parametrize(
    "line", ["distrobox enter box -- ./inner.sh", "distrobox-enter -n box -e bash inner.sh", f"toolbox run -c a {RUN}"]
)
def test_a_toolbox_has_the_hosts_files_and_its_own_binary(launch, line):
    found = launch(line, beside={"inner.sh": RUN})
    assert (found.host_model, found.binary, found.wrapper) == ("/m.gguf", None, ())


def test_a_script_behind_an_unknown_command_is_named(read):
    with pytest.raises(BadInput, match=r"inner\.sh, which this command may start"):
        read("conda run -n llm bash inner.sh", beside={"inner.sh": RUN})


def test_a_variable_is_kept_unless_it_is_known_to_change_nothing(launch):
    found = launch(f"export __GL_NEW=1 RADV_DEBUG=x TERM=vt100 HF_HOME=/h CTX=512 STAMP=$(date)\n{RUN} -c $CTX")
    assert found.env == {"__GL_NEW": "1", "RADV_DEBUG": "x"}


def test_only_a_setting_that_never_reaches_the_server_is_warned_of(read):
    (warning,) = read(f"CUDA_VISIBLE_DEVICES=1; LLAMA_ARG_PORT=81; CTX=1\n{RUN} --port $LLAMA_ARG_PORT").warnings
    assert warning.text.endswith("gets them: CUDA_VISIBLE_DEVICES.")


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ("--gpus all", None),
        ("--gpus 2", "0,1"),
        ("""--gpus '"device=3,1",capabilities=compute'""", "1,3"),
        ("--gpus device=GPU-3a1f", "GPU-3a1f"),
        ("--device nvidia.com/gpu=1 --device nvidia.com/gpu=2", "1,2"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=2", "2"),
        ("""--gpus '"device=1,3"' -e CUDA_VISIBLE_DEVICES=1""", "3"),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=1", "1"),
    ],
)
def test_a_containers_gpus_become_the_visible_ones(launch, options, visible):
    env = launch(f"docker run {options} {IMAGE} -m /m.gguf").env
    assert env == ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})


def test_every_rpc_server_becomes_a_worker(launch):
    found = launch(f"LLAMA_ARG_RPC=127.0.0.1:1 {RUN} --rpc 127.0.0.1:2,127.0.0.1:3")
    assert found.workers == ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3")
    assert found.flags == ()


def test_an_extended_service_keeps_its_own_files_folder(launch, tmp_path):
    found = launch(
        "services:\n  a:\n    extends: {file: lib/base.yaml, service: b}\n    volumes: ['./t:/t']\n"
        "    command: -m /m/a.gguf --chat-template-file /t/a.jinja",
        "compose.yaml",
        beside={
            "lib/base.yaml": "services:\n  b:\n    extends: {file: root.yaml, service: c}\n    volumes: ['./m:/m']",
            "lib/root.yaml": f"services:\n  c:\n    image: {IMAGE}\n    env_file: c.env",
            "lib/c.env": "LLAMA_ARG_CTX_SIZE=512",
        },
    )
    assert found.host_model == f"{tmp_path}/lib/m/a.gguf"
    assert found.flags[0].values == (f"{tmp_path}/t/a.jinja",)
    assert found.ctx == 512
