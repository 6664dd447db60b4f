import textwrap

import pytest

from glmlaunch.importer.read import read_file


@pytest.fixture
def read(tmp_path):
    """Write a launch file and its side files, in which @DIR@ is their folder, and read it."""

    def write_and_read(text, name="start.sh", *, beside=None, settings=None, environ=None, table=None):
        for file, content in {name: text, **(beside or {})}.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(textwrap.dedent(content).lstrip("\n").replace("@DIR@", str(tmp_path)))
        environ = {"HOME": "/home/op", **(environ or {})}
        return read_file(tmp_path / name, settings=settings or {}, environ=environ, table=table)

    return write_and_read


@pytest.fixture
def launch(read):
    def only_launch(*args, **kwargs):
        (found,) = read(*args, **kwargs).launches
        return found

    return only_launch
