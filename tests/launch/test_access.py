"""A server is open only where its owner said so."""

import json
import os
import subprocess
import tomllib

import pytest

from glmlaunch.engine.client import Client, RequestFailed
from glmlaunch.errors import BadInput
from glmlaunch.home import Home
from glmlaunch.host.systemd import Manager
from glmlaunch.launch.access import require_startable
from glmlaunch.service.unit.install import plan_unit
from tests.service.conftest import SMALL, small, small_records  # noqa: F401

KEY, OPEN = "hunter2-hunter2", 'host = "0.0.0.0"'


@pytest.fixture
def profile(small, old_server, tiny_qwen):  # noqa: F811
    """Writes the profile of a box whose rung has passed. No test here starts a server on an open address."""

    def write(top="", args=""):
        small.profile(old_server, tiny_qwen, top=f'default = "{SMALL}"\n{top}', args=f"--batch-size = 64\n{args}")

    write()
    return write


def key_file(box, content, name="p.key"):
    (path := box.path / ".config/glmlaunch.d" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())
    return path


def assert_needs_the_key(box, client):
    assert client.complete("Hello", 2).tokens
    with Client(client.url) as stranger, pytest.raises(RequestFailed, match="401"):
        stranger.complete("Hello", 2)


@pytest.mark.parametrize("command", ["serve --dry-run", "verify", f"use {SMALL}", "unit", "export shell"])
def test_an_open_address_needs_a_key_or_the_owners_word_and_no_new_probe(box, profile, command):
    profile(OPEN)
    said = box.run(*command.split(), code=2).text
    assert "LLAMA_API_KEY" in said and "open_to_network = true" in said
    box.run(*command.split(), env={"LLAMA_API_KEY": KEY})
    path = key_file(box, KEY)
    box.run(*command.split())
    path.unlink()
    profile(f"{OPEN}\nopen_to_network = true")
    box.run(*command.split())


def test_a_key_that_the_profile_refers_to_counts_until_the_start(box, profile):
    profile(OPEN, '--api-key = "${MY_KEY}"')
    for command in (f"use {SMALL}", "unit", "export shell"):
        box.run(*command.split())
    assert box.run("status", "--json").json["restart"]["admitted"] is None
    assert "restart_admitted" not in box.run("status", "--prometheus").out
    profile("", '--api-key = "${MY_KEY}"')
    for env in ({}, {"MY_KEY": " \n"}):
        assert "MY_KEY" in box.run("serve", code=2, env=env).err


@pytest.mark.parametrize("content", ["", "\n", " \r\n", "# none yet\n", "\ufeff"])
def test_a_blank_key_is_refused_on_loopback_too(box, profile, content):
    path = key_file(box, content)
    assert "holds no key" in box.run("verify", code=2).out
    (box.path / "api-key").write_text("\n")
    box.run("serve", code=2, env={"CREDENTIALS_DIRECTORY": str(box.path)})
    path = path.rename(box.path / "elsewhere")
    box.run("serve", "--dry-run", env={"CREDENTIALS_DIRECTORY": str(box.path)})
    box.run("serve", code=2, env={"LLAMA_ARG_API_KEY_FILE": str(path)})
    profile(args=f'--api-key-file = "{path}"')
    box.run("serve", code=2)


@pytest.mark.parametrize(
    "env",
    [
        {"LLAMA_API_KEY": ""},
        {"LLAMA_API_KEY": " , "},
        *({"LLAMA_ARG_API_KEY_FILE": n} for n in ("", "/dev/null", "/none")),
    ],
)
def test_a_variable_without_a_key_is_refused(box, profile, env):
    assert box.run("serve", "--json", code=2, env=env).json["error"]["kind"] == "api-key"


@pytest.mark.parametrize("content", [KEY, f"\ufeff# mine\r\n {KEY} \r\n"])
def test_serve_by_hand_reads_the_units_key_file_however_it_was_saved(box, profile, content):
    key_file(box, content)
    with box.serving(key=KEY) as (_, client):
        assert_needs_the_key(box, client)
        box.run("wait")


def test_the_variable_for_a_key_file_works_on_a_build_that_lacks_it(box, profile):
    with box.serving(key=KEY, env={"LLAMA_ARG_API_KEY_FILE": str(key_file(box, KEY, "other"))}) as (_, client):
        assert_needs_the_key(box, client)


def test_an_empty_pipe_leaves_the_server_closed(box, profile):
    reading, writing = os.pipe()
    os.close(writing)
    serving = box.serving("--", "--api-key-file", f"/dev/fd/{reading}", pass_fds=[reading])
    with serving as (_, client), pytest.raises(RequestFailed, match="401"):
        client.complete("Hello", 2)


def test_tools_without_a_key_are_never_open(box, profile):
    profile(args='--tools = "all"')
    box.probe(SMALL)
    script = box.run("export", "shell").out
    profile(f"{OPEN}\nopen_to_network = true", '--tools = "all"')
    assert "could run commands" in box.run("serve", "--dry-run", code=2).err
    assert check(box, script.replace("open_to_network=false", "open_to_network=true"), "--host", "0.0.0.0") == 2


