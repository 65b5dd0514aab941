"""An assignment that keeps bounds between runs gives float64's labels however the centroids move, and skips work."""

from functools import partial

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

from kernelproof.kmeans.cuda.assignment import Assigner
from kernelproof.kmeans.inputs.points import Points

gaussian = partial(oracles.gaussian, dtype=torch.float64)


@pytest.fixture(params=["sm_90", "sm_89", thorough("sm_75")])
def device(request, kernel_device, monkeypatch):
    act_as(request.param, kernel_device, monkeypatch)
    return kernel_device


class Pruned:
    def __init__(self, x, centroids, device, cosine=False):
        inverse_norms = 1 / x.double().norm(dim=2) if cosine else None
        self.x = x * inverse_norms[..., None] if cosine else x
        self.centroids, self.work_dtype = centroids.to(device, copy=True), Points(x).centre_dtype
        points = Points(x.to(device), None, inverse_norms.to(device) if cosine else None)
        self.assigner = Assigner(points, self.centroids, exact=True, prune=True)
        assert self.check(centroids) == 1

    def check(self, centroids):
        """Moves the centroids there, checks the labels and every row's bounds, and returns the share of scores."""
        self.centroids.copy_(centroids)
        labels = self.assigner.run().cpu().long()
        distances = oracles.distances(self.x, self.centroids).nan_to_num(nan=torch.inf, posinf=torch.inf)
        assert torch.equal(labels, distances.argmin(2))

        workspace, (batch, n) = self.assigner._workspace, labels.shape
        if workspace.part("extents", torch.int32)[0] & 2**30:  # the next run makes no plan, and needs no bounds
            return self.assigner.scored_share()
        maps = workspace.part("affine_maps", self.work_dtype)
        padded = -(-self.x.shape[2] // 64) * 64
        distances *= maps[padded :: padded + 8][:batch, None, None].cpu()
        upper, lower = workspace.part("row_bounds", torch.float32)[: 2 * batch * n].view(batch, n, 2).cpu().unbind(2)
        own = distances.gather(2, labels[..., None])
        assert (upper >= own[..., 0]).all()
        assert (lower <= distances.where(distances > own, torch.inf).amin(2)).all()  # twins are always scored
        return self.assigner.scored_share()


def near_centroids(n, k, d, noise=0.5, batch=1):
    """Half the rows lie near a centroid, and half near the border between two."""
    centroids = gaussian(batch, k, d, seed=1)
    ends = torch.randint(k, (2, n), generator=torch.Generator().manual_seed(2))
    share = torch.linspace(-0.5, 0.5, n).clamp(min=0)[:, None]
    return centroids[:, ends[0]] * (1 - share) + centroids[:, ends[1]] * share + noise * gaussian(
        batch, n, d
    ), centroids


def moves(centroids, seed):
    """Most stand still or creep, and a few jump."""
    sizes = (2 * gaussian(*centroids.shape[:2], 1, seed=seed) - 6).exp().clamp(max=1)
    return (sizes * (sizes > 2e-3) * gaussian(*centroids.shape, seed=seed + 1)).to(centroids.dtype)


@pytest.mark.parametrize(
    ("batch", "n", "k", "d", "dtype", "scale", "offset"),
    [
        (2, 400, 700, 40, torch.float32, 1, 0),
        (1, 200, 600, 136, torch.float16, 1, 0),
        thorough(1, 300, 4300, 40, torch.float32, 1e-20, 1000),
        thorough(1, 300, 700, 40, torch.float64, 1e100, 1e6),
        thorough(3, 200, 129, 40, torch.float32, 1, 0),
    ],
)
def test_random_moves(device, batch, n, k, d, dtype, scale, offset):
    x, centroids = near_centroids(n, k, d, batch=batch)
    x = ((x + offset) * scale).to(dtype)
    place = lambda: ((centroids + offset) * scale).to(Points(x).centre_dtype)  # noqa: E731
    pruned, shares = Pruned(x, place(), device), []
    for step in range(4):
        centroids += moves(centroids, 10 * step)
        shares.append(pruned.check(place()))
    assert max(shares) < 0.9


def test_cosine(device):
    x, centroids = near_centroids(200, 600, 40)
    pruned = Pruned(x.float(), oracles.unit(centroids), device, cosine=True)
    for step in range(2):
        centroids += moves(centroids, 10 * step)
        assert pruned.check(oracles.unit(centroids)) < 0.9


def test_nothing_is_scored_if_nothing_moves_and_one_tile_if_one_centroid_does(device):
    x, centroids = (part.float() for part in near_centroids(200, 640, 40, noise=0))
    pruned = Pruned(x, centroids, device)
    assert pruned.check(centroids) == 0
    unused = min(set(range(640)) - set(oracles.nearest(x, centroids)[0]))
    centroids[0, unused] = x[0, 150]
    assert pruned.check(centroids) == pytest.approx(1 / 5)
    assert pruned.assigner.labels[0, 150] == unused


def test_a_slow_centroid_arrives_in_the_end(device):
    """Many others move farther, so it is never in a short prefix, and only the bounds' decay can let it in."""
    x, centroids = (part.float() for part in near_centroids(60, 640, 40))
    unused = sorted(set(range(640)) - set(oracles.nearest(x, centroids)[0]))
    slow, restless = unused[0], unused[1:200]
    pruned, step = Pruned(x, centroids, device), (x[0, 0] - centroids[0, slow]) / 8
    for turn in range(8):
        centroids[0, slow] += step
        centroids[0, restless] += (-1) ** turn * 1.2 * step
        pruned.check(centroids)
    assert pruned.assigner.labels[0, 0] == slow


def test_twins_that_part_and_centroids_that_are_not_finite(device):
    x, centroids = (part.float() for part in near_centroids(60, 640, 40))
    first = oracles.nearest(x, centroids)[0][0]
    centroids[0, 639] = centroids[0, first]
    pruned = Pruned(x, centroids, device)
    pruned.check(centroids)
    centroids[0, first] += 1e-3 * (centroids[0, first] - x[0, 0])  # the twin stands still, and wins
    pruned.check(centroids)
    assert pruned.assigner.labels[0, 0] == 639
    for value in (torch.nan, 1e9, centroids[0, 639, 0].item()):
        centroids[0, 639, 0] = value
        pruned.check(centroids)


def test_crowded_rows(device):
    x, centroids = near_centroids(150, 400, 40)
    x, centroids = (torch.cat([part + 500, part - 500], 1).float() for part in (x, centroids))
    pruned = Pruned(x, centroids, device)
    for step in range(2):
        centroids += moves(centroids, 10 * step)
        pruned.check(centroids)


def test_planning_rests_where_it_spares_nothing_and_resumes(device):
    x = gaussian(1, 20, 40).float()
    pruned, plans = Pruned(x, gaussian(1, 130, 40, seed=1).float(), device), []
    for step in range(10):
        assert pruned.check(gaussian(1, 130, 40, seed=2 + step)) == 1
        order = pruned.assigner._workspace.part("order", torch.int32)[:130]
        plans.append(order.tolist() != list(range(130)))
    assert plans == [True] * 3 + [False] * 2 + [True] + [False] * 4
    assert pruned.check(pruned.centroids.clone()) == 0
