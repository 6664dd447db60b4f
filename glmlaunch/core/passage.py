"""What a launch predicts along one text, and how far two launches differ there. Pure."""

import math
from collections.abc import Mapping, Sequence

from glmlaunch.core.measurement import Fidelity
from glmlaunch.core.schema import Model

# The likeliest tokens at one position, with their log-probabilities.
Top = Mapping[int, float]

# In nats. docs/reference/benchmarks.md has the honest launches and the faults on either side of it.
GROSS_KLD = 0.75
# Rounding swaps close rivals. It never makes the best token one that the reference did not even list.
_GROSS_STRAYS = 0.25
_FLAT_NATS = 1e-3
# The server sums in single precision, so what its list leaves over can be a little below zero.
_LEAST_REST = 1e-6
_LEAST_PROBABILITY = 1e-30


class Passage(Model):
    """A prompt and a text that follows it, with one launch's view of each position in that text.

    `picks` are its greedy tokens. One of `tops` is empty where the server gave no log-probabilities.
    """

    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    picks: tuple[int, ...]
    tops: tuple[dict[int, float], ...]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)


def logits_fault(tops: Sequence[Top]) -> str | None:
    """What no working model does, trained or not."""
    for top in tops:
        if any(map(math.isnan, top.values())):
            return "the logits are NaN"
        if len(top) > 1 and max(top.values()) - min(top.values()) < _FLAT_NATS:
            return "the logits are flat: every token is as likely as any other"
    return None


def kl_divergence(reference: Top, other: Top) -> float:
    """The least that KL(reference, other) can be, given only the top of each.

    A token that `other` does not list has at most the probability of its last. All unlisted tokens form one bucket.
    """
    wanted, given = ({token: _probability(value) for token, value in top.items()} for top in (reference, other))
    pairs = [(wanted[token], given[token]) for token in wanted if token in given]
    wanted_rest = max(1 - sum(p for p, _ in pairs), _LEAST_REST)
    given_rest = max(1 - sum(q for _, q in pairs), _LEAST_REST)
    for p in sorted((wanted[token] for token in wanted if token not in given), reverse=True):
        q = min(min(given.values()), p * given_rest / wanted_rest)
        pairs.append((p, q))
        wanted_rest, given_rest = max(wanted_rest - p, _LEAST_REST), max(given_rest - q, _LEAST_REST)
    return max(sum(p * math.log(p / q) for p, q in (*pairs, (wanted_rest, given_rest))), 0)


def fidelity(reference: Passage, other: Passage, against: str) -> Fidelity:
    """Both are views of one text. Without a position where both have probabilities there is no divergence."""
    pairs = [(mine, theirs) for mine, theirs in zip(reference.tops, other.tops, strict=False) if mine and theirs]
    divergences = sorted(kl_divergence(*pair) for pair in pairs)
    agreeing = [mine == theirs for mine, theirs in zip(reference.picks, other.picks, strict=False)]
    strays = [pick not in top for top, pick in zip(reference.tops, other.picks, strict=False) if top]
    mean = sum(divergences) / len(divergences) if divergences else None
    return Fidelity(
        against=against,
        depth=len(reference.prompt),
        positions=len(divergences),
        kld_mean=mean,
        kld_p99=divergences[math.ceil(len(divergences) * 0.99) - 1] if divergences else None,
        top1_agreement=sum(agreeing) / len(agreeing) if agreeing else None,
        failed=(mean or 0) > GROSS_KLD or sum(strays) > _GROSS_STRAYS * len(strays),
    )


def _probability(logarithm: float) -> float:
    return max(math.exp(min(logarithm, 0)), _LEAST_PROBABILITY)
