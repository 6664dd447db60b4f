import json

import pytest

from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.engine.llamacpp.flags import flag_table
from glmlaunch.errors import BadInput
from glmlaunch.importer.read import SecretReference
from glmlaunch.models.hub import HubReference, find_in_cache

RUN = "llama-server -m /m.gguf"


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        (f"{RUN} --ctx_size 1 -c 128k", "ctx", 128),
        (f"LLAMA_ARG_N_CPU_MOE=30 {RUN} -ncmoe 20", "n_cpu_moe", 30),
        (f"{RUN} -cmoe -ncmoe 20", "n_cpu_moe", "all"),
        (f"{RUN} --spec-type draft-mtp --spec-type none", "spec_type", "draft-mtp"),
        (f"{RUN} --spec-type draft-mtp,none", "spec_type", "none"),
        (f"{RUN} --spec-default", "spec_type", "ngram-mod"),
        (f"{RUN} -md /d.gguf", "spec_type", "draft-simple"),
        (f"{RUN} -md /d.gguf --draft-max 8", "spec_draft_n_max", 8),
        (f"{RUN} -c $(pick) -c 5", "ctx", 5),
    ],
)
def test_value_is_the_one_the_server_ends_up_with(launch, line, key, value):
    assert launch(line).to_json()[key] == value


def test_remaining_flags_keep_their_order(launch):
    found = launch(
        f"LLAMA_ARG_NO_KV_OFFLOAD= LLAMA_ARG_KV_OFFLOAD=1 LLAMA_ARG_JINJA=0 LLAMA_ARG_UBATCH=1 {RUN}"
        " -ot a=CPU -ub 2 --jinja -ot b=CPU -s -1 -fa -newer"
    )
    assert [" ".join(flag.words) for flag in found.flags] == [
        "--no-kv-offload", "--override-tensor a=CPU", "--ubatch-size 2", "--jinja", "--override-tensor b=CPU",
        "--seed -1", "--flash-attn on", "-newer",
    ]  # fmt: skip


def test_dropped_flag_is_named_with_its_replacement(read):
    assert "--load-mode none" in read(f"{RUN} --no-mmap").warnings[0].text
    older_build = flag_table(LLAMA_CPP.known_flags())
    assert read(f"{RUN} --no-mmap", table=older_build).warnings == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{RUN} -c", "-c has no value"),
        (f"{RUN} -c big", "not a number"),
        (f"{RUN} -ctk q9", "not a KV cache type"),
        (f"{RUN} --api-key half secret-half", "the word after --api-key and its value is not a flag"),
    ],
)
def test_line_that_the_server_would_reject(launch, line, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        launch(line)
    assert "secret-half" not in refusal.value.message


def test_secrets_become_references(read):
    reading = read(f"""
        export DB_PASSWORD=first-secret HF_TOKEN=second-secret
        KEY=$(cat /etc/llm/key)
        {RUN} --api-key "$KEY" --api-key=third-secret --connect-code "$CODE" --alias x-third-secret \\
          -mmu https://op:fourth-secret@example.org/p.gguf
    """)
    assert reading.launches[0].secrets == (
        SecretReference("--api-key", "LLAMA_API_KEY", "/etc/llm/key"),
        SecretReference("--api-key", "LLAMA_API_KEY"),
        SecretReference("--connect-code", "CODE"),
        SecretReference("--hf-token", "HF_TOKEN"),
    )
    assert "-secret" not in repr(reading)


@pytest.mark.parametrize(
    "script",
    [
        RUN + ' ${API_KEY:+--api-key "$API_KEY"}',
        'API_KEY=$(vault get); if [ -n "$API_KEY" ]; then a=(--api-key "$API_KEY"); fi; ' + RUN + ' "${a[@]}"',
    ],
)
def test_optional_key_is_kept_without_being_known(read, script):
    reading = read(script, environ={"API_KEY": "ambient-secret"})
    assert reading.launches[0].secrets == (SecretReference("--api-key", "API_KEY"),)
    assert "ambient-secret" not in repr(reading)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("abc")


def test_download_is_found_in_the_hub_cache(launch, tmp_path):
    repo = tmp_path / "hf/hub/models--org--m"
    names = ("m-BF16.gguf", "mmproj-F16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf")
    touch(repo, "refs/main", *(f"snapshots/abc/{name}" for name in names))
    hub = launch("HF_HOME=@DIR@/hf llama-server -hf org/m:q8_0").hub
    assert find_in_cache(hub, {"HOME": "/nowhere"}) == repo / "snapshots/abc" / names[3]
    assert find_in_cache(hub._replace(tag=None), {}).name == "m-Q8_0-00001-of-00002.gguf"
    assert find_in_cache(hub._replace(tag="F16"), {}) is None


def test_download_is_found_in_the_flat_cache(tmp_path):
    cache = tmp_path / ".cache/llama.cpp"
    touch(cache, "org_m_m-Q4_K_M.gguf", "org_m_sub_odd.gguf")
    (cache / "manifest=org=m=Q2_K.json").write_text(json.dumps({"ggufFile": {"rfilename": "sub/odd.gguf"}}))
    assert find_in_cache(HubReference("org/m"), {"HOME": str(tmp_path)}).name == "org_m_m-Q4_K_M.gguf"
    assert find_in_cache(HubReference("org/m", "Q2_K"), {"HOME": str(tmp_path)}).name == "org_m_sub_odd.gguf"
