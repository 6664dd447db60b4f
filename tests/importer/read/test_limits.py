import os

import pytest

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import read_file

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
MACROS = "macros:\n  m0: x\n" + "".join(f"  m{n}: {f'${{m{n - 1}}}' * 9}\n" for n in range(1, 12))
TOO_MUCH = {
    "size.sh": "#" * 600_000,
    "aliases.yaml": ALIASES + "models: {}",
    "alias-cycle.yaml": "models: &a [*a]",
    "depth.yaml": "models: " + "[" * 500 + "]" * 500,
    "macros.yaml": MACROS + "models: {a: {cmd: '${m11}'}}",
    "extends.yaml": "services: {a: {extends: a}}",
    "include.yaml": "include: [include.yaml, include.yaml]",
    "source.sh": ". ./source.sh",
    "call.sh": "./call.sh",
    "function.sh": "f() { f; }; f",
    "doubling.sh": "a=x; while :; do a=$a$a; done",
    "array.sh": 'a=(x); while :; do a+=("${a[@]}"); done',
    "loop.sh": "while :; do ((i++)); i=$((${j:=0} + 1)); j=$i; done",
    "loops.sh": "for a in {1..999}; do for b in {1..999}; do :; done; done",
    "range.sh": "echo {1..999999999}",
    "braces.sh": "echo " + "{a,b}" * 40,
    "substitutions.sh": "echo " + "$(" * 5000 + ")" * 5000,
    "blocks.sh": "{ " * 5000 + ":" + "; }" * 5000,
    "arithmetic.sh": "a=a; echo $((a))",
    "pattern.sh": f"a={'x' * 50_000}; echo ${{a//*y/z}}",
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_refused_at_its_limit(read, name):
    with pytest.raises(BadInput, match="past the limit"):
        read(TOO_MUCH[name], name)


def test_macro_cycle_is_named(read):
    with pytest.raises(BadInput, match="macro a refers to itself"):
        read("macros: {a: '${b}', b: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "a.yaml")


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: None, lambda path: path.write_bytes(b"GGUF\3\0")])
def test_what_is_no_launch_file_is_refused(tmp_path, make):
    make(tmp_path / "thing")
    with pytest.raises(BadInput, match="thing"):
        read_file(tmp_path / "thing", settings={}, environ={})
