"""The NUMA nodes that a server may take memory from. Only a binding limits it; other policies spill over."""

import re
from collections.abc import Sequence

_OTHER_POLICY = re.compile(r" (--interleave|--weighted|--preferred|--localalloc|-[ipPlw])")


def bound_nodes(cpuset: str, own_policy: str, wrapper: Sequence[str]) -> set[int]:
    """`own_policy` is a line of numa_maps. A policy that numactl sets replaces it, and the cpuset limits both."""
    allowed = node_list(cpuset)
    options = " ".join(wrapper).partition("numactl")[2]
    bound = re.search(r" (?:--membind[= ]|-m ?)(\S+)", options)
    if not bound and not _OTHER_POLICY.search(options):
        bound = re.match(r"\w+ bind\S*:(\S+)", own_policy)
    # `all` binds to nothing less, and which node a device is on is not looked up.
    if not bound or not re.fullmatch(r"!?\+?[\d,-]+", bound[1]):
        return allowed
    nodes = node_list(bound[1])
    if "+" in bound[1]:
        nodes = {node for position, node in enumerate(sorted(allowed)) if position in nodes}
    return (allowed - nodes if "!" in bound[1] else allowed & nodes) or allowed


def node_list(text: str) -> set[int]:
    """From the kernel's form, as in 0-2,5."""
    ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", text)
    return {node for first, last in ranges for node in range(int(first), int(last or first) + 1)}
