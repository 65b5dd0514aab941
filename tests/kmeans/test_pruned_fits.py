"""A pruned fit has the bits of an unpruned one after every iteration, and both follow the CPU's plain steps."""

import itertools

import kmeans_oracles as oracles
import pytest
import torch
from kmeans_paths import act_as
from marks import thorough

pytest.importorskip("triton")

from kernelproof.kmeans import assign, reference
from kernelproof.kmeans.cuda import assignment, graphs
from kernelproof.kmeans.cuda.update import updater, used
from kernelproof.kmeans.cuda.update.value_range import value_range
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.lloyd import lloyd
from kernelproof.kmeans.steps import Steps


class ReferenceAssigner:
    """Without a GPU the assignment's kernels take seconds, so most cases there leave them out."""

    def __init__(self, points, centroids, exact, prune):
        self._given, shape = (points, centroids), points.values.shape[:2]
        self.labels = torch.empty(shape, dtype=torch.int32)
        self.spare = tuple(torch.empty(shape.numel(), dtype=dtype) for dtype in (torch.int32, torch.int64))

    def run(self):
        for buffer in self.spare:
            buffer.fill_(-7)
        self.labels.copy_(reference.assign(*self._given))


@pytest.fixture
def device(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(assignment, "make_assigner", ReferenceAssigner)
    return kernel_device


def problem(batch, n, k, d, dtype, weighted=False, cosine=False):
    """The last of several problems settles at once. Two initial centres have no rows, and one cluster has many."""
    x = oracles.gaussian(batch, n, d, seed=n, dtype=torch.float64)
    x[:, 3::4] = x[:, 3::4] / 20 + 3
    if batch > 1:
        x[-1] = x[-1] / 100 + 5 * x[-1, torch.arange(n) % k]
    x = (x if dtype.is_floating_point else x * 1000).to(dtype)
    weights = oracles.gaussian(batch, n, seed=1, dtype=torch.float64).add(1).clamp(min=0) if weighted else None
    points = Points(x, weights, 1 / x.double().norm(dim=2) if cosine else None)
    start = (oracles.unit(x[:, :k]) if cosine else x[:, :k]).to(points.centre_dtype, copy=True)
    start[0, 2] = start[0, -1] = start[0, 1]
    return points, start


def moved_to(device, points):
    parts = points.values, points.weights, points.inverse_norms
    return Points(*(None if part is None else part.to(device) for part in parts))


def history(steps, iterations):
    """The centres, labels and shift after each iteration, and the fit."""
    states = []

    def record(progress, shift):
        states.append((steps.centroids.cpu().clone(), steps.labels.cpu().clone(), shift))

    return states, lloyd(steps, max_iter=iterations, tolerance=torch.zeros(len(steps.centroids)), on_iteration=record)


def assert_pruning_changes_nothing(points, start, device, iterations):
    (states, fit), (unpruned_states, unpruned) = (
        history(graphs.GraphedSteps(moved_to(device, points), start.to(device), True, prune), iterations)
        for prune in (True, False)
    )
    for iteration, (state, expected) in enumerate(zip(states, unpruned_states, strict=True), 1):
        assert torch.equal(state[0].view(torch.uint8), expected[0].view(torch.uint8)), iteration
        assert torch.equal(state[1], expected[1]), iteration
        assert state[2] == expected[2], iteration
    assert fit.n_iter == unpruned.n_iter
    assert torch.equal(fit.inertia, unpruned.inertia)
    return states, fit


@pytest.mark.parametrize(
    ("architecture", "case", "by_moves"),
    [
        ("sm_90", (3, 2500, 9, 3, torch.float16), [True]),
        ("sm_90", (2, 700, 40, 130, torch.float16), [False, True, True]),
        ("sm_90", (2, 1500, 12, 3, torch.float64, True), []),
        ("sm_90", (2, 600, 7, 24, torch.bfloat16, False, True), []),
        thorough("sm_75", (2, 700, 40, 130, torch.float16), [False, True, True]),
        thorough("sm_75", (1, 1500, 12, 5, torch.float32, True, True), []),
        thorough("sm_90", (1, 900, 5, 60, torch.int32), [False, True, True]),
        thorough("sm_90", (1, 30_000, 3, 2, torch.float64), []),
        thorough("sm_90", (1, 9000, 8200, 2, torch.int16), [True, False]),
        thorough("sm_90", (1, 40_000, 4, 1, torch.int16), [True]),
    ],
)
def test_every_iteration(device, monkeypatch, architecture, case, by_moves):
    act_as(architecture, device, monkeypatch)
    ways = itertools.cycle(by_moves)
    monkeypatch.setattr(updater.Updater, "_moves_are_cheaper", lambda *_: next(ways))
    compares = itertools.cycle([True, True, True, False])
    monkeypatch.setattr(updater.Updater, "_skipping_pays", lambda _: next(compares))
    points, start = problem(*case)
    states, fit = assert_pruning_changes_nothing(points, start, device, 8)
    assert updater.sums_are_exact(moved_to(device, points)) == bool(by_moves)

    plain_states, plain = history(Steps(points, start, True), 8)
    assert fit.n_iter == plain.n_iter
    assert len(start) == 1 or fit.n_iter[-1] < fit.n_iter[0]
    for (centres, labels, shift), expected in zip(states, plain_states, strict=True):
        torch.testing.assert_close(centres, expected[0], rtol=0, atol=1e-7 if points.cosine else 1e-13)
        assert torch.equal(labels, expected[1])
        assert shift == pytest.approx(expected[2], rel=1e-6, abs=0)
    torch.testing.assert_close(fit.inertia.cpu(), plain.inertia, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "case", [thorough((2, 300, 5, 3, torch.float16)), thorough((2, 200, 70, 130, torch.float16, True, True))]
)
def test_with_the_assignment_s_kernels(kernel_device, case):
    _, fit = assert_pruning_changes_nothing(*problem(*case), kernel_device, 5)
    assert fit.n_iter[0] > 2


@pytest.mark.gpu
@pytest.mark.parametrize("capture_seconds", [-1, 1e9])
@pytest.mark.parametrize(
    "case",
    [
        (1, 200_001, 2000, 128, torch.float16),
        (1, 200_001, 64, 3, torch.float16),
        (1, 200_001, 3000, 2, torch.float32),
        (5, 30_001, 256, 8, torch.float16),
        (2, 50_001, 700, 96, torch.float32, True),
        (2, 50_001, 700, 200, torch.float16, False, True),
    ],
)
def test_many_blocks(monkeypatch, case, capture_seconds):
    monkeypatch.setattr(graphs, "CAPTURE_SECONDS", capture_seconds)
    monkeypatch.setattr(updater, "LAUNCH_COST", 0)  # as in a larger problem
    points, start = problem(*case)
    _, fit = assert_pruning_changes_nothing(points, start, torch.device("cuda", torch.cuda.current_device()), 30)
    labels = assign(points.values, fit.centroids, metric="cosine" if points.cosine else "euclidean")
    assert torch.equal(labels, fit.labels.cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_cluster_that_kept_its_rows_is_not_read_again(device, monkeypatch, dtype):
    """Its rows are spoilt behind the updater's back, which only an unpruned one notices."""
    monkeypatch.setattr(updater, "LAUNCH_COST", 0)
    for prune in (True, False):
        x = oracles.gaussian(1, 700, 130, dtype=dtype).to(device)
        labels = torch.arange(700, dtype=torch.int32, device=device)[None] % 3
        centres, spare = (
            x[:, :3].to(Points(x).centre_dtype, copy=True),
            ReferenceAssigner(Points(x), None, True, prune).spare,
        )
        steps = updater.Updater(Points(x), labels, centres, [part.to(device) for part in spare], prune)
        for _ in range(3):
            steps.run()
            steps.report([0])
        before = centres.clone()
        x[labels == 1] = 9
        labels[0, 0] = 2
        steps.run()
        assert (centres == before).all(2).tolist() == [[False, prune, False]]


def test_centres_that_all_overflow_leave_no_row_to_relocate(device):
    x = torch.full((1, 400, 3), 1e308, dtype=torch.float64)
    x[0, ::2] *= -1
    _, fit = history(graphs.GraphedSteps(Points(x.to(device)), x[:, :2].to(device), True, True), 3)
    assert fit.centroids.isinf().all()
    assert (fit.labels == -1).all()


def test_rows_that_all_lie_on_centres_leave_the_rest_empty(device):
    x = torch.tensor([0.1, 0.7, 0.3], dtype=torch.float64).repeat(3 * 50).view(1, -1, 3)
    start = torch.arange(4.0, dtype=torch.float64).view(1, 4, 1).expand(-1, -1, 3).contiguous()
    steps = graphs.GraphedSteps(Points(x.to(device), x.new_ones(1, 150).to(device)), start.to(device), True, True)
    steps.centroids[0, 0] = x[0, 0] * (1 + 2**-52)  # as a mean may miss them
    _, fit = history(steps, 5)
    assert torch.equal(fit.centroids.cpu()[:, 1:], start[:, 1:])
    assert not fit.labels.any()


@pytest.mark.parametrize(
    ("dtype", "values", "peak", "unit"),
    [
        (torch.float16, [0, -3, 1.25 + 2**-10], 3, 2**-10),
        (torch.float16, [3 * 2**-24, -0.0, 65504], 65504, 2**-24),
        (torch.float16, [0, 0, 0], 0, 1),
        (torch.float32, [-3 * 2.0**-149, 1, 0], 1, 2.0**-149),
        (torch.float32, [2.0**-126 * (1 + 2**-23), 1, 0], 1, 2.0**-149),
        thorough(torch.float64, [1 + 2.0**-52, -1e300, 0], 1e300, 2.0**-52),
        thorough(torch.int64, [-(2**53), 3, 0], 2**53, 1),
    ],
)
def test_the_range_of_values(kernel_device, dtype, values, peak, unit):
    x = torch.full((2, 3001, 4), 99, dtype=dtype)
    x[..., :3] = 0
    x[1, -1, :3] = torch.tensor(values, dtype=dtype)
    assert value_range(x.to(kernel_device)[..., :3]) == (peak, unit)


@pytest.mark.parametrize("value", [float("nan"), -float("nan"), -float("inf")])
def test_the_peak_shows_a_value_that_is_not_finite(kernel_device, value):
    x = oracles.gaussian(1, 3001, 3)
    x[0, 1234, 1] = value
    assert not torch.tensor(value_range(x.to(kernel_device)).peak).isfinite()


@pytest.mark.parametrize(("n", "small", "exact"), [(2**15, -34, True), (2**17, -36, False), (8, -39, False)])
def test_only_exact_sums_may_change_their_order(kernel_device, n, small, exact):
    x = torch.ones(1, n, 3)
    x[0, 5, 1] = 3 * 2.0**small
    assert updater.sums_are_exact(Points(x.to(kernel_device))) == exact


@pytest.mark.parametrize(("n", "k"), [(1, 1), (20_001, 30_000), (20_001, 40_000)])
def test_which_clusters_are_used(kernel_device, n, k):
    labels = torch.randint(-1, k, (2, n), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    found = used.clusters_used(labels.to(kernel_device), k)
    assert [row.nonzero()[:, 0].tolist() for row in found] == [sorted(set(row) - {-1}) for row in labels.tolist()]
