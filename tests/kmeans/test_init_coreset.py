"""k-means++ on a coreset. A subsample of 128 rows brings it in at 9 centres, and gives a round 16 picks."""

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from counted_memory import CountedMemory
from kmeans_fits import assert_same_fit, chunks_of, whole_numbers
from kmeans_oracles import blobs, gaussian
from marks import thorough
from real_ranks import results
from sklearn.cluster import KMeans as TheirKMeans
from sklearn.cluster import kmeans_plusplus

from kernelproof import KMeans
from kernelproof.kmeans import budget
from kernelproof.kmeans.init import plusplus
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.source import ArraySource


@pytest.fixture(autouse=True)
def coresets(monkeypatch):
    """The length of each coreset that was drawn."""
    lengths, coreset_costs = [], plusplus.coreset_costs

    def recorded(data, drawn):
        lengths.append(drawn.rows.shape[1])
        return coreset_costs(data, drawn)

    monkeypatch.setattr(plusplus, "MAX_SUBSAMPLE", 128)
    monkeypatch.setattr(plusplus, "coreset_costs", recorded)
    return lengths


def start(x, k, device, seed=0, weights=None):
    points = Points(torch.as_tensor(x).to(device), None if weights is None else weights.double().to(device))
    return plusplus.kmeans_plus_plus(InMemoryDataset(points), k, np.random.default_rng(seed)).cpu()


def rows_of(x):
    return set(map(tuple, x.tolist()))


def test_each_problem_gets_its_own_different_rows_or_all_that_it_has(device, coresets):
    x = gaussian(4, 4000, 3)
    x[1], x[2] = x[1, torch.arange(4000) % 30], x[2, 0]
    weights = torch.ones(4, 4000)
    weights[3] = torch.arange(4000) % 100 == 0
    centres = start(x, 60, device, weights=weights)
    assert coresets and centres.equal(start(x, 60, device, weights=weights))
    assert [len(rows_of(each)) for each in centres] == [60, 30, 1, 40]
    for rows, weight, chosen in zip(x, weights, centres, strict=True):
        assert rows_of(chosen) <= rows_of(rows[weight > 0])


@pytest.mark.parametrize("scale", [1e-140, 1e100])
def test_rare_groups_are_found_at_scales_far_apart(device, coresets, scale):
    places = scale * torch.cat([torch.arange(10.0).double() * step + 10 * step for step in (1e-9, 1, 1e9, 1e18)])
    x = torch.cat([places, places[:1].expand(3000)])
    assert start(x[None, :, None], 40, device).flatten().sort().values.equal(places)
    assert len(coresets) > 2


def test_a_coreset_takes_the_place_of_most_passes(monkeypatch):
    x, passes, map_rows = gaussian(1, 13_000, 16), [], InMemoryDataset.map_rows

    def counted(data, *arguments):
        passes.append(data.local_rows == 13_000)
        return map_rows(data, *arguments)

    monkeypatch.setattr(InMemoryDataset, "map_rows", counted)
    start(x, 200, "cpu")
    assert sum(passes) <= 4 and len(passes) > 24


@pytest.mark.parametrize(("rows", "metric"), [(1000, "euclidean"), (3000, "cosine")], ids=["streamed", "held"])
def test_chunks_draw_as_data_held_whole(device, coresets, rows, metric):
    x, weights = whole_numbers(5000, 3, 70), np.arange(5000) % 4
    model = KMeans(70, max_iter=1, metric=metric, random_state=0, device=device)
    with chunks_of(rows):
        found = KMeans(**model.get_params()).fit(x, sample_weight=weights)
    assert set(coresets) == {2240}
    assert_same_fit(found, model.fit(x, sample_weight=weights), bits=metric == "euclidean")


@pytest.mark.thorough
def test_ranks_draw_as_one_process():
    x, options = whole_numbers(9000, 3, 50), {"n_clusters": 140, "max_iter": 1, "random_state": 0, "device": "cpu"}

    def work(group, x):
        plusplus.MAX_SUBSAMPLE = 128
        return KMeans(**options, process_group=group).fit(np.split(x, [0, 7])[group.rank()]).cluster_centers_

    expected = KMeans(**options).fit(x).cluster_centers_
    assert [centres.tolist() for centres in results(3, work, x)] == [expected.tolist()] * 3


def test_the_memory_estimate_covers_the_coreset(monkeypatch, coresets):
    monkeypatch.setattr("kernelproof.kmeans.reference.BLOCK_ELEMENTS", 2**14)
    monkeypatch.setattr(budget, "BLOCK_ELEMENTS", 2**14)
    x = gaussian(1, 20_000, 128, dtype=torch.float64)
    with CountedMemory() as memory:
        start(x.clone(), 78, "cpu")
    estimate = budget._MemoryEstimate(ArraySource(x), x.device, budget.Work(78, plusplus=True)).whole()
    assert x.nbytes + coresets[0] * 128 * 8 < memory.peak < estimate < 1.3 * memory.peak


@pytest.mark.parametrize(
    "x",
    [blobs(9000, 8, 128, spread=0.3), thorough(blobs(9000, 32, 16)), np.random.default_rng(0).random((9000, 2))],
    ids=["many small clusters", "eight centres a cluster", "a map"],
)
def test_as_good_as_all_the_rows_and_as_scikit_learn(device, monkeypatch, coresets, x):
    def inertias(starts):
        """The means, at the start and after Lloyd's algorithm."""
        fits = [TheirKMeans(128, init=centres, max_iter=20).fit(x) for centres in starts]
        return np.mean([[oracles.inertia(x, fit.init), fit.inertia_] for fit in fits], 0)

    found = inertias(start(x[None], 128, device, seed)[0].numpy() for seed in range(4))
    assert coresets
    theirs = inertias(kmeans_plusplus(x, 128, random_state=seed)[0] for seed in range(4))
    monkeypatch.setattr(plusplus, "CORESET_ELEMENTS", 0)
    without = inertias(start(x[None], 128, device, seed)[0].numpy() for seed in range(4))
    assert (found < 1.02 * without).all() and (found < 1.02 * theirs).all()
