import pytest

SMALL, LARGE = "256/0/f16+none", "512/0/f16+none"


@pytest.fixture
def measured(box, build_copy, tiny_qwen):
    """A box whose profile has two rungs that passed, on a build that the test may change."""
    box.profile(build_copy, tiny_qwen, args="--batch-size = 64")
    box.probe(SMALL, LARGE)
    return box
