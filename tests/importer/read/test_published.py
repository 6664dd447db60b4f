"""Forms that published launches take: Dockerfiles, option parsers, and one binary under several entries."""

import pytest

from glmlaunch.errors import BadInput

SERVER = "FROM ghcr.io/ggml-org/llama.cpp:server\n"
STAGES = """
    ARG WINDOW=1024
    FROM debian AS base
    ARG WINDOW
    ENV LLAMA_ARG_CTX_SIZE=$WINDOW
    ENTRYPOINT ["llama-server"]
    CMD ["-m", "/base.gguf"]
    FROM base AS large
    CMD ["-m", "/large.gguf"]
"""
DOCKERFILES = {
    "the base image's entry point": SERVER + 'CMD ["-m", "/m.gguf", "-c", "512"]',
    "variables alone": SERVER + 'env LLAMA_ARG_MODEL /m.gguf\nENV A="x y" \\\n  LLAMA_ARG_CTX_SIZE="512"',
    "a default": SERVER + "ARG C\nENV LLAMA_ARG_CTX_SIZE=${C:-512} LLAMA_ARG_MODEL=${M-/m.gguf}",
    "gaps in a continued line": SERVER + "CMD llama-server \\\n# why\n -m /m.gguf \\\n\n -c 512",
    "a shell entry point ignores CMD": SERVER + 'ENTRYPOINT llama-server -m /m.gguf -c 512\nCMD ["-c", "9"]',
    "an entry point cancels the inherited CMD": SERVER.replace("\n", " AS a\n")
    + 'CMD ["-c", "9"]\nFROM a\nENTRYPOINT ["llama-server", "-m", "/m.gguf", "-c", "512"]',
    "a build stage is apart": "FROM gcc\nENV LLAMA_ARG_N_CPU_MOE=9\n" + SERVER + "CMD llama-server -m /m.gguf -c 512",
    "a here-document is no instruction": SERVER
    + "CMD llama-server -m /m.gguf -c 512\nRUN python3 <<'END'\nfrom os import path\nEND",
    "a copied script": 'FROM debian\nWORKDIR /srv\nCOPY --chmod=755 run.sh .\nENV C=512\nENTRYPOINT ["./run.sh"]',
    "a copied folder": 'FROM debian\nCOPY . /\nENV C=512\nCMD ["bash", "/run.sh"]',
}


@pytest.mark.parametrize("text", DOCKERFILES.values(), ids=DOCKERFILES)
def test_a_dockerfile_starts_what_docker_would(launch, text):
    found = launch(text, "Dockerfile", beside={"run.sh": 'exec llama-server -m /m.gguf -c "$C"'})
    assert (found.model, found.ctx, found.n_cpu_moe) == ("/m.gguf", 512, None)
    assert (found.wrapper, found.host_model) == ((), None)


@pytest.mark.parametrize(
    ("lines", "name"),
    [("ARG C\nENV LLAMA_ARG_CTX_SIZE=$C", "C"), ("ARG C=512k\nENV LLAMA_ARG_CTX_SIZE=${C%k}", "LINE_3")],
)
def test_a_value_that_a_dockerfile_does_not_give_is_asked_for(launch, lines, name):
    with pytest.raises(BadInput) as refusal:
        launch(SERVER + lines, "Dockerfile")
    assert f"--set {name}=" in refusal.value.hint
    assert launch(SERVER + lines, "Dockerfile", settings={name: "512"}).ctx == 512


