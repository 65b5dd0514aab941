"""The sort, the sums and the graphed steps, against torch in float64."""

from fractions import Fraction

import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

pytest.importorskip("triton")

from kernelproof.gpu import streams
from kernelproof.kmeans import lloyd
from kernelproof.kmeans.cuda import distances
from kernelproof.kmeans.cuda.graphs import GraphedSteps
from kernelproof.kmeans.cuda.sort import Sorter
from kernelproof.kmeans.cuda.update import full
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.steps import Steps


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(params=["sm_90", "sm_75"])
def device(request, kernel_device, monkeypatch):
    """With float64 sums and room for any sort, or with compensated sums and 64 KB."""
    act_as(request.param, kernel_device, monkeypatch)
    return kernel_device


def skewed_labels(batch, n, k):
    """From -1 to k - 1, most of them low."""
    labels = (torch.rand(batch, n, generator=seeded()) ** 4 * k).int()
    labels[:, 5::17], labels[:, 3::500] = -1, k - 1
    return labels


@pytest.mark.parametrize(
    ("batch", "n", "k"),
    [
        *[(1, 1, 1), (3, 300, 7), (1, 40_000, 1000), (1, 140_000, 2), (1, 5000, 20_001)],
        *[(1, 4000, 6143), (1, 4000, 6144), (1, 9000, 8192), (2, 4097, 8193)],  # around the most that one pass takes
    ],
)
def test_the_sort_is_stable(device, batch, n, k):
    labels = skewed_labels(batch, n, k)
    sorter = Sorter(labels.to(device), k)
    with streams.current_stream(device).selected():
        sorter.run()
    keys, order = labels.where(labels >= 0, k).sort(stable=True)
    assert torch.equal(sorter.order.cpu().view(batch, n).long(), order)
    offsets = torch.searchsorted(keys, torch.arange(k + 1).expand(batch, -1).contiguous())
    assert torch.equal(sorter.offsets.cpu().view(batch, k + 1).long(), offsets)


@pytest.mark.parametrize(
    ("batch", "n", "k", "d", "dtype", "weighted", "cosine"),
    [
        (1, 1, 2, 1, torch.float32, False, False),
        (2, 500, 4, 128, torch.float16, False, False),
        (2, 300, 3, 130, torch.float64, True, False),
        (1, 20_000, 3, 2, torch.int16, True, False),
        (1, 200, 9, 24, torch.bfloat16, False, True),
    ],
)
def test_means(device, batch, n, k, d, dtype, weighted, cosine):
    x = (torch.randn(batch, n, d + 8, generator=seeded(1)) * 10 + 100).to(dtype).to(device)[..., :d]
    labels = skewed_labels(batch, n, k - 1).to(device)  # the last cluster is empty
    weights = torch.rand(batch, n, generator=seeded(2), dtype=torch.float64).to(device) if weighted else None
    inverse_norms = 1 / x.double().norm(dim=2) if cosine else None
    points = Points(x, weights, inverse_norms)
    centroids = torch.full((batch, k, d), 7, dtype=torch.float64 if cosine else points.centre_dtype, device=x.device)
    means, totals, met_bad_label = full.means(points, labels, centroids)
    assert not met_bad_label

    shares = (labels[:, None] == torch.arange(k, device=x.device)[:, None]).double()
    shares *= weights[:, None] if weighted else 1
    rows = x.double() * (inverse_norms[..., None] if cosine else 1)
    expected = (shares @ rows / shares.sum(2, keepdim=True)).nan_to_num(7)
    torch.testing.assert_close(means.double(), expected, rtol=max(torch.finfo(means.dtype).eps, 1e-13), atol=0)
    torch.testing.assert_close(totals, shares.sum(2), rtol=1e-13, atol=0)

    own = means.double().gather(1, labels.clamp(min=0).long()[..., None].expand(-1, -1, d))
    expected = (rows - own).square().sum(2).where(labels >= 0, torch.nan)
    found = distances.squared_distances(points, labels, means)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_a_cluster_s_sum_depends_on_its_members_alone(kernel_device):
    """It spans three levels of the tree, and the other rows shift its place among the sorted ones."""
    x = torch.randn(1, 300_000, 2, generator=seeded(8), dtype=torch.float64)
    labels = torch.ones(1, 300_000, dtype=torch.int32)
    found = []
    for others in (0, 2):
        labels[:, 77::299] = others
        given = Points(x.to(kernel_device)), labels.to(kernel_device), x[:, :3].to(kernel_device)
        found.append(full.means(*given)[0][0, 1].tolist())
    assert found[0] == found[1] == pytest.approx(x[labels == 1].mean(0).tolist(), rel=0, abs=1e-16)


