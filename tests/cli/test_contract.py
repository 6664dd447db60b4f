"""What a release promised stays, and llama.cpp's flags stay where they belong."""

import ast
import inspect
from pathlib import Path

import typer

import glmlaunch
from glmlaunch.cli.main import build_app
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import ErrorKind

ROOT = Path(__file__).parents[2]


def _members(value):
    fields = getattr(value, "__dataclass_fields__", ())
    return {name for name in (*vars(value), *fields) if not name.startswith("_")} if inspect.isclass(value) else set()


def surface():
    """A set of lines such as `serve --wait`, `Launch.argv` and `admit(strict)`."""
    found = set()
    for name, command in typer.main.get_command(build_app()).commands.items():
        options = [param for param in command.params if param.param_type_name == "option"]
        found |= {name, *(f"{name} {word}" for option in options for word in (*option.opts, *option.secondary_opts))}
    for name in glmlaunch.__all__:
        value = getattr(glmlaunch, name)
        found |= {name, *(f"{name}.{member}" for member in _members(value))}
        if callable(value):
            found |= {f"{name}({parameter})" for parameter in inspect.signature(value).parameters}
    return found


def test_every_released_command_option_and_python_name_is_still_there():
    released = set((ROOT / "tests/data/released-names.txt").read_text().splitlines())
    assert {"serve --wait", "Launch.exec", "admit(strict)"} <= released
    assert released - surface() == set()


def test_only_the_engine_and_the_importer_spell_the_servers_flags():
    own = {line.split()[-1] for line in surface()} | {"--help", "--version", "--user", "--list"}
    spellings = {name for spec in LLAMA_CPP.known_flags() for name in spec.names if name.startswith("--")} - own
    found = [
        (str(path.relative_to(ROOT)), node.value)
        for path in (ROOT / "glmlaunch").rglob("*.py")
        if path.relative_to(ROOT).parts[1] not in ("engine", "importer", "demo")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in spellings
    ]
    assert found == []


def test_troubleshooting_has_every_error_kind():
    page = (ROOT / "docs/reference/troubleshooting.md").read_text()
    assert [kind.value for kind in ErrorKind if f"`{kind}`" not in page] == []
