"""The floor: the least that a Python launcher on these libraries can cost. With --httpx it makes a client too."""

import sys

import psutil  # noqa: F401
import pydantic
import pynvml  # noqa: F401
import rich.table  # noqa: F401
import typer


class Rung(pydantic.BaseModel):
    ctx: int


def main(httpx: bool = False) -> None:
    Rung.model_validate({"ctx": 4096})
    if httpx:
        __import__("httpx").Client().close()


sys.exit(typer.run(main))
