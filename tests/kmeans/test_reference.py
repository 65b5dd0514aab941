import kmeans_oracles as oracles
import pytest
import torch
from kmeans_oracles import gaussian

from kernelproof.kmeans import reference
from kernelproof.kmeans.inputs.points import Points


def assign(x, centres, device, exact=True):
    return reference.assign(Points(x[None].to(device)), centres[None].to(device), exact)[0].tolist()


def doubles(rows):
    return torch.tensor(rows, dtype=torch.float64)


@pytest.mark.parametrize(
    ("offset", "scale"),
    [(0, 1), (1e15, 1), (1, 1e-15), (0, 1e-300), (0, 1e-320), (0, 1e300), (0, 4e307), (1e308, 1e295)],
)
def test_labels_are_those_of_exact_arithmetic_at_any_offset_and_scale(device, offset, scale):
    x, centres = (offset + scale * gaussian(n, 3, seed=n, dtype=torch.float64) for n in (40, 7))
    assert assign(x, centres, device) == oracles.nearest_in_fractions(x, centres)


def test_one_huge_row_or_centre_does_not_blur_the_others(device):
    x, centres = (1e-200 * gaussian(n, 2, seed=n, dtype=torch.float64) for n in (30, 6))
    x[0] = centres[3] = 1e308
    assert assign(x, centres, device) == oracles.nearest_in_fractions(x, centres)


@pytest.mark.parametrize("seed", range(5))
def test_ties_go_to_the_lowest_index(device, seed):
    x, centres = (gaussian(n, 2, seed=seed + n).round() + 1e6 for n in (60, 12))
    assert len(centres.unique(dim=0)) < len(centres)
    assert assign(x, centres, device) == oracles.nearest_in_fractions(x, centres)


def test_copies_of_a_centre_cost_no_direct_differences(device, monkeypatch):
    """The subsample of k-means++ is mostly copies where a few rows carry the cost."""
    x, centres = gaussian(50, 3), doubles([[1, 0, 0], [torch.nan, 0, 0], [0, 1, 0], [0, 0, 1]]).repeat_interleave(9, 0)
    monkeypatch.delattr(reference, "_nearest_candidate")
    assert assign(x, centres, device) == [(0, 18, 27)[axis] for axis in x.argmax(1)]


def test_a_margin_of_one_unit_in_the_last_place_decides(device):
    x = doubles([[1 - 2**-53], [1], [1 + 2**-52]])
    assert assign(x, doubles([[2], [0]]), device) == [1, 0, 0]


@pytest.mark.parametrize("exact", [True, False])
def test_non_finite_rows_get_no_label_and_non_finite_centres_no_rows(device, exact):
    x = doubles([[0, 0], [torch.nan, 0], [5, 5], [0, -torch.inf]])
    centres = doubles([[torch.nan, 0], [4, 4], [torch.inf, 0], [1, 1]])
    assert assign(x, centres, device, exact) == [3, -1, 1, -1]
    assert assign(x, centres[[0, 2]], device, exact) == [-1] * 4


def test_blocks_and_problems_do_not_mix(device, monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_ELEMENTS", 64)
    x, centres, weights = gaussian(3, 101, 5), gaussian(3, 6, 5, seed=1).double(), gaussian(3, 101).double().abs()
    points = Points(x.to(device), weights.to(device))
    labels = reference.assign(points, centres.to(device))
    means, totals = reference.update(points, labels, centres.to(device))
    squares = reference.squared_distances(points, labels, centres.to(device))

    assert labels.tolist() == oracles.nearest(x, centres)
    torch.testing.assert_close(squares.cpu(), oracles.distances(x, centres).amin(2).square())
    for b in range(3):
        torch.testing.assert_close(means[b].cpu(), oracles.means(x[b], labels[b], centres[b], weights[b]))
        torch.testing.assert_close(totals[b].cpu(), labels[b].cpu().bincount(weights[b], minlength=6))


def test_unlabelled_rows_are_left_out_and_empty_clusters_stay(device):
    points = Points(doubles([[[1], [torch.nan], [2]]]).to(device))
    labels, centres = torch.tensor([[0, -1, 0]], device=device).int(), doubles([[[0], [9]]]).to(device)
    means, totals = reference.update(points, labels, centres)
    assert (means.tolist(), totals.tolist()) == ([[[1.5], [9]]], [[2, 0]])
    assert reference.squared_distances(points, labels, centres).nan_to_num(-1).tolist() == [[1, -1, 4]]


def test_float64_input_is_not_written_to(device):
    x, centres = gaussian(1, 50, 4, dtype=torch.float64), gaussian(1, 5, 4, seed=1, dtype=torch.float64)
    points, given = Points(x.to(device, copy=True)), centres.to(device, copy=True)
    labels = reference.assign(points, given)
    reference.update(points, labels, given)
    reference.squared_distances(points, labels, given)
    assert torch.equal(points.values.cpu(), x)
    assert torch.equal(given.cpu(), centres)


def test_powers_of_two_are_exact(device):
    exponents = range(-1022, 1024)
    assert reference.power_of_two(torch.tensor(exponents, device=device)).tolist() == [2.0**e for e in exponents]