@pytest.mark.parametrize("command", ["rename", "copy"])
def test_the_key_follows_to_a_new_name(box, profile, command):
    key_file(box, KEY)
    box.run("profile", command, "p", "q")
    new = box.path / ".config/glmlaunch.d/q.key"
    assert (new.read_text(), new.stat().st_mode & 0o777) == (KEY, 0o600)


def test_a_new_name_with_another_key_is_refused(box, profile):
    key_file(box, KEY)
    key_file(box, "the key of a profile that is gone", "q.key")
    assert "differs from" in box.run("profile", "rename", "p", "q", code=2).err
    box.run("serve", "p", "--dry-run")


@pytest.mark.parametrize("args", ['--api-key-file = "${KF}"', '[env]\nLLAMA_ARG_API_KEY_FILE = "${KF}"'])
def test_a_blank_variable_for_the_key_file_is_refused(box, profile, args):
    profile(args=args)
    with box.start("serve", env={"KF": ""}) as serve:
        assert (serve.wait(30), "KF" in serve.stderr.read()) == (2, True)


@pytest.mark.parametrize(
    "wrapper", [["env", "-i"], ["env", "-u", "LLAMA_API_KEY"], ["sh", "-c", 'unset LLAMA_API_KEY; exec "$@"', "sh"]]
)
def test_a_wrapper_that_drops_the_key_passes_no_probe(box, profile, wrapper):
    profile(f"wrapper = {json.dumps(wrapper)}")
    assert "does not pass LLAMA_API_KEY on" in box.run("probe", SMALL, "--quick", code=2).err


def test_a_wrapper_that_drops_the_key_is_refused_whatever_was_measured(box, profile):
    profile('wrapper = ["env", "-i"]')
    require_startable(box.launcher())
    key_file(box, f"# With a comment, its keys go into the variable.\n{KEY}")
    with pytest.raises(BadInput, match="does not pass LLAMA_API_KEY on"):
        require_startable(box.launcher())


def test_a_systemd_without_credentials_gets_no_unit_with_a_key_file(box, profile, monkeypatch):
    monkeypatch.setattr(Manager, "version", lambda _: 245)
    plan_unit(Home(environ=box.env), "p", user=True)
    key_file(box, KEY)
    with pytest.raises(BadInput, match="systemd 245"):
        plan_unit(Home(environ=box.env), "p", user=True)


def check(box, script, *words, **env):
    return subprocess.run(["bash", "-c", script, "-", "--check", *words], env=box.env | env).returncode


def test_a_shell_export_holds_the_rule_as_it_starts(box, profile):
    script = box.run("export", "shell").out
    assert [check(box, script, "--host", host) for host in ("127.0.0.1", "::1", "0.0.0.0", "127.0.0.1,::")] == [
        0,
        0,
        2,
        2,
    ]
    assert [check(box, script, "--host", "0.0.0.0", LLAMA_API_KEY=key) for key in (KEY, " ", ",")] == [0, 2, 2]
    script = box.run("export", "shell", env={"LLAMA_API_KEY": KEY}).out
    assert (check(box, script), check(box, script, LLAMA_API_KEY=KEY), KEY in script) == (2, 0, False)
    path = key_file(box, KEY)
    script = box.run("export", "shell").out
    assert check(box, script) == 0
    path.write_text("\n")
    assert check(box, script) == 2


def test_the_other_exports_need_the_key_that_the_shell_had(box, profile):
    env = {"LLAMA_API_KEY": KEY}
    assert "--require-key" in box.run("export", "llama-swap", env=env).out
    assert "must have an API key" in box.run("serve", "--require-key", code=2).err
    (line,) = [line[1:] for line in box.run("export", "router", env=env).out.splitlines() if "--models-preset" in line]
    assert "LLAMA_API_KEY" in subprocess.run(["sh", "-c", line], env=box.env, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.sh", "{launch}", "open_to_network = true"),
        ("a.sh", "{launch} --api-key {key}", None),
        ("a.sh", '{launch} ${{KEY:+--api-key "$KEY"}}', "an API key in KEY"),
        ("a.sh", "{launch} --tools all", "tools"),
        ("a.service", "[Service]\nIPAddressDeny=any\nExecStart={launch}", "guarded by the unit's IPAddressDeny"),
        ("a.yaml", "apiKeys: [{key}]\nmodels:\n  a:\n    cmd: {launch}", "guarded by llama-swap's apiKeys"),
    ],
)
def test_import_opens_only_what_was_open_and_says_so(box, old_server, tiny_qwen, name, text, said):
    (box.path / name).write_text(text.format(launch=f"{old_server} -m {tiny_qwen} -c 256 --host 0.0.0.0", key=KEY))
    warnings = json.dumps(box.run("import", name, "--json").json["warnings"])
    is_open = tomllib.loads((box.home / "profiles/a.toml").read_text()).get("open_to_network", False)
    assert is_open == (said == "open_to_network = true")
    assert said in warnings if said else "0.0.0.0" not in warnings
