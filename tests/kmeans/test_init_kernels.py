import numpy as np
import pytest
import torch

from kernelproof.kmeans.cuda import selection
from kernelproof.kmeans.init import greedy
from kernelproof.kmeans.inputs.points import SUBSAMPLE_COST


@pytest.mark.parametrize("back_end", [greedy, selection])
@pytest.mark.parametrize(("size", "d"), [(1, 1), (64, 16), (131, 37)])
def test_pair_costs_are_scaled_squared_distances(kernel_device, back_end, size, d):
    rng = np.random.default_rng(size)
    rows = rng.uniform(-1, 1, (2, size, d)).astype("f4").astype("f8")
    rows[:, -1] = rows[:, size // 2]
    rates = rng.random((2, size)) * SUBSAMPLE_COST / d
    rates[0, 0], rates[0, -1], rates[1, 0] = 0, 1e300, 1e300
    expected = np.minimum(np.square(rows[:, :, None] - rows[:, None]).sum(3) * rates[:, None], SUBSAMPLE_COST)

    device = kernel_device if back_end is selection else "cpu"
    found = back_end.pair_costs(torch.tensor(rows, device=device), torch.tensor(rates, device=device)).cpu().numpy()
    assert found == pytest.approx(expected, rel=1e-6, abs=1.01)
    assert not found[expected == 0].any()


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
