import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_oracles import blobs, gaussian
from sklearn.cluster import kmeans_plusplus

from kernelproof.kmeans.init import plusplus
from kernelproof.kmeans.init.random_rows import random_rows
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.inputs.points import Points

METHODS = [random_rows, plusplus.kmeans_plus_plus]


def initial_centres(x, k, device, seed=0, weights=None, method=plusplus.kmeans_plus_plus):
    """x is [B, N, d]."""
    weights = None if weights is None else torch.as_tensor(weights).double().expand(x.shape[:2]).contiguous().to(device)
    return method(InMemoryDataset(Points(torch.as_tensor(x).to(device), weights)), k, np.random.default_rng(seed)).cpu()


def rows_of(x):
    return set(map(tuple, x.tolist()))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (50, 50), (700, 3), (2500, 150)])
def test_centres_are_different_rows_of_their_own_problem(device, method, n, k):
    x = gaussian(2, n, 3)
    centres = initial_centres(x, k, device, method=method)
    assert (centres.shape, centres.dtype) == ((2, k, 3), x.dtype)
    assert torch.equal(centres, initial_centres(x, k, device, method=method))
    for rows, chosen in zip(x, centres, strict=True):
        assert len(rows_of(chosen) & rows_of(rows)) == k


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [60, 3000])
def test_rows_without_weight_are_never_chosen(device, method, n):
    x, weights = gaussian(1, n, 3), torch.arange(n) % (n // 6) == 1
    assert rows_of(initial_centres(x, 6, device, weights=weights, method=method)[0]) == rows_of(x[0, weights])


@pytest.mark.parametrize("method", METHODS)
def test_the_first_centre_is_drawn_in_proportion_to_weight(device, method):
    x = torch.arange(3.0)[:, None].expand(4000, 3, 1)
    drawn = initial_centres(x, 1, device, weights=[1, 2, 5], method=method).flatten().long()
    assert (drawn.bincount() / 4000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.025)


def test_the_second_centre_is_the_better_of_two_draws_by_squared_distance(device):
    # From 0, the rows 2 and 3 are drawn with odds 4 × 3 : 9 × 1. Taking 2 leaves less, so 3 must be drawn twice.
    x = torch.tensor([[0.0], [2], [3]]).expand(4000, 3, 1)
    second = initial_centres(x, 2, device, weights=[1e9, 3, 1])[:, 1, 0]
    assert (second == 3).double().mean().item() == pytest.approx((9 / 21) ** 2, abs=0.02)


@pytest.mark.parametrize("n", [40, 3000])
def test_problems_with_too_few_different_rows_get_them_all(device, n):
    x = torch.stack([torch.arange(n) % count for count in (1, 3, 8)])[..., None].float() + 1
    assert [len(rows_of(centres)) for centres in initial_centres(x, 8, device)] == [1, 3, 8]


@pytest.mark.parametrize("copies", [1, 200])
def test_groups_are_found_at_scales_far_apart(device, copies):
    places = torch.tensor([0, 1e-9, 2e-9, 1, 2, 1e12, 1e12 + 1, -1e100], dtype=torch.float64)
    assert (
        initial_centres(places.repeat(copies)[None, :, None], 8, device)
        .flatten()
        .sort()
        .values.equal(places.sort().values)
    )


def test_problems_initialized_in_groups_keep_their_own_rows_and_weights(device, monkeypatch):
    monkeypatch.setattr(plusplus, "GROUP_ELEMENTS", 2 * 30 * 48)
    x, weights = gaussian(5, 30, 3), torch.arange(30) // 4 == torch.arange(5)[:, None]
    for rows, weighted, centres in zip(x, weights, initial_centres(x, 4, device, weights=weights), strict=True):
        assert rows_of(centres) == rows_of(rows[weighted])


@pytest.mark.parametrize(
    ("x", "k", "seeds"),
    [
        (blobs(4000, 3, 8, spread=0.5), 8, 8),
        (blobs(1000, 16, 60), 60, 3),
        (np.random.default_rng(0).random((8000, 3)), 1000, 1),
    ],
    ids=["subsample", "whole data", "thin subsample"],
)
def test_as_good_as_scikit_learn(device, x, k, seeds):
    ours = [oracles.inertia(x, initial_centres(x[None], k, device, seed)[0]) for seed in range(seeds)]
    greedy, plain = (
        [
            oracles.inertia(x, kmeans_plusplus(x, k, random_state=seed, n_local_trials=trials)[0])
            for seed in range(seeds)
        ]
        for trials in (None, 1)
    )
    assert np.median(ours) < (1.1 if seeds > 1 else 1.03) * np.median(greedy) < np.mean(plain)
