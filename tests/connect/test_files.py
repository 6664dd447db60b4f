import json
import os
import tomllib

import pytest

from glmlaunch.connect.files import AtLeast, ClientFile, write_all
from glmlaunch.errors import BadInput

OURS = {"url": 'http://x/"\\\n\u00e9', "limit": {"context": 1}}
ENTRIES = {("provider", "glm-4.7"): OURS}


def merge(path, content, entries=ENTRIES):
    path.write_bytes(content)
    return write_all([ClientFile(path, entries)])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("0.7", "7.0e-1").encode(),
        lambda text: text.replace("\u00fc", "\\u00fc").encode(),
    ],
)
def test_json_keeps_the_rest_and_our_entry_is_replaced_whole(tmp_path, save):
    old = {"z": "\u00fc // no comment", "provider": {"glm-4.7": {"stale": 1}, "theirs": [0.7, 2**70, None]}, "a": {}}
    path, content = tmp_path / "c.json", save(json.dumps(old, indent="\t", ensure_ascii=False))

    assert merge(path, content) == {path: f"{path}.1.bak"}

    old["provider"]["glm-4.7"] = OURS
    assert list(json.loads(path.read_text()).items()) == list(old.items())
    assert '\n\t"z"' in path.read_text() and (b"\r\n" in path.read_bytes()) == (b"\r\n" in content)
    assert write_all([ClientFile(path, ENTRIES)]) == {}
    assert write_all([ClientFile(path, {("z",): 1})]) == {path: f"{path}.2.bak"}
    assert (tmp_path / "c.json.1.bak").read_bytes() == content


@pytest.mark.parametrize(
    "old",
    [
        "",
        "# mine\nmodel = 'theirs'  # why\n\n[provider.theirs]\nn = 1_000\n",
        "provider = { theirs = { n = 1 } }  # inline",
        "[provider.theirs]\n[between]\nn = 1\n[provider.others]\nn = 2",
        "[provider.'glm-4.7']\nstale = 1\n\n# About the next table\n[next]\nn = 1\n",
        "[provider.'glm-4.7']\nstale = 1\n[between]\n[provider.'glm-4.7'.more]\nn = 1\n",
    ],
)
def test_toml_keeps_comments_and_other_tables(tmp_path, old):
    merge(path := tmp_path / "c.toml", old.encode(), ENTRIES | {("top",): 1})

    expected = tomllib.loads(old) | {"top": 1}
    expected.setdefault("provider", {})["glm-4.7"] = OURS
    assert tomllib.loads(path.read_text()) == expected
    assert all(f"#{line.partition('#')[2]}" in path.read_text() for line in old.splitlines() if "#" in line)
    assert write_all([ClientFile(path, ENTRIES)]) == {}


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("c.json", b'{\n// mine\n"a": 1}', "line 2 it has a comment"),
        ("c.json", b'{"a": 1,}', "not plain JSON"),
        ("c.json", b'{"a": 1, "a": 2}', "repeats a key"),
        ("c.json", b'{"a": 0.12345678901234567890123}', "a number"),
        ("c.json", b'{"a": "\\u007benv:HOME}"}', "an escape"),
        ("c.json", b'{"a": "\xe9"}', "not UTF-8"),
        ("c.json", b"[]", "belongs in a table"),
        ("c.json", b'{"provider": null}', "belongs in a table"),
        ("c.toml", b"[[provider]]", "belongs in a table"),
        (
            "c.toml",
            b'[provider."glm-4.7"]\nurl = 1\n[provider."glm-4.7".own]\n# On the next.\n[tui]\n',
            "a comment would go",
        ),
        ("c.toml", b"a = 1\na = 2", "Cannot overwrite"),
        ("c.toml", b"provider.theirs.n = 1\nlast = 2\n", "moving other settings"),
    ],
)
def test_a_file_that_would_lose_something_stops_every_write(tmp_path, name, content, why):
    (path := tmp_path / name).write_bytes(content)

    with pytest.raises(BadInput, match=why) as refusal:
        write_all([ClientFile(tmp_path / "first.json", ENTRIES), file := ClientFile(path, ENTRIES)])

    assert file.text.strip() in refusal.value.hint
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("protect", [lambda path: path.chmod(0o444), lambda path: os.link(path, f"{path}.twin")])
def test_a_file_that_is_read_only_or_has_hard_links_is_left_alone(tmp_path, protect):
    (path := tmp_path / "c.json").write_text("{}")
    protect(path)
    with pytest.raises(BadInput, match="Nothing was changed"):
        write_all([ClientFile(path, ENTRIES)])
    assert path.read_text() == "{}"


def test_a_link_stays_and_the_file_and_its_backup_stay_private(tmp_path):
    (real := tmp_path / "dotfiles" / "real").parent.mkdir()
    real.touch(0o640)
    if os.geteuid() == 0:
        os.chown(real, 1234, 1234)
    (link := tmp_path / "c.json").symlink_to("dotfiles/real")
    before = real.stat()

    merge(link, b'{"key": "theirs"}')

    assert link.is_symlink() and "glm-4.7" in real.read_text() and list(real.parent.iterdir()) == [real]
    for after in (real.stat(), (tmp_path / "c.json.1.bak").stat()):
        assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_a_longer_timeout_of_the_users_is_kept(tmp_path):
    merge(path := tmp_path / "c.json", b'{"long": 9, "short": 1}', {("long",): AtLeast(5), ("short",): AtLeast(5)})
    assert json.loads(path.read_text()) == {"long": 9, "short": 5}
