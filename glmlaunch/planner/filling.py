"""Which experts fill the room that is left on each GPU. Pure."""

from collections.abc import Collection, Mapping, Sequence

# MiB by block, and in each by tensor.
Experts = Mapping[int, Mapping[str, float]]


def last_blocks(experts: Experts, homes: Mapping[int, int], room_mib: Sequence[float]) -> dict[str, int]:
    """What `--n-cpu-moe` can express: whole blocks from the end of `homes`. Returns each tensor's device."""
    left, placed = list(room_mib), dict[str, int]()
    for block in reversed(list(homes)):
        size = sum(experts[block].values())
        if size > left[homes[block]]:
            break
        left[homes[block]] -= size
        placed |= dict.fromkeys(experts[block], homes[block])
    return placed


def every_card(
    experts: Experts, homes: Mapping[int, int], room_mib: Sequence[float], remote: Collection[int] = ()
) -> dict[str, int]:
    """Each device takes whole blocks of its own, then single tensors, its own first.

    No tensor crosses to or from a `remote` device: that would cost a round trip for each token.
    """
    left, placed = list(room_mib), dict[str, int]()
    for device in range(len(left)):
        own = {block: home for block, home in homes.items() if home == device}
        placed |= last_blocks(experts, own, left)
    left = [room - used for room, used in zip(left, used_mib(experts, placed, len(left)), strict=True)]
    for from_others in (False, True):
        for block in sorted(homes, reverse=True):
            devices = [homes[block]]
            if from_others:
                devices = [] if homes[block] in remote else [each for each in range(len(left)) if each not in remote]
            for tensor, size in experts[block].items():
                roomy = [each for each in devices if size <= left[each]]
                if roomy and tensor not in placed:
                    placed[tensor] = roomy[0]
                    left[roomy[0]] -= size
    return placed


def used_mib(experts: Experts, placed: Mapping[str, int], device_count: int) -> list[float]:
    used = [0.0] * device_count
    for tensors in experts.values():
        for tensor, size in tensors.items():
            if tensor in placed:
                used[placed[tensor]] += size
    return used


def layer_counts(room_mib: Sequence[float], layers: int) -> list[int]:
    """`layers` dealt out in proportion to the room."""
    shares = [max(room, 0) for room in room_mib] if max(room_mib) > 0 else [1.0] * len(room_mib)
    ends = [round(layers * sum(shares[:index]) / sum(shares)) for index in range(len(shares) + 1)]
    return [ends[index + 1] - ends[index] for index in range(len(shares))]
