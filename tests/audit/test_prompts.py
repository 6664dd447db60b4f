"""`--prompts`, and fitting prompts to a window."""

import json

import pytest

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.options import Options
from glmlaunch.audit.prompts import Question, read_questions
from glmlaunch.errors import BadInput

TEXTS = ["Tell me\n\nof tides.", "And of m\u00f6\u00f6ns."]
LINES = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(), lambda text: text.encode("utf-16")],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"{TEXTS[0]}\n--- \n{TEXTS[1]}\n---\n"),
        ("a.jsonl", LINES),
        ("a.txt", f"\n{LINES}\n"),
        ("a.jsonl", "\n\n".join(map(json.dumps, TEXTS))),
        ("a.json", json.dumps([{"Text": text, "id": 1} for text in TEXTS], indent=2)),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "No."}]})
                for text in TEXTS
            ),
        ),
    ],
)
def test_each_form_gives_the_same_prompts(tmp_path, save, name, text):
    (tmp_path / name).write_bytes(save(text))
    assert read_questions(tmp_path / name) == tuple(Question.of("own", each) for each in TEXTS)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "holds no prompt"),
        (b'"one"\n\n{"prompt": "two"\n', "line 3 is not JSON"),
        (b'[\n"one",\n"two"\n"three"]', "found at line 4"),
        (b'"one"\n{"answer": "two"}', "line 2 has no prompt"),
        (b'"one"\n7', "line 2 has no prompt"),
        (b'{"messages": [{"role": "user"}]}', "content is not text"),
        (b'{"prompt": "one", "kind": 3}', "kind"),
        (b"\xff\x00\x01", "not UTF-8"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, content, says):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=says):
        read_questions(tmp_path / "a.jsonl")


def test_a_kind_is_one_kind_however_it_is_typed(tmp_path):
    kinds = ["copy", "Copy", " COPY.", "\uff43opy"]
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "one", "kind": kind} for kind in kinds]))
    assert [question.kind for question in read_questions(tmp_path / "a.json")] == ["copy"] * 4


@pytest.mark.parametrize("window", [256, 700, 131072])
@pytest.mark.parametrize("own", [0, 1, 7, 1000])
def test_every_plan_has_1024_open_ended_positions_and_a_copy(window, own):
    plan = Agenda(Options(questions=tuple(Question.of("own", str(number)) for number in range(own))), window, 1)
    *open_ended, copy = plan.texts
    assert sum(text.tokens for text in open_ended) >= 1024
    assert len({text.question for text in open_ended}) == len(open_ended)
    assert copy.kind == "copy" and all(text.tokens <= window // 2 for text in plan.texts)
    assert sum(text.kind == "own" for text in open_ended) == min(own, 64)
    assert bool(plan.warnings) == (own > 64)


def test_a_kind_with_a_decomposed_accent_is_the_composed_one(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Why?", "kind": "re\u0301sume\u0301"}))
    assert read_questions(tmp_path / "a.jsonl") == (Question.of("r\u00e9sum\u00e9", "Why?"),)
