import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmlaunch.core.passage import Passage, fidelity, kl_divergence

weights = st.lists(st.floats(0.01, 100), min_size=8, max_size=8)


def top(of, count=None):
    """The log-probabilities of the `count` likeliest tokens."""
    ranked = sorted(enumerate(of), key=lambda each: -each[1])
    return {token: math.log(weight / sum(of)) for token, weight in ranked[:count]}


@given(weights, weights, st.integers(1, 7))
def test_divergence_is_exact_over_whole_lists_and_a_lower_bound_over_their_tops(mine, theirs, count):
    p, q = top(mine), top(theirs)
    exact = sum(math.exp(p[token]) * (p[token] - q[token]) for token in p)
    assert kl_divergence(p, q) == pytest.approx(exact, abs=1e-4)
    assert kl_divergence(top(mine, count), top(theirs, count)) <= exact + 1e-4


# `benchmarks.answers` measured these on SmolLM2: a q4_0 cache on another build, and a wrong RoPE base.
@pytest.mark.parametrize(("nats", "fails"), [(0.047, False), (1.43, True)])
def test_the_limit_lies_between_the_worst_rounding_and_the_mildest_fault(nats, fails):
    reference = Passage(prompt=(0,), tokens=(1,), picks=(1,), tops=({1: 0},))
    other = reference.model_copy(update={"tops": ({1: -nats, 2: math.log(1 - math.exp(-nats))},)})
    found = fidelity(reference, other, "reference")
    assert (found.kld_mean, found.failed) == (pytest.approx(nats, abs=1e-4), fails)
