"""Help, messages in a narrow terminal, and a stdout that can't be written."""

import os
import pty
import re
import shlex
import termios
from pathlib import Path

import pytest
import typer

from glmlaunch.cli import help as pages
from glmlaunch.cli.examples import EXAMPLES
from glmlaunch.cli.main import TAKES_SERVER_FLAGS, build_app
from glmlaunch.cli.output import folded


def _leaves(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaves(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(_leaves(typer.main.get_command(build_app())))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_examples_that_it_accepts(name):
    assert EXAMPLES.get(name), "add one to glmlaunch/cli/examples.py"
    for example in EXAMPLES[name]:
        assert f"{example} ".startswith(f"{name} ")
        own = example.removeprefix(name).partition(" > ")[0].partition(" -- ")[0]
        COMMANDS[name].make_context(name, shlex.split(own))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_shows_no_python(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    page = pages.page(name, COMMANDS[name], name in TAKES_SERVER_FLAGS)
    assert [line for line in page.splitlines() if len(line) > 80] == []
    assert [mark for mark in ("<bool>", "<str>", "[[", " VALUE  ", "`") if mark in page] == []


def test_help_is_what_the_command_prints(box):
    page = box.run("probe", "-h").out
    assert page.startswith("Usage: glmlaunch probe [PROFILE] [RUNG]... [OPTIONS] [-- FLAGS]\n")
    assert "\n  glmlaunch probe glm --stale" in page


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        pytest.param("one two three --n-cpu-moe", "one two three\n--n-cpu-moe", id="between words"),
        pytest.param("Run: glmlaunch probe p 512/0/f16", "Run:\n  glmlaunch probe p 512/0/f16", id="a command"),
        pytest.param("  sudo systemctl start a.service", "  sudo systemctl start a.service", id="only a command"),
        pytest.param("key  one two three four five", "key  one two three\n     four five", id="a column"),
    ],
)
def test_a_long_line_is_folded(line, expected):
    assert folded(line, 20) == expected


def test_an_error_is_folded_for_a_terminal(box):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 20))
    box.start("prob", stderr=theirs, env={"NO_COLOR": "1"}).wait()
    assert os.read(ours, 1000).decode().splitlines()[:2] == ["error: There is no", "command 'prob'."]


def test_a_ladder_that_is_too_wide_loses_whole_columns_and_says_which(box):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 60))
    box.start("rungs", "--home", Path(__file__).parents[2], stdout=theirs, env={"TERM": "xterm"}).wait()
    shown = re.sub(r"\x1b\[[\d;]*m", "", os.read(ours, 4096).decode())
    assert ["*", "131072/93/q5_1+mtp", "reported", "31,000", "7.02"] in [line.split() for line in shown.splitlines()]
    assert "A wider terminal also shows: name" in shown


@pytest.mark.parametrize(
    "words", [["rungs"], ["rungs", "--json"], ["serve", "9/9/x", "--json"], ["--help"]], ids=" ".join
)
def test_a_closed_pipe_ends_like_sigpipe(measured, words):
    reading, writing = os.pipe()
    os.close(reading)
    assert "Exception" not in measured.run(*words, stdout=writing, code=141).err


@pytest.mark.parametrize("words", [["rungs"], ["show", "512/2/q8_0+none", "--json"]], ids=" ".join)
def test_a_full_disk_is_named(measured, words):
    with open("/dev/full", "w") as full:
        said = measured.run(*words, stdout=full, code=75).err
    assert said == "error: Can't write the output: No space left on device.\nFree some space, then try again.\n"
