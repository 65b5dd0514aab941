"""`nearest` against direct float64 differences and exact fractions: in plain torch, and through the CUDA kernels."""

import math
from fractions import Fraction
from functools import partial

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

from kernelproof.kmeans import assign, nearest, neighbours
from kernelproof.kmeans.cuda import neighbours as on_gpu
from kernelproof.kmeans.cuda import shortlists
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.stats import inverse_norms
from kernelproof.kmeans.reference import unit_rows

gaussian = partial(oracles.gaussian, dtype=torch.float64)


def through_kernels(device, x, centroids, k, metric="euclidean"):
    x, centroids, cosine = x.to(device), centroids.to(device), metric == "cosine"
    if device.type == "cuda":
        return tuple(part.cpu() for part in nearest(x, centroids, k, metric=metric))
    points = Points(x, None, inverse_norms(x) if cosine else None)
    indices = torch.empty(*x.shape[:2], k, dtype=torch.int32)
    distances = torch.empty(indices.shape, dtype=points.centre_dtype)
    on_gpu.nearest(points, unit_rows(centroids) if cosine else centroids, indices, distances)
    return distances, indices


@pytest.fixture
def kernels(kernel_device):
    return partial(through_kernels, kernel_device)


@pytest.fixture(params=["torch", "host", pytest.param("gpu", marks=pytest.mark.gpu)])
def search(request):
    if request.param == "torch":
        return partial(nearest, device="cpu")
    if request.param == "host":
        return partial(through_kernels, request.getfixturevalue("host_stream").device)
    return partial(through_kernels, torch.device("cuda", torch.cuda.current_device()))


@pytest.fixture
def searches(monkeypatch):
    """Lets even a small problem give rows up, and lists each chunk's number of rows and whether it was patient."""
    seen, search = [], shortlists.Frame.search

    def spy(frame, points, rows, patient):
        found = search(frame, points, rows, patient)
        seen.append((found.indices.shape[1], patient))
        return found

    monkeypatch.setattr(shortlists.Frame, "search", spy)
    monkeypatch.setattr(on_gpu, "FRAME_COST", 0)
    return seen


def check(search, x, centroids, k, metric="euclidean"):
    distances, indices = search(x, centroids, k, metric=metric)
    as_compared = oracles.unit if metric == "cosine" else oracles.on_host
    expected = oracles.distances(as_compared(x), as_compared(centroids)).sort(stable=True)
    assert indices.dtype == torch.int32 and torch.equal(indices.long(), expected.indices[..., :k])
    assert distances.dtype == (torch.float32 if x.is_floating_point() and x.itemsize <= 4 else torch.float64)
    precision = torch.finfo(distances.dtype)
    floor = 1e-15 if metric == "cosine" else precision.tiny * precision.eps
    torch.testing.assert_close(distances.double(), expected.values[..., :k], rtol=4 * precision.eps, atol=floor)
    assert (distances.diff() >= 0).all()


def islands(n, k, d, count, apart=1e3):
    middles = apart * gaussian(count, d, seed=2)
    x, centroids = gaussian(1, n, d), gaussian(1, k, d, seed=1)
    return (x + middles[torch.arange(n) % count]).float(), (centroids + middles[torch.arange(k) % count]).float()


@pytest.mark.parametrize(
    ("batch", "n", "count", "d", "k", "dtype", "centroid_dtype"),
    [
        (1, 1, 2, 1, 2, torch.float32, torch.float32),
        (3, 9, 130, 7, 5, torch.float16, torch.float16),
        (1, 131, 300, 20, 8, torch.bfloat16, torch.float32),
        (1, 5, 700, 32, 70, torch.float32, torch.float64),
        (2, 7, 40, 3, 40, torch.float64, torch.float32),
        (1, 20, 200, 9, 6, torch.uint8, torch.float64),
        thorough(2, 140, 300, 100, 3, torch.float32, torch.bfloat16),
        thorough(1, 3, 1100, 5, 1024, torch.int64, torch.float64),
        thorough(1, 3, 9, 4096, 4, torch.float32, torch.float32),
    ],
)
def test_awkward_shapes_and_every_kind_of_dtype(search, batch, n, count, d, k, dtype, centroid_dtype):
    x, centroids = gaussian(batch, n, d).abs() * 9, gaussian(batch, count, d, seed=1).abs() * 9
    check(search, x.to(dtype), centroids.to(centroid_dtype), k)


