"""What an audit asks: its own prompts, or the operator's from a file."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from glmlaunch.errors import BadInput
from glmlaunch.host.files import file_error
from glmlaunch.probe import prompts as probe_prompts
from glmlaunch.text import decode

OWN, COPY = "own", "copy"
_LARGEST_FILE_BYTES = 64 * 2**20
_TEXT_KEYS = ("prompt", "text", "content", "question", "instruction", "input")
_FORMS = 'A line is "text", {"prompt": "text"} or {"messages": [{"role": "user", "content": "text"}]}.'


@dataclass(frozen=True)
class Question:
    """One chat prompt. `messages` are (role, content) pairs."""

    kind: str
    messages: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, kind: str, text: str) -> "Question":
        return cls(kind, (("user", text),))

    @property
    def text(self) -> str:
        return "\n\n".join(content for _, content in self.messages)

    @property
    def chat(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.messages]


_OPEN_ENDED = (
    ("prose", probe_prompts.PROSE),
    ("code", probe_prompts.CODE),
    (
        "prose",
        "Two cities share one river and disagree about a dam. Write the long speech that a retired ferry pilot "
        "gives at their joint council, with her memories, her doubts and a proposal that nobody expects.",
    ),
    (
        "code",
        "Design a command-line tool in Rust that finds near-duplicate photographs in a large folder. Discuss the "
        "choices that you weigh, then write the whole program, with error handling and tests.",
    ),
)
COPY_QUESTION = Question.of(COPY, probe_prompts.COPY)
SHORT_QUESTION = Question.of(
    "short",
    "Repeat this sentence exactly, and write nothing else: The night train to the coast leaves from the far "
    "platform at ten past nine, and it stops only twice before it reaches the sea.",
)
# One for each request that shares the server. They have no words in common at the place where the answer starts.
PASSAGES = (
    "The beekeeper carried seven hives up the hill before the lime trees came into flower, and counted every frame.",
    "Our submarine crossed beneath polar ice for nineteen days while the cook baked rye bread and hummed old waltzes.",
    "A violin maker in Cremona buys spruce only during winter, then dries each plank for a decade under his roof.",
    "Compilers turn source text into tokens, build a tree from them, and emit machine code after several passes.",
    "Desert foxes hunt by night, using enormous ears to hear beetles that move a hand's depth below the cool sand.",
    "My aunt sold her pharmacy, bought a yellow tram, and now drives tourists around Lisbon on Sundays for nothing.",
)


def open_ended() -> Iterator[Question]:
    """Without end, since a small window needs many short answers."""
    for take in count():
        for kind, text in _OPEN_ENDED:
            yield Question.of(kind, f"{text} Work in these words: {probe_prompts.filler(3, take)}" if take else text)


def read_questions(path: Path) -> tuple[Question, ...]:
    """JSON Lines, a JSON list, or text in which a line of `---` parts one prompt from the next."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(file_error("read", path, error).message, "Give --prompts a text or JSON Lines file.") from None
    if len(raw) > _LARGEST_FILE_BYTES:
        raise BadInput(f"{path} is larger than 64 MiB.", "An audit needs only a few prompts: take a sample.")
    text = decode(raw, path)
    if "\0" in text:
        raise BadInput(f"{path} is not a text file.", "Save it as UTF-8 text or JSON Lines.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        questions = [_question(value, f"{path}: {place}") for place, value in _json_values(text, path)]
    else:
        parts = re.split(r"(?m)^[ \t]*---+[ \t]*$", text)
        questions = [Question.of(OWN, part.strip()) for part in parts if part.strip()]
    if not questions:
        raise BadInput(f"{path} holds no prompt.", "Write text into it, or JSON Lines. " + _FORMS)
    return tuple(questions)


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, however they are spread over lines; a list stands for its items."""
    decoder, gap, at, line = json.JSONDecoder(), re.compile(r"\s*"), 0, 1
    while (skipped := gap.match(text, at)) and (start := skipped.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            fault, fault_line = getattr(error, "msg", "too large"), getattr(error, "lineno", line)
            where = f", found at line {fault_line}" if fault_line != line else ""
            raise BadInput(f"{path}: line {line} is not JSON: {fault}{where}.", _FORMS) from None
        if isinstance(value, list) and not any(isinstance(item, dict) and "role" in item for item in value):
            yield from ((f"item {number} of the list", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _question(value: Any, place: str) -> Question:
    if isinstance(value, dict):
        fields = {key.strip().lower(): item for key, item in value.items()}
    else:
        fields = {"messages" if isinstance(value, list) else "prompt": value}
    kind = fields.get("kind") or OWN
    kind = unicodedata.normalize("NFKC", kind) if isinstance(kind, str) else ""
    if not re.fullmatch(r"[\w .+-]{1,24}", kind):
        raise BadInput(
            f"{place}: the value of kind is not a short name.", 'Write it as in "kind": "code", or leave it out.'
        )
    if isinstance(turns := fields.get("messages"), list):
        messages = [_message(turn, place) for turn in turns]
        # A logged conversation ends with the answer, which is for the server to give.
        while messages and messages[-1][0] == "assistant":
            messages.pop()
    else:
        messages = [("user", fields[key]) for key in _TEXT_KEYS if isinstance(fields.get(key), str)][:1]
    if not any(content.strip() for _, content in messages):
        raise BadInput(f"{place} has no prompt.", _FORMS)
    # JSON can spell half a surrogate pair, which can't be sent.
    sendable = tuple((role, content.encode(errors="replace").decode()) for role, content in messages)
    return Question(kind.lower().strip(" .") or OWN, sendable)


def _message(turn: Any, place: str) -> tuple[str, str]:
    role, content = (turn.get("role"), turn.get("content")) if isinstance(turn, dict) else (None, None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadInput(f"{place} has a message without a role, or whose content is not text.", _FORMS)
    return role, content
