"""Inputs that break other k-means libraries."""

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_oracles import gaussian

from kernelproof.kmeans import KMeans, assign


@pytest.mark.parametrize(("rows", "dtype"), [([100_000, 100_001], torch.float32), ([300, 400], torch.float16)])
def test_large_coordinates_neither_cancel_nor_overflow(device, rows, dtype):
    x = torch.tensor(rows, dtype=dtype, device=device)[:, None]
    assert assign(x, x, device=device).tolist() == [0, 1]


def test_float16_descriptors_whose_squared_norms_overflow(device):
    x = gaussian(1000, 128).abs().mul(45).round().half()
    assert x.square().sum(1).isinf().all()
    model = KMeans(32, max_iter=3, random_state=0, device=device).fit(x)
    assert model.labels_.tolist() == oracles.nearest(x, model.cluster_centers_)
    assert model.inertia_ == pytest.approx(oracles.inertia(x, model.cluster_centers_), rel=1e-12)


def test_float32_with_an_offset_is_not_run_as_tf32(device):
    x, centres = gaussian(1000, 128) + 100, gaussian(1024, 128, seed=1) + 100
    assert assign(x, centres, device=device).tolist() == oracles.nearest(x, centres)


def test_inertia_does_not_stall_at_two_to_the_24(device):
    x = torch.ones((2**24 + 1000, 1), device=device)
    x[::2] = -1
    assert KMeans(1, init=[[0]], max_iter=1, tol=None, device=device).fit(x).inertia_ == 16_778_216


def test_one_dimension(device):
    model = KMeans(2, init=[[0], [10]], device=device).fit([[0], [1], [10], [11]])
    assert model.cluster_centers_.tolist() == [[0.5], [10.5]]


def test_weights(device):
    model = KMeans(1, device=device).fit([[0], [10], [100]], sample_weight=[1, 3, 0])
    assert (model.cluster_centers_.tolist(), model.inertia_) == ([[7.5]], 75)


@pytest.mark.parametrize("options", [{}, {"init": "random", "n_init": 2}, {"metric": "cosine"}], ids=str)
def test_the_same_seed_gives_the_same_bits(device, options):
    x, weights = gaussian(3000, 16).to(device), gaussian(3000).abs()
    first, again, other = (
        KMeans(12, max_iter=8, random_state=seed, device=device, **options).fit(x, sample_weight=weights)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first.cluster_centers_, again.cluster_centers_)
    assert torch.equal(first.labels_, again.labels_)
    assert first.inertia_ == again.inertia_ != other.inertia_


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_non_finite_value_is_an_error_that_names_its_row(device, dtype, value):
    x = gaussian(2, 5000, 16, dtype=dtype).to(device)
    x[1, [1234, 4000], 7] = value
    with pytest.raises(ValueError, match=r"x has NaN or infinity in row 1234$"):
        KMeans(device=device).fit(x[1])
    with pytest.raises(ValueError, match=r"row 1234 of problem 1$"):
        KMeans(device=device).fit(x)