def test_turing(kernel_device, kernels, monkeypatch):
    act_as("sm_75", kernel_device, monkeypatch)
    check(kernels, gaussian(1, 9, 40).float(), gaussian(1, 400, 40, seed=1).float(), 4)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1000), (1e-30, 1e-29), (1e30, 0), (1e-41, 0)])
def test_near_ties_at_any_scale_and_offset(search, scale, offset):
    centroids = gaussian(1, 20, 24).repeat(1, 7, 1) + 3e-7 * gaussian(1, 140, 24, seed=1)
    x = gaussian(1, 12, 24, seed=2)
    check(search, (x * scale + offset).float(), (centroids * scale + offset).float(), 10)


def test_the_bound_holds_where_roundings_add_up(search):
    """Of many centroids on a sphere around a point, fp16 flatters two the most, and the nearest one the least."""
    x, steps = oracles.unit(1 + 0.1 * gaussian(3, 1, 3)), 0.3 * oracles.unit(gaussian(3, 50_000, 3, seed=1))
    directions, lengths = oracles.unit(x + steps), (x + steps).norm(dim=2)
    flattery = (directions.half().double() * x.half() - directions * x).sum(2) * lengths
    steps = steps.take_along_dim(flattery.argsort()[:, [-1, -2, 0], None], 1)
    near = x + steps * torch.tensor([1, 1, 1 - 1e-6])[:, None]
    check(search, x, torch.cat([near, -near, 0 * x], 1), 2)  # whose median is zero


def test_float64_centroids_that_float32_cannot_tell_apart(search):
    x = gaussian(1, 6, 8).float()
    centroids = x.double().repeat(1, 4, 1) + gaussian(1, 24, 8, seed=1) * torch.logspace(-15, -4, 24)[:, None]
    check(search, x, centroids, 5)


def test_ties_go_to_the_lowest_index(search):
    grid = torch.cartesian_prod(*[torch.arange(4.0)] * 4)[None]
    check(search, grid[:, ::23], grid.flip(1), 12)


