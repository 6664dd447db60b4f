"""A container's scripts see its own files, and its options can be written in several ways."""

import pytest

from glmlaunch.errors import BadInput

IMAGE = "ghcr.io/ggml-org/llama.cpp:server"
FROM = f"FROM {IMAGE}\n"
START = 'exec llama-server -m /m.gguf -c "${CTX:-512}" "$@"\n'


def compose(volumes="./config:/config"):
    return f'services: {{llm: {{image: "{IMAGE}", entrypoint: [bash, /config/start.sh], volumes: [{volumes}]}}}}'


@pytest.mark.parametrize(
    "line",
    [
        "if [ -f /config/model.env ]; then source /config/model.env; fi",
        'source "$(dirname "$0")/model.env"',
        "export $(cat /config/model.env | xargs)",
    ],
)
def test_a_settings_file_is_found_through_the_mounts(launch, line):
    beside = {"config/start.sh": f"{line}\n{START}", "config/model.env": "CTX=2048"}
    assert launch(compose(), "compose.yaml", beside=beside).ctx == 2048


@pytest.mark.parametrize(
    "line", ["source @DIR@/host.env", "[ -f @DIR@/host.env ] && CTX=1024", "set -- --lora @DIR@/*.env"]
)
def test_a_file_of_this_machine_is_not_taken_for_the_containers(launch, line):
    with pytest.raises(BadInput, match="inside the container"):
        launch(compose(), "compose.yaml", beside={"config/start.sh": f"{line}\n{START}", "host.env": "CTX=1024"})


def test_an_optional_file_of_the_image_is_named(read):
    reading = read(compose(), "compose.yaml", beside={"config/start.sh": f". /etc/site.env || true\n{START}"})
    assert any("/etc/site.env is inside the container" in note.text for note in reading.warnings)


@pytest.mark.parametrize(
    "lines",
    [
        'COPY start.sh /usr/local/bin/\nENTRYPOINT ["start.sh"]',
        'COPY *.sh ./\nCMD ["bash", "start.sh"]',
        'COPY setup.sh /usr/bin/setup\nENTRYPOINT ["setup"]\nCMD ["llama-server", "-m", "/m.gguf"]',
        'RUN cat <<END-OF-IT >/x\nENV CTX=1\nEND-OF-IT\nRUN echo "a <<b"\nCOPY start.sh /\nENTRYPOINT ["/start.sh"]',
    ],
    ids=["on the PATH", "a wildcard", "before a whole launch", "after here-documents"],
)
def test_a_copied_script_is_followed(launch, lines):
    beside = {"start.sh": START, "setup.sh": '#!/bin/sh\nexport LLAMA_ARG_CTX_SIZE=$CTX\nexec "$@"'}
    found = launch(f"{FROM}ENV CTX=2048\n{lines}", "Dockerfile", beside=beside)
    assert (found.ctx, found.wrapper) == (2048, ())


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (f'COPY <<EOF /start.sh\n{START}EOF\nENTRYPOINT ["/start.sh"]', "/start.sh is inside the image"),
        ("RUN cat <<EOF\nENV LLAMA_ARG_MODEL=/m.gguf", "here-document is not closed"),
    ],
)
def test_a_dockerfile_that_cannot_be_read_is_refused_with_its_cause(read, lines, cause):
    with pytest.raises(BadInput, match=cause):
        read(FROM + lines, "Dockerfile")


def test_a_script_that_the_build_edits_is_named(read):
    lines = "COPY start.sh /\nRUN sed -i 's/512/4096/' /start.sh && chmod +x /start.sh\nENTRYPOINT [\"/start.sh\"]"
    reading = read(FROM + lines, "Dockerfile", beside={"start.sh": START})
    assert any("changes /start.sh" in note.text for note in reading.warnings)


@pytest.mark.parametrize("option", ["-dp 9001:8080", "-itp9001:8080", "-p 9000-9002:8079-8081"])
def test_the_published_port(launch, option):
    assert launch(f"docker run {option} {IMAGE} -m /m.gguf --port 8080").host_port == 9001


def test_a_bare_name_in_an_env_file_passes_the_scripts_variable_on(launch):
    text = f"export LLAMA_ARG_CTX_SIZE=2048\ndocker run --env-file @DIR@/d.env {IMAGE} -m /m.gguf"
    assert launch(text, beside={"d.env": "LLAMA_ARG_CTX_SIZE\n"}).ctx == 2048
