"""Rows that the fp16 ranking leaves with many candidates: the labels, and how little is left for the last tier."""

from functools import partial

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

from kernelproof.gpu import streams
from kernelproof.kmeans import assign
from kernelproof.kmeans.cuda.assignment import Assigner
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.assign import layout

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports overflows
gaussian = partial(oracles.gaussian, dtype=torch.float64)


@pytest.fixture(params=["sm_90", "sm_89", thorough("sm_75"), "sm_100"])
def device(request, kernel_device, monkeypatch):
    act_as(request.param, kernel_device, monkeypatch)
    return kernel_device


def islands(n, d, *scales, count=3, batch=1, seed=0):
    """Unit noise around `count` centres at each of the scales, one set within the other."""
    x = gaussian(batch, n, d, seed=seed)
    for depth, scale in enumerate(scales):
        which = torch.randint(count, (n,), generator=torch.Generator().manual_seed(10 * seed + depth))
        x += scale * gaussian(batch, count, d, seed=100 + depth)[:, which]
    return x


def run(points, centroids):
    """The labels, and the mean number of candidates that a row brings to `refine`."""
    assigner = Assigner(points, centroids, True)
    labels = assigner.run().cpu()
    streams.current_stream(centroids.device).synchronize()
    batch, n = labels.shape
    counts = assigner._workspace.part("counters", torch.int32)[:: layout.COUNTERS_BYTES // 4][:batch].tolist()
    entries = assigner._workspace.pending.view(batch, n, 2).cpu()
    left = [entry for problem, count in enumerate(counts) for entry in entries[problem, :count].tolist()]
    pairings = sum((groups >> 32 & 2**30 - 1).bit_count() * (classes % 2**64).bit_count() for groups, classes in left)
    return labels, pairings / labels.numel()


@pytest.mark.parametrize(
    ("batch", "n", "k", "d", "dtype", "scales"),
    [
        (2, 150, 200, 40, torch.float32, [300]),
        (1, 120, 260, 40, torch.float32, [1e5, 300]),
        (1, 100, 150, 40, torch.float16, [100]),
        (1, 100, 100, 40, torch.float64, [1e9]),
        thorough(1, 300, 150, 450, torch.float16, [100]),
        thorough(1, 600, 64, 384, torch.float32, [100]),
        thorough(1, 900, 130, 3, torch.bfloat16, [60]),
        thorough(1, 40, 4000, 40, torch.float32, [300]),
    ],
)
def test_islands_leave_few_candidates(device, batch, n, k, d, dtype, scales):
    x = islands(n, d, *scales, batch=batch).to(dtype)
    centroids = islands(k, d, *scales, batch=batch, seed=1).to(Points(x).centre_dtype)
    labels, candidates = run(Points(x.to(device)), centroids.to(device))
    assert labels.tolist() == oracles.nearest(x, centroids)
    assert candidates < 3  # of the 20 or more that share an island


def test_a_crowd_of_several_tiles(device):
    x, centroids = islands(700, 40, 300, count=2).float(), islands(200, 40, 300, count=2, seed=1).float()
    centroids[0, :2] = 300 * gaussian(1, 2, 40, seed=100)[0]  # the middles of the islands, which most rows end at
    labels, candidates = run(Points(x.to(device)), centroids.to(device))
    assert labels.tolist() == oracles.nearest(x, centroids)
    assert labels[0].bincount().max() > 256
    assert candidates < 1


@pytest.mark.parametrize("scale", [1e-41, 1e-30, 1e30])
def test_islands_at_any_scale(device, scale):
    x, centroids = ((islands(n, 40, 300, seed=n) * scale).float() for n in (40, 150))
    assert run(Points(x.to(device)), centroids.to(device))[0].tolist() == oracles.nearest(x, centroids)


def test_near_ties_within_an_island(device):
    centroids = islands(150, 40, 1000, count=2).float()
    nearest_other = oracles.distances(centroids, centroids).topk(2, largest=False).indices[0, :, 1]
    x = ((centroids.double() + centroids[:, nearest_other]) / 2 + 1e-4 * gaussian(1, 150, 40)).float()
    assert run(Points(x.to(device)), centroids.to(device))[0].tolist() == oracles.nearest(x, centroids)


def test_islands_of_directions(device):
    x = (islands(100, 40, 1e4) * torch.logspace(-9, 9, 100, dtype=torch.float64)[:, None]).float()
    centroids, inverse_norms = oracles.unit(islands(150, 40, 1e4, seed=1)), 1 / x.double().norm(dim=2)
    labels, candidates = run(Points(x.to(device), None, inverse_norms.to(device)), centroids.to(device))
    assert labels.tolist() == oracles.nearest(x * inverse_norms[..., None], centroids)
    assert candidates < 2


def test_outliers_and_what_is_not_finite_among_a_crowd(device):
    x, centroids = islands(100, 40, 300).float(), islands(150, 40, 300, seed=1).float()
    x[0, 5] *= 1e20
    x[0, 6] *= 1e4
    centroids[0, 9] *= 1e7
    centroids[0, 20, 39] = 1e30
    expected = torch.tensor(oracles.nearest(x, centroids))
    x[0, 7:20, 3], expected[0, 7:20], centroids[0, 20, 39] = torch.nan, -1, torch.inf
    assert run(Points(x.to(device)), centroids.to(device))[0].tolist() == expected.tolist()


def test_many_different_centroids_that_tie(device):
    """Each row is exactly as far from every centroid that shares one of its two features."""
    pairs = torch.combinations(torch.arange(40))[torch.randperm(780, generator=torch.Generator().manual_seed(0))]
    rows = torch.zeros(780, 40).scatter_(1, pairs, 1)[None]
    x, centroids = torch.cat([rows[:, :20], torch.zeros(1, 1, 40)], 1), rows[:, 20:]
    assert run(Points(x.to(device)), centroids.to(device))[0].tolist() == oracles.nearest(x, centroids)


def test_equal_centroids_are_one_candidate(device):
    centroids = gaussian(1, 300, 40).float()
    centroids[0, 7::2] = centroids[0, 7]
    centroids[0, 8::4] *= 0  # zeros of either sign
    x = centroids[:, 5:65].clone()
    labels, candidates = run(Points(x.to(device)), centroids.to(device))
    assert labels.tolist() == oracles.nearest(x, centroids)
    assert candidates == 0


@pytest.mark.parametrize("cosine", [False, thorough(True)])
def test_mirror_images_tie_in_float64(kernel_device, cosine):
    """They would not if a product were fused with the sum that follows it."""
    x, centroids = torch.zeros(2, 40, 2, 40, dtype=torch.float64)
    if cosine:
        x[..., :2] = 2 + gaussian(40, 1, 2) / 9
        inverse_norms = 1 / x.norm(dim=2)
        centroids = x * inverse_norms[..., None]
        centroids[..., 0] += torch.tensor([2.0**-30, -(2.0**-30)])
    else:
        centroids[:, 0, :2] = gaussian(40, 2)
        centroids[:, 1, :2] = centroids[:, 0, :2].flip(1)
    points = Points(x.to(kernel_device), None, inverse_norms.to(kernel_device) if cosine else None)
    assert not Assigner(points, centroids.to(kernel_device), True).run().any()


def test_twins_are_found_among_sparse_binary_centroids(kernel_device):
    """A hash that is linear in the dimension would give these 300 vectors some 60 places."""
    centroids = torch.zeros(1, 300, 40).scatter_(2, torch.combinations(torch.arange(40))[None, :300], 1)
    centroids = torch.cat([centroids, centroids], 1).to(kernel_device)
    assigner = Assigner(Points(centroids[:, :300]), centroids, True)
    assert assigner.run().tolist() == [list(range(300))]
    assert assigner.pending_share() < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize("d", [7, 24, 96, 160, 224, 256, 288, 384, 520, 768, 1100])
def test_islands_at_every_number_of_slices(d):
    """The host build cannot show how NVRTC unrolls the loops over them."""
    x = islands(20_000, d, 100, count=2).to("cuda", torch.float16 if d % 64 else torch.float32)
    for k in (60, 700):
        centroids = x[:, :k].float()
        expected = torch.cdist(x.double(), centroids.double(), compute_mode="donot_use_mm_for_euclid_dist").argmin(2)
        assert torch.equal(assign(x, centroids).long(), expected)
