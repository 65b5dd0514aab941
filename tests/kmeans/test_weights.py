"""Weights that are equal, zero, or near the ends of float64's range."""

from contextlib import nullcontext

import numpy as np
import pytest
import sklearn.cluster
from kmeans_fits import chunks_of
from kmeans_oracles import blobs

from kernelproof.kmeans import KMeans, update

X = blobs(200, 16, 4, spread=8)
COUNTS = np.random.default_rng(0).integers(4, size=len(X))


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("rows", [None, 70], ids=["whole", "chunks"])
def test_equal_weights_change_only_the_inertia(device, init, rows):
    def fit(x, weights=None):
        with chunks_of(rows) if rows else nullcontext():
            return KMeans(6, init, 2, max_iter=3, random_state=0, device=device).fit(x, sample_weight=weights)

    batch = X.reshape(2, 100, 16)
    for x, weights in [(X, np.ones(200)), (X, np.array(0.1)), (batch, np.array([[3], [1e-9]]).repeat(100, 1))]:
        plain, weighted = fit(x), fit(x, weights)
        for name in ("cluster_centers_", "labels_", "n_iter_"):
            np.testing.assert_array_equal(getattr(weighted, name), getattr(plain, name))
        np.testing.assert_array_equal(weighted.inertia_, plain.inertia_ * np.atleast_1d(weights)[..., 0])


def test_rows_without_weight_are_labelled_and_move_nothing(device):
    ours = KMeans(5, X[:5], device=device).fit(X, sample_weight=COUNTS > 0)
    theirs = sklearn.cluster.KMeans(5, init=X[:5]).fit(X, sample_weight=COUNTS > 0)
    assert (ours.labels_.tolist(), ours.n_iter_) == (theirs.labels_.tolist(), theirs.n_iter_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-11)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)


def test_fewer_rows_with_weight_than_clusters(device):
    weights = np.arange(200) < 3
    with pytest.raises(ValueError, match="non-zero"):
        sklearn.cluster.KMeans(5, init="random").fit(X, sample_weight=weights)
    with pytest.raises(ValueError, match="needs n_clusters=5 rows with weight, but sample_weight leaves 3"):
        KMeans(5, "random", device=device).fit(X, sample_weight=weights)
    with pytest.warns(UserWarning, match=r"Number of distinct clusters \(3\)"):
        assert KMeans(5, random_state=0, device=device).fit(X, sample_weight=weights).inertia_ == 0


@pytest.mark.parametrize("unit", [2.0**-1070, 2.0**1020])
def test_the_unit_of_the_weights_does_not_matter(device, unit):
    x = X / 1000
    plain, scaled = (KMeans(3, random_state=0, device=device).fit(x, sample_weight=COUNTS * u) for u in (1, unit))
    np.testing.assert_allclose(scaled.cluster_centers_, plain.cluster_centers_, rtol=1e-11)
    assert scaled.inertia_ == pytest.approx(plain.inertia_ * unit, rel=1e-12, abs=1e-323)
    means = [update(x, plain.labels_, x[:3], sample_weight=COUNTS * u, device=device) for u in (1, unit)]
    np.testing.assert_array_equal(*means)
