"""Completion in bash, which cuts `RUNG@TAG` and `q8_0:q4_0` into several words."""

import contextlib
import io
import os
import re
from collections.abc import Iterator


@contextlib.contextmanager
def rejoined() -> Iterator[None]:
    """typer sees whole words, and bash gets only the part of the last one that it will replace."""
    words, at = os.environ.get("COMP_WORDS", "").split(), int(os.environ.get("COMP_CWORD", 0))
    typed = [*words, ""][: at + 1]
    whole = re.sub(r" ([@:])( |$)", r"\1", " ".join(typed)).split(" ")
    os.environ.update(COMP_WORDS=" ".join(whole), COMP_CWORD=str(len(whole) - 1))
    # It keeps the @ as a part of that word, and not the colon.
    kept = 0 if whole[-1] == typed[-1] else max(whole[-1].rfind("@"), whole[-1].rfind(":") + 1)
    offers = io.StringIO()
    try:
        with contextlib.redirect_stdout(offers):
            yield
    finally:
        print(*(offer[kept:] for offer in offers.getvalue().splitlines()), sep="\n")