def one_mean(x, device, weights=None):
    points = Points(x.to(device)[None], None if weights is None else weights.to(device)[None])
    labels = torch.zeros(1, len(x), dtype=torch.int32, device=device)
    start = torch.zeros(1, 1, x.shape[1], dtype=torch.float64, device=device)
    return full.means(points, labels, start)[0].flatten().tolist()


@pytest.mark.parametrize("weight", [None, 3])
def test_a_sum_that_fits_float64_is_exact(device, weight):
    sizes = 2.0 ** torch.randint(-24, 14, (256, 128), generator=seeded(4))
    x = (torch.randn(256, 128, generator=seeded(5)) * sizes).clamp(-6e4, 6e4).half()
    weights = weight and torch.full((256,), weight, dtype=torch.float64)
    assert one_mean(x, device, weights) == [sum(map(Fraction, column)) / 256 for column in x.T.tolist()]


@pytest.mark.parametrize(
    ("size", "weight"), [(1e38, None), (1e-42, None), (1e-30, 1e-12), (1e30, 1e12), (1, 1e-200), (1, 1e200), (1, 1e-21)]
)
def test_sums_beyond_the_range_of_float32(device, size, weight):
    x = ((torch.rand(40, 128, generator=seeded(6), dtype=torch.float64) + 1) * size).float()
    shares = torch.rand(40, generator=seeded(7), dtype=torch.float64).where(torch.arange(40) != 3, 0)
    expected = shares @ x.double() / shares.sum() if weight else x.double().mean(0)
    assert one_mean(x, device, weight and shares * weight) == pytest.approx(expected.tolist(), rel=1e-13, abs=0)


@pytest.mark.parametrize("label", [-2, 3, 2**31 - 1])
def test_a_label_out_of_range_is_reported_and_touches_nothing(kernel_device, label):
    x = torch.arange(4.0, device=kernel_device).view(1, 4, 1)
    labels = torch.tensor([[0, 1, label, 2]], dtype=torch.int32, device=kernel_device)
    means, _, met_bad_label = full.means(Points(x), labels, torch.zeros(1, 3, 1, device=kernel_device))
    assert met_bad_label
    assert means.flatten().tolist() == [0, 1, 3]


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.bfloat16)], ids=str)
def test_graphed_steps_follow_the_plain_ones(kernel_device, dtype):
    x = torch.randn(2, 90, 40, generator=seeded(3))
    x[1] += 6 * torch.arange(90)[:, None].remainder(4)  # settles first, and is then frozen
    x = x.to(dtype)
    start = x[:, :4].float().clone()
    start[0, 2] = 50  # no point is near it
    options = {"max_iter": 6, "tolerance": torch.zeros(2, dtype=torch.float64)}
    expected = lloyd.lloyd(Steps(Points(x.float()), start, True), **options)
    steps = GraphedSteps(Points(x.to(kernel_device)), start.to(kernel_device), True)
    found = lloyd.lloyd(steps, **options)
    assert found.n_iter == expected.n_iter
    assert found.n_iter[1] < found.n_iter[0]
    assert torch.equal(found.labels.cpu(), expected.labels)
    assert torch.equal(found.centroids.cpu(), expected.centroids)
    torch.testing.assert_close(found.inertia.cpu(), expected.inertia, rtol=1e-13, atol=0)
