"""From a profile's text to the command, checked against a real build's flags."""

import codecs

import pytest

from glmlaunch.core.target import parse_target
from glmlaunch.errors import BadInput

RUNG = "512/2/q8_0+none"


def command(box, rung=RUNG):
    launcher = box.launcher()
    return launcher.prepare(parse_target(launcher.profile, rung)).command


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("binary =", "Binary =").replace("[args]", "[ARGS]").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "case"],
)
def test_a_profile_as_people_save_it_reads_the_same(box, new_server, tiny_glm, resave):
    path = box.profile(new_server, tiny_glm, args='--alias = "é"')
    clean = command(box)
    path.write_bytes(resave(path.read_text()))
    assert command(box) == clean


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"top": 'defualt = "x"'}, "Did you mean default?"),
        ({"top": 'default = "lnog"', "tables": '[rungs.long]\nrung = "512/0/f16"'}, "Did you mean long?"),
        ({"top": "host = “x”"}, "straight quotes"),
        ({"top": 'host = "${NOT_SET}"'}, "${NOT_SET}, which is not set"),
        ({"args": "--ubatch-sise = 1"}, "Did you mean --ubatch-size?"),
        ({"args": "-ub = 1\n--ubatch-size = 2"}, "set twice"),
        ({"args": '-ub = "1k"'}, "would read -ub 1k as 1"),
        ({"args": "-ub = true"}, "takes N"),
        ({"args": "--no-mmap = true"}, "--load-mode none"),
        ({"args": "-c = 4096"}, "Set it in the rung"),
        ({"args": "--ctx_size = 4096"}, "Set it in the rung"),
        ({"args": "--parallel = -1"}, "whole number from 1 up"),
        ({"args": 'default = "512/0/f16"'}, "Move it above"),
        ({"tables": "[env]\nLLAMA_ARG_N_CPU_MOE = 3"}, "Set it in the rung"),
        ({"tables": '[rungs.long]\nrung = "512/0/q80"'}, "Did you mean q8_0?"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(box, new_server, tiny_glm, parts, said):
    box.profile(new_server, tiny_glm, **parts)
    with pytest.raises(BadInput) as caught:
        command(box)
    assert said in f"{caught.value.message} {caught.value.hint}"


def test_a_mistyped_profile_or_command_gets_a_suggestion(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, name="glm-4.7")
    assert "Did you mean glm-4.7?" in box.run("serve", "glm47", RUNG, code=2).err
    assert "Did you mean probe?" in box.run("porbe", code=2).err
    assert set(box.run("serve", "--bogus", "--json", code=2).json["error"]) == {"kind", "message", "hint"}


def test_a_newer_profile_asks_for_an_upgrade(box, new_server, tiny_glm):
    path = box.profile(new_server, tiny_glm)
    path.write_text(path.read_text().replace("format = 1", "format = 2"))
    assert "Upgrade glmlaunch" in box.run("rungs", code=2).err


def test_the_whole_command(box, any_server, tiny_qwen):
    box.env["UB"] = "128"
    args = '--jinja = true\n-ub = "${UB:-64}"\n-b = "${B:-}"\n--metrics = false\n-ot = ["a=CPU", "b=CPU"]'
    box.profile(any_server, tiny_qwen, args=args)
    assert " ".join(command(box, "1k/3/q8_0:q4_0+mtp3").argv) == (
        f"{any_server} --model {tiny_qwen} --threads 1 --jinja -ub 128 -ot a=CPU -ot b=CPU --ctx-size 1024 "
        "--n-cpu-moe 3 --cache-type-k q8_0 --cache-type-v q4_0 --spec-type draft-mtp --spec-draft-n-max 3 "
        f"--parallel 1 --fit off --device none --host 127.0.0.1 --port {box.port}"
    )


def test_draft_flags_go_only_to_rungs_that_draft(box, new_server, tiny_qwen):
    box.profile(new_server, tiny_qwen, args=f'-md = "{tiny_qwen}"\n-ctkd = "q8_0"')
    assert {"-md", "-ctkd", "--spec-type"} <= set(command(box, "512/0/f16+mtp").argv)
    assert not {"-md", "-ctkd", "--spec-type"} & set(command(box, "512/0/f16+none").argv)
    assert "-md" not in command(box, "512/0/f16+ngram-mod").argv


def test_a_names_args_apply_also_when_its_rung_is_typed(box, new_server, tiny_glm):
    named = f'[rungs.big]\nrung = "{RUNG}"\nargs = {{ --ubatch-size = 256 }}\n'
    box.profile(new_server, tiny_glm, args="-ub = 64", tables=named)
    assert command(box, "BIG").value("-ub") == command(box).value("-ub") == "256"
    assert command(box, "512/2/f16+none").value("-ub") == "64"
    box.profile(new_server, tiny_glm, tables=f'{named}[rungs.small]\nrung = "{RUNG}"')
    with pytest.raises(BadInput, match="several names"):
        command(box)


def test_paths_start_at_the_home_or_at_tilde(box, new_server, tiny_glm):
    box.profile("~/llama-server", "m.gguf")
    (box.path / "llama-server").symlink_to(new_server)
    (box.home / "m.gguf").symlink_to(tiny_glm)
    assert command(box).argv[:3] == [str(box.path / "llama-server"), "--model", str(box.home / "m.gguf")]


def test_init_writes_a_profile_once_and_stores_no_secret(box, new_server, tiny_glm):
    words = ("init", "p", "--binary", new_server, "--model", tiny_glm)
    made = box.run(*words, "--", "-ub", "64", "--api-key", "hunter2", "--port", "9000", "--alias", 'a "${b}"')
    text = (box.home / "profiles/p.toml").read_text()
    assert "hunter2" not in text + made.text
    assert [command(box).value(name) for name in ("-ub", "--port", "--alias")] == ["64", "9000", 'a "${b}"']
    assert "never rewrites" in box.run(*words, code=2).err
    assert (box.home / "profiles/p.toml").read_text() == text


def test_init_writes_nothing_for_a_wrong_path(box, new_server):
    assert "absent" in box.run("init", "p", "--binary", new_server, "--model", "nowhere.gguf", code=2).err
    assert not (box.home / "profiles").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a." * 30_000 + "a = 1", "over 64 dots"),
        ("".join(f'rungs.r{n} = "{n + 1}/0/f16"\n' for n in range(5000)), "5,000 rungs"),
    ],
    ids=["dots", "rungs"],
)
def test_a_profile_that_would_take_gigabytes_or_minutes_is_refused(box, text, said):
    box.profile("/b", "/m", top=text)
    assert said in box.run("rungs", code=2).err