def test_a_row_that_ties_with_every_centroid(search):
    centroids = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 8)[None]
    check(search, torch.zeros(1, 2, 8), centroids, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_cosine_at_any_length(search, dtype):
    x = gaussian(2, 9, 12) * torch.logspace(-3, 3, 9)[:, None]
    centroids = torch.cat([gaussian(2, 50, 12, seed=1) * 1e20, x + 1e-5 * x.roll(1, 2)], 1)
    check(search, x.to(dtype), centroids.float(), 4, "cosine")


@pytest.mark.parametrize("k", [1, 9])
def test_float64_from_end_to_end_of_its_range(search, k):
    sizes = torch.tensor([5e-324, 1e-310, 1e-200, 1e-150, 1, 1e150, 1e200, 1e300, 8e307], dtype=torch.float64)
    centroids = sizes[:, None] * torch.tensor([[2.0, 1.0]])
    x = torch.cat([centroids[:1] * 0, sizes[:, None] * torch.tensor([[1.0, -1.0]]), -centroids[-1:]])
    distances, indices = search(x[None], centroids[None], k)
    for row, found, lengths in zip(x.tolist(), indices[0].tolist(), distances[0].tolist(), strict=True):
        # The differences are float64's, and the rest is exact.
        differences = [[a - b for a, b in zip(row, centre, strict=True)] for centre in centroids.tolist()]
        squares = [
            sum(Fraction(v) ** 2 for v in vs) if math.inf not in map(abs, vs) else math.inf for vs in differences
        ]
        assert found == sorted(range(9), key=squares.__getitem__)[:k]
        assert lengths == pytest.approx([math.hypot(*differences[j]) for j in found], rel=1e-15, abs=5e-324)


def test_rows_and_centroids_that_are_not_finite(search):
    x = torch.tensor([[0.0, 0], [torch.nan, 0], [1, torch.inf], [9, 0]]).expand(2, -1, -1)
    centroids = torch.tensor([[torch.nan, 0], [8, 0], [-torch.inf, 0], [2, 0]])
    distances, indices = search(x, torch.stack([centroids, centroids * torch.nan]), 3)
    assert indices.tolist() == [[[3, 1, -1], [-1] * 3, [-1] * 3, [1, 3, -1]], [[-1] * 3] * 4]
    assert torch.equal(distances.isnan(), indices < 0) and distances[indices >= 0].tolist() == [2, 8, 1, 7]


def test_under_cosine_zero_has_no_direction(search):
    x, centroids = torch.tensor([[[0.0, 0], [3, 0]]]), torch.tensor([[[0.0, 0], [0, 2], [5, 0]]])
    assert search(x, centroids, 3, metric="cosine")[1].tolist() == [[[-1] * 3, [2, 1, -1]]]


def test_far_outliers_crowd_nobody_else(kernels, searches):
    x, centroids = gaussian(1, 12, 16).float() + 1000, gaussian(1, 300, 16, seed=1).float() + 1000
    centroids[0, :3] = torch.tensor([1e6, -1e15, 3e38])[:, None]
    check(kernels, x, centroids, 4)
    assert searches == [(12, False)]


def test_each_island_is_searched_around_itself(kernels, searches):
    check(kernels, *islands(90, 360, 8, count=3), 2)
    assert searches[0] == (90, False) and 1 <= len(searches[1:]) <= 3 and set(searches[1:]) == {(30, False)}


def test_copies_of_a_centroid_are_no_crowd(kernels, searches):
    centroids = gaussian(1, 300, 8, seed=1).float()
    centroids[0, 20:] = 0
    check(kernels, 0.1 * gaussian(1, 20, 8).float(), centroids, 3)
    assert searches == [(20, False), (20, False)]


def test_copies_of_a_centroid_are_not_all_measured_in_torch(monkeypatch):
    pairs, squares = [], neighbours._squares
    monkeypatch.setattr(neighbours, "_squares", lambda rows, centres: pairs.append(len(rows)) or squares(rows, centres))
    centroids = gaussian(1, 300, 8, seed=1)
    centroids[0, 20:] = 0
    check(partial(nearest, device="cpu"), 0.1 * gaussian(1, 20, 8), centroids, 3)
    assert sum(pairs) == 20 * 3


def test_true_ties_overflow_a_shortlist_and_end_in_a_patient_search(kernels, searches, monkeypatch):
    monkeypatch.setattr(shortlists, "CAPACITY", 128)
    monkeypatch.setattr(shortlists, "PATIENT_CAPACITY", 200)
    centroids = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 9).expand(2, -1, -1)
    x = gaussian(2, 6, 9).float()
    x[1, 4] = 0
    check(kernels, x, centroids, 3)
    assert searches == [(6, False), (1, True)]


def test_sorted_centroids_overflow_no_shortlist(kernels, searches, monkeypatch):
    monkeypatch.setattr(shortlists, "CAPACITY", 128)
    centroids = gaussian(1, 700, 8, seed=1).float()
    centroids = centroids[:, centroids[0].norm(dim=1).argsort(descending=True)]
    check(kernels, 0.1 * gaussian(1, 9, 8).float(), centroids, 4)
    assert searches == [(9, False)]


