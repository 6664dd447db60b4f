"""Whether two shares differ by more than chance."""

import math
from typing import NamedTuple


class Share(NamedTuple):
    hits: int
    total: int

    @property
    def rate(self) -> float | None:
        return self.hits / self.total if self.total else None


def chance_of_excess(one: Share, other: Share) -> float:
    """Fisher's exact test, one-sided: how often `one` would get so many of the hits if both had one rate."""
    one, other = (Share(min(share.hits, share.total), share.total) for share in (one, other))
    hits = one.hits + other.hits
    ways = _log_choose(one.total + other.total, hits)
    splits = range(one.hits, min(hits, one.total) + 1)
    return min(sum(math.exp(_log_choose(one.total, k) + _log_choose(other.total, hits - k) - ways) for k in splits), 1)


def shares_differ(one: Share, other: Share) -> bool:
    """At the 5% level, in either direction."""
    return min(chance_of_excess(one, other), chance_of_excess(other, one)) < 0.025


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
