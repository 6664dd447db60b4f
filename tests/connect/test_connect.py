import json
import subprocess
import tomllib
from pathlib import Path

import pytest

from glmlaunch.connect.clients import CLIENTS
from glmlaunch.connect.connection import timeout_s, url_and_model
from glmlaunch.core.command import Command
from glmlaunch.core.conversation import Conversation, Reuse
from glmlaunch.core.flags import split_words
from glmlaunch.core.measurement import Measurement
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.service.monitor.expected import Curve
from tests.support.box import retime_prompts

RUNG = "1024/4/f16+none"


@pytest.fixture
def chosen(measured, new_server, tiny_glm):
    """A box with a selected rung. Its `rewrite` changes the profile."""
    measured.run("use", RUNG)
    measured.rewrite = lambda **parts: measured.profile(new_server, tiny_glm, **parts)
    return measured


def command_of(flags):
    table = LLAMA_CPP.known_flags()
    return Command((), "llama-server", tuple(split_words(flags.split(), table)), {}, table)


def parsed(file):
    return (tomllib.loads if file["path"].endswith(".toml") else json.loads)(file["text"])


@pytest.mark.parametrize(
    ("flags", "url", "model"),
    [
        ("--host 0.0.0.0 --port 81", "http://127.0.0.1:81", "p"),
        ("--host :: --alias a,b", "http://[::1]:8080", "a"),
        ("--host /run/a.sock,box --ssl-cert-file c --api-prefix /x/v1", "https://box:8080/x/v1", "p"),
    ],
)
def test_the_address_and_the_name(flags, url, model):
    assert url_and_model(command_of(flags), "p") == (url, model)


def test_the_timeout_covers_a_read_that_slows_with_depth_and_a_request_ahead():
    command, decode = command_of("-c 131072"), Curve({0: 10})
    # From 4 to 20 ms a token is 12 ms on average, and 16,000 tokens at 10 a second take 1,600 s.
    needed = 2 * (131072 * 0.012 + 1600)
    assert needed <= timeout_s(Curve({0: 250, 131072: 50}), decode, command, 16000) < needed * 1.03
    assert timeout_s(Curve({1024: 250}), decode, command, 16000) > needed
    assert timeout_s(Curve({0: 1e-3}), decode, command, 16000) * 1000 < 2**31
    assert timeout_s(Curve(), Curve(), command, 16000) == 7200


def test_each_client_gets_its_form_of_the_url_the_limits_and_the_measured_timeout(chosen):
    for record in chosen.records():
        retime_prompts(record, lambda sample: 1000.0 * sample.prompt_tokens)
    before = set(chosen.path.iterdir())
    found = {client: chosen.run("connect", client, "--json").json for client in CLIENTS}

    for client, each in found.items():
        suffix = "" if client in ("claude-code", "anthropic") else "/v1"
        assert (each["client"], each["model"], each["window"]) == (client, "p", 1024)
        assert each["base_url"] == f"http://127.0.0.1:{chosen.port}{suffix}"
        assert each["timeout_s"] >= 2 * 1024 and each["key_variable"] is None
    milliseconds = found["pi"]["timeout_s"] * 1000
    models, general = map(parsed, found["pi"]["files"])
    assert models["providers"]["glmlaunch-p"]["models"][0]["contextWindow"] == 1024
    assert general["compaction"] == {"reserveTokens": 256, "keepRecentTokens": 256}
    assert general["retry"]["provider"]["timeoutMs"] == milliseconds
    provider = parsed(found["opencode"]["files"][0])["provider"]["glmlaunch-p"]
    assert provider["models"]["p"]["limit"] == {"context": 1024, "output": 256}
    assert provider["options"]["headerTimeout"] == provider["options"]["chunkTimeout"] == milliseconds
    assert parsed(found["codex"]["files"][1])["model_auto_compact_token_limit"] == 768
    env = parsed(found["claude-code"]["files"][0])["env"]
    assert (env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], env["CLAUDE_CODE_ATTRIBUTION_HEADER"]) == ("1024", "0")
    assert set(chosen.path.iterdir()) == before


def test_the_launch_that_runs_wins_over_the_selected_one_and_over_an_edited_profile(chosen):
    with chosen.serving("512/2/q8_0+none", "--", "--alias", "now", env={"LLAMA_API_KEY": "open-sesame"}):
        chosen.rewrite(args='--alias = "later"\n--parallel = 2')
        found = chosen.run("connect", "p", "openai", "--json").json
    assert (found["model"], found["window"]) == ("now", 512)
    assert found["env"]["OPENAI_API_KEY"] == "${LLAMA_API_KEY}"


@pytest.mark.parametrize("env", [{}, {"MY_KEY": "open-sesame"}])
def test_a_key_is_named_by_the_profiles_variable(chosen, env):
    chosen.rewrite(args='--api-key = "${MY_KEY}"')
    for client in CLIENTS:
        text = chosen.run("connect", client, env=env).out
        assert "MY_KEY" in text and "open-sesame" not in text


