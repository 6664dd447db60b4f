"""Values in a profile or a call: bad ones exit 2 before a load, odd ones work, secret ones show nowhere."""

import os
import shutil

import pytest

from tests.support.box import QUICK

PLAIN = "512/2/q8_0+none"
SECRET = "Sekret-4f9a1c"


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--temp", "abc"),
        ("--reasoning-format", "deepseak"),
        ("--chat-template-kwargs", "{no"),
        ("--slot-save-path", __file__),
        ("--chat-template-file", "/"),
        ("--api-prefix", "/api/"),
        ("--parallel", "auto"),
        ("--parallel", "2.0"),
        ("--parallel", "-1"),
    ],
)
def test_a_bad_value_exits_2_also_where_it_does_not_bind(measured, flag, value):
    assert flag in measured.run("serve", PLAIN, "--", flag, value, code=2).err
    measured.run("verify", PLAIN, "--", flag, value, code=2)


def test_a_bad_value_in_a_variable_exits_2(measured, new_server, tiny_glm):
    measured.profile(new_server, tiny_glm, tables='[env]\nLLAMA_ARG_THINK = "deepseak"')
    assert "deepseak" in measured.run("serve", PLAIN, code=2).err


@pytest.mark.parametrize("flag", ["--chat-template-file", "--webui-config-file"])
def test_a_broken_harmless_file_takes_no_rung_away(box, any_server, tiny_qwen, flag):
    box.profile(any_server, tiny_qwen)
    box.probe(PLAIN)
    (broken := box.path / "broken").write_text("{% for m in messages %}{{ m.content")
    assert "rejects its command" in box.run("probe", PLAIN, *QUICK, "--", "--jinja", flag, broken, code=2).err
    assert len(box.records()) == 1
    box.run("serve", PLAIN, "--dry-run")


def test_a_value_that_the_projection_rejects_exits_2(measured):
    assert "maybe" in measured.run("plan", PLAIN, "--", "--flash-attn", "maybe", code=2).err


@pytest.mark.parametrize(("host", "code"), [("127.0.0.1:1", 2), ("[::1]", 2), ("http://x", 2), ("::1", 0), ("::", 0)])
def test_a_host_is_an_address_alone(measured, host, code):
    measured.run("serve", PLAIN, "--dry-run", "--host", host, code=code, env={"LLAMA_API_KEY": "k"})


@pytest.mark.parametrize(("text", "code"), [("", 2), ("# none yet\n\n", 2), ("# ours\nkey\n", 0)])
def test_a_key_file_counts_only_with_a_key_in_it(measured, text, code):
    (keys := measured.path / "keys").write_text(text)
    measured.run("serve", PLAIN, "--dry-run", "--host", "0.0.0.0", "--", "--api-key-file", keys, code=code)


@pytest.mark.parametrize("words", [("--api_key", SECRET), ("--api-key", f"-{SECRET}"), (f"--api-key=-{SECRET}",)])
def test_a_typed_key_is_never_quoted(measured, words):
    assert SECRET not in measured.run("serve", "64/0/f16+none", "--", *words, code=2).text


def test_a_secret_inside_another_value_is_not_stored(box, new_server, tiny_glm):
    args = f"""--mcp-servers-json = '{{"mcpServers": {{}}, "note": "{SECRET}"}}'"""
    env = f'[env]\nHTTPS_PROXY = "http://me:{SECRET}@127.0.0.1:9"\nHF_ENDPOINT = "http://me:{SECRET}@127.0.0.1:9"'
    box.profile(new_server, tiny_glm, args=args, tables=env)
    shown = [box.run(*words, PLAIN).text for words in [("probe", *QUICK), ("show",), ("serve", "--dry-run")]]
    assert not [text for text in [*shown, *(path.read_text() for path in box.records("*/*/*"))] if SECRET in text]
    box.profile(new_server, tiny_glm, top=f'wrapper = ["env", "HF_TOKEN={SECRET}"]')
    refusal = box.run("serve", PLAIN, code=2).err
    assert "[env]" in refusal and SECRET not in refusal


@pytest.mark.parametrize("wrapper", ['["{}"]', '["sh", "{}"]'])
def test_an_edited_wrapper_script_is_another_launch(box, new_server, tiny_glm, wrapper):
    (script := box.path / "start").write_text('#!/bin/sh\nexec "$@"\n')
    script.chmod(0o755)
    box.profile(new_server, tiny_glm, top=f"wrapper = {wrapper.format(script)}")
    box.probe(PLAIN)
    box.run("serve", PLAIN, "--dry-run")
    script.write_text('#!/bin/sh\nexec "$@" --ubatch-size 4096\n')
    assert "the wrapper's script start" in box.run("serve", PLAIN, code=2).err


def test_a_default_grammar_does_not_cut_a_probe_short(box, any_server, tiny_qwen):
    (schema := box.path / "schema.json").write_text('{"type": "boolean"}')
    box.profile(any_server, tiny_qwen, args=f'--json-schema-file = "{schema}"')
    assert box.probe(PLAIN)[0]["status"] == "ok"
    assert "--json-schema-file" in box.run("serve", PLAIN, "--dry-run").out


def test_paths_expand_and_do_not_bind(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='-lcd = "~/one.bin"', tables='[env]\nLD_LIBRARY_PATH = "~/lib:$ORIGIN"')
    box.probe(PLAIN)
    launch = box.run("serve", PLAIN, "--dry-run", "--json", "--", "-lcd", "other.bin").json
    assert launch["env"]["LD_LIBRARY_PATH"] == f"{box.path}/lib:$ORIGIN"


def test_extra_shards_are_a_list(measured, tiny_qwen):
    shards = [shutil.copy(tiny_qwen, measured.path / name) for name in ("a.gguf", "b.gguf")]
    refusal = measured.run("verify", PLAIN, "--", "--shard", ",".join(map(str, shards)), code=3).out
    assert all(f"extra shard {shard}:" in refusal for shard in shards)


def test_a_flag_wins_over_the_variable_of_its_opposite(box, new_server, tiny_glm):
    env = '[env]\nLLAMA_ARG_KV_UNIFIED = "1"'
    box.profile(new_server, tiny_glm, args="--parallel = 2\n--no-kv-unified = true", tables=env)
    assert box.probe(PLAIN)[0]["status"] == "ok"


def test_a_binary_to_compare_is_found_on_the_path(measured, old_server):
    rows = measured.probe(PLAIN, "--binary", "llama-server", env={"PATH": f"{old_server.parent}:{os.defpath}"})
    assert rows[0]["status"] == "ok"


@pytest.mark.parametrize(("seconds", "code"), [("inf", 0), ("1e12", 0), ("nan", 2)])
def test_any_timeout(measured, seconds, code):
    measured.probe(PLAIN, "--timeout", seconds, code=code)


def test_a_server_starts_with_closed_streams(measured):
    with measured.serving(PLAIN, preexec_fn=lambda: os.closerange(0, 3)) as (process, _):
        assert {os.readlink(f"/proc/{process.pid}/fd/{number}") for number in range(3)} == {os.devnull}
