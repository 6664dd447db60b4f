"""`demo`."""

import contextlib
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated

import typer

from glmlaunch.cli import output
from glmlaunch.cli.options import HomeOption, JsonOption
from glmlaunch.errors import BadInput
from glmlaunch.home import Home


def demo(
    binary: Annotated[
        str | None, typer.Option(metavar="B", help="llama-server to use. Default: from PATH, else downloaded.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try glmlaunch on a tiny generated model: measure it, serve it and get one answer.

    It works in a temporary home, unless --home names one to keep.
    """
    if missing := [name for name in ("gguf", "numpy", "rattler") if find_spec(name) is None]:
        raise BadInput(
            f"The demo needs {', '.join(missing)}.", "Install the demo extra, as in a checkout: pip install '.[demo]'"
        )
    from glmlaunch.demo.cycle import PROFILE, run_demo

    stream = sys.stderr if as_json else sys.stdout
    with contextlib.ExitStack() as stack:
        place = Home(home or stack.enter_context(tempfile.TemporaryDirectory(prefix="glmlaunch-demo-")))
        if PROFILE in place.profile_names():
            raise BadInput(f"{place.path} has a profile named {PROFILE} already.", "Leave out --home, or name another.")
        result = run_demo(
            place, binary, lambda text: print(output.printable(text), file=stream, flush=True), stream.fileno()
        )
    if as_json:
        output.document(asdict(result))
