import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import read_file, read_text

SAMPLES = sorted(path.parent for path in (Path(__file__).parent.parent / "launches").glob("*/expected.json"))
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blog": lambda text: text.replace(" --", "\u00a0\u2013").replace(" -c ", " \u2013c ").encode(),
}


def expected_of(sample):
    return json.loads((sample / "expected.json").read_text())


def said(launch):
    return {key: value for key, value in launch.items() if value is not None}


def text_of(sample):
    return (sample / expected_of(sample)["file"]).read_text(encoding="utf-8-sig")


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_sample_gives_its_expected_values_and_no_secret(sample, saved_as, tmp_path):
    expected = expected_of(sample)
    path = shutil.copytree(sample, tmp_path / "sample") / expected["file"]
    path.write_bytes(SAVED_AS[saved_as](text_of(sample).replace("@DIR@", str(path.parent))))
    only = expected.get("args", [])[1:]
    if name := expected["refuse_naming"]:
        with pytest.raises(BadInput, match=name) as refusal:
            read_file(path, settings={}, environ={"HOME": "/home/op"})
        shown = refusal.value.message + refusal.value.hint
    else:
        reading = read_file(path, settings={}, environ={"HOME": "/home/op"}, only=only)
        assert [said(found.to_json()) for found in reading.launches] == list(map(said, expected["launches"]))
        shown = repr(reading)
    assert not [secret for secret in expected["secrets"] if secret in shown]


@pytest.mark.parametrize(
    "pasted",
    [
        "$ llama-server -m \u201ca b.gguf\u201d \u2014ctx-size 4096",
        "op@box:~/llm$ llama-server -m \u2018a b.gguf\u2019 \\\n> -c 4096\n",
        "\x1b[32mllama-server\x1b[0m -m 'a b.gguf' -c 4096",
        "Try this (it's fast):\n```bash\nllama-server -m 'a b.gguf' \\  \n  -c 4096\n```\n",
    ],
)
def test_pasted_line_reads_like_a_clean_one(pasted):
    (found,) = read_text(pasted, settings={}, environ={}).launches
    assert (found.model, found.ctx) == ("a b.gguf", 4096)


DEBRIS = st.sampled_from(
    [
        *"\"'`$\\(){}[]<>|&;#%*~=:-!\n\t\0 ",
        "${",
        "$(",
        "$((",
        "<<",
        "[[",
        "]]",
        "esac",
        "done",
        "\u00b2",
        "9" * 5000,
        "",
    ]
)


@seed(6)
@settings(max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), DEBRIS), max_size=4))
def test_damaged_sample_is_read_or_refused_with_a_hint(sample, edits):
    text = text_of(sample)
    for where, length, debris in edits:
        at = int(where * len(text))
        text = text[:at] + debris + text[at + length :]
    try:
        reading = read_text(text, settings={}, environ={"HOME": "/home/op"})
    except BadInput as error:
        assert error.message and error.hint
    else:
        assert json.dumps([found.to_json() for found in reading.launches], ensure_ascii=False).isprintable()