@pytest.mark.parametrize(
    ("service", "model", "ctx"),
    [
        ("build: image", "/large.gguf", 1024),
        ("build: {context: image, target: base, args: {WINDOW: 64}}", "/base.gguf", 64),
        ("build: {dockerfile: image/Dockerfile}, command: -m /own.gguf", "/own.gguf", 1024),
        ("build: image, entrypoint: llama-server, environment: [LLAMA_ARG_CTX_SIZE=8]", None, 8),
    ],
)
def test_a_service_overrides_the_image_that_it_builds(launch, service, model, ctx):
    web = "web: {build: web, env_file: absent.env}"
    beside = {"image/Dockerfile": STAGES, "web/Dockerfile": 'FROM node\nCMD ["node", "app.js"]'}
    found = launch(f"services:\n  llm: {{{service}}}\n  {web}", "compose.yaml", beside=beside)
    assert (found.model, found.ctx) == (model, ctx)


def test_a_dockerfile_cannot_multiply_its_variables_without_limit(read):
    with pytest.raises(BadInput, match="past the limit"):
        read(f"{SERVER}ENV A={'x' * 10_000}\nENV B={'$A' * 2000}", "Dockerfile")


def test_an_absent_dockerfile_is_named(read):
    reading = read("services: {llm: {build: ., command: -m /m.gguf}}", "compose.yaml")
    assert any("Dockerfile is absent" in note.text for note in reading.warnings)


def test_compose_passes_a_boolean_in_lower_case(launch):
    found = launch("services: {llm: {image: llama.cpp, environment: {LLAMA_ARG_JINJA: True}}}", "compose.yaml")
    assert [flag.name for flag in found.flags] == ["--jinja"]


def test_a_units_quotes_do_not_reach_the_wrapper(read):
    reading = read('[Service]\nNice="5"\nCPUAffinity="0-3"\nExecStart=llama-server -m /m.gguf', "a.service")
    assert reading.launches[0].wrapper == ("nice", "-n", "5", "taskset", "-c", "0-3")
    assert any("systemd ignores" in note.text for note in reading.warnings)


def test_one_binary_is_one_engine_whichever_entry_shows_it(read):
    config = """
        models:
          plain: {cmd: /opt/fork/llama-server -m /a.gguf}
          repacked: {cmd: /opt/fork/llama-server -m /b.gguf -rtr}
          other: {cmd: /opt/main/llama-server -m /c.gguf}
    """
    assert [one.engine for one in read(config, "config.yaml").launches] == ["ik_llama.cpp", "ik_llama.cpp", "llama.cpp"]


def test_getopts_is_no_table(launch):
    script = """
        c=512 n=1
        while getopts c:n: option; do case $option in c) c=$OPTARG ;; n) n=$OPTARG ;; *) exit 2 ;; esac; done
        llama-server -m /m.gguf -c $c -ncmoe $n
    """
    found = launch(script, settings={"1": "-n", "2": "40"})
    assert (found.ctx, found.n_cpu_moe, found.rungs) == (512, 40, None)


def test_the_setting_that_an_unknown_command_asks_for_helps(launch):
    script = 'line=(llama-server -m /m.gguf)\nif grep -q . keys; then line+=(-c 512); fi\nexec "${line[@]}" --jinja'
    with pytest.raises(BadInput) as refusal:
        launch(script)
    assert "--set LINE_2=true" in refusal.value.hint
    assert launch(script, settings={"LINE_2": "true"}).ctx == 512


def test_tmux_gives_its_command_a_variable_and_a_folder(launch):
    found = launch('tmux new-session -d -c /srv -e CUDA_VISIBLE_DEVICES=1 "llama-server -m m.gguf"')
    assert (found.env, found.model) == ({"CUDA_VISIBLE_DEVICES": "1"}, "/srv/m.gguf")


def test_a_variable_that_is_only_printed_is_still_the_servers(launch):
    assert launch('export DRI_PRIME=1\necho "GPU $DRI_PRIME"\nllama-server -m /m.gguf').env == {"DRI_PRIME": "1"}


def test_a_launchs_own_mirror_is_named_and_not_followed(read):
    reading = read("HF_ENDPOINT=https://mirror.example llama-server -hf org/m")
    assert any("export it as MODEL_ENDPOINT" in note.text for note in reading.warnings)
