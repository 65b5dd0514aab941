"""float16 and bfloat16 data is clustered as float32 clusters the same values."""

import kmeans_oracles as oracles
import numpy as np
import pytest
import sklearn.cluster
import torch
from kmeans_fits import assert_same_fit, chunks_of
from kmeans_oracles import gaussian

from kernelproof.kmeans import KMeans, assign, update

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def test_far_from_the_origin_a_fit_runs_until_it_has_converged(device, dtype):
    x = (gaussian(3000, 16) + 100).to(dtype)
    start = x[:16] + gaussian(16, 16, seed=1) / 100  # off the grid on which distances tie
    ours = KMeans(16, start, device=device).fit(x)
    theirs = sklearn.cluster.KMeans(16, init=start.double().numpy()).fit(x.double().numpy())
    assert ours.cluster_centers_.dtype == torch.float32
    assert ours.n_iter_ == theirs.n_iter_ > 20
    assert ours.labels_.tolist() == theirs.labels_.tolist()
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=2**-24)


@pytest.mark.parametrize(
    "options",
    [{}, {"init": "random", "n_init": 2}, {"init": gaussian(5, 16) + 30}, {"metric": "cosine"}],
    ids=["k-means++", "random", "given", "cosine"],
)
def test_a_batch_in_one_piece_and_in_chunks(device, dtype, options):
    x = (gaussian(2, 200, 16, seed=1) + 30).to(dtype)
    half, single = (KMeans(5, max_iter=8, random_state=0, device=device, **options) for _ in range(2))
    assert_same_fit(half.fit(x), single.fit(x.float()), bits=True)
    assert half.predict(x).equal(single.labels_)
    assert half.transform(x).equal(single.transform(x.float()))
    with chunks_of(120):
        assert_same_fit(half.fit(x), single, bits=True)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_loop_of_one_s_own_from_half_precision_rows(device, dtype, metric):
    x = (gaussian(300, 16) + 30).to(dtype)
    labels = assign(x, x[:5], metric=metric, device=device)
    moved = update(x, labels, x[:5], metric=metric, device=device)
    as_compared = oracles.unit if metric == "cosine" else oracles.on_host
    expected = as_compared(oracles.means(as_compared(x), labels, x[:5]))
    torch.testing.assert_close(moved, expected.float(), rtol=2**-23, atol=0)