def test_the_shell_lines_fetch_the_key_from_its_file_and_keep_names_as_text(chosen):
    (key_file := chosen.path / "it's a key").write_text("open-sesame\n")
    chosen.rewrite(args=f'--api-key-file = "{key_file}"\n--alias = "a\\ntouch ran; \'$(touch ran)"')
    text = chosen.run("connect", "anthropic", "--url", "https://box/$(touch${IFS}ran)'/v1/").out

    script = f"{text}printenv ANTHROPIC_BASE_URL ANTHROPIC_API_KEY"
    shown = subprocess.run(["sh", "-c", script], cwd=chosen.path, capture_output=True, text=True).stdout

    assert shown.split() == ["https://box/$(touch${IFS}ran)'", "open-sesame"]
    assert "open-sesame" not in text and not (chosen.path / "ran").exists()


def test_opencode_is_given_no_name_that_it_would_expand(chosen):
    chosen.rewrite(args='--alias = "{file:~/secret}"')
    assert "{file:" not in chosen.run("connect", "opencode", "--json").json["files"][0]["text"]


@pytest.mark.parametrize(
    ("client", "variable", "written"),
    [
        ("pi", "PI_CODING_AGENT_DIR", "there/models.json"),
        ("opencode", "XDG_CONFIG_HOME", "there/opencode/opencode.json"),
        ("opencode", "OPENCODE_CONFIG_DIR", "there/opencode.json"),
        ("opencode", "OPENCODE_CONFIG", "there"),
        ("codex", "CODEX_HOME", "there/config.toml"),
        ("claude-code", "CLAUDE_CONFIG_DIR", "there/glmlaunch-p.settings.json"),
    ],
)
def test_write_follows_the_clients_own_variables(chosen, client, variable, written):
    found = chosen.run("connect", client, "--write", "--json", env={variable: str(chosen.path / "there")}).json
    first = found["files"][0]
    assert (first["path"], first["written"], first["backup"]) == (str(chosen.path / written), True, None)
    assert Path(first["path"]).read_text() == first["text"]


def test_opencodes_commented_file_is_left_alone_and_stops_a_write_that_it_would_override(chosen):
    (commented := chosen.path / ".config" / "opencode" / "opencode.jsonc").parent.mkdir(parents=True)
    commented.write_text("// mine\n{}")
    assert "opencode.json." in chosen.run("connect", "opencode", "--write").out
    commented.write_text(text := '// mine\n{"provider": {"glmlaunch-p": {}}}')
    assert '"baseURL"' in chosen.run("connect", "opencode", "--write", code=2).err
    assert commented.read_text() == text


def test_it_warns_of_a_prompt_cache_that_was_made_too_small(chosen):
    assert "prompt cache" not in chosen.run("connect", "openai").err
    chosen.rewrite(args="--cache-ram = 0")
    assert "read again after each side request" in chosen.run("connect", "openai").err


def test_the_server_of_a_copy_is_not_this_profiles_and_follows_a_rename(chosen):
    chosen.run("profile", "copy", "p", "q")
    with chosen.serving("p", "512/2/q8_0+none") as (server, _):
        assert chosen.run("connect", "q", "openai", "--json").json["window"] == 1024
        assert not chosen.run("status", "q", "--json").json["running"]
        chosen.run("profile", "rename", "p", "r")
        chosen.run("stop", "r")
        assert server.poll() is not None


def test_it_warns_of_tools_and_reuse(chosen):
    poor = Conversation(tools="unparsed", reuse=Reuse(next_turn=0.0))
    for path in chosen.records():
        record = Measurement.from_toml(path.read_bytes(), path)
        path.write_text(record.model_copy(update={"conversation": poor}).to_toml())
    warned = chosen.run("connect", "pi").err
    assert "warning: Tool calls come back as plain text" in warned and "warning: Each turn reads 100%" in warned


def test_slots_in_one_pool_get_the_whole_window_and_a_warning(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--parallel = 2\n--kv-unified = true")
    box.probe(RUNG)
    found = box.run("connect", "pi", "--json").json
    assert found["window"] == 1024 and "512 at any time" in found["warnings"][-1]


def test_a_server_that_writes_no_text_is_refused(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args='--embeddings = true\n--pooling = "mean"')
    box.probe(RUNG)
    assert "writes no text" in box.run("connect", "pi", code=2).err


def test_refusals_name_the_next_step(chosen):
    assert "Did you mean opencode?" in chosen.run("connect", "open-code", code=2).err
    assert "[PROFILE] CLIENT" in chosen.run("connect", code=2).err
    assert "sesame" not in chosen.run("connect", "pi", "--url", "http://me:sesame@box", code=2).text
    chosen.rewrite(top='host = "/tmp/p.sock"')
    assert "Unix socket" in chosen.run("connect", "pi", code=2).err
    assert chosen.run("connect", "pi", "--url", "http://box", "--json").json["base_url"] == "http://box/v1"
    chosen.rewrite(args="--ubatch-size = 64")
    assert "glmlaunch probe" in chosen.run("connect", "pi", code=None).err