def test_chunks_of_strided_rows(search, monkeypatch):
    monkeypatch.setattr(shortlists, "SCRATCH_BYTES", 1)
    monkeypatch.setattr(on_gpu, "ROWS_AT_ONCE", 130)
    monkeypatch.setattr(neighbours, "BLOCK_ELEMENTS", 500)
    check(search, gaussian(2, 270, 9).float()[:, ::2, 1:6], gaussian(2, 11, 5, seed=1).float(), 2, "cosine")


@pytest.mark.parametrize("patient", [False, True])
@pytest.mark.parametrize("k", [2, 8, 9, 64, 1024])
def test_slabs_cover_the_centroids_and_scratch_is_bounded(k, patient):
    for count in (k, k + 1, 4096, 4097, 65_536, 2**24):
        plan = shortlists.Plan(count, 4096, k, torch.float64, torch.float32)
        firsts, ends = zip(*plan.slabs(patient), strict=True)
        assert firsts == (0, *ends[:-1]) and ends[-1] == math.ceil(count / 128)
        assert min(128 * ends[0], count) <= plan.capacity(patient)
        assert plan.chunk_rows(patient) * 8 * plan.capacity(patient) <= shortlists.SCRATCH_BYTES
        if patient and plan.capacity(patient) < count:
            assert 128 * max(np.subtract(ends, firsts)) + plan.crowd_limit <= plan.capacity(patient)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_one_neighbour_is_the_assignment(device, metric):
    x, centroids = (part.to(device) for part in islands(200, 50, 6, count=2))
    x[0, 3] = torch.nan
    distances, indices = nearest(x, centroids, 1, metric=metric, device=device)
    assert torch.equal(indices[..., 0], assign(x, centroids, metric=metric, device=device))
    two = nearest(x, centroids, 2, metric=metric, device=device)
    torch.testing.assert_close((distances, indices), tuple(part[..., :1] for part in two), equal_nan=True)


def test_results_are_of_the_kind_of_x(device):
    x, centroids = np.array([[0, 0], [9, 0]], np.float16), [[3, 4], [9, 1], [0, 1]]
    distances, indices = nearest(x, centroids, np.int64(2), device=device)
    assert (distances.dtype, indices.dtype) == (np.float32, np.int32)
    assert indices.tolist() == [[2, 0], [1, 0]] and distances[0].tolist() == [1, 5]
    assert nearest(np.stack([x, x[::-1]]), centroids, 2, device=device)[1][1].tolist() == [[1, 0], [2, 0]]
    for empty in (x[:0], np.zeros((0, 2, 2))):
        for metric in ("euclidean", "cosine"):
            assert [part.shape for part in nearest(empty, centroids, 3, metric=metric)] == [(*empty.shape[:-1], 3)] * 2


@pytest.mark.parametrize(
    ("k", "error", "message"),
    [
        (0, ValueError, "k must be from 1 to 1,024, not 0"),
        (1025, ValueError, "k must be from 1 to 1,024"),
        (4, ValueError, "k is 4, but there are only 3 centroids"),
        (2.0, TypeError, "k must be an integer"),
        (True, TypeError, "k must be an integer"),
    ],
)
def test_a_bad_k(k, error, message):
    with pytest.raises(error, match=message):
        nearest(torch.zeros(5, 2), torch.zeros(3, 2), k)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "d", "k", "apart"), [(5000, 100, 64, 0), (20_000, 32, 8, 1e3), (9000, 2, 16, 1)])
def test_many_rows_repeat_bit_for_bit_in_bounded_memory(count, d, k, apart):
    x, centroids = (part.cuda() for part in islands(200_000, count, d, 5, apart))
    torch.cuda.reset_peak_memory_stats()
    before, first = torch.cuda.memory_allocated(), nearest(x, centroids, k)
    assert torch.cuda.max_memory_allocated() - before < sum(part.nbytes for part in first) + 320 * 2**20
    assert all(map(torch.equal, first, nearest(x, centroids, k)))
    check(lambda *_, metric: [part[:, -300:].cpu() for part in first], x[:, -300:], centroids, k)
