from dataclasses import replace

import numpy as np
import pytest
import torch

from kernelproof.kmeans.cuda.init import costs as fused
from kernelproof.kmeans.cuda.init import selection
from kernelproof.kmeans.init import greedy, plusplus
from kernelproof.kmeans.init.costs import Costs
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.inputs.points import SUBSAMPLE_COST, Points

SMALL_BLOCKS = replace(fused.KERNELS, constants={"MAX_PARTS": 64})


@pytest.mark.parametrize("kind", [Costs, fused.FusedCosts])
@pytest.mark.parametrize(("n", "count", "scaled_by"), [(1, 1, None), (1500, 700, "weights"), (5000, 2100, "units")])
def test_rows_are_drawn_and_savings_added_by_cost(kernel_device, monkeypatch, kind, n, count, scaled_by):
    monkeypatch.setattr(fused, "THREADS", 64)  # so that a part has several tiles
    monkeypatch.setattr(fused, "KERNELS", SMALL_BLOCKS)
    rng = np.random.default_rng(n)
    nearest = rng.exponential(size=(3, n)) * (rng.random((3, n)) < [[1], [0], [0.01]]) * [[1e300], [1], [1e-300]]
    nearest[2, -1], factors = 1e-300, rng.uniform(1, 9, (3, n)) if scaled_by else np.ones((3, n))
    labels, squares = rng.integers(count, size=(3, n), dtype="i4"), nearest * rng.uniform(0, 2, (3, n))
    largest = nearest.max(1, keepdims=True).clip(min=1e-300)

    def there(array):
        return torch.tensor(array, device=kernel_device)

    data = InMemoryDataset(Points(there(nearest)[..., None], there(factors) if scaled_by == "weights" else None))
    costs = kind(data, there(nearest), there(largest / factors) if scaled_by == "units" else None)
    rows, drawn_nearest, has_cost = (part.cpu().numpy() for part in costs.draw(count, np.random.default_rng(0)))
    savings = there(np.zeros((3, count)))
    costs._add_savings(there(labels), there(squares), savings)

    offsets = np.random.default_rng(0).random((3, min(count, 2048)))
    assert has_cost.tolist() == [[1] * count, [0] * count, [1] * count] and not savings[1].any()
    assert np.array_equal(drawn_nearest, np.take_along_axis(nearest, rows, 1))
    for problem in (0, 2):
        ends = (nearest / largest * factors)[problem].cumsum()
        quantiles = (np.arange(count) + np.resize(offsets[problem], count)) / count
        saved = np.bincount(labels[problem], ((nearest - squares).clip(0) / largest * factors)[problem], count)
        assert rows[problem].tolist() == ends.searchsorted(quantiles * ends[-1]).tolist()
        assert costs.totals[problem].item() == pytest.approx(ends[-1], rel=1e-12)
        assert savings[problem].tolist() == pytest.approx(saved / ends[-1] * costs.full_mass, rel=1e-12, abs=20)


@pytest.mark.parametrize("back_end", [greedy, selection])
@pytest.mark.parametrize(
    ("size", "d", "dtype", "scale"), [(1, 1, "f4", 1), (64, 16, "f8", 1e140), (131, 37, "f4", 1e-42)]
)
def test_a_row_s_cost_falls_with_its_squared_distance(kernel_device, back_end, size, d, dtype, scale):
    rng = np.random.default_rng(size)
    rows = (scale * (1000 + rng.normal(size=(3, size, d)))).astype(dtype)
    rows[:, -1] = rows[:, size // 2]
    importance, nearest = rng.random((3, size)) * [[1e30], [1], [0]], scale**2 * rng.uniform(d, 3 * d, (3, size))
    nearest[0, -1], importance[1, 1:2], nearest[1, 1:2] = 1e-200 * scale**2, 0, 0
    squares = np.square(rows[:, :, None].astype("f8") - rows[:, None]).sum(3)
    shares = np.floor(importance / importance.sum(1, keepdims=True).clip(1e-9) * SUBSAMPLE_COST)
    expected = np.minimum(squares / nearest[:, None].clip(1e-30 * scale**2) * shares[:, None], SUBSAMPLE_COST)

    device = kernel_device if back_end is selection else "cpu"
    found = back_end.subsample_costs(*(torch.tensor(array, device=device) for array in (rows, importance, nearest)))
    assert found[0].tolist() == shares.tolist()
    np.testing.assert_allclose(found[1].cpu(), expected, rtol=2e-6, atol=1.01)
    assert not found[1].cpu()[expected == 0].any()


@pytest.mark.parametrize(
    ("size", "steps", "trials", "shrink"), [(1, 1, 2, 4), (37, 40, 5, 1024), (130, 70, 11, 4), (2048, 6, 16, 4)]
)
def test_the_kernel_picks_as_the_cpu_does(kernel_device, size, steps, trials, shrink):
    rng = np.random.default_rng(size)
    most = SUBSAMPLE_COST // size
    costs = rng.integers(most, size=(3, size)) * (rng.random((3, size)) < [[1], [0], [0.5]])
    pair_costs = rng.integers(4 * most, size=(3, size, -size % 4 + size)).clip(max=SUBSAMPLE_COST)
    pair_costs[:, range(size), range(size)] = 0
    costs[2] = costs[2].clip(max=2)  # so that trials tie, and thresholds fall on the ends of rows
    draws = rng.integers(2**31, size=(3, steps, trials))
    draws[0, 0], draws[2, 0] = 2**31 - 1, 0

    def picks_and_counts(back_end, device):
        given = [torch.tensor(array, dtype=torch.int32, device=device) for array in (costs, pair_costs, draws)]
        return [part.tolist() for part in back_end.select_centres(given[0], given[1][..., :size], given[2], shrink)]

    picks, counts = picks_and_counts(selection, kernel_device)
    assert [picks, counts] == picks_and_counts(greedy, "cpu")
    assert counts[0] > counts[1] == 0


@pytest.mark.thorough
@pytest.mark.parametrize(("n", "k"), [(100, 30), (1500, 20)], ids=["whole", "coreset"])
def test_the_kernels_together_choose_as_the_cpu_does(host_stream, monkeypatch, n, k):
    monkeypatch.setattr(plusplus, "MAX_SUBSAMPLE", 128)
    rng = np.random.default_rng(0)
    data = InMemoryDataset(Points(torch.tensor(rng.normal(size=(2, n, 3))), torch.tensor(rng.random((2, n)))))
    expected = plusplus.kmeans_plus_plus(data, k, np.random.default_rng(0))
    monkeypatch.setattr("kernelproof.kmeans.init.costs._costs", fused.FusedCosts)
    monkeypatch.setattr(plusplus, "greedy", selection)
    assert plusplus.kmeans_plus_plus(data, k, np.random.default_rng(0)).equal(expected)
