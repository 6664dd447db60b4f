"""A value is shown or stored only where it is known to be a setting."""

import json
import shutil
import subprocess

import pytest

from glmlaunch.core.measurement import Measurement
from tests.support.box import QUICK

RUNG, SECRET = "256/0/f16+none", "hunter2-hunter2"
KNOWN = "PGPASSWORD DB_PASS OPENAI_API_KEY_2 HF_TOKEN_READ SECRET_KEY_BASE TS_AUTHKEY SESSION_COOKIE AUTHORIZATION"


def env_table(**values):
    return "[env]\n" + "\n".join(f"{name} = '{value}'" for name, value in values.items())


def leaks(box, *texts):
    """Where the secret turns up: in `texts`, a record, a log or the cache."""
    files = [path for folder in (box.home / "measurements", box.path / ".cache") for path in folder.rglob("*")]
    return [text for text in texts if SECRET in text] + [
        path for path in files if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_no_name_or_place_lets_a_value_out(box, new_server, tiny_glm):
    values = dict.fromkeys([*KNOWN.split(), "NOBODY_KNOWS"], SECRET)
    values |= {"HF_ENDPOINT": f"http://h/?api_key={SECRET}", "GGML_URL": f"http://me:{SECRET}@h/"}
    tables = env_table(**values, FROM_SHELL="${WHATEVER}", GGML_OP_OFFLOAD_MIN_BATCH=77)
    args = f"""--ui-config = '{{"anyName": "{SECRET}"}}'"""
    box.profile(new_server, tiny_glm, top=f'default = "{RUNG}"', args=args, tables=tables)
    box.env["WHATEVER"] = SECRET
    shown = {
        words: box.run(*words.split()).text
        for words in (
            f"probe {RUNG} {' '.join(QUICK)}", "show --json", "serve --dry-run", "report", "unit", "export shell",
            "export router", "export llama-swap",
        )
    }  # fmt: skip
    assert leaks(box, *shown.values()) == []
    assert "GGML_OP_OFFLOAD_MIN_BATCH=77" in shown["serve --dry-run"]
    assert "lacks WHATEVER" in shown["unit"]
    assert "must have WHATEVER" in shown["export llama-swap"]
    for export in ("export shell", "export router"):
        assert [name for name in [*values, "--ui-config"] if name not in shown[export]] == []


def test_a_known_secret_rotates_and_an_unknown_variable_needs_a_probe(box, new_server, tiny_glm):
    known = dict.fromkeys(KNOWN.split(), "rotated")
    box.profile(new_server, tiny_glm, tables=env_table(**dict.fromkeys(known, SECRET), KNOB=SECRET))
    box.probe(RUNG)
    box.profile(new_server, tiny_glm, tables=env_table(**known, KNOB=SECRET))
    shutil.copytree(box.home, box.path / "clone")
    box.run("serve", RUNG, "--dry-run", "--home", box.path / "clone")
    box.profile(new_server, tiny_glm, tables=env_table(**known, KNOB=SECRET + "2"))
    refusal = box.run("serve", RUNG, code=2).err
    assert "KNOB: measured with ***, now another value" in refusal
    assert leaks(box, refusal) == []


def test_the_shell_export_compares_what_it_withholds(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, tables=env_table(KNOB=SECRET))
    box.probe(RUNG)
    script = box.run("export", "shell").out
    runs = (subprocess.run(["bash", "-c", script, "-", "--check"], env=box.env | {"KNOB": v}) for v in (SECRET, "2"))
    assert [run.returncode for run in runs] == [0, 2]


@pytest.mark.parametrize(("now", "code"), [(SECRET, 0), ("another", 2)])
def test_a_record_with_a_value_in_clear_admits_what_it_did(box, new_server, tiny_glm, now, code):
    box.profile(new_server, tiny_glm, tables=env_table(KNOB=SECRET))
    box.probe(RUNG)
    (path,) = box.records()
    record = Measurement.from_toml(path.read_bytes(), path)
    as_first_released = record.setup.model_copy(update={"env": {"KNOB": SECRET}})
    path.write_text(record.model_copy(update={"setup": as_first_released}).to_toml())
    box.profile(new_server, tiny_glm, tables=env_table(KNOB=now))
    assert leaks(box, box.run("serve", RUNG, "--dry-run", code=code).text, box.run("report").text) == [path]


@pytest.mark.parametrize(
    "words",
    [
        ["--token", SECRET],
        ["--auth", SECRET],
        [f"--api-key={SECRET}"],
        [f"Authorization: Bearer {SECRET}"],
        [f"x --password '{SECRET}'"],
        ["${MY_TOKEN}"],
    ],
)
def test_a_wrappers_secret_is_masked(box, old_server, tiny_qwen, words):
    wrapper = ["sh", "-c", f'echo "$*"; shift {len(words)}; exec "$@"', "sh", *words]
    box.profile(old_server, tiny_qwen, top=f"wrapper = {json.dumps(wrapper)}")
    box.env["MY_TOKEN"] = SECRET
    box.probe(RUNG)
    shown = [box.run(*command.split()).text for command in ("show --json", "serve --dry-run", "report", "unit")]
    assert leaks(box, *shown, box.run("export", "shell", code=2).text) == []


def test_secrets_of_an_old_record_are_named_never_copied_and_masked_by_one_command(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen, tables=env_table(KNOB=SECRET))
    box.probe(RUNG)
    (path,) = box.records()
    record = Measurement.from_toml(path.read_bytes(), path)
    in_clear = {
        name: getattr(record, name).model_copy(update={"env": {"KNOB": SECRET}}) for name in ("setup", "command")
    }
    path.write_text(record.model_copy(update=in_clear).to_toml())
    path.with_suffix(".log").write_text(f"KNOB is {SECRET}")
    assert str(path) in box.run("verify", "--json").json["checks"]["stored_secrets"]["detail"]
    box.run("profile", "copy", "p", "q")
    assert sorted(leaks(box)) == [path.with_suffix(".log"), path]
    assert box.run("profile", "mask", "--json").json["records"] == [str(path)]
    assert leaks(box) == []
    for name in "pq":
        checks = box.run("verify", name, "--json").json["checks"]
        assert (checks["measurement"]["status"], checks["stored_secrets"]["status"]) == ("pass", "pass")
