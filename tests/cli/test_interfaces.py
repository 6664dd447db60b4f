"""The Python API, shell completion, the demo, and the generated reference."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import glmlaunch

ROOT = Path(__file__).parents[2]
PLAIN = "512/2/q8_0+none"


def test_the_api_lists_gates_and_refuses(measured):
    launcher = glmlaunch.Launcher(glmlaunch.Home(measured.home, environ=measured.env), "p")
    assert [(str(row.rung), row.admitted) for row in glmlaunch.ladder(launcher)] == [
        ("1024/4/f16+none", True), ("512/2/q8_0+mtp", True), (PLAIN, True),
    ]  # fmt: skip
    launch = glmlaunch.admit(launcher, glmlaunch.Rung.parse(PLAIN))
    assert launch.argv == measured.run("serve", PLAIN, "--dry-run", "--json").json["argv"]
    assert glmlaunch.verify(launcher, PLAIN).verdict == "pass"
    with pytest.raises(glmlaunch.Refused) as caught:
        glmlaunch.admit(launcher, "512/3/q8_0")
    assert caught.value.exit_code == 2


def test_the_api_page_names_every_export_and_its_example_runs(measured, new_server, tiny_glm):
    page = (ROOT / "docs/reference/api.md").read_text()
    assert not [name for name in glmlaunch.__all__ if name not in page or not hasattr(glmlaunch, name)]
    measured.profile(new_server, tiny_glm, top=f'default = "{PLAIN}"')
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", example], env=measured.env, text=True)
    assert "1024/4/f16+none ok" in printed and "--n-cpu-moe 2" in printed


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ser", ["serve"]),
        ("serve ", ["p"]),
        ("serve p 512", ["512/2/q8_0+mtp", PLAIN]),
        ("probe p 1", ["1024/4/f16+none"]),
        ("compare p ", ["1024/4/f16+none", "512/2/q8_0+mtp", PLAIN]),
    ],
)
def test_completion(measured, typed, offered):
    env = {"_GLMLAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": f"glmlaunch {typed}"}
    assert measured.run(env=env | {"COMP_CWORD": str(typed.count(" ") + 1)}).out.split() == offered


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        pytest.param(["serve", "p", "4096/2/q8_0+mtp", "@"], "@", id="a tag"),
        pytest.param(["serve", "p", "512/all/f16", ":", "q"], "q8_0+none", id="a V type"),
    ],
)
def test_completion_of_a_rung_that_bash_has_cut_up(box, words, offered):
    env = {"_GLMLAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": "\n".join(["glmlaunch", *words])}
    env |= {"COMP_CWORD": str(len(words)), "GLMLAUNCH_HOME": str(ROOT / "tests/data/format-2")}
    (offer,) = box.run(env=env).out.split()
    assert offer.startswith(offered)


def test_serve_imports_nothing_that_only_a_probe_needs(measured):
    imported = measured.run("serve", PLAIN, "--dry-run", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "glmlaunch.gate" in imported and not re.search(r"\| +(httpx|rich|numpy|glmlaunch\.probe)\b", imported)


def test_the_demo_runs_the_cycle_and_leaves_nothing(box, old_server):
    result = box.run("demo", "--json", "--binary", old_server)
    assert result.json["answer"].strip() and "has no passing measurement" in result.err
    assert not box.processes() and not box.home.exists()


def test_the_cli_reference_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/cli_reference.py"], text=True)
    assert (ROOT / "docs/reference/cli.md").read_text() == generated, "run: make docs"


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
