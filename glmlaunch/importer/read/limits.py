"""How much a launch file may ask of the reader. Real files stay far below each figure."""

from typing import NamedTuple

from glmlaunch.errors import BadInput, ErrorKind

WAY_AROUND = "Import the llama-server command alone, or the running server with --pid."


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, amount: int, where: object) -> None:
        if amount > self.most:
            raise self.refusal(where)

    def refusal(self, where: object) -> BadInput:
        message = f"{where}: this is past the limit of {self.most:,} {self.what}."
        return BadInput(message, WAY_AROUND, kind=ErrorKind.TOO_LARGE)


FILE_BYTES = Limit(512 * 1024, "bytes in one file")
FILES = Limit(64, "files read for one import")
NESTING = Limit(32, "levels of nested blocks, calls, expansions or files")
VALUE_LENGTH = Limit(128 * 1024, "characters in one value")
WORDS = Limit(10_000, "words in one command, list or range")
LOOP_ROUNDS = Limit(2_000, "rounds of one loop")
STEPS = Limit(200_000, "steps of evaluation")
YAML_NODES = Limit(50_000, "YAML values, counting each use of an alias")
UNKNOWNS = Limit(20_000, "values that only a run could give")
LAUNCHES = Limit(500, "launches or allowed combinations")

# Long text costs steps too, so that few commands on huge values end as soon as many on small ones.
CHARACTERS_PER_STEP = 64
# A file pattern with wildcards at more levels than this is not looked up; its value is unknown.
WILD_FOLDERS = 2
