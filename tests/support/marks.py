import pytest
from card_limits import CARDS


def thorough(*values):
    """A case that CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def on_every_card(*cases, in_ci=()):
    """Each case after each architecture. CI takes only the (architecture, case) pairs listed."""
    pairs = [(architecture, case) for case in cases for architecture in CARDS]
    assert set(in_ci) <= set(pairs)
    return [pair if pair in in_ci else thorough(*pair) for pair in pairs]
