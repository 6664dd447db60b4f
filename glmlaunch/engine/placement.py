"""Where the weights go, as the flags that both engines take."""

import re
from collections.abc import Mapping, Sequence

from glmlaunch.core.flags import Flag, FlagTable, Setting

HOST = "CPU"
_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.([^.]+)")


def split_flag(layers: Sequence[int], table: FlagTable) -> Flag:
    """Shares that add up to the number of layers, the output's included, give each device just that many."""
    return Flag(table.spelling(Setting.TENSOR_SPLIT), (",".join(map(str, layers)),))


def override_flags(places: Mapping[str, str], table: FlagTable) -> list[Flag]:
    """One -ot that puts each tensor of a block, such as `blk.3.ffn_up_exps`, on its device or the `HOST`."""
    kinds: dict[tuple[int, str], set[str]] = {}
    for tensor, place in places.items():
        if found := _BLOCK_TENSOR.match(tensor):
            kinds.setdefault((int(found[1]), place), set()).add(found[2])
    blocks: dict[tuple[str, str], list[str]] = {}
    for (block, place), names in sorted(kinds.items()):
        blocks.setdefault(("|".join(sorted(names)), place), []).append(str(block))
    patterns = [rf"blk\.({'|'.join(numbers)})\.({names})\.={place}" for (names, place), numbers in blocks.items()]
    return [Flag(table.spelling(Setting.OVERRIDE_TENSOR), (",".join(patterns),))] if patterns else []
