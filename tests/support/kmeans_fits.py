"""Fits that are forced into chunks, and the two senses in which fits are equal."""

from contextlib import contextmanager
from unittest import mock

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch

from kernelproof.kmeans import budget

few_rows = pytest.mark.filterwarnings("ignore:Number of distinct clusters")


@contextmanager
def chunks_of(rows):
    """Whatever the memory, so that a test can put the edges of chunks where it likes."""
    with mock.patch.object(budget, "plan", lambda *_: budget.Plan(False, rows)):
        yield


def whole_numbers(n, d, k, seed=0):
    """Blobs whose sums are exact in any order."""
    return (oracles.blobs(n, d, k, seed, spread=2) * 1000).round()


def assert_same_fit(found, expected, *, bits, labels=None):
    """With `bits`, the centres are identical. Otherwise they may differ as float64 sums in another order do."""
    assert oracles.on_host(found.labels_ if labels is None else labels).equal(oracles.on_host(expected.labels_))
    assert np.array_equal(oracles.on_host(found.n_iter_), oracles.on_host(expected.n_iter_))
    assert found.cluster_centers_.dtype == expected.cluster_centers_.dtype
    centres = oracles.on_host(found.cluster_centers_), oracles.on_host(expected.cluster_centers_)
    torch.testing.assert_close(*centres, rtol=0, atol=0 if bits else 1e-13 * centres[1].abs().max())
    inertias = (torch.as_tensor(model.inertia_, dtype=torch.float64).cpu() for model in (found, expected))
    torch.testing.assert_close(*inertias, rtol=1e-12, atol=0)


def assert_same_bits(found, expected):
    assert_same_fit(found, expected, bits=True)
    assert torch.as_tensor(found.inertia_ == expected.inertia_).all()
